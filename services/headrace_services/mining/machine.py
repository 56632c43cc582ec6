"""The step of a `<mine>`.

A model is stored as a snapshot and the points since, so that a row does not cost a large model's size.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Collection
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct

from headrace_broker.faults import failed
from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import Node, column
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import REVISED, Table
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateKey
from headrace_engine.streaming.state_backend.columns import keys_of
from headrace_services.mining.element import Mine
from headrace_services.mining.model import Model, Point
from headrace_services.stages.keys import inputs_of, times_us

_CACHE_BYTES, _KEYS_AT_ONCE = 256 * 2**20, 256
_BYTES_A_POINT = 1024
"""A snapshot is due after one point for each so many bytes of the last."""
_encode = msgspec.msgpack.Encoder().encode


class _Kept(Struct):
    model: Model
    size: int
    since: list[Point]

    @property
    def weight(self) -> int:
        return self.size + 2048


class Mining(Machine):
    def __init__(self, stage: Mine, kind: type[Model], state: State) -> None:
        more = {
            f"x{place}": Expression(
                f"a number from {name}", Node("cast", (column(name),), "DOUBLE")
            )
            for place, name in enumerate(stage.of)
        }
        more |= {"y": Expression(stage.target, column(stage.target))} if stage.target else {}
        self.inputs = inputs_of(stage.by, stage.time, **more)
        self._stage, self._kind, self._state = stage, kind, state
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self._cache: OrderedDict[str, _Kept] = OrderedDict()
        self._cached_bytes = 0

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        if not (count := batch.rows.num_rows):
            return Outcome()
        points, places = self._points(batch.inputs), defaultdict(list)
        for place, key in enumerate(keys_of(batch.inputs).to_pylist()):
            if all(value is not None and math.isfinite(value) for value in points[place].values):
                places[key].append(place)
        flags = tables.flag(batch.rows, REVISED)
        revised = [False] * count if flags is None else flags.to_pylist()
        answers: list[Any] = [None] * count
        keys = list(places)
        try:
            for start in range(0, len(keys), _KEYS_AT_ONCE):
                for key, kept in self._loaded(keys[start : start + _KEYS_AT_ONCE]).items():
                    learnt: list[Point] = []
                    for is_revised, run in groupby(places[key], revised.__getitem__):
                        some = list(run)
                        given = [points[place] for place in some]
                        if is_revised:  # A model cannot unlearn the rows that these replace.
                            copies = (self._decode(_encode(kept.model)) for _ in given)
                            found = [
                                copy.take([point])[0]
                                for copy, point in zip(copies, given, strict=True)
                            ]
                        else:
                            found, learnt = kept.model.take(given), learnt + given
                        for place, answer in zip(some, found, strict=True):
                            answers[place] = answer
                    self._store(key, kept, learnt, _CACHE_BYTES // moment.partitions)
        except (ValueError, ArithmeticError) as error:
            message = f"{self._stage.using} cannot take these rows: {error}"
            raise failed("error", message, "change the stage, and resume") from None
        rows = tables.with_column(batch.rows, self._stage.name, tables.column_of(answers))
        return Outcome(rows, are_same=True)

    def _points(self, inputs: Table) -> list[Point]:
        stage, nothing = self._stage, [None] * inputs.num_rows
        values = (inputs[f"x{place}"].to_pylist() for place in range(len(stage.of)))
        times = [t / 1e6 for t in times_us(inputs).to_pylist()] if stage.time else nothing
        targets = (
            [r["y"] for r in jsonrows.records(inputs.select(["y"]))] if stage.target else nothing
        )
        return list(map(Point, map(list, zip(*values, strict=True)), times, targets))

    def _loaded(self, keys: Collection[str]) -> dict[str, _Kept]:
        """They leave the cache until they are stored."""
        found = {key: self._cache.pop(key) for key in keys if key in self._cache}
        self._cached_bytes -= sum(kept.weight for kept in found.values())
        missing = [key for key in keys if key not in found]
        cells = self._state.get(
            kind + key for key in missing for kind in (StateKey.MODEL, StateKey.SINCE_MODEL)
        )
        for key in missing:
            snapshot, since = (
                cells.get(StateKey.MODEL + key, b""),
                cells.get(StateKey.SINCE_MODEL + key),
            )
            model = self._decode(snapshot) if snapshot else self._kind.new(self._stage.clusters)
            found[key] = kept = _Kept(model, len(snapshot), [])
            if since:
                kept.since = msgspec.msgpack.decode(since, type=list[Point])
                model.take(kept.since)
        return found

    def _store(self, key: str, kept: _Kept, points: list[Point], room: int) -> None:
        if (len(kept.since) + len(points)) * _BYTES_A_POINT > kept.size:
            self._state.put(StateKey.MODEL + key, snapshot := _encode(kept.model))
            if kept.since:
                self._state.delete(StateKey.SINCE_MODEL + key)
            kept.size, kept.since = len(snapshot), []
        elif points:
            kept.since += points
            self._state.put(StateKey.SINCE_MODEL + key, _encode(kept.since))
        self._cache[key] = kept
        self._cached_bytes += kept.weight
        while self._cached_bytes > room:
            self._cached_bytes -= self._cache.popitem(last=False)[1].weight
