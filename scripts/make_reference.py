"""Print docs/reference.md from the declarations. `make generated` runs it."""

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
        "`make generated` writes this page from the declarations. Every activity and stage takes:",
        *_describe(Step, slots(Step)),
        "An activity also holds a `<compensation>`.",
        *(block for title, section in sections.items() for block in [f"## {title}", *section]),
    ]
    return "\n\n".join(blocks) + "\n"


def _describe(element: type[Element], declared: Sequence[Slot]) -> Iterator[str]:
    rows, held = [], []
    for slot in declared:
        if isinstance(slot.source, Children):
            family = slot.source.family
            name = family.xml_name() if issubclass(family, Element) else "value"
            held.append(FAMILY_NAMES.get(family, f"`<{name}>`"))
        else:
            name = "its text" if isinstance(slot.source, Text) else f"`{slot.name}`"
            need = (
                "required"
                if slot.required
                else "one of these"
                if slot.field in element.one_of
                else slot.default or ""
            )
            need = format_duration(need) if isinstance(need, float) else need
            rows.append(f"| {name} | {slot.source.form.name} | {need} | {slot.source.doc} |")
    if rows:
        yield "\n".join(
            ["| Attribute | Form | Default | Meaning |", "| --- | --- | --- | --- |", *rows]
        )
    if held:
        yield f"Holds {', '.join(held)}."


if __name__ == "__main__":
    print(reference(VOCABULARY), end="")
