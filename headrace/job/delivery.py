"""The alert desk under `run`. It is there only where alerts have somewhere to go, or may be retired."""

import asyncio
from typing import TYPE_CHECKING

from headrace.job.options import Plan
from headrace_engine.engine import Engine
from headrace_engine.stages import ALERT_HISTORY, ALERTS
from headrace_engine.storage.keys import Owner

if TYPE_CHECKING:
    from headrace_services.alerting.manager import AlertManager

PATIENCE_S = 30.0
"""How long a channel may fail, once the run has ended."""
_LOOK_S = 0.02


async def open_alert_manager(
    engine: Engine, plan: Plan, tasks: asyncio.TaskGroup
) -> "AlertManager | None":
    network = plan.network
    if not (network.alerts or network.channels_named or ALERTS in engine.heads.values):
        return None
    return await _new_alert_manager(engine, plan, tasks)


async def _new_alert_manager(
    engine: Engine, plan: Plan, tasks: asyncio.TaskGroup
) -> "AlertManager":
    from headrace_services.alerting.manager import AlertManager

    named = {name for _, name in plan.network.channels_named} - plan.network.channels.keys()
    channels = plan.config.opened_channels(named)
    engine.alert_manager = alert_manager = AlertManager(
        engine, await engine.load_tree(Owner.ALERTS), channels, tasks
    )
    return alert_manager


async def announce_incidents(engine: Engine, plan: Plan, tasks: asyncio.TaskGroup) -> None:
    """Add the new ones to the stream `alerts`. Only a server sends its own alerts to a channel."""
    if not engine.incidents.has_news:
        return
    from headrace_services.alerting.incidents import announce
    from headrace_services.alerting.manager import AlertManager

    alert_manager = (
        engine.alert_manager
        if isinstance(engine.alert_manager, AlertManager)
        else await _new_alert_manager(engine, plan, tasks)
    )
    announce(engine.incidents, alert_manager, ())


def is_needed(alert_manager: "AlertManager", plan: Plan) -> bool:
    """To keep a million firing keys in memory for nobody would be a waste."""
    streams = {*dict(plan.outputs), *(n for p in plan.network.pipelines for n in p.streams_read())}
    return bool(
        plan.network.channels_named
        or alert_manager.orders
        or alert_manager.offset
        or ALERT_HISTORY in streams
    )


async def flush(
    alert_manager: "AlertManager", engine: Engine, is_stopping: "asyncio.Event"
) -> None:
    def is_hopeful() -> bool:
        return not alert_manager.has_caught_up or any(
            len(outbox) and engine.now() - (outbox.failing_since or engine.now()) < PATIENCE_S
            for outbox in alert_manager.outboxes.values()
        )

    alert_manager.hurry()
    while is_hopeful() and not is_stopping.is_set():
        await asyncio.sleep(_LOOK_S)


def undelivered(alert_manager: "AlertManager | None") -> list[tuple[str, int, str]]:
    """Each destination's first word, how many, and why."""
    outboxes = alert_manager.outboxes.items() if alert_manager else ()
    return [(to.split()[0], len(box), box.trouble) for to, box in outboxes if len(box)]
