"""What an activity requires before, after and all along."""

from collections.abc import Awaitable, Callable
from typing import Any

from headrace_broker.calls import Request
from headrace_broker.endpoint_state import EndpointState
from headrace_broker.faults import FailedError, Fault
from headrace_dscl.elements.activities import Activity, Invoke
from headrace_dscl.expressions import Expression
from headrace_dscl.values import show
from headrace_engine.storage.keys import PhaseTag, RunKey, StepKey
from headrace_engine.workflow.context import FIRST, Context

_Work = Callable[[Context], Awaitable[None]]


async def within(activity: Activity, context: Context, work: _Work) -> None:
    tree, key = context.tree, StepKey.PHASE + activity.id
    phase = tree.get(key, str)
    if phase not in (None, PhaseTag.BEGAN, PhaseTag.VETTED, PhaseTag.DID):
        phase = PhaseTag.DID if phase in context.run.tree.child(RunKey.WAIVED).values else None
    if phase != PhaseTag.DID:
        await _check(activity, context, *["before"] * (phase is None), "always")
        tree.set(key, phase or PhaseTag.BEGAN)
        watchers = [(activity, context)] * bool(activity.conditions("always"))
        try:
            await work(context.framed(watchers=(*context.frame.watchers, *watchers)))
        except FailedError:
            if not any(activity.steps()):  # A block is under way, and anything else begins anew.
                tree.drop(key)
            raise
    await _conclude(activity, context)


async def instead(activity: Activity, context: Context, work: _Work) -> None:
    """An alternative need not meet what comes before the activity, but must what comes after."""
    key = StepKey.PHASE + activity.id
    if context.tree.get(key, str) != PhaseTag.DID:
        await work(context)
    if activity.requirements:
        await _conclude(activity, context)


async def _conclude(activity: Activity, context: Context) -> None:
    context.tree.set(key := StepKey.PHASE + activity.id, PhaseTag.DID)
    try:
        await _check(activity, context, "after", "always")
    except FailedError as error:
        context.tree.set(key, error.fault.waiver or "failed")
        raise
    context.tree.drop(key)


async def watch(context: Context) -> None:
    """An activity has ended inside some that require something always."""
    for activity, outer in context.frame.watchers:
        await _check(activity, outer, "always", above=activity.id)


def waive(fault: Fault, granter: str, context: Context) -> None:
    """It lasts until the activity whose handler has granted it ends, so that retries do not ask for it for ever."""
    if fault.waiver:
        context.run.tree.child(RunKey.WAIVED).set(fault.waiver, True)
        context.tree.child(StepKey.WAIVES + granter).set(fault.waiver, True)


def revoke(granter: str, context: Context) -> None:
    if granted := context.tree.children.get(StepKey.WAIVES + granter):
        for waiver in granted.values:
            context.run.tree.child(RunKey.WAIVED).drop(waiver)
        context.tree.drop(StepKey.WAIVES + granter)


def _waiver(activity: Activity, when: str, test: Expression, context: Context) -> str:
    return f"{context.tree.path.encode().hex()} {activity.id} {when} {test.text}"


async def _check(
    activity: Activity,
    context: Context,
    *times: str,
    risks: dict[str, float] | None = None,
    **more: Any,
) -> None:
    """Those that use `$risk` are checked when that is known, and only then."""
    variables = context.variables

    def lookup(name: str) -> Any:
        return risks["risk"] if risks and name == "$risk" else variables.get(name)

    for when, test in activity.conditions(*times):
        waiver, waived = (
            _waiver(activity, when, test, context),
            context.run.tree.child(RunKey.WAIVED),
        )
        if _is_risky(test, context) != bool(risks) or (
            waiver in waived.values and when != "always"
        ):
            continue
        if await variables.holds(test, lookup):
            waived.drop(waiver)  # The next breach is a new one.
        elif waiver not in waived.values:
            values = variables.inputs_of(test) | (
                {"$risk": round(risks["risk"], 3)} if risks else {}
            )
            where = ", ".join(f"{name} is {show(value)}" for name, value in values.items())
            message = f"{when}: {test.text} is not true" + f", where {where}" * bool(where)
            fault = Fault("constraint", message, name=when, value=risks, waiver=waiver, **more)
            raise FailedError(
                context.locate(fault, activity.id, FIRST) if "above" in more else fault
            )


def _is_risky(test: Expression, context: Context) -> bool:
    return "risk" in test.named("variable") and "risk" not in context.variables


async def vetting(
    activity: Activity, request: Request, context: Context
) -> Callable[[EndpointState], Awaitable[None]] | None:
    """What the broker is to ask once it has chosen an endpoint, if anything."""
    engine, key = context.run.engine, StepKey.PHASE + activity.id
    # A call that may have gone out before a crash is made again as it was.
    if context.tree.get(key, str) == PhaseTag.VETTED or not any(
        _is_risky(test, context) for _, test in activity.conditions("before")
    ):
        return None
    assert isinstance(activity, Invoke)
    risks = context.environment.risks

    async def validate(member: EndpointState) -> None:
        where = {"service": activity.service, "endpoint": member.endpoint.address}
        await _check(
            activity,
            context,
            "before",
            risks=risks.predict(activity.service, member, request),
            **where,
        )
        context.tree.set(key, PhaseTag.VETTED)
        await engine.journal.durable()

    return validate
