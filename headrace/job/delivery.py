"""The alert desk under `run`. It is there only where alerts have somewhere to go, or may be retired."""

import asyncio
from typing import TYPE_CHECKING

from headrace.job.options import Plan
from headrace_engine.engine import Engine
from headrace_engine.stages import ALERT_HISTORY, ALERTS
from headrace_engine.store.keys import Owner

if TYPE_CHECKING:
    from headrace_services.alerts.desk import Desk

PATIENCE_S = 30.0
"""How long a channel may fail, once the run has ended."""
_LOOK_S = 0.02


async def open_desk(engine: Engine, plan: Plan, tasks: asyncio.TaskGroup) -> "Desk | None":
    network = plan.network
    if not (network.alerts or network.channels_named or ALERTS in engine.heads.values):
        return None
    return await _new_desk(engine, plan, tasks)


async def _new_desk(engine: Engine, plan: Plan, tasks: asyncio.TaskGroup) -> "Desk":
    from headrace_services.alerts.desk import Desk

    named = {name for _, name in plan.network.channels_named} - plan.network.channels.keys()
    channels = plan.config.opened_channels(named)
    engine.desk = desk = Desk(engine, await engine.place(Owner.ALERTS), channels, tasks)
    return desk


async def announce_incidents(engine: Engine, plan: Plan, tasks: asyncio.TaskGroup) -> None:
    """Add the new ones to the stream `alerts`. Only a server sends its own alerts to a channel."""
    if not engine.incidents.has_news:
        return
    from headrace_services.alerts.desk import Desk
    from headrace_services.alerts.incidents import announce

    desk = engine.desk if isinstance(engine.desk, Desk) else await _new_desk(engine, plan, tasks)
    announce(engine.incidents, desk, ())


def is_needed(desk: "Desk", plan: Plan) -> bool:
    """To keep a million firing keys in memory for nobody would be a waste."""
    streams = {*dict(plan.outputs), *(n for p in plan.network.pipelines for n in p.streams_read())}
    return bool(
        plan.network.channels_named or desk.orders or desk.offset or ALERT_HISTORY in streams
    )


async def flush(desk: "Desk", engine: Engine, is_stopping: "asyncio.Event") -> None:
    def is_hopeful() -> bool:
        return not desk.has_caught_up or any(
            len(outbox) and engine.now() - (outbox.failing_since or engine.now()) < PATIENCE_S
            for outbox in desk.outboxes.values()
        )

    desk.hurry()
    while is_hopeful() and not is_stopping.is_set():
        await asyncio.sleep(_LOOK_S)


def undelivered(desk: "Desk | None") -> list[tuple[str, int, str]]:
    """Each destination's first word, how many, and why."""
    outboxes = desk.outboxes.items() if desk else ()
    return [(to.split()[0], len(box), box.trouble) for to, box in outboxes if len(box)]
