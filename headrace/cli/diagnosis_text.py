"""Formatting the result of a root-cause analysis for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from headrace_dscl.values import show

_ALTERNATIVES_MAX = 4
_EFFECTS_MAX = 6


def lines(response: Mapping[str, Any]) -> Iterator[str]:
    """Yield the likeliest diagnosis in full, and the next few in brief."""
    likeliest, *alternatives = response["diagnoses"]
    causes = likeliest["causes"]
    for number, cause in enumerate(causes, 1):
        if len(causes) > 1:
            title = f"Cause {number} of {len(causes)}"
        elif alternatives:
            title = "Likeliest cause"
        else:
            title = "Cause"
        yield f"{title}: {cause['explanation']}"
        yield from _details(cause)
    for alternative in alternatives[:_ALTERNATIVES_MAX]:
        explanations = [
            cause["explanation"] for cause in alternative["causes"] if cause not in causes
        ]
        yield "Or else: " + " And: ".join(explanations)
    if len(alternatives) > _ALTERNATIVES_MAX or response["more"]:
        yield "There are more."
    if response["look_at"]:
        yield f"To tell them apart: {response['look_at']}"


def _details(cause: Mapping[str, Any]) -> Iterator[str]:
    """Yield a cause's evidence, its effects and what to try."""
    for name, value in cause["evidence"].items():
        if name == "diff":
            yield from (f"    {line}" for line in value)
        elif name != "error" or value not in cause["explanation"]:
            text = value if isinstance(value, str) else show(value, 200)
            yield f"  {name.replace('_', ' ')}: {text}"
    effects = cause["brought_down"][:_EFFECTS_MAX]
    if len(cause["brought_down"]) > _EFFECTS_MAX:
        effects = [*effects, "…"]
    yield "  brought down: " + "; ".join(effects)
    yield f"  try: {cause['suggestion']}"
