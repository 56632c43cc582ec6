"""Compensation. What has finished inside an activity that may compensate is noted until that has ended."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from headrace_broker.calls import Request, Verb
from headrace_broker.faults import FailedError
from headrace_dscl.checks import written
from headrace_dscl.elements.activities import Activity
from headrace_dscl.network import digest
from headrace_dscl.values import Value
from headrace_engine import reuse
from headrace_engine.context import Context, Frame
from headrace_engine.control import checkpoints
from headrace_engine.control.position import DEEDS, INSTANCE, forget
from headrace_engine.control.workflows import Execute
from headrace_engine.place import Place
from headrace_engine.tasks import HaltedError
from headrace_engine.variables import Variables

_LOGS, _GENERATIONS, _ANSWERED, _NOBODY = "sagas", "generations", "answered", "\n"
AskAgain = Callable[[Any, Request, Context], Awaitable[None]]


class Deed(Struct):
    number: int
    activity: str
    turn: tuple[int, ...]
    sagas: tuple[str, ...]
    values: dict[str, Any]
    """The variables that its compensation uses, as they were when it finished."""
    instances: dict[str, str | None]
    unanswered: tuple[Verb, str, dict[str, Any], str] | None
    """A request's verb, operation, parameters and key."""


def _key(activity: Activity, context: Context) -> str:
    return digest(f"{context.place.path}{activity.id}".encode())[:16]


def enter(activity: Activity, context: Context) -> Context:
    key, frame = _key(activity, context), context.frame
    generation = context.run.place.child(_GENERATIONS).get(key, int)
    salt = f"{frame.salt} {key} {generation}" if generation else frame.salt
    return context.framed(sagas=(*frame.sagas, key), salt=salt)


def leave(activity: Activity, context: Context) -> None:
    if not context.frame.sagas:
        context.run.place.child(_LOGS).drop(_key(activity, context))


def note(
    activity: Activity, context: Context, key: str = "", unanswered: Request | None = None
) -> None:
    """It has done its work. A call goes by its key, so what a service does once is undone once."""
    if not (activity.compensation and (sagas := context.frame.sagas)):
        return
    variables, place, parts = (
        context.variables,
        context.run.place,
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
    named = {INSTANCE + getattr(part, "instance_name", "") for part in (activity, *parts)}
    instances = {
        n: known.get(n, str) for known in context.instances for n in named & known.values.keys()
    }
    log, key = _log(context), key or context.key(activity.id, values)
    if (before := log.get(key, Deed)) and not before.unanswered:
        number = before.number  # It had its effect the first time.
    else:
        place.set(DEEDS, number := (place.get(DEEDS, int) or 0) + 1)
    asked = (
        (unanswered.verb, unanswered.operation, unanswered.parameters, key) if unanswered else None
    )
    log.set(key, Deed(number, activity.id, context.turn, sagas, values, instances, asked))


def _log(context: Context) -> Place:
    return context.run.place.child(_LOGS).child(context.frame.sagas[0])


@contextmanager
def calling(activity: Activity, request: Request, context: Context) -> Iterator[None]:
    """A call whose answer a crash or a timeout around it cuts off may have had its effect, so it is noted first."""
    is_new = context.frame.sagas and request.key not in _log(context).values
    if is_new:
        note(activity, context, request.key, request)
    try:
        yield
    except (FailedError, HaltedError) as error:
        deed = _log(context).get(request.key, Deed) if context.frame.sagas else None
        if deed and deed.unanswered and (is_new or isinstance(error, FailedError)):
            _log(context).drop(request.key)
        raise


async def compensate(
    activity: Activity, context: Context, execute: Execute, ask_again: AskAgain
) -> None:
    run, key = context.run, _key(activity, context)
    log = _log(context.framed(sagas=(*context.frame.sagas, key)))
    deeds = {
        name: deed
        for name in list(log.values)
        if (deed := log.get(name, Deed)) and key in deed.sagas
    }
    frame = Frame(is_undoing=True, repeats=context.frame.repeats)
    for name, deed in sorted(deeds.items(), key=lambda pair: -pair[1].number):
        done, place = run.network.steps.get(deed.activity), log.child(name)
        if isinstance(done, Activity) and done.compensation:
            own = {variable: Value("json", value) for variable, value in deed.values.items()}
            own = {n: Value("json", None) for n in written(done) if deed.unanswered} | own
            for instance in deed.instances.keys() - place.values.keys():
                place.set(instance, deed.instances[instance])
            # In the run's own scope, so that a failure in another branch does not cut it short.
            inner = Context(
                run,
                run.scope,
                place,
                Variables(run, place, own, run.variables),
                (*context.instances, place),
                deed.turn,
                frame,
            )
            reuse.withdraw(deed.activity, deed.turn, run)
            checkpoints.discard_since(deed.number, run)
            try:
                if await _has_happened(done, deed, inner, ask_again):
                    await execute(done.compensation, inner)
            except FailedError as error:
                # With half of it undone, no handler may go on as if it were all there, or all gone.
                raise FailedError(replace(error.fault, above=_NOBODY)) from None
        log.drop(name)
    generations = run.place.child(_GENERATIONS)
    generations.set(key, (generations.get(key, int) or 0) + 1)
    forget(activity, context.place, run.network)


async def _has_happened(
    activity: Activity, deed: Deed, context: Context, ask_again: AskAgain
) -> bool:
    """A call that had no answer is made again, with its key."""
    if deed.unanswered and _ANSWERED not in context.place.values:
        try:
            await ask_again(activity, Request(*deed.unanswered, context.run.trace), context)
        except FailedError as error:
            if error.fault.kind in ("unavailable", "timeout", "denied"):
                raise
            return False
        context.place.set(_ANSWERED, True)
    return True
