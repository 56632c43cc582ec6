"""A table of Arrow rows in a stage's keyed state: a log-structured merge tree, as RocksDB is.

Every row has an *address*, which the stage computes from a key's hash, a time, or both. The range
of addresses is divided into *shards*. A shard is a list of *runs*, oldest first, and a run is an
immutable table sorted by address, which is stored as one value of the keyed state.

- A write adds a run to each shard that it touches, so a commit costs only what has changed.
- To replace or delete rows, a later row is written that supersedes those with the same name. For a
  deletion that row is a *tombstone*.
- A read searches the runs that may hold its addresses, and drops what has been superseded.
- Writes now and then merge the runs of a shard (compaction), which drops superseded and expired
  rows for good. A shard that has grown too large is split then.

Only the list of runs and a cache (`run_cache.py`) are in memory. The rows at one address cannot be
split among shards, so a shard may grow without bound. Compaction then leaves its older runs as they
are, and a read that would return more than `State.read_bytes_max` raises.
"""

import itertools
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import columns, tables
from headrace_engine.rows.tables import Column, Table
from headrace_engine.stages import State
from headrace_engine.streaming.state_backend.run_cache import ADDRESSES, ROWS, RunCache

AT = "_at"
"""The column of a row's address, from 0 to 2**62."""
NAME = "_name"
"""The column of the text by which a row is replaced or deleted. Rows of one name share an address."""
UNTIL = "_until"
"""The column of a row's expiry. The row may be dropped once `expire` has been given that number."""
_SUPERSEDES = "_kills"
"""True for a row that supersedes all earlier rows of its name."""
_TOMBSTONE = "_void"
"""True for such a row that stands for a deletion."""

SHARD_BYTES = 4 * 2**20
RUNS_MAX = 8
"""A shard is compacted when it has this many runs that are small or that overlap a new one."""
_MERGE_BYTES = 32 * 2**20
"""What one write may rewrite, beyond a few times its own size. Shards tend to fill up all at once."""
_COMPACTION_BYTES_MAX = 32 * 2**20
"""The most that one compaction reads."""
_FOREVER = 2**63 - 1


class StateTooLargeError(Exception):
    """A step needs more of its state at once than the memory budget allows."""


class Extent(NamedTuple):
    """How much some runs hold, including rows that have been superseded."""

    row_count: int
    size_bytes: int


class _Run(msgspec.Struct, array_like=True):
    """The metadata of one sorted run."""

    id: int
    low: int
    """Its lowest address."""
    high: int
    """Its highest address."""
    size: int
    """In bytes."""
    until: int
    """When the last of its rows expires."""
    rows: int
    superseding: int = msgspec.field(name="kills")
    """How many of its rows supersede others."""


class _Span(NamedTuple):
    """The part of a sorted column of addresses that falls in one shard."""

    shard: int
    first: int
    stop: int


def _evict_all(cache: RunCache, shards: dict[int, list[_Run]]) -> None:
    for runs in shards.values():
        for run in runs:
            cache.evict(run.id)


