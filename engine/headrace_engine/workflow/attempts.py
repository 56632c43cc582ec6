"""The one attempt loop, for activities and stages alike.

`guard` attempts its subject. After a failure it asks `handlers.advance` for the next action, stores
that action in the run's state tree as a `HandlerProgress`, and only then carries it out. So after a
crash the loop starts from the stored action: a backoff keeps its deadline, and no retry is added.

The loop ends in one of three ways. An attempt or a fallback succeeds, and its result is returned. A
term such as `<skip>` handles the fault, and a `Handled` is returned. Or the handler runs out of
terms or ends the run, and an exception is raised.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace

from headrace_broker.backoff import jittered
from headrace_broker.faults import FailedError, Fault
from headrace_dscl.elements.handlers import Effect, Handler, RuleTerm
from headrace_engine.workflow import effects, handlers
from headrace_engine.workflow.context import Attempt, Context
from headrace_engine.workflow.handlers import (
    Circumstances,
    DelayAction,
    EffectAction,
    EndAction,
    FallbackAction,
    HandledAction,
    RemainingTerms,
    RetryAction,
    RulesAction,
)

_JITTER = (0.75, 1.25)


class Subject(Protocol):
    """What a handler guards: an activity, or a stage's work on some rows."""

    id: str

    async def attempt(self, attempt: Attempt) -> Any:
        """Do the work once, and return its result or raise `FailedError`."""

    async def alternative(self, target: str, attempt: Attempt) -> Any:
        """Have another service, URL or workflow do the work."""

    async def perform(self, term: Effect, fault: Fault) -> None:
        """Carry out an effect of the handler, such as `<notify>`."""

    def prepare_retry(self, action: RetryAction) -> None:
        """Discard the state that the last attempt has left."""

    def circumstances(self) -> Circumstances:
        """Return what a stage's default handler needs to know about the rows."""


class HandlerProgress(Struct):
    """The stored state of a handler that is under way."""

    action: RetryAction | FallbackAction | DelayAction | EffectAction | RulesAction
    """The action that is due next, or is being carried out."""
    remainder: RemainingTerms
    not_before: float
    """When the backoff or the delay before the action ends."""
    cause: Fault
    """The first fault. Its `later` is the latest fault that says anything new."""
    attempt: int
    failed_at: tuple[str, ...]
    """The endpoints at which attempts have failed, the latest last."""


class Handled(Struct, frozen=True):
    """A handler has dealt with the fault, and there is no result."""

    how: str
    fault: Fault


class _Unresolved(NamedTuple):
    """A fault that is still unhandled, with what the handler needs to choose its next action."""

    terms: RemainingTerms
    cause: Fault
    attempt: int
    failed_at: tuple[str, ...]


async def guard(
    subject: Subject,
    declared: Sequence[Handler] | RemainingTerms,
    context: Context,
    key: str,
    outer: Attempt,
) -> Any:
    """Attempt the subject, and follow its handler on a failure. Return the result or a `Handled`.

    `declared` holds either handlers to choose from, or the terms of the only handler. The handler's
    progress is stored under `key`. `outer` is the attempt of an enclosing `guard`, or `FIRST`.
    """
    tree = context.tree
    progress = tree.get(key, HandlerProgress)
    while True:
        try:
            if progress is None:
                if outer.waits_for_endpoint and not handlers.has_alternative(
                    _terms(declared, "unavailable")
                ):
                    return await subject.attempt(outer)
                return await subject.attempt(replace(outer, waits_for_endpoint=False))
            result = await _carry_out(subject, progress, context, outer)
            if isinstance(progress.action, RetryAction | FallbackAction):
                tree.drop(key)
                return result
            terms = (*(result or ()), *progress.remainder)
            unresolved = _Unresolved(terms, progress.cause, progress.attempt, progress.failed_at)
        except FailedError as error:
            fault = error.fault
            if progress and isinstance(progress.action, EffectAction | RulesAction):
                # Later terms may count on this one. So the handler ends here, and its progress
                # stays stored, for a resume to go on from.
                cause = replace(progress.cause, later=fault.later or fault, above=fault.above)
                raise FailedError(cause) from None
            if fault.above:
                raise
            unresolved = (
                _after_later_failure(fault, progress)
                if progress
                else _after_first_failure(fault, declared, outer)
            )

        cause = unresolved.cause
        latest = cause.later or cause
        action, remainder = handlers.advance(unresolved.terms, latest, subject.circumstances())
        if action or progress:
            step = handlers.describe(action)
            context.run.history.note_handler_step(subject.id, context.iteration, step)
        if action is None or isinstance(action, HandledAction | EndAction):
            tree.drop(key)
            return _end_handler(action, cause, context)
        progress = _schedule(action, remainder, unresolved, subject, context)
        tree.set(key, progress)


