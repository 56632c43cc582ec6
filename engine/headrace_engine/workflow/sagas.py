"""Sagas: undoing finished work by running its compensations, newest first.

A saga is an activity whose handler may `<compensate>`. Each activity inside it that has a
`<compensation>` leaves a `CompensationRecord`, with the values that the compensation will need. The
records are in the log of the outermost saga, and are dropped when that saga ends.

A call is recorded before it goes out, because it may take effect and never be answered. To
compensate such a call, the saga first repeats it with the same idempotency key, to learn its
outcome. If the outcome stays unknown, the compensation runs all the same, and an incident is
opened.

Compensating raises the saga's generation, which goes into the idempotency keys inside it. So when
the work is done again, services do not take it for a repeat of the work that was undone.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from headrace_broker.calls import Request, Verb
from headrace_broker.faults import FailedError, Fault, Outcome
from headrace_dscl.checks import variables_written
from headrace_dscl.declare import Element
from headrace_dscl.elements.activities import Activity, CreateService, OnInstance
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.expressions import Expression
from headrace_dscl.network import digest
from headrace_dscl.values import Value
from headrace_engine.storage.keys import RunKey, ScopeKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.workflow import checkpoints, reuse
from headrace_engine.workflow.context import Context, Frame
from headrace_engine.workflow.position import reset_activity
from headrace_engine.workflow.subworkflows import Execute
from headrace_engine.workflow.variables import Variables

_ABOVE_ALL_HANDLERS = "\n"
"""As a fault's `above`, this names no activity, so no handler takes the fault."""
OUTCOME_UNKNOWN = "headrace.outcome-unknown"
AskAgain = Callable[[Any, Request, str, Context], Awaitable[None]]


class CompensationRecord(Struct):
    """Work that is done, or may have been done, with all that is needed to undo it."""

    number: int
    """Its rank among the run's records. Compensations run in the reverse order."""
    activity: str
    iteration: tuple[int, ...] = field(name="turn")
    sagas: tuple[str, ...]
    """The keys of the sagas around the activity, outermost first."""
    values: dict[str, Any]
    """The variables that its compensation uses, as they were when it finished."""
    instances: dict[str, str | None]
    """The handles of the named instances that the activity or its compensation uses."""
    unanswered: tuple[Verb, str, dict[str, Any], str] | None
    """The verb, operation, parameters and key of a request that has no result yet."""
    outcome: Outcome = "unknown"
    """What may have become of that request. A crash during the call counts as a timeout."""
    fallback: str = field(default="", name="instead")
    """The service or URL that the request went to in place of the activity's own, if any."""


def _saga_key(activity: Activity, context: Context) -> str:
    return digest(f"{context.tree.path}{activity.id}".encode())[:16]


def enter(activity: Activity, context: Context) -> Context:
    """Return the context for the work inside a saga."""
    key = _saga_key(activity, context)
    frame = context.frame
    generation = context.run.tree.child(RunKey.SAGA_GENERATIONS).get(key, int)
    suffix = f"{frame.key_suffix} {key} {generation}" if generation else frame.key_suffix
    return context.framed(sagas=(*frame.sagas, key), key_suffix=suffix)


def leave(activity: Activity, context: Context) -> None:
    """Drop the records of a saga that has ended, unless an outer saga may still need them."""
    if not context.frame.sagas:
        context.run.tree.child(RunKey.SAGAS).drop(_saga_key(activity, context))


