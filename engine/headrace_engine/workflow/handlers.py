"""The meaning of an exception handler: a pure function from its terms to its next action.

A handler is a list of terms, such as `<retry>`, `<alternative>` and `<skip>`. `advance` takes the
terms that remain and the latest fault. It returns one action, and the terms that remain after it.
`attempts.guard` carries the action out. A retry or a fallback that succeeds ends the handler, so
`advance` is asked again only after a failure, a delay or an effect.

Actions and remaining terms are plain data. They are stored with the run's position, so a handler
goes on after a crash with the retries that it had left.
"""

from collections.abc import Iterable
from typing import Literal, assert_never

from msgspec import Struct, field
from msgspec.structs import replace

from headrace_broker.backoff import Backoff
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

_BACKOFF_MAX_S = 60.0
"""The backoff of a `<retry>` doubles up to this, or stays as it is if it began higher."""
_HOLD_BACKOFF = Backoff(0.1, 5.0)
_ERROR_BACKOFF = Backoff(0.025, _BACKOFF_MAX_S)
ERROR_RETRIES = 3
UNANSWERED_MAX = 3
"""After this many unanswered calls, a stage suspects the rows, and no longer the service."""


class StageDefault(Term, kw_only=True, tag="default"):
    """The handler that every stage has around its own. Its fields count the failures so far."""

    holds: int = 0
    """How often the stage has waited for its service to come back."""
    unanswered: int = field(default=0, name="strikes")
    """How many calls with these rows have gone unanswered in a way that the rows may explain."""
    errors: int = 0


RemainingTerms = tuple[AnyTerm | StageDefault, ...]


class Circumstances(Struct, frozen=True):
    """What a stage's default handler needs to know about the rows whose call has failed."""

    lone: bool = False
    """The rows cannot be split: there is only one, or their call may have been applied."""
    isolating: bool = False
    """The rows are part of a batch that has had its retries."""
    others_succeed: bool = False
    """The service answers other calls, so these rows may be the cause."""
    is_applied: bool = False
    """Their call has succeeded, with a reply that cannot be used."""


class RetryAction(Struct, frozen=True, tag=ActionTag.RETRY):
    """Attempt the activity again, after a backoff."""

    backoff_s: float = 0.0
    same_endpoint: bool = False
    awaits_service: bool = field(default=False, name="holding")
    """The stage is waiting for its service, for as long as that takes."""


class FallbackAction(Struct, frozen=True, tag=ActionTag.FALLBACK):
    """Fall back to another service, URL or workflow."""

    target: str


class DelayAction(Struct, frozen=True, tag=ActionTag.PAUSE):
    """Wait before the next term."""

    seconds: float


class HandledAction(Struct, frozen=True):
    """End the handler with the fault handled, but with no result."""

    how: Literal["skip", "proceed", "dead-letter", "dead-letter-or-break", "split"]


class EffectAction(Struct, frozen=True, tag=ActionTag.PERFORM):
    """Carry out an effect, such as `<notify>` or `<compensate>`, and go on to the next term."""

    term: Effect


class RulesAction(Struct, frozen=True, tag=ActionTag.CHOOSE):
    """Evaluate rules, and put the terms of their conclusion before the remaining terms."""

    rules: tuple[RuleTerm, ...]


class EndAction(Struct, frozen=True):
    """End the handler by failing, or by suspending, cancelling or rolling back the run."""

    term: Ending


Action = (
    RetryAction
    | FallbackAction
    | DelayAction
    | EffectAction
    | RulesAction
    | HandledAction
    | EndAction
)


def select(handlers: Iterable[Handler], kind: str, status: int | None = None) -> RemainingTerms:
    """Return the terms of the first handler that takes this exception, or no terms."""
    return next((h.terms for h in handlers if takes(h.on, kind, status)), ())


