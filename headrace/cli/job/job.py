"""A job: what `headrace run` does, which is one run on a runtime whose inputs are files.

A server runs for ever, and a job must end. So beside the run itself, a job:

1. reads each `--input` into its stream, and writes each `--output` from its stream;
2. ends a stream once nothing can append to it any more, which lets its pipelines finish;
3. waits for child runs, sinks and alert channels, and then returns.

All of its state is in the data directory, so the same command resumes a job that was stopped.
"""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.cli.job.children import Children
from headrace.cli.job.delivery import AlertDelivery
from headrace.cli.job.options import Plan
from headrace.cli.job.resuming import (
    CommandRecord,
    explaining_conflicts,
    find_or_create_run,
    send_new_signals,
)
from headrace.cli.job.wiring import wire
from headrace.runtime import Runtime, open_runtime
from headrace.text import printable
from headrace_broker.broker import Broker
from headrace_engine.runtime.declarations import ConnectorBinding, Declarations, RecordFormat
from headrace_engine.runtime.stream_ends import end_streams
from headrace_engine.stages import DEAD_LETTERS
from headrace_engine.storage import Store
from headrace_engine.storage.keys import JobKey, Owner
from headrace_engine.storage.spilling import SpillSpace
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Scope, task_group
from headrace_engine.workflow.lifecycle import ENDED, State
from headrace_engine.workflow.run import Run
from headrace_services.connectors.status import BindingStatus
from headrace_services.diagnosis.answer import Diagnoses

if TYPE_CHECKING:
    from headrace_services.connectors.output_file import OutputFile
    from headrace_services.ingest.file_source import FileSource

_Tasks = dict[str, asyncio.Task[None]]
"""By stream."""


