"""Which streams are tied to which connectors, and the tasks that keep each tie working."""

import asyncio
import importlib
import os
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from types import ModuleType
from typing import Any

from headrace_dscl.errors import Problem, suggest
from headrace_dscl.network import Network
from headrace_dscl.values import format_time
from headrace_engine.engine import Engine
from headrace_engine.stages import BUILT_IN
from headrace_engine.storage.keys import ConnectorKey, SourceKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Scope
from headrace_engine.workflow.lifecycle import ConflictError
from headrace_services.connectors.bindings import BindingStates, ConnectorBinding
from headrace_services.connectors.kinds import FILES, Connector
from headrace_services.connectors.link import ConnectorError, Link
from headrace_services.connectors.output_file import OutputError
from headrace_services.connectors.sink_link import SinkLink, needed_from
from headrace_services.connectors.source_link import SourceLink, open_gaps
from headrace_services.formats.records import InputError
from headrace_services.ingest.stream_writer import StreamWriter

_AGAIN_FIRST_S, _AGAIN_MAX_S = 0.1, 5.0
_PATIENCE_S = 5.0
_CANCEL_AGAIN_S = 1.0


def bindings_of(network: Network) -> Iterator[ConnectorBinding]:
    for stream in network.streams.values():
        if stream.source:
            yield ConnectorBinding(
                stream.name, "source", stream.source, stream.topic or stream.name
            )
        if stream.sink:
            yield ConnectorBinding(
                stream.name, "sink", stream.sink, stream.table or stream.topic or stream.name
            )


def problems(
    network: Network,
    ties: list[ConnectorBinding],
    connectors: Mapping[str, Connector],
    others: Sequence[ConnectorBinding] = (),
) -> Iterator[Problem]:
    """`others` are the ties of other documents."""
    for tie in ties:
        stream = network.streams[tie.stream]
        if (connector := connectors.get(tie.connector)) is None:
            hint = suggest(
                tie.connector, connectors, f"declare [connectors.{tie.connector}] in headrace.toml"
            )
            yield Problem(
                stream.line, f"the operator has named no connector {tie.connector!r}", hint
            )
        elif tie.way == "source" and (tie.stream in BUILT_IN or not connector.kind.source):
            yield Problem(
                stream.line, f"{tie.connector!r} cannot be this stream's source", "make it a sink"
            )
        elif tie.way == "source" and "{stream}" not in str(
            connector.options.get("client_id", "{stream}")
        ):
            if any(
                o != tie and (o.way, o.connector) == (tie.way, tie.connector)
                for o in (*ties, *others)
            ):
                message = f"two sources would share the client_id of {tie.connector!r}"
                yield Problem(stream.line, message, "put {stream} in it")
        elif tie.way == "sink":
            for other in (
                other
                for other in (*ties, *others)
                if other != tie and other.connector in connectors
            ):
                if not _takes_in(connectors[other.connector], other, connector, tie):
                    continue
                if other.way == "sink" and connector.kind is FILES:
                    message = f"the stream {other.stream!r} is written to the same files"
                    yield Problem(stream.line, message, "give each a connector of its own")
                elif other.way == "source" and tie.stream in _downstream(network, other.stream):
                    message = f"the source of {other.stream!r} would read what this sink writes, without end"
                    yield Problem(stream.line, message, "give the sink another topic or folder")


def _takes_in(
    wide: Connector, reading: ConnectorBinding, narrow: Connector, written: ConnectorBinding
) -> bool:
    """Whether one tie's pattern covers what another writes."""
    if wide.kind is FILES is narrow.kind:
        return fnmatch(narrow.url, wide.url) or str(Path(narrow.url).parent) == wide.url
    pattern = re.sub(r"\\[+*]", "[^/.]*", re.sub(r"\\#|>", ".*", re.escape(reading.target)))
    return wide.url == narrow.url and bool(re.fullmatch(pattern, written.target))


def _downstream(network: Network, stream: str) -> list[str]:
    found = [stream]
    for name in found:
        fed = (
            out
            for p in network.pipelines
            if name in p.streams_read()
            for out in network.feeds.get(p.id, ())
        )
        found += [out for out in dict.fromkeys(fed) if out not in found]
    return found


def _module(connector: Connector, tie: ConnectorBinding) -> ModuleType:
    return importlib.import_module(f"{__package__}.{getattr(connector.kind, tie.way)}")


def _cancel(task: asyncio.Task[None]) -> None:
    """Cancel a task until it ends. nats-py swallows a cancellation that comes at the wrong moment."""
    if task.cancel():
        task.get_loop().call_later(_CANCEL_AGAIN_S, _cancel, task)


