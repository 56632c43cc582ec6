"""The machines of the partitions that a node has, and what passes between it and the leader."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
import pyarrow as pa
from msgspec import Struct

from headrace_engine.rows import tables
from headrace_engine.stages import Batch, Machine, Moment, Outcome, StatefulStage
from headrace_engine.storage import KeyedStateStore
from headrace_engine.streaming.keyed_state import KeyedState, Layer

T = TypeVar("T")


class Turn(Struct):
    """One step of one partition."""

    owner: str
    """Of its cells."""
    series: str
    """It is new each time that the pipeline is taken up."""
    number: int
    in_flight: list[Layer] | int
    """The changes that may not be stored yet: only how many, for the node that took the last step."""
    batch: Batch
    moment: Moment


class Steps(Struct):
    document: bytes
    stage: str
    turns: list[Turn]


class Done(Struct):
    outcome: Outcome
    changes: Layer


def encode(message: Steps | list[Done]) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_packed)


def decode(data: bytes, kind: type[T]) -> T:
    return msgspec.msgpack.decode(data, type=kind, ext_hook=_unpacked)


def _packed(table: Any) -> msgspec.msgpack.Ext:
    return msgspec.msgpack.Ext(1, tables.pack(table))


def _unpacked(code: int, data: memoryview) -> Any:
    return tables.unpack(pa.py_buffer(data))


class OutOfTurnError(Exception):
    """This node did not take the step before, or has forgotten it."""


class _Kept(Struct):
    cells: KeyedState
    expects: tuple[str, int] | None = None
    machine: Machine | None = None
    used: float = 0.0


class Machines:
    def __init__(self, store: KeyedStateStore, work: Callable[..., Awaitable[Any]]) -> None:
        """`work` runs a job on a worker thread."""
        self._store, self._work = store, work
        self._kept: dict[str, _Kept] = {}

    def forget(self, owner: str) -> None:
        self._kept.pop(owner, None)

    def forget_unused(self, for_s: float) -> None:
        since = time.monotonic() - for_s
        self._kept = {owner: kept for owner, kept in self._kept.items() if kept.used > since}

    async def step(self, stage: StatefulStage, turns: list[Turn]) -> list[Done]:
        ready = [(self._ready(turn), turn) for turn in turns]
        return [*await asyncio.gather(*(self._work(_step, stage, *pair) for pair in ready))]

    def _ready(self, turn: Turn) -> _Kept:
        if isinstance(turn.in_flight, list):
            self._kept[turn.owner] = kept = _Kept(KeyedState(self._store, turn.owner))
            kept.cells.in_flight = deque(turn.in_flight)
        elif (last := self._kept.get(turn.owner)) and last.expects == (turn.series, turn.number):
            kept = last
            while len(kept.cells.in_flight) > turn.in_flight:
                kept.cells.in_flight.popleft()
        else:
            raise OutOfTurnError
        kept.expects, kept.used = None, time.monotonic()
        return kept


def _step(stage: StatefulStage, kept: _Kept, turn: Turn) -> Done:
    kept.cells.begin()
    kept.machine = kept.machine or stage.machine(kept.cells)
    done = Done(kept.machine.step(turn.batch, turn.moment), kept.cells.end())
    if done.changes:
        kept.cells.in_flight.append(done.changes)
    kept.expects = turn.series, turn.number + 1
    return done
