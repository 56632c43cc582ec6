"""Rows that a stage keeps, found by an address: a log-structured table in its cells.

The addresses are cut into shards, and each batch adds a sorted run to the shards that it touches,
so a commit costs what has changed. Runs are merged now and then, a shard at a time. Only a cache
is in memory, and all ledgers share it.
"""

import itertools
import threading
import weakref
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import tables
from headrace_engine.rows.tables import Column, Table
from headrace_engine.stages import State
from headrace_engine.streaming.state_backend import columns

AT = "_at"
"""A row's address, from 0 to 2**62: a hash of its key, a time, or both."""
NAME = "_name"
"""Text by which a row can be replaced or deleted. Rows of one name must have one address."""
UNTIL = "_until"
"""A number, if the row may go once `expire` has been given that one."""
_KILLS, _VOID = "_kills", "_void"
SHARD_BYTES, RUNS_MAX = 4 * 2**20, 8
_MERGE_BYTES = 32 * 2**20
"""What one batch may rewrite, beyond a few times its own size. Shards fill up all at once."""
_FOREVER = 2**63 - 1


class _Cache:
    def __init__(self, size_max: int) -> None:
        self._room = size_max
        self._items: OrderedDict[tuple[int, str], tuple[Table | Column, int]] = OrderedDict()
        # A ledger is forgotten when it is collected, which may be in the midst of any of these.
        self._lock = threading.RLock()

    def get(self, key: tuple[int, str]) -> Table | Column | None:
        with self._lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def put(self, key: tuple[int, str], value: Table | Column) -> None:
        with self._lock:
            self.drop(key)
            self._items[key] = value, (size := value.get_total_buffer_size() + 2048)
            self._room -= size
            while self._room < 0:
                self.drop(next(iter(self._items)))

    def drop(self, key: tuple[int, str]) -> None:
        with self._lock:
            self._room += self._items.pop(key, (None, 0))[1]


_searched, _written = _Cache(256 * 2**20), _Cache(16 * 2**20)
"""Most of what is written is never looked up, and must not push out what is."""
_numbers = itertools.count()


class _Run(msgspec.Struct, array_like=True):
    id: int
    low: int
    high: int
    size: int
    until: int
    rows: int
    kills: int
    """How many of its rows take the place of others."""


def _forget(state_table: int, shards: dict[int, list[_Run]]) -> None:
    for run, part, cache in itertools.product(
        itertools.chain(*shards.values()), "ar", (_searched, _written)
    ):
        cache.drop((state_table, f"{part}{run.id}"))


