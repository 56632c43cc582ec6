"""Stored state that answers one question: what is the newest time that each key has had?

Every row updates its key's time, but only a row that comes out of order needs to read it. So the
structure is built for cheap writes, like an LSM tree. A batch's keys and times are appended
as one entry of a short log. When the log is full it is compacted into a `StateTable`, and only then
are the keys hashed and sorted.

Each log entry records the greatest time stored up to and including that entry. A lookup for a row
whose time is at least that great skips the entry and all that is older, as nothing there can be
newer than the row. In a stream that is nearly in order, lookups thus touch only the end of the log.
"""

import msgspec
import pyarrow.compute as pc

from headrace_engine.rows import columns, tables
from headrace_engine.rows.sharing import shared
from headrace_engine.rows.tables import AS_OF, Column, Table
from headrace_engine.stages import State
from headrace_engine.storage.keys import StateKey
from headrace_engine.streaming.state_backend.state_table import AT, NAME, UNTIL, StateTable
from headrace_services.stages.watermarks import NEVER, span_of

_LOG_ENTRIES_MAX = 16
_LOG_BYTES_MAX = 16 * 2**20
"""The log is also held in memory."""


class _LogEntry(msgspec.Struct, array_like=True):
    """Describes one batch in the log. The batch's rows are stored under a key of their own."""

    greatest_us: int
    """No time in this entry, in an earlier entry or in the table is greater."""
    until_us: int
    """When the entry's rows may expire."""


class _Manifest(msgspec.Struct, array_like=True):
    """The stored summary of a `NewestTimes`."""

    stream_us: int = NEVER
    greatest_us: int = NEVER
    """The greatest time that any key may have stored. It never falls."""
    log: list[_LogEntry] = []


class NewestTimes:
    """The newest time of each key, and of the whole stream.

    The tables that it takes and returns have a key in `NAME` and a time in `AS_OF`.
    """

    def __init__(self, state: State, name: str) -> None:
        self._state = state
        self._table = StateTable(state, name)
        self._manifest_key = StateKey.LATEST_TIME + name
        stored = state.get([self._manifest_key]).get(self._manifest_key, b"[]")
        manifest = msgspec.json.decode(stored, type=_Manifest)
        self.stream_us = manifest.stream_us
        """The newest time of the whole stream. The caller maintains it, and `record` stores it."""
        self.greatest_us = manifest.greatest_us
        self._log = manifest.log
        keys = [self._entry_key(index) for index in range(len(self._log))]
        packed = state.get(keys)
        self._log_rows = [tables.unpack(packed[key]) for key in keys]
        # A table of format 1 has no manifest.
        if self.greatest_us == NEVER:
            greatest_us = (pc.max(known[AS_OF]).as_py() for known in self._table.by_shard())
            self.greatest_us = max(greatest_us, default=NEVER)

    def lookup(self, rows: Table) -> list[Table]:
        """Return the stored times that may be newer than these rows, oldest record first.

        The last record of a key is its current time. A key may be missing if none of its rows is
        older than that time, and other keys may be included.
        """
        found = []
        bounds_us = [entry.greatest_us for entry in self._log]
        oldest_us = span_of(rows[AS_OF]).least
        table_bound_us = bounds_us[0] if bounds_us else self.greatest_us
        if oldest_us < table_bound_us:
            keys = _keys_before(rows, table_bound_us)
            if compacted := self._table.find(columns.hashes(keys)):
                found.append(compacted.select([NAME, AS_OF]))
        for bound_us, logged in zip(bounds_us, self._log_rows, strict=True):
            if oldest_us < bound_us:
                keys = _keys_before(rows, bound_us)
                found.append(logged.filter(columns.among(logged[NAME], keys)))
        return found

    def record(self, rows: Table, until_us: int) -> None:
        """Set each key's time to that of its last row here, and keep it until at least `until_us`."""
        self.greatest_us = max(self.greatest_us, pc.max(rows[AS_OF]).as_py())
        self._log.append(_LogEntry(self.greatest_us, until_us))
        self._log_rows.append(rows)
        size = sum(logged.nbytes for logged in self._log_rows)
        if len(self._log) >= _LOG_ENTRIES_MAX or size >= _LOG_BYTES_MAX:
            self._compact()
        else:
            self._state.put(self._entry_key(len(self._log) - 1), tables.pack(rows))
            self._save_manifest()

    def expire(self, now_us: int) -> None:
        """Let go of the times whose `until_us` has passed."""
        if self._log and self._log[0].until_us <= now_us:
            self._compact()
        self._table.expire(now_us)

    def _compact(self) -> None:
        """Move the last time of each key from the log to the table."""
        rows = tables.concat_unmarked(
            logged.append_column(UNTIL, tables.repeat(entry.until_us, logged.num_rows))
            for entry, logged in zip(self._log, self._log_rows, strict=True)
        )
        rows = rows.filter(columns.is_last(rows[NAME]))
        self._table.put(rows.append_column(AT, columns.hashes(rows[NAME])))
        for index in range(len(self._log)):
            self._state.delete(self._entry_key(index))
        self._log.clear()
        self._log_rows.clear()
        self._save_manifest()

    def _save_manifest(self) -> None:
        manifest = _Manifest(self.stream_us, self.greatest_us, self._log)
        self._state.put(self._manifest_key, msgspec.json.encode(manifest))

    def _entry_key(self, index: int) -> str:
        return f"{self._manifest_key}/{index}"


@shared
def _keys_before(rows: Table, time_us: int) -> Column:
    """Return the keys of the rows that are older than a time."""
    return rows[NAME].filter(pc.less(rows[AS_OF], time_us))
