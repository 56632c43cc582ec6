"""Virtual time: an event loop whose clock leaps to the next timer whenever nothing else goes on."""

import asyncio
import selectors
import time
from collections.abc import Callable
from typing import Any


class _Selector(selectors.DefaultSelector):
    loop: "VirtualTimeLoop"

    def select(self, timeout: float | None = None) -> Any:
        loop = self.loop
        if loop.calls_under_way():
            began = time.monotonic()
            ready = super().select(timeout)
            loop.elapsed += time.monotonic() - began
            return ready
        if timeout is None or loop.threads_busy:
            return super().select(None if timeout != 0 else 0)
        if not (ready := super().select(0)):
            loop.elapsed += timeout
        return ready


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Its clock stands still while worker threads compute, and runs at the real pace while
    `calls_under_way`, so that a real service has its real timeout."""

    def __init__(self, elapsed: float = 0.0, calls_under_way: Callable[[], object] = bool) -> None:
        self.elapsed, self.calls_under_way, self.threads_busy = elapsed, calls_under_way, 0
        selector = _Selector()
        selector.loop = self
        super().__init__(selector)

    def time(self) -> float:
        return self.elapsed

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        """With no timeout, as the clock would leap to it."""
        await super().shutdown_default_executor()

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        def done(_: object) -> None:
            self.threads_busy -= 1

        self.threads_busy += 1
        future = super().run_in_executor(executor, func, *args)
        future.add_done_callback(done)
        return future