class StateTable:
    """Rows that a stage keeps and finds by address. Each must have the column `AT`.

    A read returns None, and never an empty table, if it finds no row.
    """

    def __init__(
        self, state: State, name: str, merge: Callable[[Table], Table] | None = None
    ) -> None:
        """`merge` is applied during compaction, and may combine rows into fewer, as partial sums can be."""
        self._state = state
        self._name = name
        self._merge = merge
        self._shards: dict[int, list[_Run]] = {0: []}
        """The runs of each shard. A shard is known by the lowest address that it covers."""
        for key, value in state.scan(f"{name}/s", f"{name}/t"):
            shard = int(key.rpartition("/s")[2], 16)
            self._shards[shard] = msgspec.json.decode(value, type=list[_Run])
        self._starts = sorted(self._shards)
        last_id = max((run.id for runs in self._shards.values() for run in runs), default=0)
        self._run_ids = itertools.count(last_id + 1)
        self._horizon = -_FOREVER
        """What `expire` was last given."""
        self._next_expiry = -_FOREVER
        """No run can be dropped before this horizon."""
        self._cache = RunCache()
        weakref.finalize(self, _evict_all, self._cache, self._shards)

    @property
    def is_empty(self) -> bool:
        return not any(self._shards.values())

    # Writing.

    def put(self, rows: Table) -> None:
        """Add rows, each in place of all earlier rows of its name."""
        self.add(tables.with_column(rows, _SUPERSEDES, tables.repeat(True, rows.num_rows)))

    def delete(self, rows: Table) -> None:
        """Delete all rows that have the name of any of these."""
        keys = rows.select([name for name in (AT, NAME, UNTIL) if name in rows.column_names])
        self.put(keys.append_column(_TOMBSTONE, tables.repeat(True, rows.num_rows)))

    def add(self, rows: Table) -> None:
        """Add rows beside those that are there."""
        if not rows.num_rows:
            return
        rows = rows.combine_chunks()
        order = pc.sort_indices(rows[AT])
        budget_bytes = _MERGE_BYTES + 4 * rows.nbytes
        for shard, first, stop in self._spans(columns.contiguous(rows[AT]).take(order)):
            runs = self._shards[shard]
            new = rows.take(order[first:stop])
            if _TOMBSTONE in new.column_names and _is_oversized(runs):
                self._drop_deleted(shard, new)
            merge_count = self._plan_compaction(shard, new) if budget_bytes > 0 else 0
            if merge_count:
                parts = [new]
                for _ in range(merge_count):
                    run = runs.pop()
                    parts.insert(0, self._rows(run))
                    self._delete_run(run)
                    budget_bytes -= run.size
                new = self._compact(tables.concat_unmarked(parts), is_whole_shard=not runs)
            self._store(shard, new)

    def extract(self, choose: Callable[[Table], Column]) -> Table | None:
        """Remove and return the rows for which `choose` gives true. This reads the whole table."""
        parts = []
        for shard in list(self._starts):
            runs = self._shards[shard]
            rows = _read_result([self._rows(run) for run in runs])
            if not rows or not pc.any(is_chosen := choose(rows)).as_py():
                continue
            parts.append(rows.filter(is_chosen))
            while runs:
                self._delete_run(runs.pop())
            self._store(shard, rows.filter(pc.invert(is_chosen)).sort_by(AT))
        return tables.concat_unmarked(parts) if parts else None

    def expire(self, horizon: int) -> None:
        """Let the rows go whose `UNTIL` is at most `horizon`. Reads may still find them for a while."""
        self._horizon = horizon
        if horizon < self._next_expiry:
            return
        for shard in list(self._starts):
            runs = self._shards[shard]
            count_before = len(runs)
            # Oldest first, or a row might come back that a later one has superseded.
            while runs and runs[0].until <= horizon:
                self._delete_run(runs.pop(0))
            if len(runs) < count_before:
                self._save_shard(shard)
        expiries = (runs[0].until for runs in self._shards.values() if runs)
        self._next_expiry = min(expiries, default=_FOREVER)

    def _plan_compaction(self, shard: int, new: Table) -> int:
        """Return how many of a shard's newest runs to merge with new rows. It may add a shard."""
        runs = self._shards[shard]
        if not runs:
            return 0
        low = new[AT][0].as_py()
        size = new.nbytes
        superseding = _count_superseding(new) + sum(run.superseding for run in runs[1:])
        can_merge_all = not _is_oversized(runs)
        if can_merge_all and 2 * superseding > runs[0].rows:
            return len(runs)  # Half the rows of the oldest run may have been superseded.
        if size + sum(run.size for run in runs) > 2 * max(SHARD_BYTES, runs[0].size):
            # Where addresses rise with time, a new shard begins and the old runs stay as they are.
            untouched = next((n for n, run in enumerate(runs) if run.high >= low), len(runs))
            if not _is_oversized(runs[untouched:]):
                if untouched:
                    self._add_shard(low)
                return len(runs) - untouched
        count = 0
        if sum(run.high >= low or run.size < SHARD_BYTES // 32 for run in runs) >= RUNS_MAX:
            # Merging only runs of like size rewrites each row a logarithmic number of times.
            for run in reversed(runs):
                is_alike = run.size <= 2 * size or (can_merge_all and count < 3)
                if not is_alike or _is_oversized(runs[-1 - count :]):
                    break
                size += run.size
                count += 1
        return count

    def _drop_deleted(self, shard: int, tombstones: Table) -> None:
        """Rewrite a shard's runs one at a time, without the rows that these delete."""
        runs = self._shards[shard]
        names = tombstones[NAME].filter(tombstones[_TOMBSTONE])
        older = runs.copy()
        runs.clear()
        for run in older:
            rows = self._rows(run)
            kept = rows
            if NAME in rows.column_names:
                kept = rows.filter(pc.invert(columns.among(rows[NAME], names)))
            if kept.num_rows == rows.num_rows:
                runs.append(run)
                continue
            self._delete_run(run)
            if kept:
                self._write_run(shard, kept)

    def _compact(self, rows: Table, *, is_whole_shard: bool) -> Table:
        """Sort the rows of several runs, and drop those that are no longer needed.

        Tombstones and expired rows must stay unless these are all rows of the shard, as they may
        supersede rows in older runs.
        """
        rows = _current(rows, keep_markers=not is_whole_shard)
        if is_whole_shard and UNTIL in rows.column_names:
            rows = rows.filter(pc.fill_null(pc.greater(rows[UNTIL], self._horizon), True))
        if self._merge and rows.num_rows:
            rows = self._merge(rows)
        return rows.sort_by(AT)

    def _store(self, shard: int, rows: Table) -> None:
        """Store sorted rows. If they are all of a shard, and many, split the shard into several."""
        shard_count = 1 if self._shards[shard] else max(rows.nbytes // SHARD_BYTES, 1)
        addresses = columns.contiguous(rows[AT])
        for number in range(1, shard_count):
            boundary = addresses[rows.num_rows * number // shard_count].as_py()
            if boundary > addresses[0].as_py():
                self._add_shard(boundary)
        spans = self._spans(addresses) if rows.num_rows else []
        if not spans or spans[0].shard != shard:
            self._save_shard(shard)  # It gets no new run, but may have lost some.
        for span in spans:
            # `take` copies. A slice would hold on to the memory of all the rows.
            part = rows.take(pa.arange(span.first, span.stop)) if len(spans) > 1 else rows
            self._write_run(span.shard, part)

    def _write_run(self, shard: int, rows: Table) -> None:
        addresses = columns.contiguous(rows[AT])
        never_expires = UNTIL not in rows.column_names or rows[UNTIL].null_count
        run = _Run(
            id=next(self._run_ids),
            low=addresses[0].as_py(),
            high=addresses[-1].as_py(),
            size=rows.nbytes,
            until=_FOREVER if never_expires else pc.max(rows[UNTIL]).as_py(),
            rows=rows.num_rows,
            superseding=_count_superseding(rows),
        )
        self._state.put(self._run_key(run), tables.pack(rows))
        self._cache.put(ROWS, run.id, rows)
        self._cache.put(ADDRESSES, run.id, addresses)
        self._shards[shard].append(run)
        self._next_expiry = min(self._next_expiry, run.until)
        self._save_shard(shard)

    def _delete_run(self, run: _Run) -> None:
        self._state.delete(self._run_key(run))
        self._cache.evict(run.id)

    def _run_key(self, run: _Run) -> str:
        return f"{self._name}/r{run.id}"

    def _add_shard(self, start: int) -> None:
        if start not in self._shards:
            self._shards[start] = []
            self._starts.insert(bisect_right(self._starts, start), start)

    def _save_shard(self, shard: int) -> None:
        """Store a shard's list of runs. An empty shard is removed, unless it is the first."""
        key = f"{self._name}/s{shard:x}"
        if runs := self._shards[shard]:
            self._state.put(key, msgspec.json.encode(runs))
            return
        self._state.delete(key)
        if shard:
            del self._shards[shard]
            self._starts.remove(shard)

    # Reading.

    def find(self, *addresses: Column) -> Table | None:
        """Return the rows at those addresses. Rows at one address are in the order of their writing."""
        wanted = pa.concat_arrays([columns.contiguous(part) for part in addresses])
        if self.is_empty or not len(wanted):
            return None
        ordered = pc.unique(wanted).sort()
        return self._collect(self._found(ordered))

    def _found(self, ordered: Column) -> Iterator[Table]:
        for shard, first, stop in self._spans(ordered):
            low = ordered[first].as_py()
            high = ordered[stop - 1].as_py()
            for run in self._shards[shard]:
                if run.low <= high and low <= run.high:
                    stored = self._addresses(run, is_lookup=True)
                    _, indices = columns.matches(stored, ordered[first:stop])
                    if len(indices):
                        yield self._rows(run, is_lookup=True).take(indices)

    def between(
        self, low: int, high: int, choose: Callable[[Table], Column] | None = None
    ) -> Table | None:
        """Return the rows at all addresses from `low` to `high`, both included.

        `choose` filters each run as it is read. It must treat the rows of one name alike.
        """
        parts = (self._slice(run, low, high) for run in self._runs_between(low, high))
        if choose:
            parts = (part.filter(choose(part)) for part in parts if part)
        return self._collect(parts)

    def in_ranges(self, lows: range, width: int) -> Table | None:
        """Return the rows in several ranges of addresses, each of which is `width` wide."""

        def parts() -> Iterator[Table]:
            for run in self._runs_between(lows[0], lows[-1] + width - 1):
                near = lows[bisect_left(lows, run.low - width + 1) : bisect_right(lows, run.high)]
                if near:
                    rows = self._rows(run)
                    bounds = pa.arange(near.start, near[-1] + 1, near.step)
                    starts = pc.search_sorted(rows[AT], bounds)
                    stops = pc.search_sorted(rows[AT], pc.add(bounds, width))
                    yield rows.take(columns.expand_ranges(starts, stops)[1])

        return self._collect(parts())

    def runs(self, low: int, high: int) -> Iterator[tuple[int, Callable[[], Table]]]:
        """Yield, in order, the lowest address of each run in a range and a reader of its part of that.

        The rows include tombstones, and those that have been superseded.
        """
        for run in sorted(self._runs_between(low, high), key=lambda run: run.low):
            yield run.low, partial(self._slice, run, low, high)

    def extent(self, low: int = 0, high: int = _FOREVER) -> Extent:
        """Measure the runs that may have rows from `low` to `high`, without reading them."""
        runs = self._runs_between(low, high)
        return Extent(sum(run.rows for run in runs), sum(run.size for run in runs))

    def _slice(self, run: _Run, low: int, high: int) -> Table:
        rows = self._rows(run)
        bounds = pa.array([low, min(high, run.high) + 1])
        first, stop = pc.search_sorted(rows[AT], bounds).to_pylist()
        return rows.slice(first, stop - first)

    def _collect(self, parts: Iterable[Table]) -> Table | None:
        """Join the parts of a read, oldest first. Raise before they outgrow the limit."""
        bytes_max = self._state.read_bytes_max
        found = []
        size_bytes = 0
        for part in filter(None, parts):
            found.append(part)
            size_bytes += part.get_total_buffer_size()  # This is quick, but counts a slice's run.
            if size_bytes > bytes_max:
                size_bytes = sum(each.nbytes for each in found)
            if size_bytes > bytes_max:
                raise StateTooLargeError(
                    f"the stage needs over {bytes_max // 2**20:,} MiB of its stored rows at once, "
                    "which is the limit: a fifth of --memory"
                )
        return _read_result(found)

    def everything(self) -> Table | None:
        return self.between(0, _FOREVER)

    def by_shard(self) -> Iterator[Table]:
        """Yield all rows, in parts that fit in memory."""
        for start, stop in itertools.pairwise([*self._starts, _FOREVER]):
            if rows := self.between(start, stop - 1):
                yield rows

    def names(self, most: int) -> Column | None:
        """Return the names of all rows, including some deleted ones, or None if they exceed `most`."""
        runs = self._runs_between(0, _FOREVER)
        if sum(run.rows for run in runs) > most:
            return None
        parts = [columns.contiguous(self._rows(run, is_lookup=True)[NAME]) for run in runs]
        return pa.concat_arrays([pa.array([], pa.string()), *parts])

    def first_from(self, low: int) -> int | None:
        """Return the lowest address from `low` on that has a row, which may be a deleted one."""
        best = _FOREVER
        for run in self._runs_between(low, _FOREVER):
            if low <= run.low:
                best = min(best, run.low)
            elif best > low:
                addresses = self._addresses(run)
                index = pc.search_sorted(addresses, pa.scalar(low)).as_py()
                best = min(best, addresses[index].as_py())
        return best if best < _FOREVER else None

    def reach(self, low: int, size_bytes: int) -> int | None:
        """Return the address before which about that many bytes lie, counted from `low`.

        Return None if that takes in all the rest of the table.
        """
        for shard in self._starts[self._shard_index(low) :]:
            if size_bytes <= 0 and shard > low:
                return shard
            size_bytes -= sum(run.size for run in self._shards[shard] if run.high >= low)
        return None

    def _shard_index(self, address: int) -> int:
        """Return the index in `_starts` of the shard that covers an address."""
        return max(bisect_right(self._starts, address) - 1, 0)

    def _spans(self, ordered: Column) -> list[_Span]:
        """Divide sorted addresses among the shards that they fall in."""
        lowest = self._shard_index(ordered[0].as_py())
        highest = self._shard_index(ordered[-1].as_py())
        shards = self._starts[lowest : highest + 1]
        bounds = []
        if lowest < highest:
            bounds = pc.search_sorted(ordered, pa.array(shards[1:])).to_pylist()
        spans = map(_Span, shards, [0, *bounds], [*bounds, len(ordered)], strict=False)
        return [span for span in spans if span.first < span.stop]

    def _runs_between(self, low: int, high: int) -> list[_Run]:
        if low > high:
            return []
        shards = self._starts[self._shard_index(low) : bisect_right(self._starts, high)]
        runs = (run for shard in shards for run in self._shards[shard])
        return [run for run in runs if run.low <= high and low <= run.high]

    def _rows(self, run: _Run, *, is_lookup: bool = False) -> Table:
        def load() -> Table:
            (data,) = self._state.get([self._run_key(run)]).values()
            return tables.unpack(data)

        return self._cache.get(ROWS, run.id, load, is_lookup=is_lookup)

    def _addresses(self, run: _Run, *, is_lookup: bool = False) -> Column:
        """Return a run's addresses. They are cached by themselves, as most lookups find nothing."""

        def load() -> Column:
            # Adding 0 makes a copy, which does not keep the other columns in memory.
            return pc.add(columns.contiguous(self._rows(run)[AT]), 0)

        return self._cache.get(ADDRESSES, run.id, load, is_lookup=is_lookup)


def _is_oversized(runs: list[_Run]) -> bool:
    return sum(run.size for run in runs) > _COMPACTION_BYTES_MAX


def _count_superseding(rows: Table) -> int:
    if _SUPERSEDES not in rows.column_names:
        return 0
    return pc.sum(rows[_SUPERSEDES]).as_py() or 0


def _current(rows: Table, *, keep_markers: bool) -> Table:
    """Drop the rows that later ones supersede. Without `keep_markers`, drop the tombstones too."""
    supersedes = tables.flag(rows, _SUPERSEDES)
    if supersedes is not None:
        indices = tables.indices(rows.num_rows)
        groups = columns.codes(rows[NAME])
        last_superseding = columns.last_by(pc.if_else(supersedes, indices, None), groups)
        rows = rows.filter(pc.fill_null(pc.greater_equal(indices, last_superseding), True))
    if keep_markers:
        return rows
    is_tombstone = tables.flag(rows, _TOMBSTONE)
    if is_tombstone is not None:
        rows = rows.filter(pc.invert(is_tombstone))
    markers = [name for name in (_SUPERSEDES, _TOMBSTONE) if name in rows.column_names]
    return rows.drop_columns(markers)


def _read_result(parts: list[Table]) -> Table | None:
    if not parts:
        return None
    rows = _current(tables.concat_unmarked(parts), keep_markers=False)
    return rows if rows.num_rows else None
