"""Starts a background task again whenever it raises."""

import asyncio
from collections.abc import Awaitable, Callable

from headrace_broker.backoff import Backoff

_BACKOFF = Backoff(first_s=1.0, max_s=60.0)


def _log(error: Exception, delay_s: float) -> None:
    message = f"a background task has failed, and starts again in {delay_s:.0f} s"
    asyncio.get_running_loop().call_exception_handler({"message": message, "exception": error})


async def restarting(
    task: Callable[[], Awaitable[object]], on_failure: Callable[[Exception, float], None] = _log
) -> None:
    """Run a task until it returns. `on_failure` is given each error, and the delay that follows."""
    now = asyncio.get_running_loop().time
    delay_s = 0.0
    while True:
        started = now()
        try:
            await task()
            return
        except Exception as error:
            has_recovered = now() - started > _BACKOFF.max_s
            delay_s = _BACKOFF.next_s(0.0 if has_recovered else delay_s)
            on_failure(error, delay_s)
        await asyncio.sleep(delay_s)