def _pauses() -> Iterator[float]:
    """Exponential backoff with jitter, in seconds."""
    pause_s = _AGAIN_FIRST_S
    while True:
        yield pause_s * random.uniform(0.75, 1.25)
        pause_s = min(pause_s * 2, _AGAIN_MAX_S)


class _Worker:
    task: asyncio.Task[None]

    def __init__(self, branch: str, link: Link | None) -> None:
        self.branch = branch
        """The name of its tie's stored state."""
        self.link = link
        self.trouble: str | None = None
        """None until it has tried."""


class ConnectorManager:
    def __init__(
        self,
        engine: Engine,
        tree: StateTree,
        connectors: Mapping[str, Connector],
        stream_writer: Callable[[str], StreamWriter],
        tell: Callable[[dict[str, Any]], object],
        is_once: bool = False,
    ) -> None:
        """`is_once`: followed files are read as far as they go, and no further."""
        self._engine, self._tree, self.connectors = engine, tree, connectors
        self._stream_writer, self._tell, self._is_once = stream_writer, tell, is_once
        self._by_document, self._workers = (
            tree.child(ConnectorKey.DOCUMENTS),
            dict[ConnectorBinding, _Worker](),
        )
        self._unreleased = tree.child(ConnectorKey.UNRELEASED)
        self._states = BindingStates(engine, tree, connectors)
        self._releasing: dict[str, asyncio.Task[None]] = {}
        self._ending: dict[str, asyncio.Task[None]] = {}
        """By branch: the task of the tie that last ended."""

    def declare(self, document: str, ties: list[ConnectorBinding]) -> None:
        """These take the place of those that the document has had."""
        if ties != self._of(document):
            self._by_document.set(document, ties) if ties else self._by_document.drop(document)
            self.resume()

    def has_declared(self, document: str, ties: list[ConnectorBinding]) -> bool:
        return ties == self._of(document)

    def preview(self, document: str, ties: list[ConnectorBinding]) -> list[str]:
        """What an operator should know before those are declared."""
        wanted = [*self.apart_from(document), *ties]
        starts = (self._states.plan(tie, wanted) for tie in ties if tie not in self._workers)
        return [start.note for start in starts if start.note]

    def untie(self, stream: str) -> None:
        for document in list(self._by_document.values):
            self.declare(document, [tie for tie in self._of(document) if tie.stream != stream])

    def delivered(self, stream: str) -> Iterator[int]:
        """For each sink of a stream: the offset from which it still needs the events."""
        for tie, worker in self._workers.items():
            if tie.stream == stream and tie.way == "sink":
                yield needed_from(self._tree.child(worker.branch))

    def apart_from(self, document: str) -> list[ConnectorBinding]:
        return [
            tie for name in self._by_document.values if name != document for tie in self._of(name)
        ]

    def _of(self, document: str) -> list[ConnectorBinding]:
        return self._by_document.get(document, list[ConnectorBinding]) or []

    def resume(self) -> None:
        """A tie that ends keeps its position, and goes on from there if it is declared again."""
        wanted = dict.fromkeys(
            tie for document in self._by_document.values for tie in self._of(document)
        )
        for tie in self._workers.keys() - wanted.keys():
            worker = self._workers.pop(tie)
            _cancel(worker.task)
            self._ending[worker.branch] = worker.task
            if worker.link:
                worker.link.close()
            connector = self.connectors.get(tie.connector)
            if tie.way == "source" and connector and connector.kind.has_release:
                self._unreleased.set(worker.branch, tie)
        for tie in (tie for tie in wanted if tie not in self._workers):
            branch = self._states.claim(tie, wanted)
            self._unreleased.drop(branch)
            if branch in self._releasing:
                _cancel(self._releasing.pop(branch))
            self._workers[tie] = worker = _Worker(branch, self._link(tie, branch))
            worker.task = asyncio.create_task(
                self._keep(tie, worker, self._ending.pop(branch, None))
            )
        for branch in self._unreleased.values:
            ended = self._unreleased.get(branch, ConnectorBinding)
            if ended and branch not in self._releasing:
                self._releasing[branch] = asyncio.create_task(self._release(ended, branch))

    async def _release(self, tie: ConnectorBinding, branch: str) -> None:
        """Give up what an ended source holds on the other side, however long that is away."""
        link = self._link(tie, branch)
        if link is None or not self.connectors[tie.connector].kind.has_release:
            return
        await self._engine.journal.durable()
        for pause_s in _pauses():
            with suppress(Exception):  # Each client library has many of its own.
                await _module(self.connectors[tie.connector], tie).release(link)
                break
            await asyncio.sleep(pause_s)
        self._unreleased.drop(branch)
        self._releasing.pop(branch, None)

    def _link(self, tie: ConnectorBinding, branch: str) -> Link | None:
        if (connector := self.connectors.get(tie.connector)) is None:
            return None
        tree = self._tree.child(branch)
        name = tree.get(ConnectorKey.NAME, str)
        if name is None:
            name = f"headrace-{os.urandom(7).hex()}"
            tree.set(ConnectorKey.NAME, name)
            if tie.way == "source":
                tree.set(SourceKey.IS_NEW, True)
        common = self._engine, tie.stream, connector, tie.target, tree, name
        if tie.way == "sink":
            sizes = self._tree.get(ConnectorKey.RESTORED_SIZES, dict[str, int])
            return SinkLink(*common, None if sizes is None else sizes.get(tie.stream, 0))
        holder = self._states.holder(branch)
        shared_name = holder.shared if holder else tie.connector
        shared = self._tree.child(ConnectorKey.SHARED).child(shared_name)
        restored_at = self._tree.get(ConnectorKey.RESTORED, float)
        return SourceLink(
            *common, self._stream_writer(tie.stream), self._is_once, shared, restored_at
        )

    async def _keep(
        self, tie: ConnectorBinding, worker: _Worker, previous: asyncio.Task[None] | None
    ) -> None:
        """`previous` had this tie's state, and may still be storing its last offset."""
        pauses = _pauses()

        def report(trouble: str) -> None:
            nonlocal pauses
            if not trouble:
                pauses = _pauses()
            trouble = trouble and connector.secrets.hide_text(trouble)[:500]
            if trouble != worker.trouble:
                worker.trouble = trouble
                self._tell(self._about(tie, worker))

        if (link := worker.link) is None:
            worker.trouble = "headrace.toml no longer names it"
            return
        connector, link.report = self.connectors[tie.connector], report
        if previous:
            await asyncio.wait([previous])
        await self._engine.journal.durable()
        while not (tie.way == "source" and link.stream.head.ended):
            try:
                if previous and isinstance(link, SourceLink):
                    await link.drain()
                    previous = None
                await getattr(_module(connector, tie), tie.way)(link)
                return
            except InputError:
                raise  # Only of files that are read once, where waiting would mend nothing.
            except (ConnectorError, ConflictError) as error:
                report(str(error))
            except Exception as error:  # Each client library has many of its own.
                report(f"{type(error).__name__}: {error}".removesuffix(": "))
            await asyncio.sleep(next(pauses))

    def _about(self, tie: ConnectorBinding, worker: _Worker) -> dict[str, Any]:
        link, trouble = worker.link, worker.trouble
        gaps = [
            {"alert": gap.id, "time": format_time(gap.time), "message": gap.message}
            for gap in (open_gaps(self._engine, tie.stream) if tie.way == "source" else ())
        ]
        if trouble:
            state = "failing"
        elif worker.task.done():
            state = "ended"
        elif trouble is None:
            state = "connecting"
        else:
            state = "gap" if gaps else "ok"
        behind = link.stream.head.size - link.delivered if isinstance(link, SinkLink) else None
        target = None if link and self.connectors[tie.connector].kind is FILES else tie.target
        names = {"stream": tie.stream, "way": tie.way, "connector": tie.connector, "target": target}
        return names | {"state": state, "behind": behind, "reason": trouble or None, "gaps": gaps}

    def listing(self) -> list[dict[str, Any]]:
        return [self._about(tie, worker) for tie, worker in self._workers.items()]

    def sources(self) -> dict[str, asyncio.Task[None]]:
        return {
            tie.stream: worker.task for tie, worker in self._workers.items() if tie.way == "source"
        }

    async def flush(self) -> None:
        """End the sources, and return once the sinks have delivered all that there is.

        Raises `OutputError` for one that goes on failing.
        """
        for task in self.sources().values():
            _cancel(task)
        for tie, worker in self._workers.items():
            if isinstance(link := worker.link, SinkLink):
                link.is_hurried = True
                link.moved.notify_all()
                while (before := link.delivered) < link.stream.head.size:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_PATIENCE_S):
                            await link.moved.wait_for(lambda: link.delivered > before, Scope())
                    if worker.trouble and link.delivered == before:
                        raise OutputError(
                            f"cannot write {tie.stream!r} to {tie.connector!r}: {worker.trouble}"
                        )

    async def close(self) -> None:
        tasks = [worker.task for worker in self._workers.values()]
        tasks += self._releasing.values()
        for task in tasks:
            _cancel(task)
        await asyncio.gather(*tasks, return_exceptions=True)