def _after_first_failure(
    fault: Fault, declared: Sequence[Handler] | RemainingTerms, outer: Attempt
) -> _Unresolved:
    """Select the handler, by the first fault."""
    latest = fault.later or fault
    return _Unresolved(
        _terms(declared, fault.kind, fault.status),
        fault,
        max(latest.attempt, outer.number),
        _with_endpoint(outer.avoid, latest.endpoint),
    )


def _after_later_failure(fault: Fault, progress: HandlerProgress) -> _Unresolved:
    """Add the failure of a retry or a fallback to the first fault."""
    latest = fault.later or fault
    alternative_is_absent = (
        isinstance(progress.action, FallbackAction)
        and latest.kind == "unavailable"
        and not (latest.endpoint or latest.unanswered)
    )
    if alternative_is_absent:
        # That says nothing about the rows or the first service, so it is only a hint.
        cause = replace(progress.cause, hint=f"as for the alternative, {latest.message}")
    else:
        cause = replace(progress.cause, later=replace(latest, also=()))
    return _Unresolved(
        progress.remainder,
        cause,
        max(latest.attempt, progress.attempt),
        _with_endpoint(progress.failed_at, latest.endpoint),
    )


def _with_endpoint(failed_at: tuple[str, ...], endpoint: str | None) -> tuple[str, ...]:
    """Return the failed endpoints with this one moved or added to the end."""
    if not endpoint:
        return failed_at
    return (*(other for other in failed_at if other != endpoint), endpoint)


def _end_handler(
    action: HandledAction | EndAction | None, cause: Fault, context: Context
) -> Handled:
    """Return how the fault was handled, or raise if it was not."""
    if action is None:
        raise FailedError(cause)
    if isinstance(action, EndAction):
        effects.end(action.term, cause, context)
    return Handled(action.how, cause)


def _schedule(
    action: RetryAction | FallbackAction | DelayAction | EffectAction | RulesAction,
    remainder: RemainingTerms,
    unresolved: _Unresolved,
    subject: Subject,
    context: Context,
) -> HandlerProgress:
    """Count an action and fix when it is due. Return the progress to store."""
    history = context.run.history
    number = unresolved.attempt
    wait_s = 0.0
    match action:
        case RetryAction():
            subject.prepare_retry(action)
            wait_s = jittered(action.backoff_s, _JITTER)
            history.count(subject.id).retries += 1
            number += 1
        case FallbackAction():
            history.count(subject.id).alternatives += 1
            number += 1
        case DelayAction():
            wait_s = action.seconds
    due = context.run.engine.now() + wait_s
    return HandlerProgress(action, remainder, due, unresolved.cause, number, unresolved.failed_at)


def _terms(
    declared: Sequence[Handler] | RemainingTerms, kind: str, status: int | None = None
) -> RemainingTerms:
    """Return the terms that apply to an exception of this kind."""
    if terms := tuple(term for term in declared if not isinstance(term, Handler)):
        return terms
    return handlers.select((each for each in declared if isinstance(each, Handler)), kind, status)


async def _carry_out(
    subject: Subject, progress: HandlerProgress, context: Context, outer: Attempt
) -> Any:
    """Wait until the stored action is due, and carry it out.

    Return the result of a retry or a fallback, the terms that rules have chosen, or else None.
    """
    action = progress.action
    latest = progress.cause.later or progress.cause
    shown_as: AbstractContextManager[None] = nullcontext()
    if isinstance(action, RetryAction) and action.awaits_service:
        shown_as = context.waiting("service", latest.service or subject.id, latest.message)
    with shown_as:
        await context.sleep_until(progress.not_before, subject.id)
        await context.scope.flow.pause()  # Attempts that fail at once must not starve all else.
        context.scope.check()
        match action:
            case RetryAction():
                return await subject.attempt(_next_attempt(progress, outer))
            case FallbackAction():
                return await subject.alternative(action.target, _next_attempt(progress, outer))
            case EffectAction():
                await subject.perform(action.term, latest)
            case RulesAction():
                return await _chosen_terms(action.rules, subject.id, latest, context)
    return None


def _next_attempt(progress: HandlerProgress, outer: Attempt) -> Attempt:
    action = progress.action
    prefer = None
    if isinstance(action, RetryAction) and action.same_endpoint and progress.failed_at:
        prefer = progress.failed_at[-1]
    return Attempt(
        number=progress.attempt,
        avoid=progress.failed_at,
        prefer=prefer,
        waits_for_endpoint=outer.waits_for_endpoint
        and not handlers.has_alternative(progress.remainder),
        is_retry=isinstance(action, RetryAction),
        ruled_out=outer.ruled_out,
    )


async def _chosen_terms(
    rules: Sequence[RuleTerm], activity: str, fault: Fault, context: Context
) -> RemainingTerms:
    """Return the terms of the rule that covers this fault, without its nested rules."""
    known = effects.fault_variables(fault)
    rule = await context.environment.rulebook.decide(
        activity, rules[0].test.text, rules, context.run, context.variables, known
    )
    if rule is None:
        return ()
    assert isinstance(rule, RuleTerm)
    return tuple(term for term in rule.terms if not isinstance(term, RuleTerm))
