"""Turns XML tags into elements, as their declarations direct (see `declare.py`).

The reader does not stop at a problem. It records the problem, puts a placeholder where the value
should be, and goes on, so that the author sees every problem at once.
"""

from typing import Any

from headrace_dscl.declare import Attribute, Children, Element, Form, Text, Vocabulary, slots
from headrace_dscl.errors import InvalidError, Problem, closest, suggest
from headrace_dscl.markup import Tag
from headrace_dscl.values import Value, read_value, show
from headrace_dscl.vocabulary import FAMILY_NAMES

_WHERE_FAMILIES_GO = {
    "activities": "outside a pipeline",
    "stages": "in a <pipeline>",
    "terms": "in an <exceptionHandler>",
}


class Reader:
    """Reads the tags of one document, and collects its problems."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.problems: list[Problem] = []

    def read[E: Element](self, tag: Tag, element: type[E]) -> E:
        """Build an element of the given class from a tag and its descendants."""
        before = len(self.problems)
        values = self._attributes(tag, element) | self._text(tag, element)
        readable = len(self.problems) == before
        result = element(line=tag.line, order=tag.order, **values, **self._children(tag, element))
        if readable:
            self.problems += [Problem(tag.line, p.message, p.hint) for p in result.problems()]
        return result

    def _report(self, tag: Tag, message: str, hint: str) -> None:
        self.problems.append(Problem(tag.line, message, hint))

    def _parse(self, tag: Tag, where: str, form: Form, text: str) -> Any:
        try:
            return form.parse(text)
        except InvalidError as error:
            self._report(tag, f"{where}: {error.message}", error.hint)
            return form.placeholder

    def _attributes(self, tag: Tag, element: type[Element]) -> dict[str, Any]:
        """Return the values of the fields that attributes fill."""
        declared = {
            slot.name.lower(): (slot, slot.source.form)
            for slot in slots(element)
            if isinstance(slot.source, Attribute)
        }
        names = [slot.name for slot, _ in declared.values()]
        values: dict[str, Any] = {}
        # An attribute that seems to be misspelt is not also reported as missing.
        misspelt: set[str | None] = set()
        for name, text in tag.attributes:
            if name.lower() not in declared:
                hint = suggest(name, names, f"it takes {', '.join(names) or 'none'}")
                self._report(tag, f"<{tag.name}> has no attribute {name!r}", hint)
                misspelt.add(closest(name, names))
                continue
            slot, form = declared[name.lower()]
            if slot.field in values:
                self._report(tag, f"<{tag.name}> has {slot.name} twice", "remove one")
            values[slot.field] = self._parse(tag, f"{name}={show(text)}", form, text)
        for slot, form in declared.values():
            if slot.required and slot.field not in values:
                values[slot.field] = form.placeholder
                if slot.name not in misspelt:
                    self._report(
                        tag, f"<{tag.name}> needs {slot.name}", f'add {slot.name}="{form.name}"'
                    )
        options = [slot for slot, _ in declared.values() if slot.field in element.one_of]
        given = sum(slot.field in values or slot.name in misspelt for slot in options)
        if options and given != 1:
            message = (
                f"<{tag.name}> needs exactly one of {', '.join(slot.name for slot in options)}"
            )
            self._report(tag, message, "keep one of them" if given else "add one of them")
        return values

    def _text(self, tag: Tag, element: type[Element]) -> dict[str, Any]:
        """Return the value of the field that the text fills, if the element has such a field."""
        for slot in slots(element):
            if isinstance(slot.source, Text):
                where = f"<{tag.name}> {show(tag.text.strip())}"
                return {slot.field: self._parse(tag, where, slot.source.form, tag.text)}
        if tag.text.strip():
            message = f"<{tag.name}> takes no text, but has {show(tag.text.strip(), 40)}"
            self._report(tag, message, "remove it, or make it a <!-- comment -->")
        return {}

    def _children(self, tag: Tag, element: type[Element]) -> dict[str, Any]:
        """Return the values of the fields that child elements fill."""
        declared = [(s, s.source) for s in slots(element) if isinstance(s.source, Children)]
        found: dict[str, list[Any]] = {slot.field: [] for slot, _ in declared}
        for child in tag.children:
            for slot, children in declared:
                if kind := self.vocabulary(children.family).get(child.name.lower()):
                    if children.one and found[slot.field]:
                        self._report(
                            child, f"<{tag.name}> has a second <{child.name}>", "merge the two"
                        )
                    found[slot.field].append(self._child(child, kind))
                    break
            else:
                self._unknown(tag, child, [children.family for _, children in declared])
        values = {}
        for slot, children in declared:
            if slot.required and not found[slot.field]:
                assert issubclass(children.family, Element)
                name = children.family.xml_name()
                self._report(tag, f"<{tag.name}> needs a <{name}>", f"add <{name}>…</{name}>")
                values[slot.field] = children.family() if children.one else ()
            elif found[slot.field]:
                values[slot.field] = (
                    found[slot.field][0] if children.one else tuple(found[slot.field])
                )
        return values

    def _child(self, tag: Tag, kind: type) -> Any:
        if issubclass(kind, Element):
            return self.read(tag, kind)
        try:
            return read_value(tag)
        except InvalidError as error:
            self._report(tag, error.message, error.hint)
            return Value("json", None)

    def _unknown(self, parent: Tag, child: Tag, families: list[type]) -> None:
        """Report a child that its parent cannot hold, and say where it belongs if that is known."""
        names = [
            kind.xml_name() if issubclass(kind, Element) else name
            for family in families
            for name, kind in self.vocabulary(family).items()
        ]
        hint = suggest(child.name, names, f"it takes {', '.join(names) or 'no elements'}")
        for family, plural in FAMILY_NAMES.items():
            if child.name.lower() in self.vocabulary(family):
                hint = f"it is one of the {plural}, which go {_WHERE_FAMILIES_GO[plural]}"
                break
        self._report(child, f"<{parent.name}> cannot hold <{child.name}>", hint)
