"""The result of a root-cause analysis, as the API returns it. This module is quick to import."""

from typing import Annotated, Any, TypedDict

from msgspec import Meta


class Cause(TypedDict):
    """One fault, with the evidence for it and the failures that it explains."""

    type: str
    explanation: str
    suggestion: str
    kind: str | None
    run: str | None
    activity: str | None
    service: str | None
    evidence: dict[str, Any]
    brought_down: list[str]


class Diagnosis(TypedDict):
    """A set of causes that together explain every observed failure."""

    causes: list[Cause]


class Diagnoses(TypedDict):
    """The possible diagnoses, likeliest first. `more` is true if there may be others."""

    diagnoses: list[Diagnosis]
    more: bool
    look_at: Annotated[str | None, Meta(description="What would tell them apart.")]
