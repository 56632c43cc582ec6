"""What a handler means: one pure function from the terms that remain to the next action.

An action that succeeds ends the handler as handled, so the function is asked again only after a
failure or a delay. The remainder is plain data: it is stored with the run's position.
"""

from collections.abc import Iterable
from itertools import takewhile
from typing import Literal, assert_never

from msgspec import Struct
from msgspec.structs import replace

from headrace_broker.faults import Fault
from headrace_dscl.declare import within
from headrace_dscl.elements.handlers import (
    Alternative,
    AnyTerm,
    AssignTerm,
    CallTerm,
    Cancel,
    CheckpointTerm,
    Compensate,
    DeadLetter,
    Delay,
    Effect,
    Ending,
    FailTerm,
    Handler,
    Migrate,
    Notify,
    Proceed,
    Repeat,
    Retry,
    Rollback,
    RuleTerm,
    Skip,
    Suspend,
    Term,
    Terms,
    takes,
)
from headrace_engine.storage.keys import ActionTag

BACKOFF_MAX_S = 60.0
HOLD_FIRST_S, HOLD_MAX_S = 0.1, 5.0
ERROR_RETRIES, ERROR_BACKOFF_S = 3, 0.025
STRIKES = 3


class StageDefault(Term, kw_only=True, tag="default"):
    """The handler that every stage has, outside those written. It counts what has happened."""

    holds: int = 0
    strikes: int = 0
    errors: int = 0


Remainder = tuple[AnyTerm | StageDefault, ...]


class Circumstances(Struct, frozen=True):
    """What the stage default needs to know of the rows in hand."""

    lone: bool = False
    """They cannot be halved: there is one, or their call may have been applied."""
    isolating: bool = False
    """They are part of a batch that has had its retries."""
    others_succeed: bool = False
    is_applied: bool = False
    """Their call has succeeded, with a reply that cannot be used."""


class Again(Struct, frozen=True, tag=ActionTag.AGAIN):
    backoff_s: float = 0.0
    same_endpoint: bool = False
    holding: bool = False
    """The stage is waiting for its service, for as long as that takes."""


class Divert(Struct, frozen=True, tag=ActionTag.DIVERT):
    target: str


class Pause(Struct, frozen=True, tag=ActionTag.PAUSE):
    seconds: float


class Settle(Struct, frozen=True):
    """End as handled, with no result."""

    how: Literal["skip", "proceed", "dead-letter", "dead-letter-or-break", "split"]


class Perform(Struct, frozen=True, tag=ActionTag.PERFORM):
    """Do something on the way to the next term."""

    term: Effect


class Choose(Struct, frozen=True, tag=ActionTag.CHOOSE):
    """Put the terms of the last true rule before those that remain."""

    rules: tuple[RuleTerm, ...]


class End(Struct, frozen=True):
    term: Ending


Action = Again | Divert | Pause | Perform | Choose | Settle | End


def select(handlers: Iterable[Handler], kind: str, status: int | None = None) -> Remainder:
    """The terms of the first handler that takes that exception."""
    return next((h.terms for h in handlers if takes(h.on, kind, status)), ())


def advance(terms: Remainder, latest: Fault, now: Circumstances) -> tuple[Action | None, Remainder]:
    """The next action and what remains after it. No action: the handler has ended unhandled."""
    while terms:
        term, terms = terms[0], terms[1:]
        match term:
            case Retry(times=times, backoff=backoff):
                if times:
                    rest = replace(
                        term, times=times - 1, backoff=min(backoff * 2, max(backoff, BACKOFF_MAX_S))
                    )
                    return Again(backoff, term.endpoint == "same"), (rest, *terms)
            case Alternative(target=target):
                return Divert(target), terms
            case Delay(seconds=seconds):
                return Pause(seconds), terms
            case Notify() | CallTerm() | AssignTerm() | CheckpointTerm() | Migrate() | Compensate():
                return Perform(term), terms
            case Suspend() | Cancel() | FailTerm() | Rollback():
                return End(term), ()
            case RuleTerm():
                rules = siblings((term, *terms))
                return Choose(rules), terms[len(rules) - 1 :]
            case Proceed():
                if latest.waiver or latest.kind == "external":
                    return Settle("proceed"), ()
            case Terms(terms=inner):
                terms = (*inner, *terms)
            case Repeat(n=n, terms=inner):
                # Turns that do nothing are left out: there might be no end of them.
                if n != 0 and advance(inner, latest, now)[0]:
                    terms = (*inner, replace(term, n=n and n - 1), *terms)
            case Skip():
                return Settle("skip"), ()
            case DeadLetter():
                return Settle("dead-letter"), ()
            case StageDefault():
                return _stage_default(term, latest, now)
            case _:
                assert_never(term)
    return None, ()


def words(action: Action | None) -> str:
    match action:
        case Again():
            return "hold, and try again" if action.holding else "retry"
        case Divert(target=target):
            return f"alternative {target}"
        case Pause():
            return "delay"
        case Perform(term=term) | End(term=term):
            return term.xml_name()
        case Choose():
            return "rules"
        case Settle(how=how):
            return how.removesuffix("-or-break")
    return "give up"


def siblings(terms: Remainder) -> tuple[RuleTerm, ...]:
    """The rules at the start."""
    return tuple(takewhile(lambda term: isinstance(term, RuleTerm), terms))  # type: ignore[arg-type]


def _stage_default(
    term: StageDefault, latest: Fault, now: Circumstances
) -> tuple[Action | None, Remainder]:
    match latest.kind:
        case "unavailable" if not latest.service and not latest.endpoint:
            return None, ()  # An instance has died with its endpoint, and will not be back.
        case "unavailable" | "timeout":
            strikes = term.strikes + (latest.unanswered and (now.others_succeed or not now.lone))
            if strikes >= STRIKES:
                return Settle("dead-letter-or-break" if now.lone else "split"), ()
            backoff_s = min(HOLD_FIRST_S * 2 ** min(term.holds, 20), HOLD_MAX_S)
            return Again(backoff_s, holding=True), (
                replace(term, holds=term.holds + 1, strikes=strikes),
            )
        case "error" if term.errors < ERROR_RETRIES and not now.is_applied:
            backoff_s = 0.0 if now.isolating else ERROR_BACKOFF_S * 2**term.errors
            return Again(backoff_s), (replace(term, errors=term.errors + 1),)
        case "denied":
            return None, ()
    return Settle("dead-letter-or-break"), ()


def has_alternative(terms: Remainder) -> bool:
    return any(
        any(within(term, Alternative))
        for term in terms
        if not (isinstance(term, Repeat) and term.n == 0)
    )
