"""Running one activity: its handlers, its timeout, and the activities that need no service."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, assert_never

from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault, failed
from headrace_dscl.checks import written
from headrace_dscl.durations import format_duration
from headrace_dscl.elements import activities as a
from headrace_dscl.elements.document import Composition
from headrace_dscl.elements.handlers import (
    AssignTerm,
    CallTerm,
    CheckpointTerm,
    Compensate,
    Effect,
    Migrate,
    Notify,
)
from headrace_dscl.expressions.evaluate import Lookup
from headrace_engine.questions import Question
from headrace_engine.storage.keys import StepKey
from headrace_engine.workflow import (
    blocks,
    checkpoints,
    constraints,
    effects,
    external_exceptions,
    sagas,
    service_calls,
    subworkflows,
)
from headrace_engine.workflow.attempts import Settled, guard
from headrace_engine.workflow.context import FIRST, Attempt, Context
from headrace_engine.workflow.handlers import Again, Circumstances
from headrace_engine.workflow.position import forget
from headrace_engine.workflow.variables import Provenance

_BLOCKS = a.Sequence | a.Parallel | a.Condition | a.Rules | a.Loop | a.Call


async def execute(activity: a.Activity, context: Context, with_handlers: bool = True) -> None:
    """Run an activity from where it stood, unless it is done."""
    run, tree, name = context.run, context.tree, activity.id
    if StepKey.DONE + name in tree.values:
        return
    context.scope.check()
    run.tracker.active[name] += 1
    run.tracker.has_moved = True
    try:
        if activity.handlers and with_handlers:
            await _handled(activity, context)
        else:
            await _attempt(activity, context, FIRST)
    finally:
        run.tracker.active[name] -= 1
        if run.raised and not run.scope.halted:
            external_exceptions.pass_on(run, name)
    tree.set(StepKey.DONE + name, True)
    if tree is not run.tree and not run.history.counters(name).finished:
        run.history.count(name).finished = True
    if run.network.pipelines:
        run.progressed.notify_all()
    if run.raised:
        external_exceptions.pass_on(run, name)
    if context.frame.watchers:
        await constraints.watch(context)


async def _handled(activity: a.Activity, context: Context) -> None:
    subject, tree, name = _Guarded(activity, context), context.tree, activity.id
    if (
        context.run.raised
        and _takes_exceptions(activity, context)
        and external_exceptions.first_for(context.run, name)
    ):
        tree.drop(StepKey.HANDLING + name)  # An outside exception gets a handler of its own.
    try:
        while isinstance(
            end := await guard(subject, activity.handlers, context, StepKey.HANDLING + name, FIRST),
            Settled,
        ):
            if end.how != "proceed":
                context.run.history.count(name).skips += 1
                break
            constraints.waive(end.fault.later or end.fault, name, context)
    except FailedError:
        constraints.revoke(name, context)
        raise
    constraints.revoke(name, context)
    tree.drop(StepKey.AWAY + name)
    if name in context.run.network.sagas:
        sagas.leave(activity, context)


def _takes_exceptions(activity: a.Activity, context: Context) -> bool:
    return not (isinstance(activity, _BLOCKS) or context.frame.is_undoing)


async def _attempt(activity: a.Activity, context: Context, attempt: Attempt) -> None:
    try:
        if context.run.raised and _takes_exceptions(activity, context):
            external_exceptions.take(context.run, activity.id)
        if activity.requirements:
            await constraints.within(activity, context, partial(_work, activity, attempt))
        elif isinstance(activity, service_calls.Calling):
            await service_calls.perform(
                activity, context, attempt
            )  # The usual case, one frame sooner.
        else:
            await _work(activity, attempt, context)
        if context.run.raised and activity is context.run.network.document.composition:
            external_exceptions.take(context.run, activity.id)
    except FailedError as error:
        fault = context.locate(error.fault, activity.id, attempt)
        raise FailedError(
            replace(fault, above="") if fault.above == activity.id else fault
        ) from None


async def _work(activity: a.Activity, attempt: Attempt, context: Context) -> None:
    if isinstance(activity, service_calls.Calling):
        return await service_calls.perform(activity, context, attempt)
    if activity.timeout:
        await _within(activity.timeout, activity, context)
    else:
        await _PERFORMERS[type(activity)](activity, context)
    return sagas.note(activity, context) if activity.compensation else None


async def _within(timeout_s: float, activity: a.Activity, context: Context) -> None:
    key, now = StepKey.DEADLINE + activity.id, context.run.engine.now()
    if (deadline := context.tree.get(key, float)) is None:
        context.tree.set(key, deadline := now + timeout_s)
    try:
        async with asyncio.timeout(deadline - now):
            with context.run.tracker.alarm(deadline):
                await _PERFORMERS[type(activity)](activity, context)
    except TimeoutError:
        context.tree.drop(key)
        raise failed(
            "timeout", f"not done within {format_duration(timeout_s)}", "raise its timeout"
        ) from None
    except FailedError:
        context.tree.drop(key)
        raise


class _Guarded:
    """An activity as its own handlers see it. They are off in these attempts, by rule 6.1."""

    def __init__(self, activity: a.Activity, context: Context) -> None:
        self.id, self._activity, self._context = activity.id, activity, context

    def _inside(self) -> Context:
        context = self._context
        if self.id in context.run.network.sagas:
            context = sagas.enter(self._activity, context)
        if away := effects.ruled_out(StepKey.AWAY + self.id, context):
            context = context.framed(ruled_out=context.frame.ruled_out + away)
        return context

    async def attempt(self, attempt: Attempt) -> None:
        await _attempt(self._activity, self._inside(), attempt)

    async def alternative(self, target: str, attempt: Attempt) -> None:
        activity, context = self._activity, self._inside()

        async def work(context: Context) -> None:
            if target not in context.run.network.workflows and isinstance(
                activity, service_calls.Calling
            ):
                await service_calls.perform(activity, context, attempt, target)
            else:
                await _instead(target, activity, context)

        try:
            await constraints.instead(activity, context, work)
        except FailedError as error:
            raise FailedError(context.locate(error.fault, self.id, attempt)) from None

    async def perform(self, term: Effect, fault: Fault) -> None:
        activity, context = self._activity, self._context
        lookup = effects.lookup(fault, context)
        try:
            match term:
                case Notify():
                    effects.notify(term, self.id, fault, context)
                case Migrate():
                    effects.migrate(fault, StepKey.AWAY + self.id, context)
                case AssignTerm():
                    await context.variables.assign(term.variable, term.value, self.id, lookup)
                case CallTerm():
                    await _act(term, self.id, context, lookup)
                case CheckpointTerm():
                    checkpoints.keep(term.name, context.run)
                case Compensate():
                    sagas.report_unnoted(fault, context)
                    await sagas.compensate(activity, context, execute, service_calls.ask_again)
                case _:
                    assert_never(term)
        except FailedError as error:
            raise FailedError(context.locate(error.fault, self.id, FIRST)) from None

    def prepare_retry(self, action: Again) -> None:
        forget(self._activity, self._context.tree, self._context.run.network)

    def circumstances(self) -> Circumstances:
        return Circumstances()


async def _act(term: CallTerm, activity: str, context: Context, lookup: Lookup) -> None:
    """Each call of a handler has keys of its own."""
    count = context.tree.get(StepKey.ACTS + activity, int) or 0
    inner = context.framed(salt=f"{context.frame.salt} {count}", watchers=(), repeats=True)
    await subworkflows.call(term, StepKey.ACTING + activity, inner, execute, lookup)
    context.tree.set(StepKey.ACTS + activity, count + 1)


async def _instead(workflow: str, activity: a.Activity, context: Context) -> None:
    inputs = context.variables.all() | await context.parameters(getattr(activity, "parameters", ()))
    outputs, makers = await subworkflows.instead(workflow, activity.id, inputs, context, execute)
    sources = {result.variable: result.source for result in getattr(activity, "results", ())}
    for name in written(activity):
        candidates = (sources.get(name) or name, *(["result"] if name in sources else []))
        if source := next((found for found in candidates if found in outputs), None):
            context.variables.set(name, outputs[source], makers[source] or Provenance(activity.id))
    network = context.run.network
    if not any(isinstance(p, a.Compensation) for p in network.reach(network.workflows[workflow])):
        sagas.note(activity, context)


async def _checkpoint(activity: a.Checkpoint, context: Context) -> None:
    checkpoints.keep(activity.name, context.run)


async def _query(activity: a.Query, context: Context) -> None:
    from headrace_engine.rows import jsonrows

    run = context.run
    known = context.variables.all() | context.variables.built_in()
    warehouse = context.environment.warehouse()
    run.tracker.busy += 1
    try:
        rows = await warehouse.rows(Question(activity.sql, variables=known), context)
        records = await run.engine.work(jsonrows.records, rows)
    finally:
        run.tracker.busy -= 1
    for result in activity.results:
        context.variables.set(result.variable, records, Provenance(activity.id))


async def _wait(activity: a.Wait, context: Context) -> None:
    run, tree = context.run, context.tree
    if activity.seconds is not None:
        if (end := tree.get(StepKey.AT + activity.id, float)) is None:
            tree.set(StepKey.AT + activity.id, end := run.engine.now() + activity.seconds)
        return await context.sleep_until(end, activity.id)
    with run.tracker.waiting("signal", activity.signal):
        await run.signalled.wait_for(lambda: run.signals.get(activity.signal, list), context.scope)
    value, *later = run.signals.get(activity.signal, list) or [None]
    run.signals.set(activity.signal, later)
    for result in activity.results:
        context.variables.set(result.variable, value, Provenance(activity.id))
    return None


async def _fail(activity: a.Fail, context: Context) -> None:
    raise failed("error", activity.message)


_PERFORMERS: dict[type[a.Activity], Callable[[Any, Context], Awaitable[None]]] = {
    Composition: lambda block, context: blocks.sequence(block.body, context, execute),
    a.Sequence: lambda block, context: blocks.sequence(block.body, context, execute),
    a.Parallel: lambda block, context: blocks.parallel(block, context, execute),
    a.Condition: lambda block, context: blocks.condition(block, context, execute),
    a.Loop: lambda block, context: (blocks.loop_while if block.test else blocks.loop_over)(
        block, context, execute
    ),
    a.Compensation: lambda block, context: blocks.sequence(block.body, context, execute),
    a.Rules: lambda block, context: blocks.rules(block, context, execute),
    a.Call: lambda call, context: subworkflows.call(
        call, StepKey.INSIDE + call.id, context, execute
    ),
    a.Assign: lambda assign, context: context.variables.assign(
        assign.variable, assign.value, assign.id
    ),
    a.Checkpoint: _checkpoint,
    a.Query: _query,
    a.Wait: _wait,
    a.Fail: _fail,
    a.Pipeline: lambda pipeline, context: context.environment.run_pipeline(pipeline, context),
}
