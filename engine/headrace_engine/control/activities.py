"""Running one activity: its handlers, its timeout, and the activities that need no service."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from headrace_broker.faults import FailedError, Fault, failed
from headrace_dscl.checks import written
from headrace_dscl.durations import format_duration
from headrace_dscl.elements import activities as a
from headrace_dscl.elements.document import Composition
from headrace_dscl.elements.handlers import Notify
from headrace_engine import effects
from headrace_engine.attempts import Settled, guard
from headrace_engine.context import FIRST, Attempt, Context
from headrace_engine.control import blocks, services, workflows
from headrace_engine.control.position import AT, DEADLINE, DONE, HANDLING, forget
from headrace_engine.handlers import Again, Circumstances
from headrace_engine.questions import Question


async def execute(activity: a.Activity, context: Context, with_handlers: bool = True) -> None:
    """Run an activity from where it stood, unless it is done."""
    run, place, name = context.run, context.place, activity.id
    if DONE + name in place.values:
        return
    context.scope.check()
    run.active[name] += 1
    run.has_moved = True
    try:
        if activity.handlers and with_handlers:
            subject = _Guarded(activity, context)
            if isinstance(
                await guard(subject, activity.handlers, context, HANDLING + name, FIRST), Settled
            ):
                run.count(name).skips += 1
        else:
            await _attempt(activity, context, FIRST)
    finally:
        run.active[name] -= 1
    place.set(DONE + name, True)
    if place is not run.place and not run.tally(name).finished:
        run.count(name).finished = True
    if run.network.pipelines:
        run.progressed.ring()


async def _attempt(activity: a.Activity, context: Context, attempt: Attempt) -> None:
    try:
        if isinstance(activity, services.Calling):
            await services.perform(activity, context, attempt)
        elif activity.timeout:
            await _within(activity.timeout, activity, context)
        else:
            await _PERFORMERS[type(activity)](activity, context)
    except FailedError as error:
        raise FailedError(context.locate(error.fault, activity.id, attempt)) from None


async def _within(timeout_s: float, activity: a.Activity, context: Context) -> None:
    key, now = DEADLINE + activity.id, context.run.engine.now()
    if (deadline := context.place.get(key, float)) is None:
        context.place.set(key, deadline := now + timeout_s)
    try:
        async with asyncio.timeout(deadline - now):
            with context.run.alarm(deadline):
                await _PERFORMERS[type(activity)](activity, context)
    except TimeoutError:
        context.place.drop(key)
        raise failed(
            "timeout", f"not done within {format_duration(timeout_s)}", "raise its timeout"
        ) from None
    except FailedError:
        context.place.drop(key)
        raise


class _Guarded:
    """An activity as its own handlers see it. They are off in these attempts, by rule 6.1."""

    def __init__(self, activity: a.Activity, context: Context) -> None:
        self.id, self._activity, self._context = activity.id, activity, context

    async def attempt(self, attempt: Attempt) -> None:
        await _attempt(self._activity, self._context, attempt)

    async def alternative(self, target: str, attempt: Attempt) -> None:
        activity, context = self._activity, self._context
        try:
            if target not in context.run.network.workflows and isinstance(
                activity, services.Calling
            ):
                await services.perform(activity, context, attempt, target)
                return
            inputs = context.variables.all() | await context.parameters(
                getattr(activity, "parameters", ())
            )
            outputs = await workflows.instead(target, self.id, inputs, context, execute)
            sources = {
                result.variable: result.source for result in getattr(activity, "results", ())
            }
            for name in written(activity):
                candidates = (sources.get(name) or name, *(["result"] if name in sources else []))
                if source := next((found for found in candidates if found in outputs), None):
                    context.variables.set(name, outputs[source])
        except FailedError as error:
            raise FailedError(context.locate(error.fault, self.id, attempt)) from None

    async def perform(self, term: Notify, fault: Fault) -> None:
        effects.notify(term, self.id, fault, self._context)

    def prepare_retry(self, action: Again) -> None:
        forget(self._activity, self._context.place, self._context.run.network)

    def circumstances(self) -> Circumstances:
        return Circumstances()


async def _assign(activity: a.Assign, context: Context) -> None:
    context.variables.set(activity.variable, await context.variables.evaluate(activity.value))


async def _query(activity: a.Query, context: Context) -> None:
    from headrace_engine.rows import jsonrows

    run, known = context.run, context.variables.all() | {"run": context.variables.get("run")}
    assert run.engine.warehouse
    run.busy += 1
    try:
        rows = await run.engine.warehouse.rows(Question(activity.sql, variables=known), context)
        records = await run.engine.work(jsonrows.records, rows)
    finally:
        run.busy -= 1
    for result in activity.results:
        context.variables.set(result.variable, records)


async def _wait(activity: a.Wait, context: Context) -> None:
    run, place = context.run, context.place
    if activity.seconds is not None:
        if (end := place.get(AT + activity.id, float)) is None:
            place.set(AT + activity.id, end := run.engine.now() + activity.seconds)
        return await context.sleep_until(end, activity.id)
    with run.waiting("signal", activity.signal):
        await run.signalled.until(lambda: run.signals.get(activity.signal, list), context.scope)
    value, *later = run.signals.get(activity.signal, list) or [None]
    run.signals.set(activity.signal, later)
    for result in activity.results:
        context.variables.set(result.variable, value)
    return None


async def _fail(activity: a.Fail, context: Context) -> None:
    raise failed("error", activity.message)


async def _pipeline(activity: a.Pipeline, context: Context) -> None:
    from headrace_engine.pipelines.driver import Driver  # It imports Arrow and DuckDB.

    await Driver(activity, context, execute).run()


_PERFORMERS: dict[type[a.Activity], Callable[[Any, Context], Awaitable[None]]] = {
    Composition: lambda block, context: blocks.sequence(block.body, context, execute),
    a.Sequence: lambda block, context: blocks.sequence(block.body, context, execute),
    a.Parallel: lambda block, context: blocks.parallel(block, context, execute),
    a.Condition: lambda block, context: blocks.condition(block, context, execute),
    a.Loop: lambda block, context: (blocks.loop_while if block.test else blocks.loop_over)(
        block, context, execute
    ),
    a.Call: lambda call, context: workflows.call(call, context, execute),
    a.Assign: _assign,
    a.Query: _query,
    a.Wait: _wait,
    a.Fail: _fail,
    a.Pipeline: _pipeline,
}
