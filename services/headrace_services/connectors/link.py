"""What a source or a sink works with: its connector, its stream, and its position."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, TypeVar

import msgspec

from headrace_dscl.network import digest
from headrace_engine.engine import Engine
from headrace_engine.log import Sealed, dead_letters
from headrace_engine.place import Place
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import IDENTITY, Table
from headrace_engine.stages import DEAD_LETTERS
from headrace_engine.tasks import Bell, Scope
from headrace_services.capture.inlet import Inlet, messages_as_lines
from headrace_services.connectors.kinds import Connector

T = TypeVar("T")
BATCH_MESSAGES = 20_000
_DISK_POLL_S = 1.0


class ConnectorError(Exception):
    """Its message says all that the operator needs."""


def row_ids(events: Table) -> list[str | None]:
    """For each row that has an identity, a name that its revisions share."""
    if IDENTITY not in events.column_names:
        return [None] * events.num_rows
    return [name and digest(name.encode()) for name in events[IDENTITY].to_pylist()]


class Link:
    def __init__(
        self,
        engine: Engine,
        stream: str,
        connector: Connector,
        target: str,
        place: Place,
        name: str,
        inlet: Inlet,
    ) -> None:
        self.engine, self.stream, self.inlet, self.place = engine, engine.log[stream], inlet, place
        self.url, self.options = connector.url, connector.options
        self.target = target
        """The topic or the table."""
        self.name = name
        """Names this link to the other side, the same after each restart."""
        self.is_once = False
        """A source is to take the files that are there, and end."""
        self.is_hurried = False
        """A sink is being waited for."""
        self.report: Callable[[str], None] = lambda trouble: None
        """Says what is wrong, or with nothing that all is well."""
        self.moved = Bell()

    async def room(self) -> None:
        while self.engine.disk_is_low():
            self.report("the disk is down to its reserve")
            await asyncio.sleep(_DISK_POLL_S)

    async def store(
        self, payloads: Sequence[bytes], position: Any = None, topics: Sequence[str] = ()
    ) -> None:
        """Return once these messages are durable. The position commits with them."""
        await self.room()

        def commit(_: object) -> None:
            if position is not None:
                self.place.set("position", position)

        lines = messages_as_lines(payloads, topics, "value" in self.inlet.known.declared.types)
        await self.inlet.publish_read(None, lines, "", commit)
        self.report("")

    @property
    def delivered(self) -> int:
        return max(self.place.get("delivered", int) or 0, self.stream.head.first)

    def connected(self) -> None:
        """With events waiting, only their delivery shows that all is well."""
        if self.delivered >= self.stream.head.size:
            self.report("")

    def advance(self, offset: int) -> None:
        self.place.set("delivered", offset)
        self.report("")
        self.moved.ring()

    async def batches(self, rows_max: int) -> AsyncIterator[tuple[int, Table]]:
        """Durable events, each batch with its offset. Asking for the next says that one was delivered."""
        while await self.stream.has(offset := self.delivered, Scope()):
            table = await self.stream.read(offset, rows_max)
            await self.engine.journal.durable()
            yield offset, table
            self.advance(offset + table.num_rows)

    async def messages(self, table: Table) -> list[bytes]:
        lines = await self.engine.work_on(
            table.nbytes, jsonrows.json_lines, tables.with_retracted(table)
        )
        return lines.split(b"\n")[:-1]

    def refuse(self, offset: int, record: bytes, reason: str) -> None:
        """The other side will never take this event, and it must not hold up the rest."""
        letter = {
            "id": digest(f"{self.name} {offset}".encode()),
            "stream": self.stream.name,
            "activity": "sink",
            "reason": f"event {offset}: {reason}",
            "record": msgspec.json.decode(record),
        }
        self.engine.log[DEAD_LETTERS].append(
            Sealed.of(dead_letters([letter], round(self.engine.now() * 1e6)))
        )
