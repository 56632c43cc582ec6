"""How an element is declared. The reader, the checks, the XSD and the reference all derive from
that.

An element is a msgspec struct whose tag is its XML name. Each field is annotated with the part of
the XML that fills it: an `Attribute`, the element's `Text`, or some of its `Children`. A field
without a default is required. A `Form` parses the text of an attribute, and the common forms are at
the end of this module. `slots` lists a class's annotated fields for the code that interprets them.

An element's docstring and the `doc` of its attributes are shown to users, in the reference and the
XSD. Its field names go into stored digests (see `network.fingerprint`), so they must not be
renamed.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, get_args
from urllib.parse import urlsplit

import msgspec

from headrace_dscl.durations import parse_duration
from headrace_dscl.errors import InvalidError, suggest
from headrace_dscl.expressions import Expression
from headrace_dscl.values import type_named

Role = Literal["reads", "writes", "control", "row", "group", "workflow"]
"""How an element uses a value. The value names a variable that the element `reads` or `writes`, or
names a `workflow`. Or it is an expression over variables (`control`), over a row's columns (`row`)
or over a window's rows (`group`)."""


@dataclass(frozen=True)
class Form:
    """The syntax of an attribute or of an element's text. `parse` raises `InvalidError`."""

    name: str
    parse: Callable[[str], Any]
    placeholder: Any
    """Replaces a value that is invalid or missing, so that checking can go on."""
    role: Role | None = None
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Attribute:
    """Marks a field that is filled from an XML attribute."""

    form: Form
    doc: str
    name: str | None = None
    """The XML name, if it is not the field's with dashes for underscores."""


@dataclass(frozen=True)
class Text:
    """Marks a field that is filled from the element's text."""

    form: Form
    doc: str


@dataclass(frozen=True)
class Children:
    """Marks a field that is filled from the child elements of one family."""

    family: type
    """An element, or the base class of several."""
    one: bool = False
    """Whether the field holds a single child. Otherwise it holds a tuple."""


class Element(msgspec.Struct, kw_only=True, eq=False, omit_defaults=True, tag_field="element"):
    """The base class of everything that a document can hold. Elements compare by identity."""

    one_of: ClassVar[tuple[str, ...]] = ()
    """Fields of which exactly one must be given."""
    line: int = 0
    order: int = 0
    """The element's index in document order, by which `markup.edited` finds it."""

    @classmethod
    def xml_name(cls) -> str:
        return str(cls.__struct_config__.tag)

    def problems(self) -> Iterator[InvalidError]:
        """Yield the errors that involve several of this element's fields."""
        yield from ()

    def link(self, network: Any) -> Iterator[InvalidError]:
        """Resolve the element's references to the rest of its `Network`, and yield any errors."""
        yield from ()

    def parts(self) -> Iterator[Element]:
        """Yield the direct child elements, field by field."""
        for slot in slots(type(self)):
            if isinstance(slot.source, Children):
                value = getattr(self, slot.field)
                children = value if isinstance(value, tuple) else (value,)
                for child in children:
                    if isinstance(child, Element):
                        yield child

    def walk(self) -> Iterator[Element]:
        """Yield this element and all of its descendants, parents first."""
        yield self
        for part in self.parts():
            yield from part.walk()

    def references(self) -> Iterator[tuple[Role, Any]]:
        """Yield each variable name, workflow name and expression in this element, with its role."""
        for slot in slots(type(self)):
            value = getattr(self, slot.field)
            if not isinstance(slot.source, Children) and slot.source.form.role and value:
                yield slot.source.form.role, value


class Slot(NamedTuple):
    """One declared field of an element class, and the part of the XML that fills it."""

    field: str
    """The name in Python."""
    name: str
    """The name in XML."""
    source: Attribute | Text | Children
    default: Any

    @property
    def required(self) -> bool:
        return self.default is msgspec.NODEFAULT


