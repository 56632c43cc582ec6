"""What a handler's terms do on the way, for activities and stages alike."""

from typing import Any, Literal, NoReturn

from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault
from headrace_dscl.elements.handlers import Cancel, Ending, FailTerm, Notify, Rollback
from headrace_dscl.expressions.evaluate import Lookup
from headrace_dscl.messages import fill
from headrace_engine.tasks import HaltedError
from headrace_engine.workflow import checkpoints
from headrace_engine.workflow.alerting import notice
from headrace_engine.workflow.context import Context


def error_value(fault: Fault) -> dict[str, Any]:
    """A fault as documents and users see it."""
    names = (
        "kind",
        "activity",
        "message",
        "hint",
        "turn",
        "attempt",
        "service",
        "endpoint",
        "status",
    )
    later = error_value(fault.later) if fault.later else None
    value = {name: getattr(fault, name) for name in (*names, "name", "value")}
    outcome = "unknown" if fault.outcome == "sent" else fault.outcome
    return value | {"key": fault.key or None, "outcome": outcome or None, "later": later}


def particulars(fault: Fault) -> dict[str, Any]:
    """What a handler's expressions see beside the variables."""
    risk = fault.value["risk"] if fault.kind == "constraint" and fault.value else None
    return {"$error": error_value(fault), "$risk": risk}


def lookup(fault: Fault, context: Context) -> Lookup:
    known = particulars(fault)
    return lambda name: known[name] if name in known else context.variables.get(name)


def migrate(fault: Fault, key: str, context: Context) -> None:
    if fault.endpoint:
        context.tree.set(key, (*ruled_out(key, context), fault.endpoint))


def ruled_out(key: str, context: Context) -> tuple[str, ...]:
    return context.tree.get(key, tuple[str, ...]) or ()


def end(term: Ending, cause: Fault, context: Context) -> NoReturn:
    run = context.run
    if isinstance(term, FailTerm):
        said = term.message and fill(term.message, _known(cause.later or cause, context))
        raise FailedError(replace(cause, message=f"{said}: {cause.message}") if said else cause)
    if isinstance(term, Rollback) and term.to not in checkpoints.names(run):
        hint = f"it could not roll back, as the checkpoint {term.to!r} was not reached, or work before it has been compensated"
        raise FailedError(replace(cause, hint=hint))
    event: Literal["stop", "cancel"] = "cancel" if isinstance(term, Cancel) else "stop"
    did = (
        f"rolled it back to {term.to!r}"
        if isinstance(term, Rollback)
        else f"has chosen to {term.xml_name()} it"
    )
    run.end_by(
        event,
        replace(cause, hint=f"a handler {did}"),
        term.to if isinstance(term, Rollback) else None,
    )
    if getattr(term, "scope", "") == "all":
        run.engine.spread(run, event)
    raise HaltedError


def _known(fault: Fault, context: Context) -> dict[str, Any]:
    variables = context.variables
    return variables.all() | variables.built_in() | {"error": error_value(fault)}


def notify(term: Notify, activity: str, fault: Fault, context: Context) -> None:
    run, error = context.run, error_value(fault)
    message = (
        fill(term.message, _known(fault, context)) or f"{run.network.name}: {activity}: {fault}"
    )
    event = notice(activity, term.severity, message, run.engine.now(), run.id, error)
    assert run.engine.alert_manager
    run.engine.alert_manager.notify(event, run.network.family, run.network.destinations(term.to))
