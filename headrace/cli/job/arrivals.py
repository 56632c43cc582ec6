"""`--arrival`: an input is read into a staging stream, and replayed in the order of a time column."""

from collections.abc import AsyncIterator, Mapping, Sequence

import pyarrow.compute as pc

from headrace_engine.log.streams import BATCH_ROWS_MAX
from headrace_engine.rows import null_padding, tables
from headrace_engine.rows.tables import ARRIVED, Table
from headrace_engine.streaming.replay import Replayer, replay
from headrace_engine.streaming.sql_operator import apply_where_possible
from headrace_engine.workflow.run import Run
from headrace_services.formats.records import InputError
from headrace_services.ingest.file_source import FileSource
from headrace_services.stages.keys import inputs_of, times_us


async def replay_by_arrival(
    run: Run, files: Sequence[FileSource], columns: Mapping[str, str]
) -> None:
    """Replay the staged files into their streams. `columns` names each stream's time column."""
    await replay(run, [await _replayer(run, each, columns[each.stream]) for each in files])


async def _replayer(run: Run, file: FileSource, column: str) -> Replayer:
    engine = run.engine
    staging = engine.log[file.into]
    size = staging.head.end_offset
    parts = await staging.read_all(0, size)
    try:
        rows: Table = size and await engine.work(
            _in_order, parts, column, round(engine.now() * 1e6)
        )
    except InputError as error:
        raise InputError(f"--arrival {file.stream}={column}: {error}") from None

    target = engine.log[file.stream]

    async def remaining() -> AsyncIterator[Table]:
        for start in range(target.head.end_offset, size, BATCH_ROWS_MAX):
            yield rows.slice(start, BATCH_ROWS_MAX)

    return Replayer(remaining(), size, target)


def _in_order(parts: list[Table], column: str, now_us: int) -> Table:
    """Return the rows sorted by their arrival time.

    A row whose time is unreadable or in the future stays after the row before it.
    """
    rows = null_padding.concat_events(parts)
    _, times, _, reasons = apply_where_possible(inputs_of((), column), rows, {})
    if not times:
        raise InputError(reasons[0])
    known = times_us(times)
    known = pc.if_else(pc.less(known, now_us), known, None)
    places = tables.indices(len(rows)).filter(pc.invert(tables.index_mask(rows, reasons)))
    arrivals = pc.scatter(known, places, max_index=len(rows) - 1)
    arrivals = pc.fill_null(pc.fill_null_backward(pc.fill_null_forward(arrivals)), now_us)
    return tables.with_column(rows, ARRIVED, arrivals).sort_by(ARRIVED)