@cache
def slots(element: type[Element]) -> Sequence[Slot]:
    """Return the fields of an element class that are filled from XML, inherited ones included."""
    annotations: dict[str, Any] = {}
    for base in reversed(element.__mro__):
        annotations |= inspect.get_annotations(base)
    names = element.__struct_fields__
    defaults = element.__struct_defaults__
    defaults = (msgspec.NODEFAULT,) * (len(names) - len(defaults)) + defaults
    return [
        Slot(name, getattr(source, "name", None) or name.replace("_", "-"), source, default)
        for name, default in zip(names, defaults, strict=True)
        for source in get_args(annotations[name])
        if isinstance(source, Attribute | Text | Children)
    ]


Vocabulary = Callable[[type], Mapping[str, type]]
"""Given a family (see `Children`), returns its element classes by their XML names in lower case."""


def within[E: Element](element: Element, kind: type[E]) -> Iterator[E]:
    """Yield the elements of one class among `element` and its descendants."""
    return (part for part in element.walk() if isinstance(part, kind))


def _name(text: str) -> str:
    if not text.strip() or not text.strip().isprintable():
        raise InvalidError(f"{text!r} is not a name", "write it on one line, and not empty")
    return text.strip()


def _names(text: str) -> tuple[str, ...]:
    """Parse names that are separated by spaces or commas. Backticks quote a name."""
    spans = text.split("`")
    names = []
    for index, span in enumerate(spans):
        is_quoted = index % 2 == 1
        if is_quoted:
            names.append(span)
        else:
            names += span.replace(",", " ").split()
    if not names or len(spans) % 2 == 0:
        raise InvalidError(
            f"{text!r} is not a list of names", "part them by spaces; odd ones go in backticks"
        )
    if len(set(names)) < len(names):
        raise InvalidError(f"{text!r} has a name twice", "remove the repeat")
    return tuple(names)


def _span(text: str) -> float:
    """Parse a duration of at least a millisecond."""
    seconds = parse_duration(text)
    if seconds < 0.001:
        raise InvalidError(f"{text!r} is too short", "use 1ms or more")
    return seconds


def _url(text: str) -> str:
    if text.strip().startswith(("http://", "https://")):
        with suppress(ValueError):
            parts = urlsplit(text.strip())
            if parts.hostname and parts.port != 0:
                return text.strip()
    raise InvalidError(f"{text!r} is not a URL", "write it like http://localhost:8000")


def _zone(text: str) -> str:
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(text).key
    except KeyError, ValueError, OSError:
        zones = (name for name in zoneinfo.available_timezones() if "/" in name)
        hint = suggest(text, zones, "write it like Europe/Oslo")
        raise InvalidError(f"no time zone is named {text!r}", hint) from None


def _sql(text: str) -> str:
    if not text.strip():
        raise InvalidError("it is empty", "write a SELECT")
    return text.strip()


def count(least: int, most: int = 10**9) -> Form:
    """Return the form of a whole number from `least` to `most`."""

    def parse(text: str) -> int:
        digits = text.strip().removeprefix("-")
        is_number = digits.isascii() and digits.isdigit() and len(digits) < 20
        if not (is_number and least <= int(text) <= most):
            raise InvalidError(
                f"{text!r} is not a fitting number", f"use a whole number from {least} to {most:,}"
            )
        return int(text)

    return Form("number", parse, least)


def choice(*options: str) -> Form:
    """Return the form of one word out of `options`, in any letter case."""

    def parse(text: str) -> str:
        if text.strip().lower() not in options:
            hint = suggest(text, options, f"use {' or '.join(options)}")
            raise InvalidError(f"{text!r} is not allowed here", hint)
        return text.strip().lower()

    return Form(" or ".join(options), parse, options[0], choices=options)


_NULL = Expression("null")
STRING = Form("text", str, "")
NAME = Form("name", _name, "")
NAMES = Form("names", _names, ())
URL = Form("URL", _url, "http://")
SQL = Form("SQL", _sql, "")
ZONE = Form("zone", _zone, "UTC")
TYPE = Form("type", type_named, "json")
DURATION = Form("duration", parse_duration, 0.0)
SPAN = Form("duration", _span, 1.0)
READS = Form("variable", _name, "", "reads")
WRITES = Form("variable", _name, "", "writes")
WORKFLOW = Form("workflow", _name, "", "workflow")
CONTROL = Form("expression", Expression, _NULL, "control")
ROW = Form("expression", Expression, _NULL, "row")
GROUP = Form("expression", Expression, Expression("count(*)"), "group")
