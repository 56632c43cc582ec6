"""What a handler's terms do on the way, for activities and stages alike."""

from typing import Any

from headrace_broker.faults import Fault
from headrace_dscl.elements.handlers import Notify
from headrace_dscl.messages import fill
from headrace_engine.alerting import notice
from headrace_engine.context import Context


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
    return {name: getattr(fault, name) for name in names} | {"later": later}


def notify(term: Notify, activity: str, fault: Fault, context: Context) -> None:
    run, error = context.run, error_value(fault)
    known = context.variables.all() | {"run": context.variables.get("run"), "error": error}
    message = fill(term.message, known) or f"{run.network.name}: {activity}: {fault}"
    event = notice(activity, term.severity, message, run.engine.now(), run.id, error)
    assert run.engine.desk
    run.engine.desk.notify(event, run.network.family, run.network.destinations(term.to))
