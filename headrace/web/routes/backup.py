"""The route that streams a backup of the store."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack
from pathlib import Path

from headrace.web.declare import Call, route
from headrace_engine.store.backup import archive


@route("GET", "/v1/backup", "admin", answers="application/x-tar")
async def backup(call: Call) -> AsyncIterator[bytes]:
    """A consistent copy of the whole store."""
    engine, older = call.node.engine, call.node.engine.log.segments
    with (
        tempfile.TemporaryDirectory(prefix="backup-", dir=call.node.directory) as folder,
        ExitStack() as held,
    ):
        async with engine.log.compactor.paused():
            held.enter_context(older.holding(present := older.everything()))
            await engine.journal.durable()
            await engine.store.copy_to(copy := Path(folder, "copy"))
        parts = archive(copy, older.shelf, [segment.file for segment in present])
        while (part := await asyncio.to_thread(next, parts, None)) is not None:
            yield part
