"""Executes one activity, with its handlers, constraints and timeout.

`execute` is the entry point for every activity, and blocks call it for their children. It returns
at once if the activity is marked as done. Otherwise it passes through these layers, from the
outside in, leaving out those that the activity does not need:

1. On a server, the `CrashGuard` (`crashes/guard.py`) marks a call or a query while it computes.
2. `_with_handlers` runs the attempt loop of `attempts.py` on a `_GuardedActivity`.
3. `_attempt` takes external exceptions, checks constraints, and adds the location to a fault.
4. `_work` calls a service, or applies the timeout and looks the activity up in `_PERFORMERS`.

To add a kind of activity, declare its element in `headrace_dscl`, and add it to `_PERFORMERS`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, assert_never

from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault, failed
from headrace_dscl.checks import variables_written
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
from headrace_engine.workflow.attempts import Handled, guard
from headrace_engine.workflow.context import FIRST, Attempt, Context
from headrace_engine.workflow.handlers import Circumstances, RetryAction
from headrace_engine.workflow.position import reset_activity
from headrace_engine.workflow.quarantine import RunWork
from headrace_engine.workflow.variables import Provenance

_BLOCKS = a.Sequence | a.Parallel | a.Condition | a.Rules | a.Loop | a.Call
_WithParameters = a.Invoke | a.CreateService | a.Call
_WithResults = _WithParameters | a.QuerySde | a.Query | a.Wait
_WATCHED = service_calls.Calling | a.Query


async def execute(activity: a.Activity, context: Context, with_handlers: bool = True) -> None:
    """Execute an activity from its stored position, unless it is done."""
    run = context.run
    tree = context.tree
    name = activity.id
    if StepKey.DONE + name in tree.values:
        return
    context.scope.check()
    run.tracker.active[name] += 1
    run.tracker.has_moved = True
    try:
        crash_guard = context.environment.crash_guard
        if crash_guard and isinstance(activity, _WATCHED):
            work = RunWork(run, context.scope, name, tree.path)
            await crash_guard.watch(work, partial(_begin, activity, context, with_handlers))
        else:
            await _begin(activity, context, with_handlers)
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
    if context.frame.invariants:
        await constraints.check_invariants(context)


def _begin(
    activity: a.Activity, context: Context, with_handlers: bool
) -> Coroutine[Any, Any, None]:
    if activity.handlers and with_handlers:
        return _with_handlers(activity, context)
    return _attempt(activity, context, FIRST)


async def _with_handlers(activity: a.Activity, context: Context) -> None:
    """Attempt an activity under its handlers. After `<proceed>`, waive the breach and go on."""
    subject = _GuardedActivity(activity, context)
    tree = context.tree
    name = activity.id
    if (
        context.run.raised
        and _takes_exceptions(activity, context)
        and external_exceptions.first_for(context.run, name)
    ):
        tree.drop(StepKey.HANDLING + name)  # An outside exception gets a handler of its own.
    try:
        while True:
            end = await guard(subject, activity.handlers, context, StepKey.HANDLING + name, FIRST)
            if not isinstance(end, Handled):
                break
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
    """Return whether an external exception may be raised here: not in a block or a compensation."""
    return not (isinstance(activity, _BLOCKS) or context.frame.is_undoing)


async def _attempt(activity: a.Activity, context: Context, attempt: Attempt) -> None:
    """Make one attempt at an activity, between the checks of its constraints."""
    try:
        if context.run.raised and _takes_exceptions(activity, context):
            external_exceptions.take(context.run, activity.id)
        if activity.requirements:
            await constraints.within(activity, context, partial(_work, activity, attempt))
        elif isinstance(activity, service_calls.Calling):
            # This is the usual case, so it saves the call of `_work`.
            await service_calls.perform(activity, context, attempt)
        else:
            await _work(activity, attempt, context)
        if context.run.raised and activity is context.run.network.document.composition:
            external_exceptions.take(context.run, activity.id)
    except FailedError as error:
        fault = context.locate(error.fault, activity.id, attempt)
        if fault.above == activity.id:
            # The fault has passed over the handlers inside this activity, and may be handled now.
            fault = replace(fault, above="")
        raise FailedError(fault) from None


async def _work(activity: a.Activity, attempt: Attempt, context: Context) -> None:
    if isinstance(activity, service_calls.Calling):
        await service_calls.perform(activity, context, attempt)
        return
    if activity.timeout:
        await _with_timeout(activity.timeout, activity, context)
    else:
        await _PERFORMERS[type(activity)](activity, context)
    if activity.compensation:
        sagas.record_work(activity, context)


async def _with_timeout(timeout_s: float, activity: a.Activity, context: Context) -> None:
    """Perform an activity before its deadline, which is stored so that a restart keeps it."""
    key = StepKey.DEADLINE + activity.id
    now = context.run.engine.now()
    deadline = context.tree.get(key, float)
    if deadline is None:
        deadline = now + timeout_s
        context.tree.set(key, deadline)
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


class _GuardedActivity:
    """An activity as the `Subject` of its own handlers.

    Those handlers do not apply again inside the attempts that they make (rule 6.1).
    """

    def __init__(self, activity: a.Activity, context: Context) -> None:
        self.id = activity.id
        self._activity = activity
        self._context = context

    def _inside(self) -> Context:
        """Return the context of an attempt: in the saga, if any, and without excluded endpoints."""
        context = self._context
        if self.id in context.run.network.sagas:
            context = sagas.enter(self._activity, context)
        if ruled_out := effects.ruled_out(StepKey.AWAY + self.id, context):
            context = context.framed(ruled_out=context.frame.ruled_out + ruled_out)
        return context

    async def attempt(self, attempt: Attempt) -> None:
        await _attempt(self._activity, self._inside(), attempt)

    async def alternative(self, target: str, attempt: Attempt) -> None:
        activity = self._activity
        context = self._inside()

        async def work(context: Context) -> None:
            is_workflow = target in context.run.network.workflows
            if not is_workflow and isinstance(activity, service_calls.Calling):
                await service_calls.perform(activity, context, attempt, target)
            else:
                await _fall_back_to_workflow(target, activity, context)

        try:
            await constraints.around_fallback(activity, context, work)
        except FailedError as error:
            raise FailedError(context.locate(error.fault, self.id, attempt)) from None

    async def perform(self, term: Effect, fault: Fault) -> None:
        activity = self._activity
        context = self._context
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
                    await _call_from_handler(term, self.id, context, lookup)
                case CheckpointTerm():
                    checkpoints.save(term.name, context.run)
                case Compensate():
                    sagas.report_unrecorded(fault, context)
                    await sagas.compensate(activity, context, execute, service_calls.ask_again)
                case _:
                    assert_never(term)
        except FailedError as error:
            raise FailedError(context.locate(error.fault, self.id, FIRST)) from None

    def prepare_retry(self, action: RetryAction) -> None:
        reset_activity(self._activity, self._context.tree, self._context.run.network)

    def circumstances(self) -> Circumstances:
        return Circumstances()


async def _call_from_handler(
    term: CallTerm, activity: str, context: Context, lookup: Lookup
) -> None:
    """Carry out a handler's `<call>`. Calls are counted, so each has its own idempotency keys."""
    count = context.tree.get(StepKey.ACTS + activity, int) or 0
    inner = context.framed(
        key_suffix=f"{context.frame.key_suffix} {count}", invariants=(), repeats=True
    )
    await subworkflows.call(term, StepKey.ACTING + activity, inner, execute, lookup)
    context.tree.set(StepKey.ACTS + activity, count + 1)


