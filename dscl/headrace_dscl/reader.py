"""Tags to elements, by their declarations. Reading goes on past a problem, to find them all."""

from typing import Any, TypeVar

from headrace_dscl.declare import Attribute, Children, Element, Form, Text, Vocabulary, slots
from headrace_dscl.errors import InvalidError, Problem, suggest
from headrace_dscl.markup import Tag
from headrace_dscl.values import Value, read_value, show
from headrace_dscl.vocabulary import FAMILY_NAMES

E = TypeVar("E", bound=Element)


class Reader:
    def __init__(self, members: Vocabulary) -> None:
        self.members = members
        self.problems: list[Problem] = []

    def read(self, tag: Tag, element: type[E]) -> E:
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
            return form.stand_in

    def _attributes(self, tag: Tag, element: type[Element]) -> dict[str, Any]:
        declared = {
            slot.name.lower(): (slot, slot.source.form)
            for slot in slots(element)
            if isinstance(slot.source, Attribute)
        }
        names, values, misspelt = [slot.name for slot, _ in declared.values()], {}, ""
        for name, text in tag.attributes:
            if name.lower() not in declared:
                hint = suggest(name, names, f"it takes {', '.join(names) or 'none'}")
                self._report(tag, f"<{tag.name}> has no attribute {name!r}", hint)
                misspelt += hint if hint.endswith("?") else ""
                continue
            slot, form = declared[name.lower()]
            if slot.field in values:
                self._report(tag, f"<{tag.name}> has {slot.name} twice", "remove one")
            values[slot.field] = self._parse(tag, f"{name}={show(text)}", form, text)
        for slot, form in declared.values():
            if slot.required and slot.field not in values:
                values[slot.field] = form.stand_in
                if repr(slot.name) not in misspelt:
                    self._report(
                        tag, f"<{tag.name}> needs {slot.name}", f'add {slot.name}="{form.name}"'
                    )
        options = [slot for slot, _ in declared.values() if slot.field in element.one_of]
        given = sum(slot.field in values or repr(slot.name) in misspelt for slot in options)
        if options and given != 1:
            message = (
                f"<{tag.name}> needs exactly one of {', '.join(slot.name for slot in options)}"
            )
            self._report(tag, message, "keep one of them" if given else "add one of them")
        return values

    def _text(self, tag: Tag, element: type[Element]) -> dict[str, Any]:
        for slot in slots(element):
            if isinstance(slot.source, Text):
                where = f"<{tag.name}> {show(tag.text.strip())}"
                return {slot.field: self._parse(tag, where, slot.source.form, tag.text)}
        if tag.text.strip():
            message = f"<{tag.name}> takes no text, but has {show(tag.text.strip(), 40)}"
            self._report(tag, message, "remove it, or make it a <!-- comment -->")
        return {}

    def _children(self, tag: Tag, element: type[Element]) -> dict[str, Any]:
        declared = [(s, s.source) for s in slots(element) if isinstance(s.source, Children)]
        found: dict[str, list[Any]] = {slot.field: [] for slot, _ in declared}
        for child in tag.children:
            for slot, children in declared:
                if kind := self.members(children.family).get(child.name.lower()):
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
        names = [
            kind.xml_name() if issubclass(kind, Element) else name
            for family in families
            for name, kind in self.members(family).items()
        ]
        hint = suggest(child.name, names, f"it takes {', '.join(names) or 'no elements'}")
        homes = {
            "activities": "outside a pipeline",
            "stages": "in a <pipeline>",
            "terms": "in an <exceptionHandler>",
        }
        for family, plural in FAMILY_NAMES.items():
            if child.name.lower() in self.members(family):
                hint = f"it is one of the {plural}, which go {homes[plural]}"
                break
        self._report(child, f"<{parent.name}> cannot hold <{child.name}>", hint)
