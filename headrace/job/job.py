"""One run, with the files that feed it and the files that it fills."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from headrace.job import delivery
from headrace.job.children import Children
from headrace.job.endings import end_streams
from headrace.job.given import ANEW, Given, digest_of, explained, results_in, take_up
from headrace.job.options import Plan
from headrace.language import UsageError
from headrace.text import printable
from headrace_dscl.errors import DocumentError
from headrace_engine.engine import Engine
from headrace_engine.stages import DEAD_LETTERS
from headrace_engine.storage import RunFilter
from headrace_engine.storage.keys import JobKey, Owner
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Scope, task_group
from headrace_engine.workflow import reuse
from headrace_engine.workflow.lifecycle import ENDED, State
from headrace_engine.workflow.run import Run

if TYPE_CHECKING:
    from headrace_services.alerting.manager import AlertManager
    from headrace_services.connectors.manager import ConnectorManager
    from headrace_services.connectors.output_file import Output
    from headrace_services.ingest.file_source import FileSource
    from headrace_services.warehouse.warehouse import Warehouse


class Job:
    alert_manager: "AlertManager | None"
    children: Children

    def __init__(
        self, engine: Engine, plan: Plan, run: Run, tree: StateTree, given: Given, stdout: int
    ) -> None:
        self.engine, self.plan, self.run, self._tree, self._given = engine, plan, run, tree, given
        self.was_finished = run.state in ENDED
        self.first_dead_letter = ""
        self.diagnosis: dict[str, Any] = {"diagnoses": []}
        self.trouble: Exception | None = None
        """The `InputError` or `OutputError` that has stopped it."""
        self.ties: ConnectorManager | None = None
        engine.spread = self._spread
        self._stopping, self._dealing = asyncio.Event(), set(plan.arrivals)
        self.captures = [self._capture(name, path) for name, path in plan.inputs.items()]
        self.outputs = [
            self._output(name, path, stdout)
            for name, path in plan.outputs
            if not self._is_written(name, path)
        ]

    # These two import Arrow, which a document of control flow alone does without.

    def _capture(self, stream: str, path: str) -> "FileSource":
        from headrace_services.ingest.file_source import FileSource

        declaration = self.run.network.streams.get(stream)
        capture = FileSource(
            self.engine, self.run.id, stream, declaration, path, self._tree.child(JobKey.INPUTS)
        )
        capture.into += " (as read)" * (stream in self.plan.arrivals)
        return capture

    def _output(self, stream: str, path: str, stdout: int) -> "Output":
        from headrace_services.connectors.output_file import Output

        return Output(self.engine, stream, path, stdout)

    @classmethod
    async def open(
        cls, engine: Engine, plan: Plan, tasks: asyncio.TaskGroup, stdout: int = 1
    ) -> "Job":
        """Make the run, or take up the one in the store. Raises `UsageError` if the plan is not its."""
        digests = asyncio.gather(*(engine.work(digest_of, path) for path in plan.inputs.values()))
        if plan.inputs:
            _ = engine.log  # Arrow is imported while the files are read.
        inputs = dict(zip(plan.inputs, await digests, strict=True))
        tree, alert_manager = (
            await engine.load_tree(Owner.JOB),
            await delivery.open_alert_manager(engine, plan, tasks),
        )
        if given := tree.get(JobKey.GIVEN, Given):
            (record,) = await engine.store.runs(RunFilter(id=tree.get(JobKey.RUN, str)), 1)
            take_up(run := await engine.load(record), given, plan, inputs)
        elif await engine.store.runs(RunFilter(), 1):
            raise UsageError(f"the data directory is a server's; {ANEW}")
        else:
            results = await results_in(plan.reuse) if plan.reuse else {}
            reuse.give(results, run := engine.create(plan.network, plan.values))
            given = Given({}, {}, [], [], plan.arrivals)
            tree.set(JobKey.RUN, run.id)
        given.inputs |= inputs
        given.values = plan.values
        # The same command again sends no signal twice.
        sent, new = list(given.signals), []
        for signal in plan.signals:
            sent.remove(signal) if signal in sent else new.append(signal)
        for signal in new if run.state not in ENDED else ():
            run.signal(*signal)
        given.signals += new
        tree.set(JobKey.GIVEN, given)
        job = cls(engine, plan, run, tree, given, stdout)
        job.alert_manager, job.children = alert_manager, Children(run, given.signals)
        with explained():
            await job.children.take_up(new, run.network)
        return job

    @property
    def is_complete(self) -> bool:
        return (
            self.run.state is State.FINISHED
            and self.children.have_finished
            and not (self.trouble or delivery.undelivered(self.alert_manager))
        )

    @property
    def runs(self) -> list[Run]:
        """Those that are running."""
        runs = self.run, *self.children.going.values()
        return [run for run in runs if run.state is State.RUNNING]

    def _spread(self, cause: Run, event: Literal["stop", "cancel"]) -> None:
        for run in self.run, *self.children.going.values():
            if run is not cause and run.state not in ENDED:
                run.end_by(event, None)

    def stop(self) -> bool:
        """Let calls under way finish. Says whether that is news."""
        if is_news := not self._stopping.is_set():
            self._stopping.set()
            self.children.stop()
            if self.run.state is State.RUNNING:
                self.run.stop()
        return is_news

    def _is_written(self, stream: str, path: str) -> bool:
        return (stream, _absolute(path)) in self._given.written and (
            path == "-" or Path(path).exists()
        )

    @property
    def dead_letters(self) -> int:
        return (
            self.engine.log[DEAD_LETTERS].head.size
            if DEAD_LETTERS in self.engine.heads.values
            else 0
        )

    async def go(self) -> None:
        """Return when the run has ended or stopped, and the outputs hold all that it has committed."""
        over = Scope()
        async with AsyncExitStack() as stack, task_group() as tasks:
            for output in self.outputs:
                tasks.create_task(self._run_loop(output.write, over))
            sources = await self._tie(tasks)
            readers = [tasks.create_task(self._run_loop(capture.run)) for capture in self.captures]
            files = {c.stream: task for c, task in zip(self.captures, readers, strict=True)}
            chores = [tasks.create_task(self._deal_out(files))] if self.plan.arrivals else []
            if (
                alert_manager := self.alert_manager
                if self.alert_manager and delivery.is_needed(self.alert_manager, self.plan)
                else None
            ):
                chores.append(tasks.create_task(alert_manager.run_loop()))
            chores.append(tasks.create_task(self._follow_incidents(tasks)))
            if not self.was_finished or self.children.going:
                if self.run.network.asks:
                    files |= {n: task for n, task in sources.items() if n in self.engine.finite}
                    stack.callback((await self._open_warehouse(files)).close)
                chores.append(tasks.create_task(self._end_streams(sources)))
                self.children.start(tasks)
                if not (self.run.state in ENDED or self._stopping.is_set()):
                    await self.run.go()
                if self.run.state is not State.FINISHED:
                    self.children.stop()
                await self.children.wait()
            await delivery.announce_incidents(self.engine, self.plan, tasks)
            if alert_manager:
                await delivery.flush(alert_manager, self.engine, self._stopping)
                await alert_manager.close()
                await self.engine.journal.durable()
            for chore in chores:
                chore.cancel()
            # An input that is also an output is copied whole, whether or not the run has read it.
            copied = dict(self.plan.outputs) if self.run.state is State.FINISHED else {}
            for capture, reader in zip(self.captures, readers, strict=True):
                if capture.stream not in copied:
                    reader.cancel()
            if readers:
                await asyncio.wait(readers)
            if self.ties:
                await self._untie(self.ties, sources)
            over.halt()
        if self.dead_letters:
            async for _, letters in self.engine.log[DEAD_LETTERS].scan(0, self.dead_letters, 1):
                self.first_dead_letter = letters["reason"][0].as_py()
                break
        if self.is_complete and self.outputs:
            self._given.written += [
                (output.stream.name, _absolute(output.path)) for output in self.outputs
            ]
            self._tree.set(JobKey.GIVEN, self._given)

    async def _follow_incidents(self, tasks: asyncio.TaskGroup) -> NoReturn:
        while True:
            await self.engine.incidents.wait_for_news()
            await delivery.announce_incidents(self.engine, self.plan, tasks)

    async def diagnose(self) -> None:
        if self.run.fault or self.children.first_failed:
            from headrace_services.diagnosis.evidence import EvidenceSource
            from headrace_services.diagnosis.root_cause import (
                RootCauseAnalysis,  # It imports clingo.
            )

            analysis = RootCauseAnalysis(EvidenceSource(self.engine, {self.run.id: self.run}, list))
            await analysis.about_run(self.run)
            self.diagnosis = await analysis.answer()

    async def _deal_out(self, files: dict[str, asyncio.Task[None]]) -> None:
        from headrace.job.arrivals import deal_out

        await asyncio.wait([files[name] for name in self._dealing])
        captures = [capture for capture in self.captures if capture.stream in self._dealing]
        await self._run_loop(deal_out, self.run, captures, self.plan.arrivals)
        if not self.trouble:
            self._dealing.clear()
            self.run.progressed.notify_all()

    async def _open_warehouse(self, files: dict[str, asyncio.Task[None]]) -> "Warehouse":
        from headrace_services.warehouse.warehouse import Warehouse

        async def whole(name: str, scope: Scope) -> None:
            await self.run.progressed.wait_for(lambda: files[name].done(), scope)
            scope.check()

        for task in files.values():
            task.add_done_callback(lambda _: self.run.progressed.notify_all())
        warehouse = Warehouse(
            self.engine, self._tree.child(JobKey.WAREHOUSE), self.plan.config.query
        )
        warehouse.awaited = {name: partial(whole, name) for name in files.keys() - self._dealing}
        warehouse.expected = [*self._dealing]
        self.engine.warehouse = warehouse
        return warehouse

    async def _tie(self, tasks: asyncio.TaskGroup) -> dict[str, asyncio.Task[None]]:
        """Start the sources and sinks that --input and --output do not stand in for. Gives the sources."""
        engine, plan, network = self.engine, self.plan, self.run.network
        read = {name for pipeline in network.pipelines for name in pipeline.streams_read()}
        read |= plan.config.tables.keys() if network.asks else set()
        engine.tables = plan.config.opened_tables(read - plan.inputs.keys())
        engine.replaying, engine.finite = bool(plan.arrivals), plan.inputs.keys() - self._dealing
        if not any(stream.source or stream.sink for stream in network.streams.values()):
            return {}
        from headrace_services.connectors import kinds, manager
        from headrace_services.ingest.stream_writer import StreamWriter

        replaced = {"source": plan.inputs, "sink": dict(plan.outputs)}
        wanted = [
            tie for tie in manager.bindings_of(network) if tie.stream not in replaced[tie.way]
        ]
        connectors = plan.config.opened_connectors([tie.connector for tie in wanted])
        if problems := list(manager.problems(network, wanted, connectors)):
            raise DocumentError(network.file, problems)
        endless = {
            t.stream
            for t in wanted
            if t.way == "source" and connectors[t.connector].kind is not kinds.FILES
        }
        engine.live = bool(endless)
        engine.finite = {
            *plan.inputs,
            *(tie.stream for tie in wanted if tie.way == "source"),
        } - {*endless, *self._dealing}

        def stream_writer(name: str) -> StreamWriter:
            (made := StreamWriter(engine, name, self._tree.child(JobKey.FIELDS), tasks)).declare(
                network.streams[name]
            )
            return made

        def tell(about: dict[str, Any]) -> None:
            if about["reason"]:
                print(
                    printable(
                        f"The {about['way']} of {about['stream']!r} is failing: {about['reason']}"
                    ),
                    file=sys.stderr,
                )

        self.ties = manager.ConnectorManager(
            engine,
            self._tree.child(JobKey.CONNECTORS),
            connectors,
            stream_writer,
            tell,
            is_once=True,
        )
        self.ties.declare("", [tie for tie in wanted if tie.way == "sink" or not self.was_finished])
        self.ties.resume()
        return {
            name: tasks.create_task(self._run_loop(lambda task: task, source))
            for name, source in self.ties.sources().items()
        }

    async def _untie(
        self, ties: "ConnectorManager", sources: dict[str, asyncio.Task[None]]
    ) -> None:
        if self.run.state is State.FINISHED:
            # With no pipeline to wait for them, sources go on for their sinks and outputs.
            read = {
                name for pipeline in self.run.network.pipelines for name in pipeline.streams_read()
            }
            await asyncio.gather(*(task for name, task in sources.items() if name not in read))
            await self._run_loop(ties.flush)
        await ties.close()

    async def _run_loop(self, work: Callable[..., Awaitable[None]], *args: object) -> None:
        from headrace_services.connectors.output_file import OutputError
        from headrace_services.formats.records import InputError

        try:
            await work(*args)
        except (InputError, OutputError) as error:
            self.trouble = self.trouble or error
            self.stop()
        self.run.progressed.notify_all()

    async def _end_streams(self, sources: dict[str, asyncio.Task[None]]) -> None:
        def being_read() -> set[str]:
            reading = {
                capture.stream for capture in self.captures if not capture.source_offset.done
            }
            reading |= {name for name, task in sources.items() if self.trouble or not task.done()}
            return reading | self._dealing

        await end_streams(self.run, being_read, self.children.streams_written)


def _absolute(path: str) -> str:
    return path if path == "-" else str(Path(path).resolve())
