"""Pacing: a limit on how many tasks are started or woken in one iteration of the event loop.

asyncio runs every ready task before it looks at its sockets and timers again. So whoever wakes
100,000 tasks at once stalls the process for seconds. Such code instead hands the `Pacer` an iterator
of *steps*, each of which starts or wakes one task. A few steps are taken at once. The rest wait in a
queue, and each later iteration takes one slice of them. Each document has a queue, and the queues are
served round-robin, so a burst delays only its own document.

A slice is a count and not a time, so the order of work does not depend on the machine. A step runs
between the turns of tasks, and so never splits what must commit together. No time need pass between
slices, so virtual time stands still during a burst.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextvars import copy_context
from weakref import WeakKeyDictionary

from headrace_broker.queueing import resolve

SLICE = 128
"""The steps that one iteration takes at once. Ordinary work fits in this, and is never queued."""
QUEUED_SLICE = 32
"""The steps that one iteration takes from the queues. A request from outside needs some twenty
iterations, so this sets its latency during a burst."""
_SCAN_SLICE = 512
Steps = Iterator[object]
"""Each `next` does a small piece of work, and must not raise."""
_END = object()


class Pacer:
    """The queues of one event loop. Get it with `pacer`."""

    def __init__(self) -> None:
        self.brakes: list[Callable[[], bool]] = []
        """While one of these is true, the queues wait. Its owner then calls `release_brake`."""
        self.repeats = 0
        """How many times loops have gone round since the last slice."""
        self._queues: dict[str, deque[Steps]] = {}
        self._steps_left = SLICE
        self._is_scheduled = False

    def run(self, queue: str, steps: Steps) -> None:
        """Take steps: now as far as this iteration has room, and otherwise later, in order."""
        self._schedule()
        if queue not in self._queues:
            while self._steps_left > 0:
                if next(steps, _END) is _END:
                    return
                self._steps_left -= 1
        self.defer(queue, steps)

    def defer(self, queue: str, steps: Steps) -> None:
        """Take steps from the next iteration on."""
        self._queues.setdefault(queue, deque()).append(steps)
        self._schedule()

    def release_brake(self) -> None:
        """Go on with the queues, as a brake may have ceased to be true."""
        if self._queues:
            self._schedule()

    def _schedule(self) -> None:
        """Have the next iteration take a slice."""
        if not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._take_slice)

    def _take_slice(self) -> None:
        self._is_scheduled = False
        self._steps_left = SLICE
        self.repeats = 0
        if not self._queues or any(brake() for brake in self.brakes):
            return
        steps_left = QUEUED_SLICE
        while self._queues and steps_left:
            name = next(iter(self._queues))
            queue = self._queues[name]
            if next(queue[0], _END) is _END:
                queue.popleft()
            steps_left -= 1
            del self._queues[name]
            if queue:
                self._queues[name] = queue
        if self._queues:
            self._schedule()


_pacers: WeakKeyDictionary[asyncio.AbstractEventLoop, Pacer] = WeakKeyDictionary()


def pacer() -> Pacer:
    """Return the pacer of the running event loop."""
    loop = asyncio.get_running_loop()
    found = _pacers.get(loop)
    if found is None:
        found = _pacers[loop] = Pacer()
    return found


class Flow:
    """The work of one run, as the pacer sees it. Flows with the same `queue` share that queue."""

    __slots__ = ("pending", "queue")

    def __init__(self, queue: str = "") -> None:
        self.queue = queue
        self.pending = 0
        """How many of its requests wait in the queue. While any does, the run is not idle."""

    def run(self, steps: Steps) -> None:
        """Take steps at the pacer's pace, without waiting for them."""
        self.pending += 1
        pacer().run(self.queue, self._counted(steps))

    def _counted(self, steps: Steps) -> Steps:
        yield from steps
        self.pending -= 1

    def wake(self, futures: Iterable[asyncio.Future[None]]) -> None:
        """Complete these futures at the pacer's pace."""
        self.run(map(resolve, snapshot(futures)))

    async def complete(self, steps: Steps) -> None:
        """Take steps at the pacer's pace, and wait for the last. Cancelling drops the rest."""
        done = asyncio.get_running_loop().create_future()
        context = copy_context()  # A task that a step creates inherits the caller's variables.

        def until_done() -> Steps:
            try:
                while not done.done() and context.run(next, steps, _END) is not _END:
                    yield None
            except Exception as error:
                done.set_exception(error)
            resolve(done)

        self.run(until_done())
        await done

    async def pause(self) -> None:
        """Let the event loop iterate, and wait behind all that is in this flow's queue."""
        resumed = asyncio.get_running_loop().create_future()
        pacer().defer(self.queue, map(resolve, (resumed,)))
        self.pending += 1
        try:
            await resumed
        finally:
            self.pending -= 1


def snapshot[T](items: Iterable[T]) -> Iterator[T]:
    """Return an iterator over the present items, which lets go of each as it yields it.

    A list would keep each finished task and its frames, and then free all of them in one step.
    """
    left = list(items)
    left.reverse()
    return (left.pop() for _ in range(len(left)))


async def in_slices[T](items: Iterable[T]) -> AsyncIterator[T]:
    """Yield items that take microseconds each, and let the event loop iterate after every few hundred."""
    for number, item in enumerate(items, 1):
        yield item
        if number % _SCAN_SLICE == 0:
            await asyncio.sleep(0)


def is_time_to_pause() -> bool:
    """Count one round of a loop that may never wait. Return whether it must `Flow.pause` now."""
    own = pacer()
    own.repeats += 1
    return own.repeats > SLICE
