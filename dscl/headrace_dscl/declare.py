"""How an element is declared. Reading, checking, hints, the XSD and the reference follow from it.

An element is a msgspec struct whose tag is its XML name. Each field is annotated with the part of
the element that fills it: an `Attribute`, its `Text` or some `Children`. A field without a default
is required.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, get_args
from urllib.parse import urlsplit

import msgspec

from headrace_dscl.durations import parse_duration
from headrace_dscl.errors import InvalidError, suggest
from headrace_dscl.expressions import Expression
from headrace_dscl.values import type_named

Role = Literal["reads", "writes", "control", "row", "group", "workflow"]
"""What a value refers to: a variable read or written, a workflow, or an expression over variables
(`control`), over a row's columns (`row`) or over a window's rows (`group`)."""


@dataclass(frozen=True)
class Form:
    """What a piece of text must look like."""

    name: str
    parse: Callable[[str], Any]
    stand_in: Any
    """Takes the place of a value that is wrong or missing, so that checking can go on."""
    role: Role | None = None
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Attribute:
    form: Form
    doc: str
    name: str | None = None
    """The XML name, if it is not the field's with dashes for underscores."""


@dataclass(frozen=True)
class Text:
    form: Form
    doc: str


@dataclass(frozen=True)
class Children:
    family: type
    """An element, or the base class of several."""
    one: bool = False


class Element(msgspec.Struct, kw_only=True, eq=False, omit_defaults=True, tag_field="element"):
    one_of: ClassVar[tuple[str, ...]] = ()
    """Fields of which exactly one must be given."""
    line: int = 0
    order: int = 0
    """Its number among the elements of its document, as they are written."""

    @classmethod
    def xml_name(cls) -> str:
        return str(cls.__struct_config__.tag)

    def problems(self) -> Iterator[InvalidError]:
        """What is wrong with this element as a whole."""
        yield from ()

    def link(self, network: Any) -> Iterator[InvalidError]:
        """Look up what it names elsewhere in the document's `Network`, and say what is not there."""
        yield from ()

    def parts(self) -> "Iterator[Element]":
        for slot in slots(type(self)):
            if isinstance(slot.source, Children):
                value = getattr(self, slot.field)
                for part in value if isinstance(value, tuple) else [value]:
                    if isinstance(part, Element):
                        yield part

    def walk(self) -> "Iterator[Element]":
        yield self
        for part in self.parts():
            yield from part.walk()

    def references(self) -> Iterator[tuple[Role, Any]]:
        for slot in slots(type(self)):
            value = getattr(self, slot.field)
            if not isinstance(slot.source, Children) and slot.source.form.role and value:
                yield slot.source.form.role, value


class Slot(NamedTuple):
    field: str
    name: str
    source: Attribute | Text | Children
    default: Any

    @property
    def required(self) -> bool:
        return self.default is msgspec.NODEFAULT


@cache
def slots(element: type[Element]) -> Sequence[Slot]:
    annotations: dict[str, Any] = {}
    for base in reversed(element.__mro__):
        annotations |= inspect.get_annotations(base)
    names, defaults = element.__struct_fields__, element.__struct_defaults__
    defaults = (msgspec.NODEFAULT,) * (len(names) - len(defaults)) + defaults
    return [
        Slot(name, getattr(source, "name", None) or name.replace("_", "-"), source, default)
        for name, default in zip(names, defaults, strict=True)
        for source in get_args(annotations[name])
        if isinstance(source, Attribute | Text | Children)
    ]


Vocabulary = Callable[[type], Mapping[str, type]]
"""The elements of a family, by folded name."""
E = TypeVar("E", bound=Element)


def within(element: Element, kind: type[E]) -> Iterator[E]:
    return (part for part in element.walk() if isinstance(part, kind))


def _name(text: str) -> str:
    if not text.strip() or not text.strip().isprintable():
        raise InvalidError(f"{text!r} is not a name", "write it on one line, and not empty")
    return text.strip()


def _names(text: str) -> tuple[str, ...]:
    spans = text.split("`")
    names = [
        name
        for index, span in enumerate(spans)
        for name in ([span] if index % 2 else span.replace(",", " ").split())
    ]
    if not names or len(spans) % 2 == 0:
        raise InvalidError(
            f"{text!r} is not a list of names", "part them by spaces; odd ones go in backticks"
        )
    if len(set(names)) < len(names):
        raise InvalidError(f"{text!r} has a name twice", "remove the repeat")
    return tuple(names)


def _span(text: str) -> float:
    if (seconds := parse_duration(text)) < 0.001:
        raise InvalidError(f"{text!r} is too short", "use 1ms or more")
    return seconds


def _url(text: str) -> str:
    if text.strip().startswith(("http://", "https://")):
        with suppress(ValueError):
            if (parts := urlsplit(text.strip())).hostname and parts.port != 0:
                return text.strip()
    raise InvalidError(f"{text!r} is not a URL", "write it like http://localhost:8000")


def _zone(text: str) -> str:
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(text).key
    except (KeyError, ValueError, OSError):
        places = (name for name in zoneinfo.available_timezones() if "/" in name)
        hint = suggest(text, places, "write it like Europe/Oslo")
        raise InvalidError(f"no time zone is named {text!r}", hint) from None


def _sql(text: str) -> str:
    if not text.strip():
        raise InvalidError("it is empty", "write a SELECT")
    return text.strip()


def count(least: int, most: int = 10**9) -> Form:
    def parse(text: str) -> int:
        digits = text.strip().removeprefix("-")
        if (
            not (digits.isascii() and digits.isdigit() and len(digits) < 20)
            or not least <= int(text) <= most
        ):
            raise InvalidError(
                f"{text!r} is not a fitting number", f"use a whole number from {least} to {most:,}"
            )
        return int(text)

    return Form("number", parse, least)


def choice(*options: str) -> Form:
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
