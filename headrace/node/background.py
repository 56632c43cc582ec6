"""Keeps each of a node's background loops going, whatever becomes of the others."""

import asyncio

import structlog

from headrace.runtime import Loop
from headrace_broker.backoff import Backoff
from headrace_engine.incidents import Incidents

TASK_FAILED = "headrace.task-failed"
_BACKOFF = Backoff(first_s=1.0, max_s=60.0)


async def supervise(name: str, loop: Loop, incidents: Incidents) -> None:
    """Run a loop. Whenever it fails, log that, report an incident, and start it again after a delay.

    A failed commit never comes this way. The journal's own task raises it, which cancels this one.
    """
    now = asyncio.get_running_loop().time
    delay_s = 0.0
    while True:
        started = now()
        try:
            await loop()
            return
        except Exception as error:
            has_recovered = now() - started > _BACKOFF.max_s
            delay_s = _BACKOFF.next_s(0.0 if has_recovered else delay_s)
            structlog.get_logger().exception("task failed", task=name, retry_in_s=delay_s)
            cause = f"{type(error).__name__}: {error}"
            message = f"The background task {name} has failed, and is tried again: {cause}"
            incidents.report(TASK_FAILED, {"task": name}, message, {})
        await asyncio.sleep(delay_s)
