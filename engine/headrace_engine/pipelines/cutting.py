"""Where a pipeline stands in its stream, and what its next batch is."""

import asyncio
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from headrace_dscl.elements.activities import Pipeline
from headrace_engine.context import Context
from headrace_engine.control.position import CLOSED, REPLAYS, STARTS
from headrace_engine.rows import tables
from headrace_engine.rows.tables import ARRIVED, Table

_TICK_MIN_S = 0.05
_DISK_POLL_S = 1.0


class Position(Struct):
    offset: int = 0
    number: int = 0
    """Of the next batch."""
    now_us: int = 0
    until: int | None = None
    """Where it has caught up."""
    finished: bool = False


class Cut(Struct):
    """All that makes a batch. It is durable before any call goes out, and so is what the call sends."""

    number: int
    offset: int
    stop: int
    now_us: int
    final: bool
    quiet_us: int
    """How long the pipeline had been waiting for it."""
    replays: list[tuple[str, dict[str, Any]]]
    """Dead letters, each with the stage where it goes in again."""


def first_position(pipeline: Pipeline, context: Context, inherited: Position | None) -> Position:
    context.run.place.child(REPLAYS).child(CLOSED).drop(pipeline.id)
    size = context.run.engine.log[pipeline.source].head.size
    offset = (
        size
        if pipeline.start == "latest"
        else context.run.place.child(STARTS).get(pipeline.source, int) or 0
    )
    position = Position(inherited.offset, 0, inherited.now_us) if inherited else Position(offset)
    position.until = size if pipeline.until == "caught-up" and context.run.engine.live else None
    return position


class Cutter:
    def __init__(self, pipeline: Pipeline, context: Context, position: Position) -> None:
        self._id, self._context, self._engine = pipeline.id, context, context.run.engine
        self._stream = self._engine.log[pipeline.source]
        self._replays = context.run.place.child(REPLAYS)
        self._offset, self.number, self._now_us, self._until = (
            position.offset,
            position.number,
            position.now_us,
            position.until,
        )
        self._loop = asyncio.get_running_loop()
        self._quiet_since = self._loop.time()
        # After a restart only the stages know whether they are waiting for time to pass.
        self._tick_due = self._engine.live and position.number > 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def backlog(self) -> int:
        return self._stream.head.size - self._offset

    def abandon(self) -> None:
        """Forget the position and the batches in flight, whose replays wait for the next try."""
        place = self._context.place
        for key, batch in list(place.children.items()):
            if (cut := batch.get("cut", Cut)) and cut.replays:
                self._replays.set(
                    self._id, [*(self._replays.get(self._id, list) or ()), *cut.replays]
                )
            place.drop(key)
        place.drop("position")

    def tick_after(self, quiet_s: float | None) -> None:
        """Cut an empty batch if that long passes with no other."""

        def tick() -> None:
            self._tick_due = True
            self._stream.nudge()

        if self._timer:
            self._timer.cancel()
        if quiet_s is not None:
            self._timer = self._loop.call_at(self._quiet_since + max(quiet_s, _TICK_MIN_S), tick)

    async def wait(self) -> float:
        """Wait until there is a batch to cut, and say how long the stream was quiet."""
        context, began = self._context, self._loop.time()
        self._quiet_since = began

        def otherwise() -> object:
            recorded = f"batch {self.number}" in context.place.children
            return (
                recorded
                or self._tick_due
                or self._offset == self._until
                or self._replays.get(self._id, list)
            )

        await self._stream.has(self._offset, context.scope, otherwise)
        quiet_s = self._loop.time() - began
        self.tick_after(None)
        self._tick_due = False
        while self._engine.disk_is_low():
            with context.run.waiting("disk", self._id, "the disk is down to its reserve"):
                await context.scope.sleep(_DISK_POLL_S)
        return quiet_s

    async def cut(self, rows_max: int, quiet_s: float) -> tuple[Cut, Table]:
        key, head = f"batch {self.number}", self._stream.head
        recorded = self._context.place.children.get(key)
        cut = recorded.get("cut", Cut) if recorded else None
        stop = (
            cut.stop
            if cut
            else min(self._offset + rows_max, head.size if self._until is None else self._until)
        )
        final = self._offset == self._until or (head.ended and self._offset == head.size)
        parts: list[Table] = []
        while (reached := self._offset + sum(part.num_rows for part in parts)) < stop and (
            cut or not parts
        ):
            parts.append(await self._stream.read(reached, stop - reached))
        rows = pa.concat_tables(parts) if parts else tables.table_of([], 0)
        if cut is None:
            now_us = pc.max(rows[ARRIVED]).as_py() or (
                round(self._engine.now() * 1e6) if self._engine.live else 0
            )
            replays = self._replays.get(self._id, list) or []
            self._replays.drop(self._id)
            if final:
                self._replays.child(CLOSED).set(self._id, True)
            cut = Cut(
                self.number,
                self._offset,
                reached,
                max(self._now_us, now_us),
                final,
                round(quiet_s * 1e6),
                replays,
            )
            self._context.place.child(key).set("cut", cut)
        self._offset, self.number, self._now_us = cut.stop, cut.number + 1, cut.now_us
        return cut, rows
