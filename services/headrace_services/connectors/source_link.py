"""How a source stores events with its offset, and reports that some may be missing."""

import asyncio
from collections.abc import Sequence
from typing import Any

from headrace_engine.engine import Engine
from headrace_engine.place import Place
from headrace_services.capture.inlet import Inlet, messages_as_lines
from headrace_services.connectors.kinds import Connector
from headrace_services.connectors.link import Link

SOURCE_GAP = "headrace.source-gap"
_DISK_POLL_S = 1.0


class SourceLink(Link):
    """The link of a source. With `is_once`, it takes the files that are there, and ends."""

    def __init__(
        self,
        engine: Engine,
        stream: str,
        connector: Connector,
        target: str,
        place: Place,
        name: str,
        inlet: Inlet,
        is_once: bool,
    ) -> None:
        super().__init__(engine, stream, connector, target, place, name)
        self.inlet = inlet
        self.is_once = is_once

    def report_gap(self, where: str, known: str, **facts: Any) -> None:
        """Raise the alert that events may have been missed or repeated.

        `where` tells this gap from the source's others, such as a partition and an offset. Move the
        stored offset past the gap before the next `await`, so that the two commit together.
        """
        key = {"stream": self.stream.name, "where": where}
        message = f"The source of {self.stream.name} may have missed or repeated events: {known}"
        self.engine.incidents.report(SOURCE_GAP, key, message, facts)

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
