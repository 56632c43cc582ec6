"""How far a pipeline's input has been put into batches, and what is left of it.

`BatchPlanner` moves the cursor, and `InputWaiter` watches it. It runs ahead of the pipeline's stored
`Position`, which moves only when a batch commits.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.stages import InvokeStage
from headrace_engine.engine import Engine
from headrace_engine.log.shared_scan import SharedScan
from headrace_engine.log.streams import Stream

_BULK_ROWS = 8192
"""So many events at once show that throughput matters more than delay."""
_LOADED_BULK_ROWS = 512
"""The same for a file or a pipe, of which a chunk of wide events has few."""


class SideInput(Struct):
    """A second stream that one stage reads, as a join or a lookup does."""

    stream: Stream
    offset: int
    """The offset of the next event to read."""
    is_read_first: bool
    """Whether the pipeline's own stream must wait until this one has been read."""
    until: int | None = None
    """The offset at which to stop, if the pipeline has `until="caught-up"`."""

    @property
    def backlog(self) -> int:
        end = self.stream.head.end_offset if self.until is None else self.until
        return end - self.offset

    @property
    def is_exhausted(self) -> bool:
        return not self.backlog and (self.stream.head.ended or self.until is not None)


class InputCursor:
    """A pipeline's offsets in its own stream and in its side inputs."""

    def __init__(self, pipeline: Pipeline, engine: Engine, offset: int, until: int | None) -> None:
        self._engine = engine
        self.stream = engine.log[pipeline.source]
        self.offset = offset
        """The offset of the first event that is in no batch yet."""
        self.until = until
        """The offset at which to stop, if the pipeline has `until="caught-up"`."""
        self.side_inputs: dict[str, SideInput] = {}
        """By the id of the stage that reads it."""
        self.is_single_batch = any(stage.each == "all" for stage in within(pipeline, InvokeStage))
        """Whether some stage needs all events of the stream in one batch."""
        self.scan = SharedScan()
        """The scan that the pipeline is part of. It is alone in one until it joins the stream's."""

    @contextmanager
    def sharing_scan(self, weight: int) -> Iterator[None]:
        """Read in the same batches as the other pipelines on the stream that do this."""
        self.scan = self.stream.shared_scan
        with self.scan.reading(self, self.offset, weight):
            yield

    def advance(self, start: int, stop: int) -> None:
        """Move past a batch, which has the events from `start` up to `stop`."""
        if stop - start >= _BULK_ROWS:
            self.scan.add_boundary(stop)
        self.offset = stop
        self.scan.advance(self, stop)

    @property
    def is_one_of_many(self) -> bool:
        """Whether so many pipelines share the scan that they keep the workers busy."""
        return self.scan.has_many_readers

    @property
    def backlog(self) -> int:
        """How many events of the pipeline's own stream are in no batch yet."""
        return self.stream.head.end_offset - self.offset

    @property
    def has_side_backlog(self) -> bool:
        return any(side.backlog for side in self.side_inputs.values())

    @property
    def has_backlog(self) -> bool:
        """Whether its own stream or any side input has such events."""
        return bool(self.backlog) or self.has_side_backlog

    @property
    def is_blocked(self) -> bool:
        """Whether the pipeline's own events must wait for the end of some stream."""
        if self.is_single_batch and self.until is None and not self.stream.head.ended:
            return True
        return any(
            side.is_read_first and self.is_still_loading(side.stream)
            for side in self.side_inputs.values()
        )

    @property
    def is_exhausted(self) -> bool:
        """Whether every event that the pipeline must read is in some batch."""
        head = self.stream.head
        is_at_end = self.offset == self.until or (head.ended and self.offset == head.end_offset)
        return is_at_end and all(
            side.is_read_first or side.is_exhausted for side in self.side_inputs.values()
        )

    def is_still_loading(self, stream: Stream) -> bool:
        """Whether a stream is bounded, as one read from a file is, and has not yet ended."""
        if stream.head.ended:
            return False
        inputs = self._engine.inputs
        return stream.name in inputs.bounded or not (inputs.is_live or inputs.is_replaying)

    def is_bulk(self, count: int) -> bool:
        """Whether so many events of its own stream at once make throughput matter more than delay."""
        return count >= (_LOADED_BULK_ROWS if self.is_still_loading(self.stream) else _BULK_ROWS)
