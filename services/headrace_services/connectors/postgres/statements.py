"""Builds the SQL of the PostgreSQL sink. Each statement takes the rows as one JSON parameter."""

import pyarrow as pa

from headrace_dscl.expressions.sql import named
from headrace_engine.rows import event_json, tables
from headrace_engine.rows.tables import Table
from headrace_services.connectors.postgres.column_types import spelt_for
from headrace_services.connectors.postgres.table import TargetTable
from headrace_services.connectors.sink_context import OFFSET

START = "window_start"
ROW_TIME = tables.HIDDEN + "about"
"""The column with each row's time, which `RestoreGuard.protects` compares with foreign writes."""
ROW_TIME_SQL = "given.row_time_us"


class Statements:
    """The statements for rows that have the same key columns and the same filled columns.

    In each statement, `t` is the target table and `given` is the rows.
    """

    def __init__(
        self,
        table: TargetTable,
        key: list[str],
        given: list[str],
        absent: list[str],
        keeps_latest_window: bool,
    ) -> None:
        """The rows have the columns `given`. The `absent` columns are set to their defaults.

        With `keeps_latest_window`, the table holds the latest window of each key, which an older
        window must not replace.
        """
        self._table = table
        self._key = key
        self._keeps_latest_window = keeps_latest_window
        self._values = {name: f"given.c{index}" for index, name in enumerate(given)}
        self._changed = [
            name
            for name in (*given, *absent)
            if name not in key and not table.columns[name].is_identity
        ]
        types = [f"c{index} {table.columns[name].type}" for index, name in enumerate(given)]
        types += ["event_offset bigint", "row_time_us bigint"]
        self._given = f"json_to_recordset($1) AS given ({', '.join(types)})"

    def parameter(self, rows: Table) -> str:
        """Encode the rows as the statements' parameter. `conflicts` needs the column `ROW_TIME`."""
        given = {}
        for index, name in enumerate(self._values):
            column = self._table.columns[name]
            given[f"c{index}"] = spelt_for(column.type, column.is_integer, rows[name])
        if ROW_TIME in rows.column_names:
            given |= {"event_offset": rows[OFFSET], "row_time_us": rows[ROW_TIME]}
        return event_json.json_array(pa.table(given)).decode()

    def _matches(self, names: list[str]) -> str:
        return " AND ".join(f"t.{named(name)} = {self._values[name]}" for name in names)

    @property
    def _same_row(self) -> str:
        return self._matches([*self._key, START] if self._keeps_latest_window else self._key)

    def parse(self) -> str:
        """Return a query that only converts the values to their columns' types."""
        return f"SELECT count(*) FROM {self._given}"

    def conflicts(self, protected: str, is_delete: bool) -> str:
        """Return a query for the rows that may change a protected row.

        It selects each row's offset, and whether the change is certain. The value of a default is
        unknown, so a difference in a defaulted column is never certain.
        """
        columns_of = self._table.columns
        known = [n for n in self._changed if n in self._values or not columns_of[n].has_default]
        is_sure = "true" if is_delete else self._differs(known)
        may_change = "true" if is_delete else self._differs(self._changed)
        return (
            f"SELECT given.event_offset, {is_sure} FROM {self._given} JOIN {self._table.name} t "
            f"ON {self._same_row} WHERE ({protected}) AND {may_change}"
        )

    def _differs(self, names: list[str]) -> str:
        old = ", ".join(f"t.{named(name)}" for name in names)
        new = ", ".join(self._values.get(name, "NULL") for name in names)
        return f"ROW({old})::text <> ROW({new})::text"

    def delete(self) -> list[str]:
        return [f"DELETE FROM {self._table.name} t USING {self._given} WHERE {self._same_row}"]

    def upsert(self) -> list[str]:
        """Return an INSERT ... ON CONFLICT, or an UPDATE and an INSERT if the table cannot take
        that.
        """
        table = self._table
        insert = (
            f"INSERT INTO {table.name} AS t ({', '.join(map(named, self._values))}) "
            f"OVERRIDING SYSTEM VALUE SELECT {', '.join(self._values.values())} FROM {self._given}"
        )
        if table.supports_on_conflict(self._key):
            insert += f" ON CONFLICT ({', '.join(map(named, self._key))})"
            if not self._changed:
                return [f"{insert} DO NOTHING"]
            changes = ", ".join(f"{name} = excluded.{name}" for name in map(named, self._changed))
            return [
                f"{insert} DO UPDATE SET {changes} WHERE {self._not_older(f'excluded.{START}')}"
            ]
        matches = self._matches(self._key)
        insert += f" WHERE NOT EXISTS (SELECT FROM {table.name} t WHERE {matches})"
        if not self._changed:
            return [insert]
        changes = ", ".join(
            f"{named(name)} = {self._values.get(name, 'DEFAULT')}" for name in self._changed
        )
        update = (
            f"UPDATE {table.name} t SET {changes} FROM {self._given} "
            f"WHERE {matches} AND {self._not_older(self._values.get(START, 'NULL'))}"
        )
        return [update, insert]

    def _not_older(self, start: str) -> str:
        return f"({start} < t.{START}) IS NOT TRUE" if self._keeps_latest_window else "true"
