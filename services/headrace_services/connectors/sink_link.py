"""How a sink reads its stream, names events to the other side, and records what it has delivered."""

from collections.abc import AsyncIterator

import msgspec

from headrace_dscl.network import digest
from headrace_engine.engine import Engine
from headrace_engine.log import Sealed, dead_letters
from headrace_engine.place import Place
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import IDENTITY, Table
from headrace_engine.stages import DEAD_LETTERS
from headrace_engine.tasks import Bell, Scope
from headrace_services.connectors.kinds import Connector
from headrace_services.connectors.link import Link


def row_ids(events: Table) -> list[str | None]:
    """For each row that has an identity, a name that its revisions share."""
    if IDENTITY not in events.column_names:
        return [None] * events.num_rows
    return [name and digest(name.encode()) for name in events[IDENTITY].to_pylist()]


def needed_from(place: Place) -> int:
    """The offset from which the sink with that state still needs its stream's events."""
    return 0 if "rewrites" in place.values else place.get("delivered", int) or 0


class SinkLink(Link):
    """The link of a sink."""

    def __init__(
        self,
        engine: Engine,
        stream: str,
        connector: Connector,
        target: str,
        place: Place,
        name: str,
    ) -> None:
        super().__init__(engine, stream, connector, target, place, name)
        self.is_hurried = False
        """It is being waited for."""
        self.moved = Bell()

    def event_id(self, offset: int) -> str:
        """Names an event to the other side, the same each time that it is sent."""
        return f"{self.name}-{offset}"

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
