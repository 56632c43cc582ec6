"""An event loop whose clock leaps to the next timer whenever nothing else is going on."""

import asyncio
import selectors


class _Selector(selectors.DefaultSelector):
    def select(self, timeout=None):
        if self.loop.threads_busy or timeout is None:
            return super().select(None if timeout != 0 else 0)
        ready = super().select(0)
        if not ready:
            self.loop.elapsed += timeout
        return ready


class LeapingLoop(asyncio.SelectorEventLoop):
    def __init__(self, elapsed=0.0):
        self.elapsed, self.threads_busy = elapsed, 0
        selector = _Selector()
        selector.loop = self
        super().__init__(selector)

    def time(self):
        return self.elapsed

    def run_in_executor(self, executor, job, *args):
        self.threads_busy += 1
        future = super().run_in_executor(executor, job, *args)
        future.add_done_callback(lambda _: setattr(self, "threads_busy", self.threads_busy - 1))
        return future