async def _fall_back_to_workflow(workflow: str, activity: a.Activity, context: Context) -> None:
    """Run a workflow in place of an activity, and set the variables that the activity writes."""
    parameters = activity.parameters if isinstance(activity, _WithParameters) else ()
    inputs = context.variables.all() | await context.parameters(parameters)
    outputs, provenances = await subworkflows.run_as_fallback(
        workflow, activity.id, inputs, context, execute
    )
    results = activity.results if isinstance(activity, _WithResults) else ()
    sources = {result.variable: result.source for result in results}
    for name in variables_written(activity):
        source = sources.get(name) or name
        if source not in outputs and name in sources:
            source = "result"
        if source in outputs:
            provenance = provenances[source] or Provenance(activity.id)
            context.variables.set(name, outputs[source], provenance)
    # If the workflow has no compensation of its own, the activity's undoes its work.
    network = context.run.network
    parts = network.reach(network.workflows[workflow])
    if not any(isinstance(part, a.Compensation) for part in parts):
        sagas.record_work(activity, context)


async def _checkpoint(activity: a.Checkpoint, context: Context) -> None:
    checkpoints.save(activity.name, context.run)


async def _query(activity: a.Query, context: Context) -> None:
    """Run a `<query>` in the warehouse, and store its rows in the result variables."""
    from headrace_engine.rows import jsonrows  # It imports Arrow.

    run = context.run
    known = context.variables.all() | context.variables.built_in()
    warehouse = context.environment.warehouse()
    run.tracker.busy += 1
    try:
        rows = await warehouse.rows(Question(activity.sql, variables=known), context)
        records = await run.engine.work(jsonrows.padded_records, rows)
    finally:
        run.tracker.busy -= 1
    for result in activity.results:
        context.variables.set(result.variable, records, Provenance(activity.id))


async def _wait(activity: a.Wait, context: Context) -> None:
    """Wait for a timer, whose end is stored, or take the next signal of a name."""
    run = context.run
    if activity.seconds is not None:
        key = StepKey.AT + activity.id
        end = context.tree.get(key, float)
        if end is None:
            end = run.engine.now() + activity.seconds
            context.tree.set(key, end)
        await context.sleep_until(end, activity.id)
        return
    with run.tracker.waiting("signal", activity.signal):
        await run.signalled.wait_for(lambda: run.signals.get(activity.signal, list), context.scope)
    value, *later = run.signals.get(activity.signal, list) or [None]
    run.signals.set(activity.signal, later)
    for result in activity.results:
        context.variables.set(result.variable, value, Provenance(activity.id))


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
        assign.variable, assign.value, assign.id, within=context.scope
    ),
    a.Checkpoint: _checkpoint,
    a.Query: _query,
    a.Wait: _wait,
    a.Fail: _fail,
    a.Pipeline: lambda pipeline, context: context.environment.run_pipeline(pipeline, context),
}
