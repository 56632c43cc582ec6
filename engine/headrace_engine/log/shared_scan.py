"""Lets many pipelines read one stream in the same large batches, as a database's shared scan does.

A batch has a fixed cost for each pipeline and each stateful stage, but its events are in memory only
once. So the more of those read a stream in bulk, the larger the batches should be. They should also
end at the same offsets, as only the same rows let pipelines share a result (`rows/sharing.py`).

Nothing here is stored, and no reader waits for another. One that falls too far behind reads from the
store, in batches of the usual size.
"""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from headrace_broker.memory import usage
from headrace_engine.log.cache import Batch

_WEIGHT_PER_SCALE = 8
_SCALE_MAX = 4
_HELD_BYTES_PER_SCALE = 24 * 2**20
_HELD_BATCHES = 4096
_BOUNDARIES = 16


class SharedScan:
    """The pipelines that are reading one stream, and the appended batches that some have yet to read."""

    def __init__(self) -> None:
        self._offsets: dict[Hashable, int] = {}
        self._weight = 0
        self._held: list[Batch] = []
        self._held_bytes = 0
        self._boundaries: deque[int] = deque(maxlen=_BOUNDARIES)
        """The offsets at which the latest large batches end, in order."""

    @property
    def scale(self) -> int:
        """How many times the usual size a batch may be, for the weight of these readers."""
        return min(max(self._weight // _WEIGHT_PER_SCALE, 1), _SCALE_MAX)

    @property
    def slowdown(self) -> int:
        """About how many times longer than usual a batch takes: it is larger, and has more readers."""
        return self.scale**2

    @property
    def has_many_readers(self) -> bool:
        """Whether there are enough readers to keep the workers busy with one batch each."""
        return len(self._offsets) >= 2 * _WEIGHT_PER_SCALE

    def scale_at(self, offset: int) -> int:
        """Return the same for a batch that starts at an offset. Only held events are shared."""
        return self.scale if self._held and self._held[0].start <= offset else 1

    @property
    def batches(self) -> Sequence[Batch]:
        """The held batches. They are consecutive, and end where the stream does."""
        return self._held

    def add(self, batch: Batch) -> None:
        """Hold a batch that has just been appended, if the readers are many."""
        if self.scale > 1 or self._held:
            usage.reclaimables.add(self)
            self._held.append(batch)
            self._held_bytes += batch.table.get_total_buffer_size()
            self._release()

    def reclaim(self) -> None:
        self._held = []
        self._held_bytes = 0

    @contextmanager
    def reading(self, reader: Hashable, offset: int, weight: int) -> Iterator[None]:
        """Count a reader for as long as it reads. `weight` is how many fixed costs its batch has."""
        self._offsets[reader] = offset
        self._weight += weight
        try:
            yield
        finally:
            del self._offsets[reader]
            self._weight -= weight
            self._release()

    def advance(self, reader: Hashable, offset: int) -> None:
        """Record the offset of a reader's next event."""
        self._offsets[reader] = offset
        self._release()

    def add_boundary(self, offset: int) -> None:
        """Record where a reader has ended a large batch, for the others to end theirs."""
        if len(self._offsets) > 1 and self.boundary_after(offset - 1) is None:
            self._boundaries.append(offset)

    def boundary_after(self, offset: int) -> int | None:
        """Return where a batch that starts at this offset should end, if another reader has decided."""
        return next((stop for stop in self._boundaries if stop > offset), None)

    def _release(self) -> None:
        """Drop the batches that all have read, and the oldest of those for which there is no room."""
        bytes_max = self.scale * _HELD_BYTES_PER_SCALE
        while self._held:
            start, table, _ = self._held[0]
            has_room = self._held_bytes <= bytes_max and len(self._held) <= _HELD_BATCHES
            stop = start + table.num_rows
            if has_room and self._offsets and min(self._offsets.values()) < stop:
                return
            del self._held[0]
            self._held_bytes -= table.get_total_buffer_size()
