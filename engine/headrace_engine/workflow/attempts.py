"""The one attempt loop, for activities and stages alike."""

import asyncio
import random
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault
from headrace_dscl.elements.handlers import Effect, Handler, RuleTerm
from headrace_engine.workflow import effects, handlers
from headrace_engine.workflow.context import Attempt, Context
from headrace_engine.workflow.handlers import (
    Again,
    Choose,
    Circumstances,
    Divert,
    End,
    Pause,
    Perform,
    Remainder,
    Settle,
)


class Subject(Protocol):
    """What a handler guards."""

    id: str

    async def attempt(self, attempt: Attempt) -> Any: ...
    async def alternative(self, target: str, attempt: Attempt) -> Any: ...

    async def perform(self, term: Effect, fault: Fault) -> None: ...

    def prepare_retry(self, action: Again) -> None:
        """Forget what the last attempt left."""

    def circumstances(self) -> Circumstances: ...


class Handling(Struct):
    """A handler in mid-course."""

    action: Again | Divert | Pause | Perform | Choose
    remainder: Remainder
    not_before: float
    cause: Fault
    """The first fault. Its `later` is the last that says anything new."""
    attempt: int
    failed_at: tuple[str, ...]


class Settled(Struct, frozen=True):
    """A handler has dealt with the fault, and there is no result."""

    how: str
    fault: Fault


async def guard(
    subject: Subject,
    written: Sequence[Handler] | Remainder,
    context: Context,
    key: str,
    outer: Attempt,
) -> Any:
    """Attempt, and follow the handler on a failure. Gives the result or a `Settled`, or raises.

    `written` holds handlers to choose from, or the terms of the only one. Its progress is kept
    under `key`.
    """
    tree, run = context.tree, context.run
    handling = tree.get(key, Handling)
    while True:
        try:
            if handling is None:
                patient = outer.patient and not handlers.has_alternative(
                    _terms(written, "unavailable")
                )
                return await subject.attempt(outer if patient else replace(outer, patient=False))
            result = await _act(subject, handling, context, outer)
            if isinstance(handling.action, Again | Divert):
                tree.drop(key)
                return result
            cause, number, failed_at = handling.cause, handling.attempt, handling.failed_at
            terms = (*(result or ()), *handling.remainder)
        except FailedError as error:
            fault = error.fault
            if handling and isinstance(handling.action, Perform | Choose):
                # What follows may count on it, so the handler ends here, and a resume goes on from here.
                raise FailedError(
                    replace(handling.cause, later=fault.later or fault, above=fault.above)
                ) from None
            if fault.above:
                raise
            latest = fault.later or fault
            terms = handling.remainder if handling else _terms(written, fault.kind, fault.status)
            number = max(latest.attempt, handling.attempt if handling else outer.number)
            before = handling.failed_at if handling else outer.avoid
            failed_at = (
                (*(e for e in before if e != latest.endpoint), latest.endpoint)
                if latest.endpoint
                else before
            )
            cause = fault
            if handling:
                # That an alternative is not there says nothing about the rows or the first service.
                silent = (
                    isinstance(handling.action, Divert)
                    and latest.kind == "unavailable"
                    and not (latest.endpoint or latest.unanswered)
                )
                cause = replace(
                    handling.cause,
                    **{"hint": f"as for the alternative, {latest.message}"}
                    if silent
                    else {"later": replace(latest, also=())},
                )
        action, remainder = handlers.advance(terms, cause.later or cause, subject.circumstances())
        if action or handling:
            run.history.note_handler_step(subject.id, context.turn, handlers.words(action))
        if action is None or isinstance(action, Settle | End):
            tree.drop(key)
            if action is None:
                raise FailedError(cause)
            if isinstance(action, End):
                effects.end(action.term, cause, context)
            return Settled(action.how, cause)
        wait_s = action.seconds if isinstance(action, Pause) else 0.0
        if isinstance(action, Again):
            subject.prepare_retry(action)
            wait_s = action.backoff_s * random.uniform(0.75, 1.25)
            run.history.count(subject.id).retries += 1
        elif isinstance(action, Divert):
            run.history.count(subject.id).alternatives += 1
        number += isinstance(action, Again | Divert)
        handling = Handling(action, remainder, run.engine.now() + wait_s, cause, number, failed_at)
        tree.set(key, handling)


def _terms(
    written: Sequence[Handler] | Remainder, kind: str, status: int | None = None
) -> Remainder:
    own = tuple(term for term in written if not isinstance(term, Handler))
    return own or handlers.select((h for h in written if isinstance(h, Handler)), kind, status)


async def _act(subject: Subject, handling: Handling, context: Context, outer: Attempt) -> Any:
    action, latest = handling.action, handling.cause.later or handling.cause
    holding = isinstance(action, Again) and action.holding
    with (
        context.waiting("service", latest.service or subject.id, latest.message)
        if holding
        else nullcontext()
    ):
        await context.sleep_until(handling.not_before, subject.id)
        await asyncio.sleep(0)  # Attempts that fail without waiting must not starve all else.
        context.scope.check()
        same = isinstance(action, Again) and action.same_endpoint
        attempt = Attempt(
            handling.attempt,
            handling.failed_at,
            handling.failed_at[-1] if same and handling.failed_at else None,
            outer.patient and not handlers.has_alternative(handling.remainder),
            isinstance(action, Again),
            outer.ruled_out,
        )
        if isinstance(action, Choose):
            rulebook, known = context.environment.rulebook, effects.particulars(latest)
            rule = await rulebook.decide(
                subject.id,
                action.rules[0].test.text,
                action.rules,
                context.run,
                context.variables,
                known,
            )
            assert isinstance(rule, RuleTerm | None)
            return [term for term in rule.terms if not isinstance(term, RuleTerm)] if rule else ()
        if isinstance(action, Perform):
            return await subject.perform(action.term, latest)
        if isinstance(action, Divert):
            return await subject.alternative(action.target, attempt)
        return await subject.attempt(attempt) if isinstance(action, Again) else None
