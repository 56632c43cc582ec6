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
from typing import Any, Literal

from msgspec import Struct

from headrace_dscl.errors import Problem, suggest
from headrace_dscl.network import Network, digest
from headrace_engine.engine import Engine
from headrace_engine.lifecycle import ConflictError
from headrace_engine.place import Place
from headrace_engine.stages import BUILT_IN
from headrace_engine.tasks import Scope
from headrace_services.capture.inlet import Inlet
from headrace_services.capture.records import InputError
from headrace_services.connectors.kinds import FILES, Connector
from headrace_services.connectors.link import ConnectorError, Link
from headrace_services.connectors.sink_link import SinkLink, needed_from
from headrace_services.connectors.source_link import SourceLink
from headrace_services.outputs.output import OutputError

_AGAIN_FIRST_S, _AGAIN_MAX_S = 0.1, 5.0
_PATIENCE_S = 5.0


class Tie(Struct, frozen=True):
    stream: str
    way: Literal["source", "sink"]
    connector: str
    target: str

    @property
    def key(self) -> str:
        return digest(repr(self).encode())[:16]


def ties_of(network: Network) -> Iterator[Tie]:
    for stream in network.streams.values():
        if stream.source:
            yield Tie(stream.name, "source", stream.source, stream.topic or stream.name)
        if stream.sink:
            yield Tie(stream.name, "sink", stream.sink, stream.table or stream.topic or stream.name)


def problems(
    network: Network,
    ties: list[Tie],
    connectors: Mapping[str, Connector],
    others: Sequence[Tie] = (),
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


def _takes_in(wide: Connector, reading: Tie, narrow: Connector, written: Tie) -> bool:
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


class _Worker:
    task: asyncio.Task[None]

    def __init__(self, link: Link | None) -> None:
        self.link = link
        self.trouble: str | None = None
        """None until it has tried."""


class Ties:
    def __init__(
        self,
        engine: Engine,
        place: Place,
        connectors: Mapping[str, Connector],
        inlet: Callable[[str], Inlet],
        tell: Callable[[dict[str, Any]], object],
        is_once: bool = False,
    ) -> None:
        """`is_once`: followed files are read as far as they go, and no further."""
        self._engine, self._place, self.connectors = engine, place, connectors
        self._inlet, self._tell, self._is_once = inlet, tell, is_once
        self._by_document, self._workers = place.child("documents"), dict[Tie, _Worker]()

    def declare(self, document: str, ties: list[Tie]) -> None:
        """These take the place of those that the document has had."""
        if ties != self._of(document):
            self._by_document.set(document, ties) if ties else self._by_document.drop(document)
            self.resume()

    def untie(self, stream: str) -> None:
        for document in list(self._by_document.values):
            self.declare(document, [tie for tie in self._of(document) if tie.stream != stream])

    def delivered(self, stream: str) -> Iterator[int]:
        """For each sink of a stream: the offset from which it still needs the events."""
        for tie in self._workers:
            if tie.stream == stream and tie.way == "sink":
                yield needed_from(self._place.child(tie.key))

    def apart_from(self, document: str) -> list[Tie]:
        return [
            tie for name in self._by_document.values if name != document for tie in self._of(name)
        ]

    def _of(self, document: str) -> list[Tie]:
        return self._by_document.get(document, list[Tie]) or []

    def resume(self) -> None:
        """A tie that ends keeps its position, and goes on from there if it is declared again."""
        wanted = dict.fromkeys(
            tie for document in self._by_document.values for tie in self._of(document)
        )
        for tie in self._workers.keys() - wanted.keys():
            self._workers.pop(tie).task.cancel()
        for tie in (tie for tie in wanted if tie not in self._workers):
            self._workers[tie] = worker = _Worker(self._link(tie))
            worker.task = asyncio.create_task(self._keep(tie, worker))

    def _link(self, tie: Tie) -> Link | None:
        if (connector := self.connectors.get(tie.connector)) is None:
            return None
        place = self._place.child(tie.key)
        if (name := place.get("name", str)) is None:
            place.set("name", name := f"headrace-{os.urandom(7).hex()}")
        common = self._engine, tie.stream, connector, tie.target, place, name
        if tie.way == "sink":
            return SinkLink(*common)
        return SourceLink(*common, self._inlet(tie.stream), self._is_once)

    async def _keep(self, tie: Tie, worker: _Worker) -> None:
        pause_s = _AGAIN_FIRST_S

        def report(trouble: str) -> None:
            nonlocal pause_s
            pause_s = pause_s if trouble else _AGAIN_FIRST_S
            trouble = trouble and connector.secrets.hide_text(trouble)[:500]
            if trouble != worker.trouble:
                worker.trouble = trouble
                self._tell(self._about(tie, worker))

        if (link := worker.link) is None:
            worker.trouble = "headrace.toml no longer names it"
            return
        connector, link.report = self.connectors[tie.connector], report
        await self._engine.journal.durable()
        while not (tie.way == "source" and link.stream.head.ended):
            try:
                module = importlib.import_module(
                    f"{__package__}.{getattr(connector.kind, tie.way)}"
                )
                await getattr(module, tie.way)(link)
                return
            except InputError:
                raise  # Only of files that are read once, where waiting would mend nothing.
            except (ConnectorError, ConflictError) as error:
                report(str(error))
            except Exception as error:  # Each client library has many of its own.
                report(f"{type(error).__name__}: {error}".removesuffix(": "))
            await asyncio.sleep(pause_s * random.uniform(0.75, 1.25))
            pause_s = min(pause_s * 2, _AGAIN_MAX_S)

    def _about(self, tie: Tie, worker: _Worker) -> dict[str, Any]:
        link, trouble = worker.link, worker.trouble
        state = (
            "failing"
            if trouble
            else "ended"
            if worker.task.done()
            else "connecting"
            if trouble is None
            else "ok"
        )
        behind = link.stream.head.size - link.delivered if isinstance(link, SinkLink) else None
        target = None if link and self.connectors[tie.connector].kind is FILES else tie.target
        names = {"stream": tie.stream, "way": tie.way, "connector": tie.connector, "target": target}
        return names | {"state": state, "behind": behind, "reason": trouble or None}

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
            task.cancel()
        for tie, worker in self._workers.items():
            if isinstance(link := worker.link, SinkLink):
                link.is_hurried = True
                link.moved.ring()
                while (before := link.delivered) < link.stream.head.size:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_PATIENCE_S):
                            await link.moved.until(lambda: link.delivered > before, Scope())
                    if worker.trouble and link.delivered == before:
                        raise OutputError(
                            f"cannot write {tie.stream!r} to {tie.connector!r}: {worker.trouble}"
                        )

    async def close(self) -> None:
        for task in (tasks := [worker.task for worker in self._workers.values()]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
