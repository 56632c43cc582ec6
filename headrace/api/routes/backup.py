"""The route that streams a backup of the store."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack

from headrace.api.declare import Call, route
from headrace_engine.storage.backup import archive
from headrace_engine.storage.directory import DATABASE, scratch_folder


@route("GET", "/v1/backup", "admin", media_type="application/x-tar")
async def backup(call: Call) -> AsyncIterator[bytes]:
    """A consistent copy of the whole store."""
    engine = call.node.engine
    log = engine.log
    with scratch_folder(call.node.directory) as folder, ExitStack() as stack:
        # Compaction is paused, so that the copy of the database names exactly these segments.
        async with call.node.engine.compactor.paused():
            by_stream = log.segments.by_stream()
            present = [segment for segments in by_stream.values() for segment in segments]
            stack.enter_context(log.segments.holding(present))
            await engine.journal.durable()
            await engine.store.copy_to(folder / DATABASE)
        # A backup that cannot be restored whole must not take the place of one that can.
        for stream, segments in by_stream.items():
            await log.check_before_scan(stream, segments)
        for stream in list(engine.heads.values):
            await log.check_tail(stream)
        parts = archive(folder / DATABASE, log.segments.segment_store, [s.file for s in present])
        while (part := await asyncio.to_thread(next, parts, None)) is not None:
            yield part
