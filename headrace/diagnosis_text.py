"""A diagnosis in words."""

from collections.abc import Iterator, Mapping
from typing import Any

from headrace_dscl.values import show

_OTHERS_MAX, _DOWN_MAX = 4, 6


def lines(answer: Mapping[str, Any]) -> Iterator[str]:
    """The first diagnosis in full, and the next few in brief."""
    first, *others = answer["diagnoses"]
    for number, cause in enumerate(causes := first["causes"], 1):
        title = (
            f"Cause {number} of {len(causes)}"
            if causes[1:]
            else "Likeliest cause"
            if others
            else "Cause"
        )
        yield f"{title}: {cause['explanation']}"
        for name, value in cause["evidence"].items():
            if name == "diff":
                yield from (f"    {line}" for line in value)
            elif name != "error" or value not in cause["explanation"]:
                yield f"  {name.replace('_', ' ')}: {value if isinstance(value, str) else show(value, 200)}"
        down = cause["brought_down"]
        yield "  brought down: " + "; ".join(down[:_DOWN_MAX]) + "; …" * (len(down) > _DOWN_MAX)
        yield f"  try: {cause['suggestion']}"
    for other in others[:_OTHERS_MAX]:
        yield "Or else: " + " And: ".join(
            c["explanation"] for c in other["causes"] if c not in causes
        )
    if len(others) > _OTHERS_MAX or answer["more"]:
        yield "There are more."
    if answer["look_at"]:
        yield f"To tell them apart: {answer['look_at']}"
