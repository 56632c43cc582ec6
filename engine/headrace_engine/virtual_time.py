"""Virtual time: an event loop whose clock jumps to the next timer whenever nothing else goes on.

An event loop waits for its next timer inside its selector. The selector here advances the clock
instead of waiting, so a wait of days takes no time. There are two exceptions. The clock stands
still while worker threads compute. And it runs at the real pace while calls to real services are
under way, so that those have their real timeouts.
"""

import asyncio
import selectors
import time
from collections.abc import Callable
from typing import Any


class _Clock:
    """The virtual time, and what may keep it from jumping. The loop and its selector share it."""

    def __init__(self, elapsed_s: float, calls_under_way: Callable[[], object]) -> None:
        self.elapsed_s = elapsed_s
        self.calls_under_way = calls_under_way
        self.threads_busy = 0


class _Selector(selectors.DefaultSelector):
    """A selector that advances the clock where another would sleep."""

    def __init__(self, clock: _Clock) -> None:
        super().__init__()
        self._clock = clock

    def select(self, timeout: float | None = None) -> Any:
        clock = self._clock
        if clock.calls_under_way():
            began = time.monotonic()
            ready = super().select(timeout)
            clock.elapsed_s += time.monotonic() - began
            return ready
        if timeout is None or clock.threads_busy:
            # A thread that finishes wakes the selector.
            return super().select(0 if timeout == 0 else None)
        ready = super().select(0)
        if not ready:
            clock.elapsed_s += timeout
        return ready


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """An event loop in virtual time, whose clock starts at `elapsed` seconds."""

    def __init__(self, elapsed: float = 0.0, calls_under_way: Callable[[], object] = bool) -> None:
        self._virtual_clock = _Clock(elapsed, calls_under_way)
        super().__init__(_Selector(self._virtual_clock))

    def time(self) -> float:
        return self._virtual_clock.elapsed_s

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        """Shut the executor down with no timeout, as the clock would jump straight to that."""
        await super().shutdown_default_executor()

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        def done(_: object) -> None:
            self._virtual_clock.threads_busy -= 1

        self._virtual_clock.threads_busy += 1
        future = super().run_in_executor(executor, func, *args)
        future.add_done_callback(done)
        return future
