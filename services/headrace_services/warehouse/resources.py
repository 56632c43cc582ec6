"""Divides a query's allowance among DuckDB, the rows in memory, and the answer.

DuckDB spills when it reaches its own limit, but does not count all that it allocates. So its limit
is a share of the allowance, and the kernel enforces the whole.
"""

import os
from contextlib import suppress
from pathlib import Path

import duckdb

from headrace_engine.confinement import Confinement
from headrace_services.warehouse.messages import Allowance, Limits

ADJUSTABLE = ["threads", "memory_limit", "max_temp_directory_size"]
"""The settings that are not locked. A query cannot change them, as it is one SELECT."""
_STARTED_BYTES = 56 * 2**20
"""What a worker has before its first query."""
_DUCKDB_SHARE = 0.6
_DUCKDB_MIB_MIN = 16
_CACHE_SHARE = 1 / 16
_THREAD_BYTES = 128 * 2**20
"""The allowance for each thread. With less, threads leave each other no room to spill."""
_THREADS_MAX = 8
_BATCH_ROWS_MAX = 2**15
_ROW_BYTES = 2**15
"""The allowance for each row in a batch that DuckDB gives."""
_ENCODED_SHARE = 1 / 64
"""Encoding makes several copies of a part of the answer, and the server holds one too."""


class Resources:
    """Sets the limits of a worker and of its DuckDB, for one query after another."""

    def __init__(
        self, db: duckdb.DuckDBPyConnection, confinement: Confinement, folder: str, limits: Limits
    ) -> None:
        self._db = db
        self._confinement = confinement
        self._folder = folder
        self._limits = limits
        self._memory_bytes = 0
        self._settings: dict[str, str] = {}

    @property
    def batch_rows(self) -> int:
        return min(self._memory_bytes // _ROW_BYTES, _BATCH_ROWS_MAX)

    def rows_to_encode(self, count: int, size_bytes: int) -> int:
        """Return how many rows of a batch to encode at once. That is all, unless they are wide."""
        return max(count * int(self._memory_bytes * _ENCODED_SHARE) // max(size_bytes, 1), 1)

    @property
    def cache_bytes(self) -> int:
        """What the rows may have that are kept for later queries."""
        return int(self._memory_bytes * _CACHE_SHARE)

    def allow(self, allowance: Allowance) -> None:
        """Begin a query."""
        self._memory_bytes = allowance.memory_bytes
        self._confinement.lift_limit()
        usable_bytes = min(allowance.memory_bytes, self._limits.memory_mib * 2**21)
        threads = min(usable_bytes // _THREAD_BYTES, os.cpu_count() or 1, _THREADS_MAX)
        self._set("threads", str(max(threads, 1)))
        self._set("max_temp_directory_size", f"{allowance.spill_bytes}B")
        if allowance.spill_bytes:
            with suppress(OSError):  # DuckDB reports that, if it does need to spill.
                Path(self._folder).mkdir(parents=True, exist_ok=True)
        self._confinement.limit_memory(allowance.memory_bytes)

    def give_rest_to_duckdb(self, rows_bytes: int) -> None:
        """Set DuckDB's limit, once the tails and tables are in memory and have this size."""
        free_bytes = self._memory_bytes - _STARTED_BYTES - rows_bytes
        size_mib = min(int(free_bytes * _DUCKDB_SHARE) >> 20, self._limits.memory_mib)
        self._set("memory_limit", f"{max(size_mib, _DUCKDB_MIB_MIN)}MiB")

    def _set(self, name: str, value: str) -> None:
        if self._settings.get(name) != value:
            self._db.execute(f"SET {name} = '{value}'")
            self._settings[name] = value
