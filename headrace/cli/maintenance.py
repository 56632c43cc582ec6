"""`headrace verify` and `headrace restore`, which work on a store with no server in between."""

import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.language import VOCABULARY
from headrace_broker.broker import Broker
from headrace_dscl.values import format_time
from headrace_engine.engine import Engine, EngineOptions
from headrace_engine.log import verification
from headrace_engine.log.verification import Findings, Loss
from headrace_engine.storage import Store, StoreError, backup
from headrace_engine.storage.directory import make_private, scratch_folder
from headrace_engine.storage.keys import Owner
from headrace_engine.storage.sqlite import SqliteStore
from headrace_services.connectors.bindings import note_restore

if TYPE_CHECKING:
    from headrace_engine.storage.lease import Database

_SPANS_SHOWN = 10


async def verify_directory(directory: Path, set_aside: bool) -> Findings:
    """Check a SQLite store. With `set_aside`, also give up its damaged events."""
    async with aclosing(SqliteStore(directory, is_owner=False)) as store:
        if problems := await store.problems():
            raise StoreError(
                f"the database in {directory} is damaged ({problems[0]}); "
                "restore a backup to a new directory"
            )
        if not set_aside:
            return await verification.verify(store)
    return await _verify_and_set_aside(SqliteStore(directory))


async def verify_database(database: Database, set_aside: bool) -> Findings:
    """Check a PostgreSQL store. With `set_aside`, also give up its damaged events."""
    from headrace_engine.storage.postgres import PostgresStore

    async with aclosing(database):
        segment_store = await database.open(may_make=False)
        if not set_aside:
            return await verification.verify(PostgresStore(database, segment_store, -1))
        async with _leased(database) as epoch:
            return await _verify_and_set_aside(PostgresStore(database, segment_store, epoch))


@asynccontextmanager
async def _leased(database: Database) -> AsyncIterator[int]:
    """Hold the store's lease, and yield its epoch.

    The lease is not renewed. If a node takes over, the store refuses this epoch's commits.
    """
    epoch = await database.claim("")
    if epoch is None:
        raise StoreError("a node is serving that store; stop all nodes first")
    try:
        yield epoch
    finally:
        await database.release(epoch)


async def _verify_and_set_aside(store: Store) -> Findings:
    async with Engine.open(
        store, Broker(), VOCABULARY, EngineOptions(check_segments=False)
    ) as engine:
        findings = await verification.verify(store)
        if findings.unknown:
            raise StoreError(
                f"nothing was set aside, as {', '.join(findings.unknown)} may hold the events that "
                "are missing; put the right database back, or move those files out of the folder"
            )
        for file in findings.ahead:
            assert isinstance(store, SqliteStore)
            await store.set_aside_end(file)
        for loss in findings.losses:
            await verification.set_aside(engine.log, engine.compactor, loss)
    return findings


async def verify_backup(file: Path) -> Findings:
    with tempfile.TemporaryDirectory(prefix="headrace-verify-") as folder:
        backup.unpack(file, Path(folder))
        return await verify_directory(Path(folder), set_aside=False)


async def restore(
    file: Path, directory: Path, database: Database | None, set_aside: bool
) -> Findings:
    """Make a new store from a backup. A damaged backup is restored only with `set_aside`."""
    if not database:
        backup.refuse_occupied(directory)
    make_private(directory)
    with scratch_folder(directory) as folder:
        backup.unpack(file, folder)
        findings = await verify_directory(folder, set_aside)
        if findings.losses and not set_aside:
            return findings
        # Opening the store migrates it to the present format.
        async with Engine.open(SqliteStore(folder), Broker(), VOCABULARY) as engine:
            note_restore(engine, await engine.load_tree(Owner.CONNECTORS))
            await engine.journal.durable()
        if database:
            from headrace_engine.storage import copying

            await copying.from_sqlite(folder, database)
        else:
            backup.move_into(folder, directory)
    return findings


def report(findings: Findings) -> Iterator[str]:
    """Yield the lines that say what was checked and what was found."""
    yield f"Read {findings.segments:,} segments and {findings.batches:,} batches."
    if findings.format == 1:
        yield "Format 1 has no checksums, so this shows only whether they can be decoded."
    for loss in findings.losses:
        for damage in loss.damage:
            yield f"{damage.part} {damage.why}."
        yield _describe_loss(loss)
    for file in findings.unknown + findings.ahead:
        yield f"{file} has events that the database does not know."


def _describe_loss(loss: Loss) -> str:
    if not loss.events:
        return f"That costs no event of {loss.stream!r}."
    spans = [f"{start} to {stop - 1}" for start, stop in loss.offsets[:_SPANS_SHOWN]]
    if len(loss.offsets) > _SPANS_SHOWN:
        spans.append("and more, which --json lists")
    text = f"That costs {loss.events:,} events of {loss.stream!r}: offsets {', '.join(spans)}"
    if loss.arrived_after is not None:
        text += f"; arrived from {format_time(loss.arrived_after)}"
    if loss.arrived_before is not None:
        text += f"; arrived by {format_time(loss.arrived_before)}"
    return text + "."
