"""Checks an activity's `<require>` elements: preconditions, postconditions and invariants.

A breach is a fault of the kind `constraint`. The activity's stored phase says how far it has come,
so that a crash repeats neither a precondition that has passed nor work that is done. After a failed
postcondition, the phase holds the id of that breach.

A handler's `<proceed>` grants a waiver for one breach, and the check then passes over it. An
invariant (`always`) is also checked whenever an activity inside its own activity ends. A
precondition that uses `$risk` is checked later than the others, once the broker has an endpoint.
"""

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
from headrace_engine.workflow.risks import RiskEstimate

_Work = Callable[[Context], Awaitable[None]]


async def within(activity: Activity, context: Context, work: _Work) -> None:
    """Do an activity's work between the checks of its constraints."""
    tree = context.tree
    key = StepKey.PHASE + activity.id
    phase = tree.get(key, str)
    if phase not in (None, PhaseTag.BEGAN, PhaseTag.VETTED, PhaseTag.DID):
        # A postcondition has failed. Unless that has been waived, the work is done again.
        phase = PhaseTag.DID if phase in context.run.tree.child(RunKey.WAIVED).values else None
    if phase != PhaseTag.DID:
        times = ("before", "always") if phase is None else ("always",)
        await _check(activity, context, *times)
        tree.set(key, phase or PhaseTag.BEGAN)
        invariants = context.frame.invariants
        if activity.conditions("always"):
            invariants = (*invariants, (activity, context))
        try:
            await work(context.framed(invariants=invariants))
        except FailedError:
            if not any(activity.steps()):  # A block is under way, and anything else begins anew.
                tree.drop(key)
            raise
    await _check_after(activity, context)


async def around_fallback(activity: Activity, context: Context, work: _Work) -> None:
    """Do a fallback's work. It must meet the activity's postconditions, but not its preconditions."""
    key = StepKey.PHASE + activity.id
    if context.tree.get(key, str) != PhaseTag.DID:
        await work(context)
    if activity.requirements:
        await _check_after(activity, context)


async def _check_after(activity: Activity, context: Context) -> None:
    """Check the postconditions and invariants of an activity whose work is done."""
    key = StepKey.PHASE + activity.id
    context.tree.set(key, PhaseTag.DID)
    try:
        await _check(activity, context, "after", "always")
    except FailedError as error:
        context.tree.set(key, error.fault.waiver or "failed")
        raise
    context.tree.drop(key)


async def check_invariants(context: Context) -> None:
    """Check the invariants of the enclosing activities, after an activity inside them has ended."""
    for activity, outer in context.frame.invariants:
        await _check(activity, outer, "always", above=activity.id)


def waive(fault: Fault, granter: str, context: Context) -> None:
    """Waive the breach behind a fault, until the activity `granter` ends.

    The waiver lasts that long so that retries do not ask for it again and again.
    """
    if fault.waiver:
        context.run.tree.child(RunKey.WAIVED).set(fault.waiver, True)
        context.tree.child(StepKey.WAIVES + granter).set(fault.waiver, True)


def revoke(granter: str, context: Context) -> None:
    """Drop the waivers that the handler of the activity `granter` has granted."""
    if granted := context.tree.children.get(StepKey.WAIVES + granter):
        for waiver in granted.values:
            context.run.tree.child(RunKey.WAIVED).drop(waiver)
        context.tree.drop(StepKey.WAIVES + granter)


def _waiver_id(activity: Activity, when: str, test: Expression, context: Context) -> str:
    """Return the id of one constraint at this point of the run."""
    return f"{context.tree.path.encode().hex()} {activity.id} {when} {test.text}"


async def _check(
    activity: Activity,
    context: Context,
    *times: str,
    risks: RiskEstimate | None = None,
    **fault_fields: Any,
) -> None:
    """Raise `FailedError` for the first constraint of these times that is breached and not waived.

    With `risks`, only the constraints that use `$risk` are checked. Without, only the others are.
    """
    variables = context.variables

    def lookup(name: str) -> Any:
        return risks["risk"] if risks and name == "$risk" else variables.get(name)

    for when, test in activity.conditions(*times):
        waiver = _waiver_id(activity, when, test, context)
        waived = context.run.tree.child(RunKey.WAIVED)
        if _uses_risk(test, context) != bool(risks):
            continue
        if waiver in waived.values and when != "always":
            continue
        if await variables.holds(test, lookup):
            waived.drop(waiver)  # The next breach is a new one.
        elif waiver not in waived.values:
            values = variables.inputs_of(test)
            if risks:
                values["$risk"] = round(risks["risk"], 3)
            message = _breach_message(when, test, values)
            fault = Fault(
                "constraint", message, name=when, value=risks, waiver=waiver, **fault_fields
            )
            if "above" in fault_fields:
                fault = context.locate(fault, activity.id, FIRST)
            raise FailedError(fault)


def _breach_message(when: str, test: Expression, values: dict[str, Any]) -> str:
    message = f"{when}: {test.text} is not true"
    if not values:
        return message
    where = ", ".join(f"{name} is {show(value)}" for name, value in values.items())
    return f"{message}, where {where}"


def _uses_risk(test: Expression, context: Context) -> bool:
    return "risk" in test.named("variable") and "risk" not in context.variables


async def risk_check(
    activity: Activity, request: Request, context: Context
) -> Callable[[EndpointState], Awaitable[None]] | None:
    """Return the check of `$risk` that the broker must make once it has an endpoint, if any."""
    key = StepKey.PHASE + activity.id
    # A call that may have gone out before a crash is made again as it was.
    if context.tree.get(key, str) == PhaseTag.VETTED or not any(
        _uses_risk(test, context) for _, test in activity.conditions("before")
    ):
        return None
    assert isinstance(activity, Invoke)
    risks = context.environment.risks

    async def validate(chosen: EndpointState) -> None:
        await _check(
            activity,
            context,
            "before",
            risks=risks.predict(activity.service, chosen, request),
            service=activity.service,
            endpoint=chosen.endpoint.address,
        )
        context.tree.set(key, PhaseTag.VETTED)
        await context.run.engine.journal.durable()

    return validate
