"""Checks and encodes the replies to an `<invoke>` stage, and turns them back into rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from headrace_broker.faults import failed
from headrace_broker.kit import unpacked_size
from headrace_dscl.values import show
from headrace_engine.rows import duck, null_padding, tables
from headrace_engine.rows.importing import imported_columns
from headrace_engine.rows.tables import Table
from headrace_engine.streaming import reply_marks, reply_types
from headrace_engine.workflow.counters import RowCounts

HASH_BYTES = 8


class RangeReply(NamedTuple):
    """The reply for one range of a batch's rows."""

    start: int
    stop: int
    reply: Any
    """As it is stored. None stands for skipped rows, which pass on unchanged."""


def row_hashes(rows: Table) -> bytes:
    """Return a hash of each row's values, end to end. Hashing their JSON would cost far more."""
    columns = {f"c{index}": rows[name] for index, name in enumerate(tables.visible(rows))}
    sql = f"SELECT CAST(hash({', '.join(columns or ['0'])}) >> 1 AS BIGINT) AS h FROM t"
    hashes = duck.query(sql, columns or {"c": rows[0]})["h"].combine_chunks()
    return bytes(hashes.buffers()[1][: rows.num_rows * HASH_BYTES].to_pybytes())


def pack_batch(reply: Any, sent: Table) -> bytes:
    """Check the reply to several rows, and return it as it is stored: an Arrow IPC stream."""
    if isinstance(reply, pa.Table):
        try:
            unpacked_size.measure(reply, unpacked_size.REPLY_BYTES_MAX)
            columns = imported_columns(reply)
        except ValueError as error:
            raise failed("error", f"the reply cannot be used: {error}") from None
        restore = reply_types.from_frame
    elif isinstance(reply, list) and all(isinstance(row, dict) for row in reply):
        columns = tables.columns_of(null_padding.table_of(reply, 0).drop_columns(tables.ARRIVED))
        restore = reply_types.from_json
    else:
        raise failed(
            "error",
            f"the reply is {show(reply)}, not an array of rows",
            'return the rows, as a frame or an array of objects; or use each="row"',
        )
    count = len(reply)
    if count != sent.num_rows and tables.IDENTITY in sent.column_names:
        message = f"the reply has {count} rows for {sent.num_rows} that can be revised"
        raise failed("error", message, "after a window, answer one row for each, in order")
    for name in columns.keys() & tables.visible(sent):
        columns[name] = restore(columns[name], sent[name])
    return tables.pack(pa.table(columns | {tables.ARRIVED: pa.nulls(count)}))


def join_batches(rows: Table, ranges: Sequence[RangeReply], counts: RowCounts) -> Table:
    """Return the rows of the replies in order, with the hidden columns of the rows that were sent."""
    parts = []
    for start, stop, reply in ranges:
        sent = rows.slice(start, stop - start)
        if reply is None:
            parts.append(sent)
            continue
        received = tables.unpack(reply)
        hidden = null_padding.unmarked(sent).drop_columns(tables.visible(sent))
        if received.num_rows != sent.num_rows:
            # The rows cannot be paired, so all take the hidden values of the first that was sent.
            hidden = hidden.take(tables.repeat(0, received.num_rows))
        for name in hidden.column_names:
            received = tables.with_column(received, name, hidden[name])
        counts.passed += received.num_rows
        counts.added += max(received.num_rows - sent.num_rows, 0)
        counts.removed += max(sent.num_rows - received.num_rows, 0)
        parts.append(reply_marks.with_marks(received, sent))
    return null_padding.concat_events(parts or [rows.slice(0, 0)])


def row_fields(reply: Any) -> dict[str, Any]:
    """Check the reply to a single row, and return the fields that it adds to the row."""
    if reply is not None and not isinstance(reply, dict):
        raise failed(
            "error",
            f"the reply is {show(reply)}, not an object",
            "answer with the fields to add to the row",
        )
    return reply or {}


def merge_rows(
    rows: Table, records: Sequence[dict[str, Any]], ranges: Sequence[RangeReply]
) -> Table:
    """Return the rows that were sent singly, each with the fields of its reply.

    `records` are all of `rows` as JSON objects. A row keeps its value of a field that its reply lacks.
    """
    starts = pa.array([each.start for each in ranges], pa.int64())
    table = rows.take(starts)
    names = dict.fromkeys(name for each in ranges if each.reply for name in each.reply)
    for name in names:
        if name.startswith(tables.HIDDEN):
            continue
        values = [
            reply[name] if reply and name in reply else records[start].get(name)
            for start, _, reply in ranges
        ]
        column = tables.column_of(values)
        if name in table.column_names:
            column = reply_types.from_json(column, table[name])
        table = tables.with_column(table, name, column)
    if not null_padding.may_be_padded(table):
        return null_padding.unmarked(table)
    merged = (records[start] | (reply or {}) for start, _, reply in ranges)
    table = tables.with_column(table, null_padding.MARK, null_padding.marks_of_records(merged))
    return reply_marks.with_marks(table, rows, starts)
