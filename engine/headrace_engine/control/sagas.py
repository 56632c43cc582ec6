"""Compensation. What has finished inside an activity that may compensate is noted until that has ended."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from headrace_dscl.checks import written
from headrace_dscl.elements.activities import Activity
from headrace_dscl.network import digest
from headrace_dscl.values import Value
from headrace_engine import reuse
from headrace_engine.context import Context, Frame
from headrace_engine.control.position import forget
from headrace_engine.control.workflows import Execute
from headrace_engine.variables import Variables

_LOGS, _GENERATIONS, _COUNT = "sagas", "generations", "deeds"


class Deed(Struct):
    number: int
    activity: str
    turn: tuple[int, ...]
    sagas: tuple[str, ...]
    values: dict[str, Any]
    """The variables that its compensation uses, as they were when it finished."""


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


def note(activity: Activity, context: Context) -> None:
    """It has done its work. If it does the same again, as in a retry, there is one thing to undo."""
    if not (activity.compensation and (sagas := context.frame.sagas)):
        return
    variables, place = context.variables, context.run.place
    used = {
        name
        for part in activity.compensation.walk()
        for role, value in part.references()
        for name in ([value] if role in ("reads", "writes") else getattr(value, "names", ()))
        if name in variables
    }
    # What only compensations write, such as a sum of refunds, is the run's own variable.
    shared = written(activity.compensation).keys() - written(activity).keys()
    values = {n: variables.get(n) for n in used if not (n in shared and variables.is_the_runs(n))}
    place.set(_COUNT, number := (place.get(_COUNT, int) or 0) + 1)
    name = context.key(activity.id, values)
    place.child(_LOGS).child(sagas[0]).set(
        name, Deed(number, activity.id, context.turn, sagas, values)
    )


async def compensate(activity: Activity, context: Context, execute: Execute) -> None:
    run, key = context.run, _key(activity, context)
    log = run.place.child(_LOGS).child((*context.frame.sagas, key)[0])
    deeds = ((log.get(name, Deed), name) for name in log.values)
    for deed, name in sorted(
        ((d, n) for d, n in deeds if d and key in d.sagas), key=lambda pair: -pair[0].number
    ):
        if undoing := getattr(run.network.steps.get(deed.activity), "compensation", None):
            place = log.child(name)
            own = {variable: Value("json", value) for variable, value in deed.values.items()}
            variables = Variables(run, place, own, run.variables)
            frame = Frame(is_undoing=True, repeats=context.frame.repeats)
            reuse.withdraw(deed.activity, deed.turn, run)
            await execute(
                undoing,
                replace(context, place=place, variables=variables, turn=deed.turn, frame=frame),
            )
        log.drop(name)
    generations = run.place.child(_GENERATIONS)
    generations.set(key, (generations.get(key, int) or 0) + 1)
    forget(activity, context.place, run.network)
