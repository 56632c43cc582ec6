"""The connector manager: keeps one task running for each connector binding in the catalog.

Whenever the catalog changes, the manager compares its tasks with the catalog's bindings, cancels
those that have ended, and starts the new ones. A task that fails is restarted with backoff, for
ever, and its error is shown as the binding's status.

A binding that ends keeps its stored offset, and goes on from there if it is declared again. A
source that has ended may still hold something in the external system, such as a session. That is
recorded, and released by a task of its own, even after a restart.
"""

import asyncio
import importlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import ModuleType

from msgspec import Struct, field

from headrace_broker.backoff import Backoff
from headrace_dscl.values import format_time
from headrace_engine.crashes.guard import IsolatedError
from headrace_engine.crashes.work import NamedWork
from headrace_engine.engine import Engine
from headrace_engine.fair_queue import Account
from headrace_engine.log.consumers import ConsumerOffset
from headrace_engine.runtime.catalog import Catalog
from headrace_engine.runtime.declarations import ConnectorBinding
from headrace_engine.storage.keys import ConnectorKey, SinkKey, SourceKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Scope
from headrace_engine.workers import ACCOUNT
from headrace_engine.workflow.lifecycle import ConflictError
from headrace_services.connectors.bindings import BindingStates
from headrace_services.connectors.context import ConnectorError, Report, TaskContext, report_nothing
from headrace_services.connectors.kinds import FILES, Connector
from headrace_services.connectors.output_file import OutputError
from headrace_services.connectors.sink_context import SinkTaskContext
from headrace_services.connectors.source_context import SourceTaskContext, open_gaps
from headrace_services.connectors.status import BindingStatus
from headrace_services.formats.records import InputError
from headrace_services.ingest.stream_writer import StreamWriter

_BACKOFF = Backoff(0.1, 5.0, jitter=(0.75, 1.25))
_FLUSH_PATIENCE_S = 5.0
_CANCEL_AGAIN_S = 1.0
_ERROR_CHARACTERS_MAX = 500


class _Health(Struct):
    """How a binding's task is doing."""

    error: str | None = None
    """Empty if the task is working, and None until it has tried."""
    delays: Iterator[float] = field(default_factory=_BACKOFF.delays)
    """The delays before its next restarts."""


class _Worker(Struct, frozen=True):
    """The task of one binding."""

    branch: str
    """The name of the binding's stored state."""
    context: TaskContext | None
    """None if the operator no longer names the connector."""
    health: _Health
    task: asyncio.Task[None]


