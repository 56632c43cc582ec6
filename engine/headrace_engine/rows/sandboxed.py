"""Applies a fragment in the sandbox, and finds the rows that pass its limits.

A row's result does not depend on other rows, so a batch may be computed in pieces. The whole batch
is tried first. A piece that passes a limit is tried again in far smaller pieces, and the pieces grow
again once its rows are done. Only a single row gets the full time, and only a single row can fail.
So a slow batch is never rejected, and a row at fault costs a few short tries and one long one.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from headrace_engine.rows import projection, tables, value_sizes
from headrace_engine.rows.tables import Table
from headrace_engine.sandbox import OverrunError, Sandbox
from headrace_engine.stages import Fragment
from headrace_engine.tasks import Scope

BATCH_BYTES_MAX = 256 * 2**20
"""How much a stage may compute for one batch. The server holds it all until the batch commits."""
SMALL_RESULT_BYTES = 1024
"""A result of up to this size is taken even beyond that."""
_SHRINK = 32
_GROW = 4
_ROW_INDEX = tables.HIDDEN + "place in the piece"


class _Packed(NamedTuple):
    """Is unpickled as its table. A slice that is pickled itself takes all its parent's rows along."""

    table: Table

    def __reduce__(self) -> tuple[Any, ...]:
        return tables.unpack, (tables.pack(self.table),)


class _Piece(NamedTuple):
    """The result for some rows."""

    rows: Table
    reasons: dict[int, str]
    computed_bytes: int


async def apply_where_possible(
    sandbox: Sandbox, scope: Scope, fragment: Fragment, rows: Table, variables: Mapping[str, Any]
) -> tuple[list[Table], dict[int, str]]:
    """Return the results of a fragment in pieces, and why each row that has none fails."""
    names = {name for each in fragment.expressions for name in each.named("variable")}
    used = {name: variables[name] for name in names if name in variables}
    results = []
    reasons: dict[int, str] = {}
    room_bytes = BATCH_BYTES_MAX
    start = 0
    size = rows.num_rows
    suspects_end = 0
    while start < rows.num_rows:
        piece = rows.slice(start, size)
        can_split = piece.num_rows > 1 and room_bytes > BATCH_BYTES_MAX // _SHRINK
        job = partial(_apply, fragment, _Packed(piece), used, room_bytes, can_split)
        run = sandbox.run if piece.num_rows == 1 else sandbox.run_briefly
        try:
            done, time_share = await run(job, scope)
        except OverrunError as error:
            if piece.num_rows > 1:
                suspects_end = start + piece.num_rows
                size = max(piece.num_rows // _SHRINK, 1)
                continue
            reasons[start] = f"cannot compute {_costly_text(fragment)}: {error}"
            start += 1
            continue
        results.append(done.rows)
        reasons |= {start + index: reason for index, reason in done.reasons.items()}
        room_bytes -= done.computed_bytes
        start += piece.num_rows
        if start >= suspects_end and time_share < 1 / (2 * _GROW):
            size *= _GROW
    return results, reasons


def _costly_text(fragment: Fragment) -> str:
    costly = [each for each in fragment.expressions if not each.is_linear]
    return ", ".join(each.text for each in costly or fragment.expressions)


def _apply(
    fragment: Fragment, rows: Table, variables: Mapping[str, Any], room_bytes: int, can_split: bool
) -> _Piece:
    """The job that a worker runs. If its results do not fit in the room, the large ones fail."""
    indexed = rows.append_column(_ROW_INDEX, tables.indices(rows.num_rows))
    result, reasons = projection.apply_where_possible(fragment, indexed, variables)
    computed = [name for name in fragment.columns if name in result.column_names]
    if result.select(computed).nbytes > room_bytes:
        large = {
            index
            for name in computed
            for index in value_sizes.larger_than(result[name], SMALL_RESULT_BYTES)
        }
        if large and can_split:
            raise OverrunError  # Smaller pieces fill the room that is left.
        limit = f"its batch's results have over {BATCH_BYTES_MAX >> 20} MiB, the limit on size"
        indices = result[_ROW_INDEX].to_pylist()
        reason = f"cannot compute {_costly_text(fragment)}: {limit}"
        reasons = dict(sorted((reasons | {indices[index]: reason for index in large}).items()))
        result = tables.without(result, large)
    return _Piece(_Packed(result.drop_columns(_ROW_INDEX)), reasons, result.select(computed).nbytes)
