"""What a job shows while it runs: a bar on a terminal, and anywhere what it is waiting for."""

import asyncio
import math
import sys
from collections.abc import Callable
from typing import NoReturn

from headrace.cli.job.job import Job
from headrace.text import printable
from headrace_engine.workflow.tracker import Waiting

_TICK_S = 0.2
_TICKS_BEFORE_NOTICE = 5
_RUNS_LOOKED_AT = 10
_VIRTUAL_TICK_S = 3600.0


async def watch(job: Job) -> None:
    """Show the job's progress and waits until this is cancelled."""
    await asyncio.sleep(_TICK_S)  # A quick job shows nothing, and imports nothing for it.
    if not sys.stderr.isatty():
        await _tick(job, lambda: None)
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[note]}"),
        TimeElapsedColumn(),
    )
    with Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False
    ) as bars:
        run = job.run
        pipelines = run.network.pipelines
        tasks = [
            bars.add_task(name, total=None, note="")
            for name in [p.id for p in pipelines] or [run.network.name]
        ]

        def draw() -> None:
            if not pipelines:
                bars.update(
                    tasks[0],
                    note=f"{sum(each.calls for each in run.history.all_counters()):,} calls",
                )
            for pipeline, task in zip(pipelines, tasks, strict=False):
                rows = run.history.counters(pipeline.id).rows
                done = rows.entered if rows else 0
                bars.update(
                    task,
                    completed=done,
                    total=_expected(job, pipeline.source),
                    note=f"{done:,} rows",
                )
            bars.refresh()

        await _tick(job, draw)


async def in_virtual_time(job: Job) -> None:
    """Stop a job whose waits nothing can end any more. Frequent ticks would slow virtual time."""
    while not job.running or {run.tracker.idle_until() for run in job.running} != {math.inf}:
        await asyncio.sleep(_VIRTUAL_TICK_S)
    print(_notice(next(iter(job.running[0].tracker.waits))), file=sys.stderr)
    job.stop()


def _expected(job: Job, stream: str) -> float | None:
    """Estimate how many events a stream will have, from the share of its file that has been read."""
    head = job.engine.log[stream].head
    if head.ended:
        return head.end_offset
    share = next(
        (source.share_read for source in job.file_sources if source.stream == stream), None
    )
    return head.end_offset / share if share else None


async def _tick(job: Job, draw: Callable[[], None]) -> NoReturn:
    """Call `draw` at each tick, and print a notice when a new wait has lasted for some ticks."""
    announced = None
    ticks = 0
    while True:
        draw()
        wait = next(filter(None, (run.waiting_for for run in job.running[:_RUNS_LOOKED_AT])), None)
        ticks = ticks + 1 if wait else 0
        if wait and ticks >= _TICKS_BEFORE_NOTICE and wait[:2] != announced:
            print(_notice(wait), file=sys.stderr)
            announced = wait[:2]
        await asyncio.sleep(_TICK_S)


def _notice(wait: Waiting) -> str:
    if wait.kind == "rule":
        return f"No rule of {wait.name!r} covers this case. Stop the run, add one to the document, and resume."
    if wait.kind == "signal":
        return f"Waiting for the signal {wait.name!r}. To send it, stop the run and resume with --signal {wait.name}=JSON."
    ending = f": {printable(wait.reason)}" if wait.reason else "."
    return f"Waiting for the {wait.kind} {wait.name!r}{ending}"
