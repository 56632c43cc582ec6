"""Gathers a lookup table as it is read, within its share of the memory budget."""

from collections.abc import Callable

import pyarrow as pa

from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table

TABLE_SHARE = 0.25
"""While a table is reloaded, both of its versions are in memory."""


class TableTooLargeError(Exception):
    """A table is over a limit, so reading it again would not help."""

    hint = "make it smaller, or send its rows as a stream, which <lookup> keeps on disk"


class TableParts:
    """The rows of a table that have been read so far."""

    def __init__(self, memory_bytes: int, previous: Table | None) -> None:
        """`previous` is the table's last version. Rows that are as they were take no more memory."""
        self._bytes_max = int(memory_bytes * TABLE_SHARE)
        self._previous = previous
        self._parts: list[Table] = []
        self.row_count = 0
        self.size_bytes = 0

    def add(self, part: Table) -> None:
        if self._previous and (same := self._previous.slice(self.row_count, len(part))).equals(
            part
        ):
            part = same
        self._parts.append(part)
        self.row_count += part.num_rows
        self.size_bytes += part.nbytes
        if self.size_bytes > self._bytes_max:
            raise TableTooLargeError(
                f"it takes over {self._bytes_max // 2**20:,} MiB in memory, "
                "which is the limit: a quarter of --memory"
            )

    def clear(self) -> None:
        self._parts = []
        self.row_count = 0
        self.size_bytes = 0

    def joined(self, concat: Callable[[list[Table]], Table]) -> Table:
        """Return the table with each column in one piece, or `previous` itself if that is equal."""
        rows = concat(self._parts or [tables.table_of([], 0)])
        self.clear()
        if self._previous is not None and self._previous.equals(rows):
            return self._previous
        for index, field in enumerate(rows.schema):  # Each copy frees the column's parts.
            column = pa.table([rows[index]], [field.name]).combine_chunks()[0]
            rows = rows.set_column(index, field, column)
        return rows
