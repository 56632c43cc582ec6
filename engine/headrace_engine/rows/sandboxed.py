"""Applies a fragment in the sandbox, and finds the rows that pass its limits.

A row's result does not depend on other rows, so a batch may be computed in pieces. The whole batch
is tried first. A piece that passes a limit is tried again in far smaller pieces, and the pieces grow
again once its rows are done. Only a single row gets the full time, and only a single row can fail.
So a slow batch is never rejected, and a row at fault costs a few short tries and one long one.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from headrace_engine.growth_quota import GrowthQuota, QuotaError
from headrace_engine.rows import projection, tables, value_sizes
from headrace_engine.rows.tables import Table
from headrace_engine.sandbox import OverrunError, Sandbox
from headrace_engine.stages import Fragment
from headrace_engine.tasks import Scope

PIECE_BYTES = 4 * 2**20
"""How much a piece is meant to add. A worker that runs out of memory is slow to replace."""
_SHRINK = 32
_GROW = 4


class _Packed(NamedTuple):
    """Is unpickled as its table. A slice that is pickled itself takes all its parent's rows along."""

    table: Table

    def __reduce__(self) -> tuple[Any, ...]:
        return tables.unpack, (tables.pack(self.table),)


class _Piece(NamedTuple):
    """The result for some rows."""

    rows: Table | None
    """None if it is larger than was allowed."""
    reasons: dict[int, str]
    added_bytes: int


async def apply_where_possible(
    sandbox: Sandbox,
    scope: Scope,
    fragment: Fragment,
    rows: Table,
    variables: Mapping[str, Any],
    quota: GrowthQuota,
    size: int,
) -> tuple[list[Table], dict[int, str]]:
    """Return the results of a fragment in pieces, and why each row that has none fails.

    The first piece has `size` rows. Raises `QuotaError` if the results overdraw the quota.
    """
    names = {name for each in fragment.expressions for name in each.named("variable")}
    used = {name: variables[name] for name in names if name in variables}
    results = []
    reasons: dict[int, str] = {}
    start = 0
    suspects_end = 0
    while start < rows.num_rows:
        piece = rows.slice(start, size)
        job = partial(_apply, fragment, _Packed(piece), used, quota.left_bytes)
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
        if done.rows is None:
            so_far = quota.used_bytes + done.added_bytes
            raise QuotaError(so_far * rows.num_rows / (start + piece.num_rows))
        quota.charge(done.added_bytes)
        results.append(done.rows)
        reasons |= {start + index: reason for index, reason in done.reasons.items()}
        start += piece.num_rows
        if start >= suspects_end and time_share < 1 / (2 * _GROW):
            size *= _GROW
        if done.added_bytes > 0:
            size = max(min(size, piece.num_rows * PIECE_BYTES // done.added_bytes), 1)
    return results, reasons


def _costly_text(fragment: Fragment) -> str:
    costly = [each for each in fragment.expressions if not each.is_linear]
    return ", ".join(each.text for each in costly or fragment.expressions)


def _apply(
    fragment: Fragment, rows: Table, variables: Mapping[str, Any], room_bytes: float
) -> _Piece:
    """The job that a worker runs."""
    result, reasons = projection.apply_where_possible(fragment, rows, variables)
    added_bytes = value_sizes.growth(rows, result)
    return _Piece(_Packed(result) if added_bytes <= room_bytes else None, reasons, added_bytes)