class StateTable:
    def __init__(
        self, state: State, name: str, merge: Callable[[Table], Table] | None = None
    ) -> None:
        """`merge` may make fewer rows of some that have not been replaced or deleted."""
        self._state, self._prefix, self._merge = state, f"{name}/", merge
        self._shards: dict[int, list[_Run]] = {0: []} | {
            int(key.rpartition("/s")[2], 16): msgspec.json.decode(value, type=list[_Run])
            for key, value in state.scan(f"{name}/s", f"{name}/t")
        }
        self._starts = sorted(self._shards)
        self._ids = itertools.count(
            max((r.id for s in self._shards.values() for r in s), default=0) + 1
        )
        self._horizon = self._soonest = -_FOREVER
        self._number = next(_numbers)
        weakref.finalize(self, _forget, self._number, self._shards)

    @property
    def is_empty(self) -> bool:
        return not any(self._shards.values())

    def put(self, rows: Table) -> None:
        """Add rows, each in place of all earlier ones of its name."""
        self.add(tables.with_column(rows, _KILLS, tables.repeat(True, rows.num_rows)))

    def delete(self, rows: Table) -> None:
        """Delete all rows of these names."""
        marks = rows.select([name for name in (AT, NAME, UNTIL) if name in rows.column_names])
        self.put(marks.append_column(_VOID, tables.repeat(True, rows.num_rows)))

    def add(self, rows: Table) -> None:
        if not rows.num_rows:
            return
        rows = rows.combine_chunks()
        order = pc.sort_indices(rows[AT])
        budget = _MERGE_BYTES + 4 * rows.nbytes
        for start, first, stop in self._spans(columns.whole(rows[AT]).take(order)):
            runs, parts = self._shards[start], [rows.take(order[first:stop])]
            for _ in range(self._to_merge(start, parts[0]) if budget > 0 else 0):
                parts.insert(0, self._rows(run := runs.pop()))
                self._erase(run)
                budget -= run.size
            self._tree(
                start, self._merged(tables.concat(parts), not runs) if parts[1:] else parts[0]
            )

    def _to_merge(self, start: int, new: Table) -> int:
        """How many of a shard's last runs to merge with new rows."""
        runs, low, size = self._shards[start], new[AT][0].as_py(), new.nbytes
        if not runs:
            return 0
        if 2 * (_kills(new) + sum(run.kills for run in runs[1:])) > runs[0].rows:
            return len(runs)  # Half its rows may have been replaced.
        if size + sum(run.size for run in runs) > 2 * max(SHARD_BYTES, runs[0].size):
            # Where addresses rise with time, a new shard begins and the old runs stay as they are.
            behind = next((place for place, run in enumerate(runs) if run.high >= low), len(runs))
            if behind:
                self._begin_shard(low)
            return len(runs) - behind
        count = 0
        if sum(run.high >= low or run.size < SHARD_BYTES // 32 for run in runs) >= RUNS_MAX:
            # Merging only runs of like size rewrites each row a logarithmic number of times.
            while count < len(runs) and (count < 3 or runs[-1 - count].size <= 2 * size):
                size += runs[-1 - count].size
                count += 1
        return count

    def _begin_shard(self, start: int) -> None:
        if start not in self._shards:
            self._shards[start] = []
            self._starts.insert(bisect_right(self._starts, start), start)

    def _spans(self, ordered: Column) -> list[tuple[int, int, int]]:
        """The shards that sorted addresses fall in, each with the range of those that do."""
        low, high = (max(bisect_right(self._starts, ordered[n].as_py()) - 1, 0) for n in (0, -1))
        starts = self._starts[low : high + 1]
        cuts = pc.search_sorted(ordered, pa.array(starts[1:])).to_pylist() if low < high else []
        spans = zip(starts, [0, *cuts], [*cuts, len(ordered)], strict=True)
        return [span for span in spans if span[1] < span[2]]

    def _merged(self, rows: Table, is_all: bool) -> Table:
        rows = _current(rows, keep_marks=not is_all)
        if is_all and UNTIL in rows.column_names:
            rows = rows.filter(pc.fill_null(pc.greater(rows[UNTIL], self._horizon), True))
        return (self._merge(rows) if self._merge and rows.num_rows else rows).sort_by(AT)

    def _tree(self, start: int, rows: Table) -> None:
        """Store merged rows. If they are all of a shard, and many, it becomes several."""
        count = 1 if self._shards[start] else max(rows.nbytes // SHARD_BYTES, 1)
        addresses = columns.whole(rows[AT])
        for number in range(1, count):
            if (cut := addresses[rows.num_rows * number // count].as_py()) > addresses[0].as_py():
                self._begin_shard(cut)
        spans = self._spans(addresses) if rows.num_rows else []
        if not spans or spans[0][0] != start:
            self._record(start)
        for shard, first, stop in spans:
            # A slice would hold on to the memory of all the rows.
            self._write(shard, rows.take(pa.arange(first, stop)) if spans[1:] else rows)

    def _write(self, start: int, rows: Table) -> None:
        addresses = columns.whole(rows[AT])
        is_lasting = UNTIL not in rows.column_names or rows[UNTIL].null_count
        until = _FOREVER if is_lasting else pc.max(rows[UNTIL]).as_py()
        run = _Run(
            next(self._ids),
            addresses[0].as_py(),
            addresses[-1].as_py(),
            rows.nbytes,
            until,
            rows.num_rows,
            _kills(rows),
        )
        self._state.put(f"{self._prefix}r{run.id}", tables.pack(rows))
        _written.put((self._number, f"r{run.id}"), rows)
        _written.put((self._number, f"a{run.id}"), addresses)
        self._shards[start].append(run)
        self._soonest = min(self._soonest, until)
        self._record(start)

    def _record(self, start: int) -> None:
        if runs := self._shards[start]:
            self._state.put(f"{self._prefix}s{start:x}", msgspec.json.encode(runs))
            return
        self._state.delete(f"{self._prefix}s{start:x}")
        if start:
            del self._shards[start]
            self._starts.remove(start)

    def _erase(self, run: _Run) -> None:
        self._state.delete(f"{self._prefix}r{run.id}")
        _forget(self._number, {0: [run]})

    def _rows(self, run: _Run, cache: _Cache = _written) -> Table:
        key = self._number, f"r{run.id}"
        if (rows := _searched.get(key)) is None:
            if (rows := _written.get(key)) is None:
                (data,) = self._state.get([self._prefix + key[1]]).values()
                rows = tables.unpack(data)
            _written.drop(key)
            cache.put(key, rows)
        return rows

    def _addresses(self, run: _Run, cache: _Cache) -> Column:
        """They are cached by themselves, as most searches find nothing."""
        key = self._number, f"a{run.id}"
        if (addresses := _searched.get(key)) is None:
            if (addresses := _written.get(key)) is None:
                addresses = pc.add(columns.whole(self._rows(run)[AT]), 0)
            _written.drop(key)
            cache.put(key, addresses)
        return addresses

    def find(self, *addresses: Column) -> Table | None:
        """The rows at those addresses. Those at one address are in the order that they were added."""
        wanted = pa.concat_arrays([columns.whole(part) for part in addresses])
        if self.is_empty or not len(wanted):
            return None
        ordered, parts = pc.unique(wanted).sort(), []
        for start, first, stop in self._spans(ordered):
            low, high = ordered[first].as_py(), ordered[stop - 1].as_py()
            for run in self._shards[start]:
                if run.low <= high and low <= run.high:
                    _, places = columns.matches(
                        self._addresses(run, _searched), ordered[first:stop]
                    )
                    parts += [self._rows(run, _searched).take(places)] if len(places) else []
        return _found(parts)

    def names(self, most: int) -> Column | None:
        """The names of all rows, and of some that have gone. None if they are more than `most`."""
        runs = self._runs_from(0)
        if sum(run.rows for run in runs) > most:
            return None
        parts = [columns.whole(self._rows(run, _searched)[NAME]) for run in runs]
        return pa.concat_arrays([pa.array([], pa.string()), *parts])

    def everything(self) -> Table | None:
        return self.between(0, _FOREVER)

    def _runs_from(self, low: int, high: int = _FOREVER) -> list[_Run]:
        starts = self._starts[
            max(bisect_right(self._starts, low) - 1, 0) : bisect_right(self._starts, high)
        ]
        return [
            r for start in starts for r in self._shards[start] if r.low <= high and low <= r.high
        ]

    def between(self, low: int, high: int) -> Table | None:
        """The same for all addresses from `low` to `high`."""
        parts = []
        for run in self._runs_from(low, high) if low <= high else ():
            rows, bounds = self._rows(run), pa.array([low, min(high, run.high) + 1])
            first, stop = pc.search_sorted(rows[AT], bounds).to_pylist()
            parts += [rows.slice(first, stop - first)] if first < stop else []
        return _found(parts)

    def first_from(self, low: int) -> int | None:
        """The least address from there on that a row has, or has had."""
        best = _FOREVER
        for run in self._runs_from(low):
            if low <= run.low:
                best = min(best, run.low)
            elif best > low:
                addresses = self._addresses(run, _written)
                best = min(
                    best, addresses[pc.search_sorted(addresses, pa.scalar(low)).as_py()].as_py()
                )
        return best if best < _FOREVER else None

    def reach(self, low: int, size_bytes: int) -> int | None:
        """How far from `low` about that many bytes go. None if that takes in all the rest."""
        for start in self._starts[max(bisect_right(self._starts, low) - 1, 0) :]:
            if size_bytes <= 0 and start > low:
                return start
            size_bytes -= sum(run.size for run in self._shards[start])
        return None

    def expire(self, horizon: int) -> None:
        """Rows whose time is up may go from now on. Until they have, they are still found."""
        self._horizon = horizon
        if horizon < self._soonest:
            return
        for start in list(self._starts):
            runs, count = self._shards[start], len(self._shards[start])
            # Oldest first, lest a row come back that a later one has replaced.
            while runs and runs[0].until <= horizon:
                self._erase(runs.pop(0))
            if len(runs) < count:
                self._record(start)
        self._soonest = min(
            (runs[0].until for runs in self._shards.values() if runs), default=_FOREVER
        )


def _kills(rows: Table) -> int:
    return (pc.sum(rows[_KILLS]).as_py() or 0) if _KILLS in rows.column_names else 0


def _current(rows: Table, keep_marks: bool) -> Table:
    if (kills := tables.flag(rows, _KILLS)) is not None:
        places = tables.places(rows.num_rows)
        last_kill = columns.last_by(pc.if_else(kills, places, None), columns.codes(rows[NAME]))
        rows = rows.filter(pc.fill_null(pc.greater_equal(places, last_kill), True))
    if keep_marks:
        return rows
    if (void := tables.flag(rows, _VOID)) is not None:
        rows = rows.filter(pc.invert(void))
    return rows.drop_columns([name for name in (_KILLS, _VOID) if name in rows.column_names])


def _found(parts: list[Table]) -> Table | None:
    rows = _current(tables.concat(parts), keep_marks=False) if parts else None
    return rows if rows is not None and rows.num_rows else None