def advance(
    terms: RemainingTerms, latest: Fault, batch: Circumstances
) -> tuple[Action | None, RemainingTerms]:
    """Return the next action and the terms that remain after it.

    The action is None if the handler has ended without handling the fault.
    """
    while terms:
        term = terms[0]
        terms = terms[1:]
        match term:
            case Retry(times=times, backoff=backoff):
                if times:
                    policy = Backoff(backoff, max(backoff, _BACKOFF_MAX_S))
                    rest = replace(term, times=times - 1, backoff=policy.next_s(backoff))
                    return RetryAction(backoff, term.endpoint == "same"), (rest, *terms)
            case Alternative(target=target):
                return FallbackAction(target), terms
            case Delay(seconds=seconds):
                return DelayAction(seconds), terms
            case Notify() | CallTerm() | AssignTerm() | CheckpointTerm() | Migrate() | Compensate():
                return EffectAction(term), terms
            case Suspend() | Cancel() | FailTerm() | Rollback():
                return EndAction(term), ()
            case RuleTerm():
                rules = leading_rules((term, *terms))
                return RulesAction(rules), terms[len(rules) - 1 :]
            case Proceed():
                if latest.waiver or latest.kind == "external":
                    return HandledAction("proceed"), ()
            case Terms(terms=inner):
                terms = (*inner, *terms)
            case Repeat(n=n, terms=inner):
                # A body that yields no action is left out, as it could repeat for ever.
                if n != 0 and advance(inner, latest, batch)[0]:
                    left = None if n is None else n - 1
                    terms = (*inner, replace(term, n=left), *terms)
            case Skip():
                return HandledAction("skip"), ()
            case DeadLetter():
                return HandledAction("dead-letter"), ()
            case StageDefault():
                return _stage_default(term, latest, batch)
            case _:
                assert_never(term)
    return None, ()


def describe(action: Action | None) -> str:
    """Describe an action for the run's history."""
    match action:
        case RetryAction():
            return "hold, and try again" if action.awaits_service else "retry"
        case FallbackAction(target=target):
            return f"alternative {target}"
        case DelayAction():
            return "delay"
        case EffectAction(term=term) | EndAction(term=term):
            return term.xml_name()
        case RulesAction():
            return "rules"
        case HandledAction(how=how):
            return how.removesuffix("-or-break")
    return "give up"


def leading_rules(terms: RemainingTerms) -> tuple[RuleTerm, ...]:
    """Return the rules with which these terms begin. Together they form one tree."""
    rules = []
    for term in terms:
        if not isinstance(term, RuleTerm):
            break
        rules.append(term)
    return tuple(rules)


def _stage_default(
    term: StageDefault, latest: Fault, batch: Circumstances
) -> tuple[Action | None, RemainingTerms]:
    """Wait out an outage, retry an error a few times, and dead-letter the rest."""
    match latest.kind:
        case "unavailable" if not latest.service and not latest.endpoint:
            return None, ()  # An instance has died with its endpoint, and will not be back.
        case "unavailable" | "timeout":
            unanswered = term.unanswered
            if latest.unanswered and (batch.others_succeed or not batch.lone):
                unanswered += 1
            if unanswered >= UNANSWERED_MAX:
                return HandledAction("dead-letter-or-break" if batch.lone else "split"), ()
            rest = replace(term, holds=term.holds + 1, unanswered=unanswered)
            return RetryAction(_HOLD_BACKOFF.delay_s(term.holds), awaits_service=True), (rest,)
        case "error" if term.errors < ERROR_RETRIES and not batch.is_applied:
            backoff_s = 0.0 if batch.isolating else _ERROR_BACKOFF.delay_s(term.errors)
            return RetryAction(backoff_s), (replace(term, errors=term.errors + 1),)
        case "denied":
            return None, ()
    return HandledAction("dead-letter-or-break"), ()


def has_alternative(terms: RemainingTerms) -> bool:
    """Return whether these terms may fall back, so that a call need not wait for an endpoint."""
    return any(
        any(within(term, Alternative))
        for term in terms
        if not (isinstance(term, Repeat) and term.n == 0)
    )
