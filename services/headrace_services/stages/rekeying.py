"""What the stages share that unite the spellings of a key (see `state_backend/key_migration.py`)."""

from collections.abc import Callable, Sequence

import pyarrow as pa

from headrace_engine.rows import columns, tables
from headrace_engine.rows.tables import Column, Table
from headrace_engine.streaming.state_backend.key_migration import FORMER_KEY, Rekey
from headrace_engine.streaming.state_backend.state_table import StateTable


def key_parts_of(rows: Table) -> Sequence[Column]:
    return [rows[name] for name in sorted(columns.key_names(rows), key=lambda name: int(name[1:]))]


def take_rekeyed(
    table: StateTable,
    keys: Column,
    rekey: Rekey,
    parts_of: Callable[[Table], Sequence[Column]] = key_parts_of,
) -> Table | None:
    """Remove the rows whose `key` is among `keys`. Return them with a new `key`, and `FORMER_KEY`."""
    rows = table.extract(lambda stored: columns.among(stored["key"], keys))
    return rows and with_columns(rows, {FORMER_KEY: rows["key"], "key": rekey.of(parts_of(rows))})


def with_columns(rows: Table, new: dict[str, Column]) -> Table:
    """Add or replace some columns."""
    return pa.table(tables.columns_of(rows) | new)