def record_work(
    activity: Activity,
    context: Context,
    key: str = "",
    unanswered: Request | None = None,
    fallback: str = "",
) -> None:
    """Record an activity's work for compensation, if it has a compensation and is in a saga.

    A call is recorded under its idempotency `key`, so what a service does once is undone once.
    `unanswered` is the request of a call that has no result yet.
    """
    sagas = context.frame.sagas
    if not (activity.compensation and sagas):
        return
    parts = list(activity.compensation.walk())
    values = _captured_values(activity, parts, context.variables)
    instances = _captured_instances([activity, *parts], context)
    log = _log(context)
    key = key or context.key(activity.id, values)
    earlier = log.get(key, CompensationRecord)
    if earlier and not earlier.unanswered:
        number = earlier.number  # The work took effect the first time, so it keeps that rank.
    else:
        number = (context.run.tree.get(RunKey.COMPENSATION_COUNT, int) or 0) + 1
        context.run.tree.set(RunKey.COMPENSATION_COUNT, number)
    request = None
    if unanswered:
        request = (unanswered.verb, unanswered.operation, unanswered.parameters, key)
    record = CompensationRecord(
        number, activity.id, context.iteration, sagas, values, instances, request, fallback=fallback
    )
    log.set(key, record)


def _captured_values(
    activity: Activity, parts: Sequence[Element], variables: Variables
) -> dict[str, Any]:
    """Return the present values of the variables that the `parts` of a compensation use."""
    assert activity.compensation
    used = {name for part in parts for name in _variables_named(part) if name in variables}
    # A variable of the run that only the compensation writes, such as a sum of refunds, is shared
    # by all compensations, and so is not copied.
    shared = variables_written(activity.compensation).keys() - variables_written(activity).keys()
    values = {
        name: variables.get(name)
        for name in used
        if not (name in shared and variables.belongs_to_run(name))
    }
    if isinstance(activity, OnInstance) and activity.instance_ref:
        values[activity.instance_ref] = variables.get(activity.instance_ref)
    return values


def _variables_named(element: Element) -> Iterator[str]:
    for role, value in element.references():
        if role in ("reads", "writes"):
            yield value
        elif isinstance(value, Expression):
            yield from value.names


def _captured_instances(parts: Sequence[Element], context: Context) -> dict[str, str | None]:
    """Return the handles of the instances that these elements name. The innermost of a name wins."""
    keys = {
        ScopeKey.INSTANCE + part.instance_name
        for part in parts
        if isinstance(part, CreateService | OnInstance | InvokeStage)
    }
    return {
        key: tree.get(key, str) for tree in context.instances for key in keys & tree.values.keys()
    }


def _log(context: Context) -> StateTree:
    """Return the branch that holds the records of the outermost saga."""
    return context.run.tree.child(RunKey.SAGAS).child(context.frame.sagas[0])


def begin_call(activity: Activity, request: Request, fallback: str, context: Context) -> None:
    """Record a call before it goes out, as it may take effect and never be answered."""
    if not context.frame.sagas:
        return
    record = _log(context).get(request.key, CompensationRecord)
    if record is None:
        record_work(activity, context, request.key, request, fallback)
        if request.earlier == "sent":
            request.earlier = ""  # Had it gone out before the crash, it would have been recorded.
    elif record.unanswered:
        request.earlier = record.outcome


def end_attempt(key: str, outcome: Outcome, context: Context) -> None:
    """Note that an attempt gave no result. The call's record stays if it may have been applied."""
    if not context.frame.sagas:
        return
    log = _log(context)
    record = log.get(key, CompensationRecord)
    if not (record and record.unanswered):
        return
    if outcome:
        log.set(key, replace(record, outcome=outcome))
    else:
        log.drop(key)


async def compensate(
    activity: Activity, context: Context, execute: Execute, ask_again: AskAgain
) -> None:
    """Undo the recorded work inside a saga, newest first, and reset the saga's position."""
    run = context.run
    saga = _saga_key(activity, context)
    log = _log(context.framed(sagas=(*context.frame.sagas, saga)))
    records = {
        key: record
        for key in list(log.values)
        if (record := log.get(key, CompensationRecord)) and saga in record.sagas
    }
    for key, record in sorted(records.items(), key=lambda pair: -pair[1].number):
        await _undo(key, record, log.child(key), context, execute, ask_again)
        log.drop(key)
    generations = run.tree.child(RunKey.SAGA_GENERATIONS)
    generations.set(saga, (generations.get(saga, int) or 0) + 1)
    reset_activity(activity, context.tree, run.network)


