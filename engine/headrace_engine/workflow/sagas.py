"""Compensation. What has finished inside an activity that may compensate is noted until that has ended."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from headrace_broker.calls import Request, Verb
from headrace_broker.faults import FailedError, Fault, Outcome
from headrace_dscl.checks import written
from headrace_dscl.elements.activities import Activity, CreateService, OnInstance
from headrace_dscl.network import digest
from headrace_dscl.values import Value
from headrace_engine.storage.keys import RunKey, ScopeKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.workflow import checkpoints, reuse
from headrace_engine.workflow.context import Context, Frame
from headrace_engine.workflow.position import forget
from headrace_engine.workflow.subworkflows import Execute
from headrace_engine.workflow.variables import Variables

_NOBODY = "\n"
OUTCOME_UNKNOWN = "headrace.outcome-unknown"
AskAgain = Callable[[Any, Request, str, Context], Awaitable[None]]


class CompensationRecord(Struct):
    number: int
    activity: str
    turn: tuple[int, ...]
    sagas: tuple[str, ...]
    values: dict[str, Any]
    """The variables that its compensation uses, as they were when it finished."""
    instances: dict[str, str | None]
    unanswered: tuple[Verb, str, dict[str, Any], str] | None
    """The verb, operation, parameters and key of a request that has no result yet."""
    outcome: Outcome = "unknown"
    """What may have become of that request. One that a crash has cut off is like one that timed out."""
    instead: str = ""
    """The alternative that it went to, if any."""


def _key(activity: Activity, context: Context) -> str:
    return digest(f"{context.tree.path}{activity.id}".encode())[:16]


def enter(activity: Activity, context: Context) -> Context:
    key, frame = _key(activity, context), context.frame
    generation = context.run.tree.child(RunKey.SAGA_GENERATIONS).get(key, int)
    salt = f"{frame.salt} {key} {generation}" if generation else frame.salt
    return context.framed(sagas=(*frame.sagas, key), salt=salt)


def leave(activity: Activity, context: Context) -> None:
    if not context.frame.sagas:
        context.run.tree.child(RunKey.SAGAS).drop(_key(activity, context))


def note(
    activity: Activity,
    context: Context,
    key: str = "",
    unanswered: Request | None = None,
    instead: str = "",
) -> None:
    """It has done its work. A call goes by its key, so what a service does once is undone once."""
    if not (activity.compensation and (sagas := context.frame.sagas)):
        return
    variables, tree, parts = (
        context.variables,
        context.run.tree,
        list(activity.compensation.walk()),
    )
    used = {
        name
        for part in parts
        for role, value in part.references()
        for name in ([value] if role in ("reads", "writes") else getattr(value, "names", ()))
        if name in variables
    }
    # What only compensations write, such as a sum of refunds, is the run's own variable.
    shared = written(activity.compensation).keys() - written(activity).keys()
    values = {n: variables.get(n) for n in used if not (n in shared and variables.is_the_runs(n))}
    values |= {ref: variables.get(ref) for ref in [getattr(activity, "instance_ref", "")] if ref}
    named = {ScopeKey.INSTANCE + getattr(part, "instance_name", "") for part in (activity, *parts)}
    instances = {
        n: known.get(n, str) for known in context.instances for n in named & known.values.keys()
    }
    log, key = _log(context), key or context.key(activity.id, values)
    if (before := log.get(key, CompensationRecord)) and not before.unanswered:
        number = before.number  # It had its effect the first time.
    else:
        tree.set(
            RunKey.COMPENSATION_COUNT,
            number := (tree.get(RunKey.COMPENSATION_COUNT, int) or 0) + 1,
        )
    asked = (
        (unanswered.verb, unanswered.operation, unanswered.parameters, key) if unanswered else None
    )
    log.set(
        key,
        CompensationRecord(
            number, activity.id, context.turn, sagas, values, instances, asked, instead=instead
        ),
    )


def _log(context: Context) -> StateTree:
    return context.run.tree.child(RunKey.SAGAS).child(context.frame.sagas[0])


def begin_call(activity: Activity, request: Request, instead: str, context: Context) -> None:
    """Note a call before it goes out, as it may have its effect and never be answered."""
    if not context.frame.sagas:
        return
    record = _log(context).get(request.key, CompensationRecord)
    if record is None:
        note(activity, context, request.key, request, instead)
        if request.earlier == "sent":
            request.earlier = ""  # Had it gone out before the crash, it would have been noted.
    elif record.unanswered:
        request.earlier = record.outcome


def end_attempt(key: str, outcome: Outcome, context: Context) -> None:
    """An attempt has given no result. The call stays noted if it may have been applied."""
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
    run, key = context.run, _key(activity, context)
    log = _log(context.framed(sagas=(*context.frame.sagas, key)))
    records = {
        name: record
        for name in list(log.values)
        if (record := log.get(name, CompensationRecord)) and key in record.sagas
    }
    frame = Frame(
        is_undoing=True, repeats=context.frame.repeats, is_resumed=context.frame.is_resumed
    )
    for name, record in sorted(records.items(), key=lambda pair: -pair[1].number):
        done, tree = run.network.steps.get(record.activity), log.child(name)
        if isinstance(done, Activity) and done.compensation:
            own = {variable: Value("json", value) for variable, value in record.values.items()}
            if (
                record.unanswered
            ):  # What its results hold is from before it, such as another turn's.
                own |= {variable: Value("json", None) for variable in written(done)}
            for instance in record.instances.keys() - tree.values.keys():
                tree.set(instance, record.instances[instance])
            call = {"key": name if isinstance(done, CreateService | OnInstance) else None}
            # In the run's own scope, so that a failure in another branch does not cut it short.
            inner = Context(
                run,
                context.environment,
                run.scope,
                tree,
                Variables(run, tree, own, run.variables, call),
                (*context.instances, tree),
                record.turn,
                frame,
            )
            reuse.withdraw(record.activity, record.turn, run)
            checkpoints.discard_since(record.number, run)
            try:
                call["outcome"] = await _learn_outcome(done, record, inner, ask_again)
                if call["outcome"] != "failed":
                    await execute(done.compensation, inner)
            except FailedError as error:
                # With half of it undone, no handler may go on as if it were all there, or all gone.
                raise FailedError(replace(error.fault, above=_NOBODY)) from None
        log.drop(name)
    generations = run.tree.child(RunKey.SAGA_GENERATIONS)
    generations.set(key, (generations.get(key, int) or 0) + 1)
    forget(activity, context.tree, run.network)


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
        await ask_again(activity, request, record.instead, context)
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


def report_unnoted(fault: Fault, context: Context) -> None:
    """Format 1 forgot a call once it had timed out, and its faults have no key to ask again by."""
    run = context.run
    activity = run.network.steps.get(fault.activity or "")
    if fault.unanswered and not fault.key and getattr(activity, "compensation", None):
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
    facts = {"service": fault.service, "operation": request.operation, "turn": record.turn}
    key = {"run": run.id, "activity": record.activity, "call": request.key}
    run.engine.incidents.report(OUTCOME_UNKNOWN, key, message, facts)