class Job:
    """One run, with the files that feed it and the files that it fills. Use `open_job`."""

    def __init__(
        self,
        runtime: Runtime,
        plan: Plan,
        bindings: list[ConnectorBinding],
        run: Run,
        tree: StateTree,
        given: CommandRecord,
        stdout: int,
    ) -> None:
        self.runtime = runtime
        self.engine = runtime.engine
        self.plan = plan
        self.run = run
        self.bindings = bindings
        self.was_finished = run.state in ENDED
        self.children = Children(runtime, run, given.signals)
        self.alerts = AlertDelivery(runtime, plan)
        self.first_dead_letter = ""
        self.diagnosis = Diagnoses(diagnoses=[], more=False, look_at=None)
        self.file_error: Exception | None = None
        """The `InputError` or `OutputError` that has stopped the job."""
        self._scheduler = runtime.scheduler
        self._tree = tree
        self._given = given
        self._stopping = asyncio.Event()
        self._replaying = set(plan.arrivals)
        """The streams whose `--arrival` replay has yet to end."""
        self.file_sources = [self._file_source(name, path) for name, path in plan.inputs.items()]
        self.outputs = [
            self._output(name, path, stdout)
            for name, path in plan.outputs
            if not self._is_written(name, path)
        ]

    @property
    def is_complete(self) -> bool:
        return (
            self.run.state is State.FINISHED
            and self.children.have_finished
            and not (self.file_error or self.alerts.undelivered())
        )

    @property
    def running(self) -> list[Run]:
        """The job's own run and its children, as far as they are running."""
        runs = [run for run in self._scheduler.live.values() if run.state is State.RUNNING]
        return sorted(runs, key=lambda run: run is not self.run)

    @property
    def dead_letters(self) -> int:
        if DEAD_LETTERS not in self.engine.heads.values:
            return 0
        return self.engine.log[DEAD_LETTERS].head.end_offset

    def stop(self) -> bool:
        """Let calls under way finish, and start nothing new. Return False if it was stopping already."""
        if self._stopping.is_set():
            return False
        self._stopping.set()
        self._stop_runs()
        return True

    async def go(self) -> None:
        """Return when the runs are at rest, and the outputs hold all that they have committed."""
        writing = Scope()
        async with task_group() as tasks:
            for output in self.outputs:
                tasks.create_task(self._guarded(partial(output.write, writing)))
            sources = self._start_connectors(tasks)
            readers = {
                file.stream: self._start_source(tasks, file.stream, file.run)
                for file in self.file_sources
            }
            replay = tasks.create_task(self._replay_arrivals(readers))
            self.alerts.start(tasks)
            await self._execute_runs(tasks, sources)
            await self.alerts.finish(self._stopping)
            replay.cancel()
            await self._finish_readers(readers)
            await self._finish_connectors(sources)
            writing.halt()
        await self._note_results()

    async def diagnose(self) -> None:
        """Look for the root cause, if a run has failed."""
        if not (self.run.fault or self.children.first_failed):
            return
        # These import clingo.
        from headrace_services.diagnosis.evidence import EvidenceSource
        from headrace_services.diagnosis.root_cause import RootCauseAnalysis

        analysis = RootCauseAnalysis(EvidenceSource(self.engine, self._scheduler, list))
        await analysis.about_run(self.run)
        self.diagnosis = await analysis.answer()

    async def _execute_runs(self, tasks: asyncio.TaskGroup, sources: _Tasks) -> None:
        ending = None
        has_work = not self.was_finished or self.children.unfinished
        if has_work and not self._stopping.is_set():
            being_read = partial(self._streams_being_read, sources)
            ending = tasks.create_task(
                end_streams(self.run, being_read, self.children.streams_written)
            )
            if not self.was_finished:
                self._scheduler.continue_run(self.run)
            self.children.resume()
        self.runtime.start()
        await self._scheduler.settled(self.run)
        if self.run.state is not State.FINISHED:
            self._stop_runs()
        await self._scheduler.until_idle()
        if ending:
            ending.cancel()

    def _stop_runs(self) -> None:
        self._scheduler.hold_back_children()
        for run in self.running:
            run.stop()

    def _streams_being_read(self, sources: _Tasks) -> set[str]:
        files = {file.stream for file in self.file_sources if not file.source_offset.done}
        connected = {name for name, task in sources.items() if self.file_error or not task.done()}
        return files | connected | self._replaying

    def _start_connectors(self, tasks: asyncio.TaskGroup) -> _Tasks:
        """Start the document's own sources and sinks, and return the tasks that await the sources."""
        if not self.bindings:
            return {}
        wanted = []
        formats = {}
        for binding in self.bindings:
            if binding.direction == "source":
                if self.was_finished:
                    self.engine.inputs.mark_read(binding.stream)
                    continue
                formats[binding.stream] = RecordFormat.of(self.run.network.streams[binding.stream])
            wanted.append(binding)
        # A data directory has one job, so its entry needs no name.
        self.runtime.catalog.declare("", Declarations(streams=formats, bindings=wanted))
        self.runtime.connector_changes.add(_report_failing)
        connectors = self.runtime.connectors
        connectors.follow_catalog()
        return {
            stream: self._start_source(tasks, stream, partial(asyncio.ensure_future, task))
            for stream, task in connectors.sources().items()
        }

    def _start_source(
        self, tasks: asyncio.TaskGroup, stream: str, read: Callable[[], Awaitable[None]]
    ) -> asyncio.Task[None]:
        def note_end(_: object) -> None:
            self.engine.inputs.mark_read(stream)
            self.run.progressed.notify_all()

        task = tasks.create_task(self._guarded(read))
        task.add_done_callback(note_end)
        return task

    async def _replay_arrivals(self, readers: _Tasks) -> None:
        if not self._replaying:
            return
        from headrace.cli.job.arrivals import replay_by_arrival  # It imports Arrow.

        await asyncio.wait([readers[name] for name in self._replaying])
        files = [file for file in self.file_sources if file.stream in self._replaying]
        await self._guarded(partial(replay_by_arrival, self.run, files, self.plan.arrivals))
        if not self.file_error:
            self._replaying.clear()
            self.run.progressed.notify_all()

    async def _finish_readers(self, readers: _Tasks) -> None:
        # An input that is also an output is copied whole, whether or not the run has read it.
        copied = dict(self.plan.outputs) if self.run.state is State.FINISHED else {}
        for stream, reader in readers.items():
            if stream not in copied:
                reader.cancel()
        if readers:
            await asyncio.wait(readers.values())

    async def _finish_connectors(self, sources: _Tasks) -> None:
        if not self.bindings:
            return
        if self.run.state is State.FINISHED:
            # With no pipeline to wait for them, sources go on for their sinks and outputs.
            pipelines = self.run.network.pipelines
            read = {name for pipeline in pipelines for name in pipeline.streams_read()}
            await asyncio.gather(*(task for name, task in sources.items() if name not in read))
            await self._guarded(self.runtime.connectors.flush)
        await self.runtime.connectors.close()

    async def _guarded(self, work: Callable[[], Awaitable[None]]) -> None:
        """Stop the job if a file cannot be read or written."""
        from headrace_services.connectors.output_file import OutputError
        from headrace_services.formats.records import InputError

        try:
            await work()
        except (InputError, OutputError) as error:
            self.file_error = self.file_error or error
            self.stop()

    async def _note_results(self) -> None:
        await self.engine.journal.durable()
        await self.children.count()
        if self.dead_letters:
            async for _, letters in self.engine.log[DEAD_LETTERS].scan(0, self.dead_letters, 1):
                self.first_dead_letter = letters["reason"][0].as_py()
                break
        if self.is_complete and self.outputs:
            self._given.written += [
                (output.stream.name, _absolute(output.path)) for output in self.outputs
            ]
            self._tree.set(JobKey.GIVEN, self._given)

    def _is_written(self, stream: str, path: str) -> bool:
        was_written = (stream, _absolute(path)) in self._given.written
        return was_written and (path == "-" or Path(path).exists())

    def _file_source(self, stream: str, path: str) -> FileSource:
        from headrace_services.ingest.file_source import FileSource  # It imports Arrow.

        declaration = self.run.network.streams.get(stream)
        offsets = self._tree.child(JobKey.INPUTS)
        # With --arrival, the file is staged in a stream of its own, and replayed from there.
        into = f"{stream} (as read)" if stream in self.plan.arrivals else stream
        writer = self.runtime.stream_writer(into)
        return FileSource(self.engine, self.run.id, stream, declaration, path, offsets, writer)

    def _output(self, stream: str, path: str, stdout: int) -> OutputFile:
        from headrace_services.connectors.output_file import OutputFile  # It imports Arrow.

        return OutputFile(self.engine, stream, path, stdout)


@asynccontextmanager
async def open_job(
    store: Store,
    broker: Broker,
    plan: Plan,
    now: Callable[[], float],
    stdout: int = 1,
    spill_space: SpillSpace | None = None,
) -> AsyncIterator[Job]:
    """Create the plan's run, or load the one in the store. Raises `UsageError` if they do not fit."""
    wiring = wire(plan, now, spill_space)
    async with open_runtime(store, broker, wiring.options) as runtime:
        tree = await runtime.engine.load_tree(Owner.JOB)
        run, given = await find_or_create_run(runtime, plan, tree)
        runtime.scheduler.pin(run)
        new_signals = send_new_signals(run, given, plan)
        tree.set(JobKey.GIVEN, given)
        job = Job(runtime, plan, wiring.bindings, run, tree, given, stdout)
        with explaining_conflicts():
            await job.children.load(new_signals)
        yield job


def _report_failing(status: BindingStatus) -> None:
    if status["reason"]:
        message = f"The {status['way']} of {status['stream']!r} is failing: {status['reason']}"
        print(printable(message), file=sys.stderr)


def _absolute(path: str) -> str:
    return path if path == "-" else str(Path(path).resolve())
