"""`--arrival`: an input is read aside, and then dealt out by the times in one of its columns."""

from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.pipelines.computing import sift
from headrace_engine.replay import Dealer, replay
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Column, Table
from headrace_engine.run import Run
from headrace_services.capture.ingest import Capture
from headrace_services.capture.records import InputError
from headrace_services.keys import inputs_of, times_us


async def deal_out(run: Run, captures: Sequence[Capture], columns: Mapping[str, str]) -> None:
    log, now_us = run.engine.log, round(run.engine.now() * 1e6)

    def dealer(capture: Capture) -> Dealer:
        name, target = columns[capture.stream], log[capture.stream]

        def arrivals(rows: Table) -> Column:
            _, times, _, reasons = sift(inputs_of((), name), rows, {})
            if len(reasons) == len(rows) and not target.head.size:
                raise InputError(f"--arrival {capture.stream}={name}: {reasons[0]}")
            known = times_us(times) if times else pa.array([], pa.int64())
            places = tables.places(len(rows)).filter(pc.invert(tables.among_places(rows, reasons)))
            # One from the future would make all after it arrive then.
            return pc.scatter(
                pc.if_else(pc.less(known, now_us), known, None), places, max_index=len(rows) - 1
            )

        return Dealer(log[capture.into], target, 0, arrivals)

    await replay(run, [dealer(capture) for capture in captures])