class ConnectorManager:
    """Runs the sources and sinks. Call `follow_catalog` once to start those that are declared."""

    def __init__(
        self,
        engine: Engine,
        catalog: Catalog,
        tree: StateTree,
        connectors: Mapping[str, Connector],
        stream_writer: Callable[[str], StreamWriter],
        on_status: Callable[[BindingStatus], object],
        is_once: bool = False,
    ) -> None:
        """With `is_once`, a source of files reads them as far as they go, and then ends."""
        self._engine = engine
        self._catalog = catalog
        self._tree = tree
        self.connectors = connectors
        self._stream_writer = stream_writer
        self._on_status = on_status
        self._is_once = is_once
        self._workers: dict[ConnectorBinding, _Worker] = {}
        self._unreleased = tree.child(ConnectorKey.UNRELEASED)
        self._states = BindingStates(engine, tree, connectors)
        self._releasing: dict[str, asyncio.Task[None]] = {}
        self._ending: dict[str, asyncio.Task[None]] = {}
        """By branch: the task of the binding that last ended."""
        catalog.changes.add(lambda _: self.follow_catalog())

    def follow_catalog(self) -> None:
        """Stop and start tasks so that they match the catalog's bindings."""
        wanted = self._catalog.bindings()
        for binding in self._workers.keys() - set(wanted):
            self._stop(binding)
        for binding in wanted:
            if binding not in self._workers:
                self._start(binding, self._states.claim(binding, wanted))
        for branch in self._unreleased.values:
            ended = self._unreleased.get(branch, ConnectorBinding)
            if ended and branch not in self._releasing:
                self._releasing[branch] = asyncio.create_task(self._release(ended, branch))

    def preview(self, document: str, bindings: Sequence[ConnectorBinding]) -> list[str]:
        """Return what an operator should know before a document is given these bindings."""
        wanted = [*self._catalog.bindings(apart_from=document), *bindings]
        starts = (self._states.plan(one, wanted) for one in bindings if one not in self._workers)
        return [start.note for start in starts if start.note]

    def untie(self, stream: str) -> None:
        """End a stream's sources and sinks, until a document declares them again."""
        self._catalog.unbind(stream)

    def listing(self) -> list[BindingStatus]:
        """Return the status of each binding, as the API shows it."""
        return [self._status(binding) for binding in self._workers]

    def sink_offsets(self) -> Iterator[ConsumerOffset]:
        for binding in self._workers:
            if binding.direction == "sink":
                yield self._sink_offset(binding)

    def _sink_offset(self, binding: ConnectorBinding) -> ConsumerOffset:
        worker = self._workers[binding]
        state = self._tree.child(worker.branch)
        return ConsumerOffset(
            stream=binding.stream,
            kind="sink",
            name=binding.connector,
            offset=state.get(SinkKey.DELIVERED, int) or 0,
            is_running=not worker.task.done(),
            rereads=SinkKey.REWRITES in state.values,
        )

    def sources(self) -> dict[str, asyncio.Task[None]]:
        """Return the task of each source, by stream."""
        return {
            binding.stream: worker.task
            for binding, worker in self._workers.items()
            if binding.direction == "source"
        }

    async def flush(self) -> None:
        """End the sources, and return once the sinks have delivered all that there is.

        Raises `OutputError` for a sink that goes on failing.
        """
        for task in self.sources().values():
            _cancel(task)
        for binding, worker in self._workers.items():
            if isinstance(worker.context, SinkTaskContext):
                await _flush(binding, worker.context, worker.health)

    async def close(self) -> None:
        tasks = [worker.task for worker in self._workers.values()]
        tasks += self._releasing.values()
        for task in tasks:
            _cancel(task)
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start(self, binding: ConnectorBinding, branch: str) -> None:
        self._unreleased.drop(branch)
        if branch in self._releasing:
            _cancel(self._releasing.pop(branch))
        health = _Health()
        context = self._context(binding, branch, partial(self._report, binding, health))
        previous = self._ending.pop(branch, None)
        task = asyncio.create_task(self._supervise(binding, context, health, previous))
        self._workers[binding] = _Worker(branch, context, health, task)

    def _stop(self, binding: ConnectorBinding) -> None:
        worker = self._workers.pop(binding)
        _cancel(worker.task)
        self._ending[worker.branch] = worker.task
        if worker.context:
            worker.context.close()
        connector = self.connectors.get(binding.connector)
        if binding.direction == "source" and connector and connector.kind.has_release:
            self._unreleased.set(worker.branch, binding)

    async def _release(self, binding: ConnectorBinding, branch: str) -> None:
        """Give up what an ended source holds in the external system, however long that is away."""
        context = self._context(binding, branch, report_nothing)
        if context is None or not self.connectors[binding.connector].kind.has_release:
            return
        await self._engine.journal.durable()
        for delay_s in _BACKOFF.delays():
            with suppress(Exception):  # Each client library has many exceptions of its own.
                await self._module(binding).release(context)
                break
            await asyncio.sleep(delay_s)
        self._unreleased.drop(branch)
        self._releasing.pop(branch, None)

    def _context(
        self, binding: ConnectorBinding, branch: str, report: Report
    ) -> TaskContext | None:
        connector = self.connectors.get(binding.connector)
        if connector is None:
            return None
        tree = self._tree.child(branch)
        name = tree.get(ConnectorKey.NAME, str)
        if name is None:
            name = f"headrace-{os.urandom(7).hex()}"
            tree.set(ConnectorKey.NAME, name)
            if binding.direction == "source":
                tree.set(SourceKey.IS_NEW, True)
        common = self._engine, binding.stream, connector, binding.target, tree, name
        if binding.direction == "sink":
            sizes = self._tree.get(ConnectorKey.RESTORED_SIZES, dict[str, int])
            restored_size = None if sizes is None else sizes.get(binding.stream, 0)
            return SinkTaskContext(*common, restored_size, report)
        holder = self._states.holder(branch)
        shared_name = holder.shared if holder else binding.connector
        shared = self._tree.child(ConnectorKey.SHARED).child(shared_name)
        restored_at = self._tree.get(ConnectorKey.RESTORED, float)
        writer = self._stream_writer(binding.stream)
        return SourceTaskContext(*common, writer, self._is_once, shared, restored_at, report)

    def _module(self, binding: ConnectorBinding) -> ModuleType:
        """Import the module that has the binding's source or sink, with its client library."""
        name = getattr(self.connectors[binding.connector].kind, binding.direction)
        return importlib.import_module(f"{__package__}.{name}")

    async def _supervise(
        self,
        binding: ConnectorBinding,
        context: TaskContext | None,
        health: _Health,
        previous: asyncio.Task[None] | None,
    ) -> None:
        """Run a source or a sink until it returns, restarting it whenever it fails.

        `previous` is the task that last had this state. It may still be storing its last offset.
        """
        if context is None:
            health.error = "headrace.toml no longer names it"
            return
        ACCOUNT.set(Account())
        if previous:
            await asyncio.wait([previous])
        await self._engine.journal.durable()
        while not (binding.direction == "source" and context.stream.head.ended):
            try:
                if previous and isinstance(context, SourceTaskContext):
                    await context.drain()
                    previous = None
                job = partial(getattr(self._module(binding), binding.direction), context)
                await self._engine.crash_guard.watch(_work_of(binding, context), job)
                return
            except InputError:
                raise  # It comes only from files that are read once, where waiting mends nothing.
            except (ConnectorError, ConflictError, IsolatedError) as error:
                context.report(str(error))
            except Exception as error:  # Each client library has many exceptions of its own.
                context.report(f"{type(error).__name__}: {error}".removesuffix(": "))
            await asyncio.sleep(next(health.delays))

    def _report(self, binding: ConnectorBinding, health: _Health, error: str) -> None:
        if error:
            secrets = self.connectors[binding.connector].secrets
            error = secrets.hide_text(error)[:_ERROR_CHARACTERS_MAX]
        else:
            health.delays = _BACKOFF.delays()
        if error == health.error:
            return
        health.error = error
        worker = self._workers.get(binding)
        if worker and worker.health is health:  # A cancelled task may still report.
            self._on_status(self._status(binding))

    def _status(self, binding: ConnectorBinding) -> BindingStatus:
        worker = self._workers[binding]
        context = worker.context
        error = worker.health.error
        gaps = open_gaps(self._engine, binding.stream) if binding.direction == "source" else []
        if error:
            state = "failing"
        elif worker.task.done():
            state = "ended"
        elif error is None:
            state = "connecting"
        elif gaps:
            state = "gap"
        else:
            state = "ok"
        behind = None
        if isinstance(context, SinkTaskContext):
            behind = self._sink_offset(binding).lag(self._engine.log)
        has_files = context is not None and self.connectors[binding.connector].kind is FILES
        return {
            "stream": binding.stream,
            "way": binding.direction,
            "connector": binding.connector,
            "target": None if has_files else binding.target,
            "state": state,
            "behind": behind,
            "reason": error or None,
            "gaps": [
                {"alert": gap.id, "time": format_time(gap.time), "message": gap.message}
                for gap in gaps
            ],
        }


def _work_of(binding: ConnectorBinding, context: TaskContext) -> NamedWork:
    """Return a source or a sink as the crash guard sees it."""

    def position() -> int:
        if isinstance(context, SinkTaskContext):
            return context.delivered
        return context.stream.head.end_offset

    subject = {"stream": binding.stream, "way": binding.direction, "connector": binding.connector}
    description = f"the {binding.direction} of {binding.stream} ({binding.connector})"
    return NamedWork(subject, description, position)


async def _flush(binding: ConnectorBinding, sink: SinkTaskContext, health: _Health) -> None:
    sink.is_hurried = True
    sink.moved.notify_all()
    while (before := sink.delivered) < sink.stream.head.end_offset:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_PATIENCE_S):
                await sink.moved.wait_for(lambda: sink.delivered > before, Scope())
        if health.error and sink.delivered == before:
            raise OutputError(
                f"cannot write {binding.stream!r} to {binding.connector!r}: {health.error}"
            )


def _cancel(task: asyncio.Task[None]) -> None:
    """Cancel a task until it ends. nats-py swallows a cancellation that comes at the wrong moment."""
    if task.cancel():
        task.get_loop().call_later(_CANCEL_AGAIN_S, _cancel, task)
