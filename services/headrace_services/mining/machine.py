"""The machine of `<mine>`.

Each key has a model, which is stored as a snapshot and a log of the points since. A new snapshot is
written only once the log is long in proportion to it, so that one row does not cost the size of a
large model. Loading a model replays its log. The models that were used last stay in a cache.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import batched, groupby
from typing import Any

import msgspec
from msgspec import Struct

from headrace_broker.faults import failed
from headrace_broker.memory.cache import SizedCache
from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import Node, column
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.columns import keys_of
from headrace_engine.rows.tables import REVISED, Table
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateKey
from headrace_services.mining.model import Model, Point
from headrace_services.stages.keys import inputs_of, times_us

_CACHE_BYTES = 256 * 2**20
_KEYS_AT_ONCE = 256
_BYTES_PER_POINT = 1024
"""A snapshot is due once the log has one point for each so many bytes of the last snapshot."""
_encode = msgspec.msgpack.Encoder().encode


class _LoadedModel(Struct):
    """A key's model in memory, with what is known of its stored form."""

    model: Model
    snapshot_bytes: int
    log: list[Point]
    """The points that the model has learnt since its snapshot."""

    @property
    def cache_bytes(self) -> int:
        return self.snapshot_bytes + 2048


class MineMachine(Machine):
    """Adds to each row the answer of its key's model. The keywords are the attributes of `<mine>`."""

    def __init__(
        self,
        state: State,
        algorithm: type[Model],
        *,
        using: str,
        of: Sequence[str],
        time: str,
        by: Sequence[str],
        target: str,
        clusters: int,
        name: str,
    ) -> None:
        features = {
            f"x{index}": Expression(
                f"a number from {each}", Node("cast", (column(each),), "DOUBLE")
            )
            for index, each in enumerate(of)
        }
        labels = {"y": Expression(target, column(target))} if target else {}
        self.inputs = inputs_of(by, time, **features, **labels)
        self._features = list(features)
        self._has_time = bool(time)
        self._has_target = bool(target)
        self._state = state
        self._algorithm = algorithm
        self._using = using
        self._clusters = clusters
        self._name = name
        self._decode = msgspec.msgpack.Decoder(algorithm).decode
        self._cache = SizedCache[str, _LoadedModel](_CACHE_BYTES)

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        count = batch.rows.num_rows
        if not count:
            return Outcome()
        points = self._points(batch.inputs)
        indices_by_key = defaultdict(list)
        for index, key in enumerate(keys_of(batch.inputs).to_pylist()):
            if all(value is not None and math.isfinite(value) for value in points[index].values):
                indices_by_key[key].append(index)
        flags = tables.flag(batch.rows, REVISED)
        revised = [False] * count if flags is None else flags.to_pylist()
        answers: list[Any] = [None] * count
        keys = list(indices_by_key)
        self._cache.bytes_max = _CACHE_BYTES // moment.partitions
        try:
            for start in range(0, len(keys), _KEYS_AT_ONCE):
                for key, loaded in self._load(keys[start : start + _KEYS_AT_ONCE]).items():
                    indices = indices_by_key[key]
                    learnt = self._answer(loaded.model, indices, points, revised, answers)
                    self._store(key, loaded, learnt)
        except (ValueError, ArithmeticError) as error:
            message = f"{self._using} cannot take these rows: {error}"
            raise failed("error", message, "change the stage, and resume") from None
        rows = tables.with_column(batch.rows, self._name, tables.column_of(answers))
        return Outcome(rows, are_same=True)

    def points_learnt(self, keys: Collection[str]) -> dict[str, int]:
        """Return how many points the model of each of these keys has learnt."""
        return {
            key: loaded.model.points_learnt
            for some in batched(keys, _KEYS_AT_ONCE, strict=False)
            for key, loaded in self._load(some).items()
        }

    def _answer(
        self,
        model: Model,
        indices: list[int],
        points: list[Point],
        revised: list[bool],
        answers: list[Any],
    ) -> list[Point]:
        """Fill in `answers` for the rows `indices` of one key. Return the points that were learnt."""
        learnt: list[Point] = []
        for is_revised, group in groupby(indices, revised.__getitem__):
            run = list(group)
            given = [points[index] for index in run]
            if is_revised:
                # A model cannot unlearn the rows that these replace, so a copy answers for each.
                found = [self._decode(_encode(model)).take([point])[0] for point in given]
            else:
                found = model.take(given)
                learnt += given
            for index, answer in zip(run, found, strict=True):
                answers[index] = answer
        return learnt

    def _points(self, inputs: Table) -> list[Point]:
        features = (inputs[name].to_pylist() for name in self._features)
        values = map(list, zip(*features, strict=True))
        times_s: Sequence[float | None] = [None] * inputs.num_rows
        targets: Sequence[Any] = [None] * inputs.num_rows
        if self._has_time:
            times_s = [time_us / 1e6 for time_us in times_us(inputs).to_pylist()]
        if self._has_target:
            # A model is stored as plain JSON, which has no decimals.
            labelled = msgspec.json.decode(jsonrows.padded_array(inputs.select(["y"])))
            targets = [record["y"] for record in labelled]
        return list(map(Point, values, times_s, targets, strict=False))

    def _load(self, keys: Collection[str]) -> dict[str, _LoadedModel]:
        """Return the models of some keys. They are out of the cache until `_store` puts them back."""
        found = {key: loaded for key in keys if (loaded := self._cache.pop(key))}
        missing = [key for key in keys if key not in found]
        stored = self._state.get(
            prefix + key for key in missing for prefix in (StateKey.MODEL, StateKey.SINCE_MODEL)
        )
        for key in missing:
            snapshot = stored.get(StateKey.MODEL + key, b"")
            model = self._decode(snapshot) if snapshot else self._algorithm.new(self._clusters)
            log = []
            if StateKey.SINCE_MODEL + key in stored:
                log = msgspec.msgpack.decode(stored[StateKey.SINCE_MODEL + key], type=list[Point])
                model.take(log)
            found[key] = _LoadedModel(model, len(snapshot), log)
        return found

    def _store(self, key: str, loaded: _LoadedModel, learnt: list[Point]) -> None:
        """Store a model as a new snapshot or a longer log, and put it back in the cache."""
        if (len(loaded.log) + len(learnt)) * _BYTES_PER_POINT > loaded.snapshot_bytes:
            snapshot = _encode(loaded.model)
            self._state.put(StateKey.MODEL + key, snapshot)
            if loaded.log:
                self._state.delete(StateKey.SINCE_MODEL + key)
            loaded.snapshot_bytes = len(snapshot)
            loaded.log = []
        elif learnt:
            loaded.log += learnt
            self._state.put(StateKey.SINCE_MODEL + key, _encode(loaded.log))
        self._cache.put(key, loaded, loaded.cache_bytes)
