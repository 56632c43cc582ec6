"""Retention: a stream forgets the events that are old enough, and that no consumer has yet to read.

Events do not say when they were stored, as those from a pipeline carry the arrival time of their
cause. So each stream's size is noted at intervals. Once such a *mark* is older than the stream's
retention, so are all the events before it.
"""

from headrace_engine.engine import Engine
from headrace_engine.log.consumers import ConsumerRegistry
from headrace_engine.runtime.catalog import Catalog
from headrace_engine.storage.keys import ServerKey
from headrace_engine.storage.state_tree import StateTree

_MARKS_PER_SPAN = 24


class Retention:
    """Expires events by the catalog's retentions and the registry's offsets. Call `sweep` often."""

    def __init__(
        self, engine: Engine, catalog: Catalog, consumers: ConsumerRegistry, tree: StateTree
    ) -> None:
        self._engine = engine
        self._catalog = catalog
        self._consumers = consumers
        self._marks = tree.child(ServerKey.RETENTION_MARKS)

    async def sweep(self) -> None:
        spans = self._catalog.retentions()
        limits = {}
        for stream, span_s in spans.items():
            old_until = self._mark(stream, span_s)
            if old_until > self._engine.log[stream].head.start_offset:
                limits[stream] = old_until
        if not limits:
            return
        for consumer in await self._consumers.offsets():
            if consumer.stream in limits:
                limits[consumer.stream] = min(limits[consumer.stream], consumer.needs_from)
        for stream, limit in limits.items():
            if self._catalog.retention_s(stream) == spans[stream]:  # Else it has just changed.
                self._engine.log[stream].expire_before(limit)

    def _mark(self, stream: str, span_s: float) -> int:
        """If a mark is due, make it, and return the offset before which events are old. Else 0."""
        now = self._engine.now()
        marks = self._marks.get(stream, list[tuple[float, int]]) or []
        # Marks from while the system clock was fast would hold retention up until it got there.
        if marks and marks[-1][0] > now:
            marks = [(min(time, now), size) for time, size in marks]
            self._marks.set(stream, marks)
        if marks and now - marks[-1][0] < span_s / _MARKS_PER_SPAN:
            return 0
        cutoff = self._engine.expiry_clock() - span_s
        old_sizes = [size for time, size in marks if time <= cutoff]
        kept = marks[max(len(old_sizes) - 1, 0) :]
        self._marks.set(stream, [*kept, (now, self._engine.log[stream].head.end_offset)])
        return old_sizes[-1] if old_sizes else 0
