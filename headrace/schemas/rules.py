"""The responses about a run's rules, and the case that it put to them."""

from typing import Any, NotRequired, TypedDict

from headrace.schemas.common import Time


class Cornerstone(TypedDict):
    """The case that a rule was added for, or the first case that the rule decided."""

    run: str
    case: dict[str, Any]


class Difference(TypedDict):
    """A variable whose value differs between a case and a cornerstone."""

    name: str
    case: Any
    cornerstone: Any


class LearnedRule(TypedDict):
    """A rule that was added to a document after the document was written."""

    id: str
    activity: str
    xml: str


class RuleCase(TypedDict):
    """The variables that a run has put to its rules, and the tests that were true for them."""

    run: str
    activity: str
    time: Time
    case: dict[str, Any]
    conclusion: list[str]
    compared_with: list[str]
    cornerstone: Cornerstone | None
    differences: list[Difference]
    added: list[LearnedRule]


class AddedRule(TypedDict):
    """The rule that was added, and the run whose case it was added for.

    `note` says why a failed run has not been resumed.
    """

    id: str
    run: str
    xml: str
    note: NotRequired[str]
