"""Print docs/reference/elements.md from the declarations. `make generated` runs it."""

import inspect
from collections.abc import Iterator, Sequence

from headrace.language import VOCABULARY
from headrace_dscl.declare import Children, Element, Slot, Text, Vocabulary, slots
from headrace_dscl.durations import format_duration
from headrace_dscl.elements.activities import Activity
from headrace_dscl.elements.common import Step
from headrace_dscl.vocabulary import FAMILY_NAMES, every_element


def reference(members: Vocabulary) -> str:
    sections: dict[str, list[str]] = {
        "Outline and parts": [],
        **{name.title(): [] for name in FAMILY_NAMES.values()},
    }
    for element in every_element(members):
        title = next(
            (name.title() for family, name in FAMILY_NAMES.items() if issubclass(element, family)),
            "Outline and parts",
        )
        own = [
            slot
            for slot in slots(element)
            if not (issubclass(element, Step) and slot in slots(Activity))
        ]
        sections[title] += [
            f"### `<{element.xml_name()}>`",
            " ".join((inspect.getdoc(element) or "").split()),
        ]
        sections[title] += _describe(element, own)
    blocks = [
        "# Element reference",
        "This page lists every element and attribute of [the language](language.md). "
        "`make generated` writes it from the declarations in the code.",
        "Every activity and stage takes these attributes:",
        *_describe(Step, slots(Step)),
        "An activity can also contain a `<compensation>`.",
        *(block for title, section in sections.items() for block in [f"## {title}", *section]),
    ]
    return "\n\n".join(blocks) + "\n"


def _describe(element: type[Element], declared: Sequence[Slot]) -> Iterator[str]:
    """Yield the table of an element's attributes, and the list of its children."""
    rows, held = [], []
    for slot in declared:
        if isinstance(slot.source, Children):
            family = slot.source.family
            name = family.xml_name() if issubclass(family, Element) else "value"
            held.append(FAMILY_NAMES.get(family, f"`<{name}>`"))
        else:
            name = "its text" if isinstance(slot.source, Text) else f"`{slot.name}`"
            default = _default(element, slot)
            rows.append(f"| {name} | {slot.source.form.name} | {default} | {slot.source.doc} |")
    if rows:
        yield "\n".join(
            ["| Attribute | Form | Default | Meaning |", "| --- | --- | --- | --- |", *rows]
        )
    if held:
        yield f"It can contain {', '.join(held)}."


def _default(element: type[Element], slot: Slot) -> str:
    """Return the text of the Default column for an attribute."""
    if slot.required:
        return "required"
    if slot.field in element.one_of:
        return "one of these"
    if not slot.default:
        return ""
    if isinstance(slot.default, float):
        return format_duration(slot.default)
    return str(slot.default)


if __name__ == "__main__":
    print(reference(VOCABULARY), end="")
