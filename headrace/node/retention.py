"""Retention: a stream forgets the events that are old enough, and that no consumer has yet to read.

Events do not say when they were stored, as those from a pipeline carry the arrival time of their
cause. So each stream's size is noted at intervals. Once such a *mark* is older than the stream's
retention, so are all the events before it.
"""

import math
from collections.abc import Iterable

from headrace_engine.engine import Engine
from headrace_engine.log.consumers import ConsumerRegistry
from headrace_engine.runtime.catalog import Catalog
from headrace_engine.storage.keys import ServerKey
from headrace_engine.storage.state_tree import StateTree

_MARKS_PER_SPAN = 24
_RECHECK_S = 10.0
"""How soon old events expire after the last consumer that needed them has moved on or gone."""


class Retention:
    """Expires events by the catalog's retentions and the registry's offsets. Call `sweep` often."""

    def __init__(
        self, engine: Engine, catalog: Catalog, consumers: ConsumerRegistry, tree: StateTree
    ) -> None:
        self._engine = engine
        self._catalog = catalog
        self._consumers = consumers
        self._marks = tree.child(ServerKey.RETENTION_MARKS)
        self._last_check = -math.inf

    async def sweep(self) -> None:
        spans = self._catalog.retentions()
        marked = [stream for stream, span_s in spans.items() if self._mark_if_due(stream, span_s)]
        now = self._engine.now()
        if abs(now - self._last_check) >= _RECHECK_S:
            self._last_check = now
            limits = self.overdue()
        else:
            limits = self._overdue_among(marked)
        if not limits:
            return
        for consumer in await self._consumers.offsets():
            if consumer.stream in limits:
                limits[consumer.stream] = min(limits[consumer.stream], consumer.needs_from)
        for stream, limit in limits.items():
            if self._catalog.retention_s(stream) == spans[stream]:  # Else it has just changed.
                self._engine.log[stream].expire_before(limit)

    def overdue(self) -> dict[str, int]:
        """By stream that still has events past its retention: the offset at which those end."""
        return self._overdue_among(self._catalog.retentions())

    def _overdue_among(self, streams: Iterable[str]) -> dict[str, int]:
        spans = self._catalog.retentions()
        overdue = {}
        for stream in streams:
            old_sizes = self._old_sizes(stream, spans[stream])
            if old_sizes and old_sizes[-1] > self._engine.log[stream].head.start_offset:
                overdue[stream] = old_sizes[-1]
        return overdue

    def _old_sizes(self, stream: str, span_s: float) -> list[int]:
        """Return the sizes of the marks that are older than the retention."""
        cutoff = self._engine.expiry_clock() - span_s
        marks = self._marks.get(stream, list[tuple[float, int]]) or []
        return [size for time, size in marks if time <= cutoff]

    def _mark_if_due(self, stream: str, span_s: float) -> bool:
        now = self._engine.now()
        marks = self._marks.get(stream, list[tuple[float, int]]) or []
        # Marks from while the system clock was fast would hold retention up until it got there.
        if marks and marks[-1][0] > now:
            marks = [(min(time, now), size) for time, size in marks]
            self._marks.set(stream, marks)
        if marks and now - marks[-1][0] < span_s / _MARKS_PER_SPAN:
            return False
        kept = marks[max(len(self._old_sizes(stream, span_s)) - 1, 0) :]
        self._marks.set(stream, [*kept, (now, self._engine.log[stream].head.end_offset)])
        return True
