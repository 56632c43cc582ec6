"""What is recorded of a stage's calls, and the way from their replies back to rows."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace_broker.faults import failed
from headrace_dscl.values import show
from headrace_engine.rows import duck, tables
from headrace_engine.rows.tables import Column, Table
from headrace_engine.workflow.counters import RowCounts

Parts = Sequence[tuple[int, int, Any]]
"""Ranges of a batch, in order, each with its reply: None for rows that pass on unchanged."""


HASH_BYTES = 8


def row_hashes(rows: Table) -> bytes:
    """A hash of each row's values, end to end. Writing rows as JSON to name them would cost far more."""
    columns = {f"c{place}": rows[name] for place, name in enumerate(tables.visible(rows))}
    sql = f"SELECT CAST(hash({', '.join(columns or ['0'])}) >> 1 AS BIGINT) AS h FROM t"
    hashes = duck.query(sql, columns or {"c": rows[0]})["h"].combine_chunks()
    return bytes(hashes.buffers()[1][: rows.num_rows * HASH_BYTES].to_pybytes())


def pack_batch(reply: Any, sent: Table) -> bytes:
    """The reply to a batch as it is recorded."""
    if isinstance(reply, pa.Table):
        try:
            table, count = tables.normalise(reply), reply.num_rows
        except (ValueError, pa.ArrowException) as error:
            raise failed("error", f"the reply cannot be used: {error}") from None
    elif isinstance(reply, list) and all(isinstance(row, dict) for row in reply):
        table, count = tables.table_of(reply, 0), len(reply)
    else:
        raise failed(
            "error",
            f"the reply is {show(reply)}, not an array of rows",
            'return the rows, as a frame or an array of objects; or use each="row"',
        )
    if count != sent.num_rows and tables.IDENTITY in sent.column_names:
        message = f"the reply has {count} rows for {sent.num_rows} that can be revised"
        raise failed("error", message, "after a window, answer one row for each, in order")
    columns = {name: table[name] for name in tables.visible(table)}
    for name in columns.keys() & sent.column_names if isinstance(reply, pa.Table) else ():
        columns[name] = _as_sent(columns[name], sent[name])
    return tables.pack(pa.table(columns | {tables.ARRIVED: pa.nulls(count)}))


def _as_sent(values: Column, sent: Column) -> Column:
    """A frame library hands JSON back as plain text, and pandas a date as its midnight."""
    if (sent.type, values.type) == (tables.JSON, pa.string()):
        known = pc.is_in(values.drop_null(), sent.cast(pa.string()).combine_chunks())
        return tables.as_json(values) if pc.all(known, min_count=0).as_py() else values
    if (sent.type, values.type) == (pa.date32(), tables.TIME):
        dates = values.cast(pa.date32())
        return dates if dates.cast(tables.TIME).equals(values) else values
    return values


def join_batches(rows: Table, parts: Parts, counts: RowCounts) -> Table:
    pieces = []
    for start, stop, reply in parts:
        piece = sent = rows.slice(start, stop - start)
        if reply is not None:
            piece = tables.unpack(reply)
            hidden = sent.drop_columns(tables.visible(sent))
            if piece.num_rows != sent.num_rows:
                hidden = hidden.take(tables.repeat(0, piece.num_rows))
            for name in hidden.column_names:
                piece = tables.with_column(piece, name, hidden[name])
            counts.passed += piece.num_rows
            counts.added += max(piece.num_rows - sent.num_rows, 0)
            counts.removed += max(sent.num_rows - piece.num_rows, 0)
        pieces.append(piece)
    return tables.concat(pieces or [rows.slice(0, 0)])


def fields(reply: Any) -> dict[str, Any]:
    """The reply to one row."""
    if reply is not None and not isinstance(reply, dict):
        raise failed(
            "error",
            f"the reply is {show(reply)}, not an object",
            "answer with the fields to add to the row",
        )
    return reply or {}


def merge_rows(rows: Table, records: Sequence[dict[str, Any]], parts: Parts) -> Table:
    table = rows.take(pa.array([start for start, _, _ in parts], pa.int64()))
    for name in dict.fromkeys(name for _, _, reply in parts for name in reply or ()):
        if not name.startswith(tables.HIDDEN):
            values = [
                (reply if reply and name in reply else records[start]).get(name)
                for start, _, reply in parts
            ]
            table = tables.with_column(table, name, tables.column_of(values))
    return table
