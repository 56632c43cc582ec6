"""Where the state of windows is kept: open ones in chunks, closed ones in pages."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import pyarrow.compute as pc

from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table
from headrace_engine.stages import State

_CHUNKS_MAX = 16
_PAGE_ROWS = 4096


class _Chunk(NamedTuple):
    key: str
    table: Table
    first: int
    last: int


class OpenWindows:
    """Each batch adds a chunk, so a commit costs what the batch has changed. A chunk stays until
    its last window has closed; its rows for windows that closed before are ignored."""

    def __init__(self, state: State, merge: Callable[[Table], Table]) -> None:
        self._state, self._merge = state, merge
        self._chunks = [
            _chunk(key, tables.unpack(data)) for key, data in state.scan("open/", "open0")
        ]

    def add(self, table: Table, edge: int) -> None:
        number = int(self._chunks[-1].key.removeprefix("open/")) + 1 if self._chunks else 0
        parts = [table]
        if len(self._chunks) >= _CHUNKS_MAX:
            # Merging only chunks of like size rewrites each row a logarithmic number of times.
            while self._chunks and (
                len(self._chunks) >= _CHUNKS_MAX - 1
                or self._chunks[-1].table.num_rows <= 2 * sum(p.num_rows for p in parts)
            ):
                self._state.delete((chunk := self._chunks.pop()).key)
                parts.insert(0, _between(chunk.table, edge, chunk.last))
            table = self._merge(tables.concat(parts))
        self._chunks.append(_chunk(f"open/{number:012d}", table))
        self._state.put(self._chunks[-1].key, tables.pack(table))

    def close(self, edge: int, new_edge: int) -> list[Table]:
        """Take out the windows that start after `edge`, up to `new_edge`."""
        closing = [
            _between(c.table, edge, new_edge) for c in self._chunks if edge < new_edge >= c.first
        ]
        for chunk in self._chunks:
            if chunk.last <= new_edge:
                self._state.delete(chunk.key)
        self._chunks = [chunk for chunk in self._chunks if chunk.last > new_edge]
        return closing

    def first_after(self, edge: int) -> int | None:
        starts = (
            c.first
            if c.first > edge
            else pc.min(_between(c.table.select(["w"]), edge, c.last)["w"]).as_py()
            for c in self._chunks
        )
        return min(starts, default=None)

    def rewrite(self, change: Callable[[Table], Table | None]) -> None:
        for place, chunk in enumerate(self._chunks):
            if (table := change(chunk.table)) is not None:
                self._chunks[place] = chunk._replace(table=table)
                self._state.put(chunk.key, tables.pack(table))


class Page(NamedTuple):
    last: int
    expires_us: int
    table: Table


class ClosedWindows:
    """Pages on disk, each named by its last window, and holding all windows since the page before."""

    def __init__(self, state: State) -> None:
        self._state = state

    def holding(self, window: int) -> Page | None:
        for key, data in self._state.scan(_page_key(window), "page0", 1):
            return Page(
                int(key.removeprefix("page/")) - 2**63,
                int.from_bytes(data[:8]),
                tables.unpack(data[8:]),
            )
        return None

    def __iter__(self) -> Iterator[Page]:
        page = self.holding(-(2**63))
        while page:
            yield page
            page = self.holding(page.last + 1)

    def put(self, table: Table, expires_us: int) -> None:
        """Store windows, which are in order. A page ends only where a window does."""
        runs, start = pc.run_end_encode(table["w"].combine_chunks()), 0
        for stop, window in zip(runs.run_ends.to_pylist(), runs.values.to_pylist(), strict=True):
            if stop - start >= _PAGE_ROWS or stop == table.num_rows:
                self._state.put(
                    _page_key(window),
                    expires_us.to_bytes(8) + tables.pack(table.slice(start, stop - start)),
                )
                start = stop

    def delete(self, page: Page) -> None:
        self._state.delete(_page_key(page.last))


def _page_key(window: int) -> str:
    return f"page/{window + 2**63:020d}"


def _chunk(key: str, table: Table) -> _Chunk:
    span = pc.min_max(table["w"]).as_py()
    return _Chunk(key, table, span["min"], span["max"])


def _between(table: Table, after: int, up_to: int) -> Table:
    return table.filter(pc.and_(pc.greater(table["w"], after), pc.less_equal(table["w"], up_to)))
