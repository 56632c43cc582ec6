"""The effects of a handler's terms that activities and stages share, and the value of `$error`."""

from typing import Annotated, Any, Literal, NoReturn, TypedDict

from msgspec import Meta
from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault
from headrace_dscl.elements.handlers import Cancel, Ending, FailTerm, Notify, Rollback
from headrace_dscl.expressions.evaluate import Lookup
from headrace_dscl.messages import fill
from headrace_engine.tasks import HaltedError
from headrace_engine.workflow import checkpoints
from headrace_engine.workflow.alerting import notice
from headrace_engine.workflow.context import Context


class ErrorView(TypedDict):
    """The first cause of a failure, as `$error` and the API show it."""

    kind: str
    activity: str | None
    message: str
    hint: str
    turn: tuple[int, ...]
    attempt: int
    service: str | None
    endpoint: str | None
    status: int | None
    name: str | None
    value: Any
    key: Annotated[str | None, Meta(description="The Idempotency-Key of the call that failed.")]
    outcome: Annotated[
        Literal["unknown", "applied"] | None,
        Meta(description="Null if the service is known not to have applied the call."),
    ]
    later: ErrorView | None
    """How the handler's last attempt failed."""


def error_value(fault: Fault) -> ErrorView:
    """Return a fault as `$error` and the API show it."""
    outcome: Literal["unknown", "applied"] | None = None
    if fault.outcome:
        outcome = "applied" if fault.outcome == "applied" else "unknown"
    return {
        "kind": fault.kind,
        "activity": fault.activity,
        "message": fault.message,
        "hint": fault.hint,
        "turn": fault.turn,
        "attempt": fault.attempt,
        "service": fault.service,
        "endpoint": fault.endpoint,
        "status": fault.status,
        "name": fault.name,
        "value": fault.value,
        "key": fault.key or None,
        "outcome": outcome,
        "later": error_value(fault.later) if fault.later else None,
    }


def fault_variables(fault: Fault) -> dict[str, Any]:
    """Return `$error` and `$risk`, which a handler's expressions see beside the variables."""
    risk = fault.value["risk"] if fault.kind == "constraint" and fault.value else None
    return {"$error": error_value(fault), "$risk": risk}


def lookup(fault: Fault, context: Context) -> Lookup:
    """Return the function that resolves the names in a handler's expressions."""
    known = fault_variables(fault)
    return lambda name: known[name] if name in known else context.variables.get(name)


def migrate(fault: Fault, key: str, context: Context) -> None:
    """Carry out `<migrate>`: add the endpoint that has failed to those stored under `key`."""
    if fault.endpoint:
        context.tree.set(key, (*ruled_out(key, context), fault.endpoint))


def ruled_out(key: str, context: Context) -> tuple[str, ...]:
    """Return the endpoints that `migrate` has stored under `key`."""
    return context.tree.get(key, tuple[str, ...]) or ()


def end(term: Ending, cause: Fault, context: Context) -> NoReturn:
    """Carry out a term that ends a handler. `<fail>` raises the fault, and the rest halt the run."""
    run = context.run
    if isinstance(term, FailTerm):
        prefix = term.message and fill(term.message, _message_values(cause.later or cause, context))
        if prefix:
            cause = replace(cause, message=f"{prefix}: {cause.message}")
        raise FailedError(cause)
    if isinstance(term, Rollback):
        if term.to not in checkpoints.names(run):
            hint = f"it could not roll back, as the checkpoint {term.to!r} was not reached, or work before it has been compensated"
            raise FailedError(replace(cause, hint=hint))
        run.end_by("stop", replace(cause, hint=f"a handler rolled it back to {term.to!r}"), term.to)
        raise HaltedError
    event: Literal["stop", "cancel"] = "cancel" if isinstance(term, Cancel) else "stop"
    run.end_by(event, replace(cause, hint=f"a handler has chosen to {term.xml_name()} it"))
    if term.scope == "all":
        context.environment.supervisor.end_siblings(run, event)
    raise HaltedError


def _message_values(fault: Fault, context: Context) -> dict[str, Any]:
    """Return the values that a handler's message may name."""
    variables = context.variables
    return variables.all() | variables.built_in() | {"error": error_value(fault)}


def notify(term: Notify, activity: str, fault: Fault, context: Context) -> None:
    """Carry out `<notify>`: pass a notice to the alert manager."""
    run = context.run
    error = error_value(fault)
    message = (
        fill(term.message, _message_values(fault, context))
        or f"{run.network.name}: {activity}: {fault}"
    )
    event = notice(activity, term.severity, message, run.engine.now(), run.id, dict(error))
    context.environment.alerts().notify(
        event, run.network.document_name, run.network.destinations(term.to)
    )