async def _undo(
    key: str,
    record: CompensationRecord,
    tree: StateTree,
    context: Context,
    execute: Execute,
    ask_again: AskAgain,
) -> None:
    """Run the compensation of one record. Its position is stored in `tree`."""
    run = context.run
    done = run.network.steps.get(record.activity)
    if not (isinstance(done, Activity) and done.compensation):
        return  # The document has changed since.
    own = {variable: Value("json", value) for variable, value in record.values.items()}
    if record.unanswered:
        # Its result variables still hold older values, such as those of another iteration.
        own |= {variable: Value("json", None) for variable in variables_written(done)}
    for instance in record.instances.keys() - tree.values.keys():
        tree.set(instance, record.instances[instance])
    call = {"key": key if isinstance(done, CreateService | OnInstance) else None}
    inner = Context(
        run,
        context.environment,
        run.scope,  # Not the saga's scope, which a failure in another branch would halt.
        tree,
        Variables(run, tree, own, run.variables, call),
        (*context.instances, tree),
        record.iteration,
        Frame(is_undoing=True, repeats=context.frame.repeats, is_resumed=context.frame.is_resumed),
    )
    reuse.withdraw(record.activity, record.iteration, run)
    checkpoints.discard_since(record.number, run)
    try:
        call["outcome"] = await _learn_outcome(done, record, inner, ask_again)
        if call["outcome"] != "failed":
            await execute(done.compensation, inner)
    except FailedError as error:
        # With half of the work undone, no handler may go on as if it were all there, or all gone.
        raise FailedError(replace(error.fault, above=_ABOVE_ALL_HANDLERS)) from None


async def _learn_outcome(
    activity: Activity, record: CompensationRecord, context: Context, ask_again: AskAgain
) -> str:
    """Return `succeeded`, `failed` or `unknown`. A call with no answer is made again, with its key."""
    tree = context.tree
    if not record.unanswered or record.outcome == "applied" or ScopeKey.ANSWERED in tree.values:
        return "succeeded"
    if ScopeKey.STAYED_UNKNOWN in tree.values:
        return "unknown"
    request = Request(*record.unanswered, context.run.trace, earlier=record.outcome)
    try:
        await ask_again(activity, request, record.fallback, context)
    except FailedError as error:
        # A fault with no key arose before the call, and says nothing of it.
        outcome = error.fault.outcome if error.fault.key else "unknown"
        if not outcome:
            return "failed"
        if outcome != "applied":
            tree.set(ScopeKey.STAYED_UNKNOWN, True)
            _report_unknown(record, request, error.fault, context)
            return "unknown"
    tree.set(ScopeKey.ANSWERED, True)
    return "succeeded"


def report_unrecorded(fault: Fault, context: Context) -> None:
    """Open an incident for a call that timed out under format 1, and so cannot be compensated.

    That format kept no record of such a call, and its fault has no key to repeat it with.
    """
    run = context.run
    activity = run.network.steps.get(fault.activity or "")
    has_compensation = isinstance(activity, Activity) and activity.compensation
    if fault.unanswered and not fault.key and has_compensation:
        message = (
            f"{run.network.name}: the outcome of {fault.activity} is unknown ({fault}), and it is"
            " not compensated, as release 0.1.0 kept no record of the call; ask the service"
        )
        key = {"run": run.id, "activity": str(fault.activity)}
        run.engine.incidents.report(OUTCOME_UNKNOWN, key, message, {"turn": fault.turn})


def _report_unknown(
    record: CompensationRecord, request: Request, fault: Fault, context: Context
) -> None:
    run = context.run
    message = (
        f"{run.network.name}: the outcome of {record.activity} is unknown ({fault}), and its"
        f" compensation runs all the same; ask the service about the Idempotency-Key {request.key}"
    )
    facts = {"service": fault.service, "operation": request.operation, "turn": record.iteration}
    key = {"run": run.id, "activity": record.activity, "call": request.key}
    run.engine.incidents.report(OUTCOME_UNKNOWN, key, message, facts)
