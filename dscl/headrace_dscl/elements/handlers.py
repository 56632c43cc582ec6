"""Exception handlers, and the terms that they are composed of. The engine gives terms their meaning."""

from typing import Annotated

from headrace_dscl.declare import (
    CONTROL,
    DURATION,
    NAME,
    NAMES,
    STRING,
    WORKFLOW,
    WRITES,
    Attribute,
    Children,
    Element,
    Form,
    Text,
    choice,
    count,
)
from headrace_dscl.durations import parse_duration
from headrace_dscl.elements.parameters import Parameters, Results
from headrace_dscl.errors import InvalidError, suggest
from headrace_dscl.expressions import Expression

KINDS = ("unavailable", "timeout", "denied", "rejected", "error", "constraint", "external")


def _exceptions(text: str) -> tuple[str, ...]:
    names: tuple[str, ...] = NAMES.parse(text.lower())
    for name in names:
        is_status = len(name) == 3 and name.isdigit() and "300" <= name < "600"
        if name not in KINDS and not is_status:
            hint = suggest(name, KINDS, f"use a status code or one of {', '.join(KINDS)}")
            raise InvalidError(f"no exception is named {name!r}", hint)
    return names


def _delay(text: str) -> float:
    return parse_duration(text.strip() + "ms" if text.strip()[-1:].isdigit() else text)


def _times(text: str) -> int | None:
    return None if text.strip().lower() == "forever" else count(0).parse(text)


Channels = Annotated[
    tuple[str, ...], Attribute(NAMES, "Channels, of this document or of the operator.")
]


class Term(Element, kw_only=True):
    """The base class of a handler's actions.

    A term either handles the exception or does not. Terms in a row run until one of them handles
    it.
    """


class Retry(Term, kw_only=True, tag="retry"):
    """Tries the activity again, with its own handlers off. Handles the exception if an attempt succeeds."""

    times: Annotated[int, Text(count(0), "How many more attempts.")]
    backoff: Annotated[
        float,
        Attribute(
            DURATION, "The wait before the first retry. It doubles, with jitter, up to a minute."
        ),
    ] = 0.0
    endpoint: Annotated[
        str,
        Attribute(
            choice("other", "same"),
            "Whether to prefer an endpoint that has not failed this call, or the endpoint that has.",
        ),
    ] = "other"


class Alternative(Term, kw_only=True, tag="alternative"):
    """Gives the same inputs to another workflow or service. Handles the exception if that succeeds."""

    target: Annotated[
        str, Text(NAME, "A workflow of this document, or else a logical service or the URL of one.")
    ]


class Delay(Term, kw_only=True, tag="delay"):
    """Waits. Never handles the exception."""

    seconds: Annotated[float, Text(Form("duration", _delay, 0.0), "A bare number is milliseconds.")]


class Terms(Term, kw_only=True, tag="sequence"):
    """Runs its terms in order, until one handles the exception."""

    terms: Annotated[tuple[AnyTerm, ...], Children(Term)] = ()


class Repeat(Term, kw_only=True, tag="repeat"):
    """Runs its terms repeatedly, until one handles the exception."""

    n: Annotated[
        int | None, Attribute(Form("number or forever", _times, 0), "How many times at most.")
    ]
    terms: Annotated[tuple[AnyTerm, ...], Children(Term)] = ()


class Skip(Term, kw_only=True, tag="skip"):
    """Goes on without the activity. In a stage, passes the rows that fail on unchanged."""


class DeadLetter(Term, kw_only=True, tag="deadLetter"):
    """In a stage: sets the rows that fail aside, and the rest go on."""


class Notify(Term, kw_only=True, tag="notify"):
    """Sends a notice of the exception. Never handles the exception."""

    to: Channels
    severity: Annotated[str, Attribute(NAME, "Any word.")] = "warning"
    message: Annotated[
        str,
        Attribute(
            STRING,
            "`{variable}` and `{error.message}` stand for their values. The exception, if left out.",
        ),
    ] = ""


class Proceed(Term, kw_only=True, tag="proceed"):
    """Goes on with the activity, waiving the constraint or the external exception this once."""


class CallTerm(Term, kw_only=True, tag="call"):
    """Runs a workflow. Never handles the exception."""

    workflow: Annotated[str, Attribute(WORKFLOW, "A workflow of this document.")]
    parameters: Parameters = ()
    results: Results = ()


class AssignTerm(Term, kw_only=True, tag="assign"):
    """Sets a variable. Never handles the exception."""

    variable: Annotated[str, Attribute(WRITES, "The variable.")]
    value: Annotated[Expression, Text(CONTROL, "Its new value.")]


class CheckpointTerm(Term, kw_only=True, tag="checkpoint"):
    """Saves the run's position and variables for a rollback. Never handles the exception."""

    name: Annotated[str, Attribute(NAME, "Its name.")] = "checkpoint"


class Migrate(Term, kw_only=True, tag="migrate"):
    """Rules out the endpoint that was chosen, for the rest of this activity. Never handles the exception."""


class Compensate(Term, kw_only=True, tag="compensate"):
    """Runs the compensation of each finished activity inside this one, last first. Never handles the exception."""


_Scope = Annotated[str, Attribute(choice("run", "all"), "With all, every run of the document.")]


class Suspend(Term, kw_only=True, tag="suspend"):
    """Stops the run. Resuming it tries the activity again."""

    scope: _Scope = "run"


class Cancel(Term, kw_only=True, tag="cancel"):
    """Cancels the run."""

    scope: _Scope = "run"


class FailTerm(Term, kw_only=True, tag="fail"):
    """Gives up, so that the exception goes to the enclosing activity."""

    message: Annotated[str, Attribute(STRING, "Goes before the exception's own.")] = ""


class Rollback(Term, kw_only=True, tag="rollback"):
    """Restores a checkpoint, and stops the run."""

    to: Annotated[str, Attribute(NAME, "The checkpoint.")] = "checkpoint"


class RuleTerm(Term, kw_only=True, tag="rule"):
    """A ripple-down rule. The first true sibling is taken, and a rule inside it is an exception to
    it. The terms of the innermost true rule run.
    """

    test: Annotated[Expression, Attribute(CONTROL, "The condition.")]
    terms: Annotated[tuple[AnyTerm, ...], Children(Term)] = ()

    @property
    def rules(self) -> tuple[RuleTerm, ...]:
        return tuple(term for term in self.terms if isinstance(term, RuleTerm))


Effect = Notify | CallTerm | AssignTerm | CheckpointTerm | Migrate | Compensate
Ending = Suspend | Cancel | FailTerm | Rollback
AnyTerm = (
    Retry
    | Alternative
    | Delay
    | Terms
    | Repeat
    | Skip
    | Proceed
    | DeadLetter
    | Effect
    | Ending
    | RuleTerm
)
Kinds = Annotated[
    tuple[str, ...],
    Attribute(
        Form("kinds", _exceptions, ()), "Kinds of exception and status codes. All, if left out."
    ),
]


def takes(kinds: tuple[str, ...], kind: str, status: int | None) -> bool:
    """Whether an `on` attribute matches an exception. An empty one matches every exception."""
    return not kinds or kind in kinds or str(status) in kinds


class Handler(Element, kw_only=True, tag="exceptionHandler"):
    """What to do when the enclosing activity fails. The first handler that matches is used."""

    on: Kinds = ()
    terms: Annotated[tuple[AnyTerm, ...], Children(Term)] = ()
