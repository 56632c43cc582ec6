"""The activities that call a service, and the instances that they make."""

import asyncio
from contextlib import suppress
from typing import Any, cast

from msgspec import Raw
from msgspec.structs import replace

from headrace_broker.broker import Route
from headrace_broker.calls import Request
from headrace_broker.faults import FailedError, Outcome, failed
from headrace_dscl.elements.activities import (
    CreateService,
    DestroyService,
    Invoke,
    OnInstance,
    QuerySde,
)
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.values import show
from headrace_engine.storage.journal import canonical
from headrace_engine.storage.keys import RunKey, ScopeKey
from headrace_engine.tasks import HaltedError
from headrace_engine.workflow import constraints, reuse, sagas
from headrace_engine.workflow.context import FIRST, Attempt, Context
from headrace_engine.workflow.variables import Provenance

Calling = CreateService | OnInstance
_CLEAN_UP_TIMEOUT_S = 5.0


async def perform(activity: Calling, context: Context, attempt: Attempt, instead: str = "") -> None:
    """Make one attempt. `instead` is a logical service or a URL to call in place of the activity's own."""
    route = route_of(activity, context, instead)
    parameters = await context.parameters(getattr(activity, "parameters", ()))
    request = Request("invoke", "", parameters, "", context.run.trace)
    match activity:
        case Invoke():
            request.operation, request.port_type = activity.operation, activity.port_type
        case CreateService():
            request.verb = "create"
        case QuerySde():
            request.verb, request.operation = "query", activity.name
        case DestroyService():
            request.verb = "destroy"
    inputs = canonical(parameters)
    signature = None
    request.key = context.key(
        activity.id, route.service, route.handle, request.operation, Raw(inputs)
    )
    if isinstance(activity, Invoke) and not context.frame.is_undoing and activity.service:
        signature = reuse.signature(activity, inputs)
    if activity.requirements and not instead:
        route.validate = await constraints.vetting(activity, request, context)
    try:
        if signature and attempt.number == 1 and (kept := reuse.take(signature, context)):
            result, route.endpoint = kept.result, kept.endpoint
            context.record(activity.id, attempt, route, None, None, inputs, signature, result)
        else:
            request.earlier = _earlier_outcome(request.key, context)
            if activity.compensation:
                sagas.begin_call(activity, request, instead, context)
            try:
                result = await context.call(
                    activity.id, route, request, activity.timeout, attempt, inputs, signature
                )
            except (FailedError, HaltedError, asyncio.CancelledError) as error:
                _keep_outcome(_outcome_of(error, request, route), activity, request.key, context)
                raise
            if request.earlier:
                context.tree.drop(ScopeKey.OUTCOME + request.key)
    except FailedError as error:
        # After a crash, the instance may be gone because this very call has destroyed it.
        if request.verb != "destroy" or error.fault.status not in (404, 410):
            raise
        result = None
    try:
        _take(result, activity, route, context)
    except FailedError as error:
        _keep_outcome("applied", activity, request.key, context)
        raise FailedError(replace(error.fault, outcome="applied", key=request.key)) from None
    if activity.compensation:
        sagas.note(activity, context, request.key)


def _earlier_outcome(key: str, context: Context) -> Outcome:
    if ScopeKey.OUTCOME + key in context.tree.values:
        return cast(Outcome, context.tree.get(ScopeKey.OUTCOME + key, str))
    # Storing a mark before each call would tell exactly, and cost every step two more writes.
    return "sent" if context.frame.is_resumed else ""


def _outcome_of(error: BaseException, request: Request, route: Route) -> Outcome:
    """What may have become of a request whose attempt has ended with this exception."""
    if isinstance(error, FailedError):
        return error.fault.outcome
    if isinstance(error, asyncio.CancelledError) and route.member:
        return "unknown"
    return request.earlier


def _keep_outcome(outcome: Outcome, activity: Calling, key: str, context: Context) -> None:
    if outcome:
        context.tree.set(ScopeKey.OUTCOME + key, outcome)
    else:
        context.tree.drop(ScopeKey.OUTCOME + key)
    if activity.compensation:
        sagas.end_attempt(key, outcome, context)


async def ask_again(activity: Calling, request: Request, instead: str, context: Context) -> None:
    """Repeat a call that is to be compensated, to learn its outcome and its result."""
    route = route_of(activity, context, instead)
    request.port_type = getattr(activity, "port_type", "")
    result = await context.call(activity.id, route, request, activity.timeout, FIRST)
    with suppress(FailedError):  # It has succeeded, even if its result fits no variable.
        _take(result, activity, route, context)


def _take(result: Any, activity: Calling, route: Route, context: Context) -> None:
    if isinstance(activity, CreateService):
        context.run.tree.child(RunKey.LIVE_INSTANCES).set(
            result.encode().hex(), [activity.id, route.service]
        )
        if activity.instance_name:
            context.instances[-1].set(ScopeKey.INSTANCE + activity.instance_name, result)
    elif isinstance(activity, DestroyService):
        context.run.tree.child(RunKey.LIVE_INSTANCES).drop(route.handle.encode().hex())
    for target in getattr(activity, "results", ()):
        context.variables.set(target.variable, result, Provenance(activity.id))


def route_of(activity: Calling | InvokeStage, context: Context, instead: str = "") -> Route:
    if instead:
        return Route(handle=instead) if "://" in instead else Route(instead)
    if isinstance(activity, CreateService | Invoke | InvokeStage) and activity.service:
        return Route(activity.service, activity.labels, getattr(activity, "replicas", 1))
    if isinstance(activity, CreateService):
        address, variable = activity.factory_gsh, activity.factory_ref
    elif activity.instance_name:
        found = (
            tree.get(ScopeKey.INSTANCE + activity.instance_name, str)
            for tree in reversed(context.instances)
        )
        if handle := next(filter(None, found), None):
            return _route_to(handle, context)
        raise failed(
            "error",
            f"the instance {activity.instance_name!r} has not been made",
            "run its <createService> first",
        )
    else:
        address, variable = activity.instance_gsh, activity.instance_ref
    value = address or context.variables.get(variable)
    if not (isinstance(value, str) and value):
        raise failed(
            "rejected",
            f"{variable!r} is {show(value)}, not a handle",
            "set it to a URL, or to the result of a <createService>",
        )
    return _route_to(value, context)


def _route_to(handle: str, context: Context) -> Route:
    made = context.run.tree.child(RunKey.LIVE_INSTANCES).get(handle.encode().hex(), list)
    return Route(handle=handle, made_by=made[1] if made else None)


async def destroy_leftovers(context: Context) -> None:
    """Destroy the instances that are still alive. One that cannot be reached has died already."""
    alive = context.run.tree.children.get(RunKey.LIVE_INSTANCES)
    for name in list(alive.values) if alive else ():
        assert alive
        request = Request("destroy", "", {}, context.key(name), context.run.trace)
        route, (maker, _) = (
            _route_to(bytes.fromhex(name).decode(), context),
            alive.get(name, list) or ("", ""),
        )
        with suppress(FailedError):
            await context.call(maker, route, request, _CLEAN_UP_TIMEOUT_S, FIRST)
        alive.drop(name)
