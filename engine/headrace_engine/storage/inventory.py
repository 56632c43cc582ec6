"""Compares the manifest in a store's database with the files in its segment store.

The store itself compares its log files. The database and the files disagree if either was replaced
by an older copy or by another store's. The engine then refuses to start, because it would lose events.
"""

import asyncio
from typing import NamedTuple

from headrace_engine.storage import Store, StoreError
from headrace_engine.storage.manifest import Manifest


class Inventory(NamedTuple):
    """A manifest, and how the segment store differs from it."""

    manifest: Manifest
    missing: set[str]
    """The files that the manifest lists and the segment store lacks."""
    unknown: list[str]
    """The files that the manifest does not list, and that may hold the only copy of some events."""

    @classmethod
    async def take(cls, store: Store) -> Inventory:
        """List the files. The manifest is read before and after, as a server may be compacting."""
        before = await Manifest.read(store)
        try:
            present = set(await asyncio.to_thread(store.segments.files))
        except OSError as error:
            raise StoreError(f"cannot list {store.segments.url_of('')}: {error}") from None
        after = await Manifest.read(store)
        missing = (before.files & after.files) - present
        return cls(after, missing, after.unknown(present, missing))


async def refuse_mismatch(store: Store) -> None:
    """Raise `StoreError`, with the ways to recover, if the database and the files disagree."""
    inventory = await Inventory.take(store)
    log_files = await store.compare_log_files()
    segments_url = store.segments.url_of("")
    directory = store.segments.root
    move_them = "move the files that `headrace verify` lists out of that folder"
    _refuse_unknown(segments_url, inventory.unknown, move_them)
    _refuse_unknown(directory, log_files.unknown, move_them)
    _refuse_unknown(directory, log_files.ahead, "run `headrace verify --set-aside`")
    _refuse_missing(segments_url, sorted(inventory.missing))
    _refuse_missing(directory, log_files.missing)


def _refuse_unknown(where: str, files: list[str], way_on: str) -> None:
    if files:
        raise StoreError(
            f"{where} has events that the database does not know, in {_summarize(files)}; "
            "so the database is an older copy, or another store's. Nothing was deleted. "
            "Put the right database back, or restore a backup to a new place. To go on without "
            f"those events, {way_on}"
        )


def _refuse_missing(where: str, files: list[str]) -> None:
    if files:
        raise StoreError(
            f"{where} lacks {_summarize(files)}, which the database lists. "
            "Nothing was deleted. Put the files back, or restore a backup to a new place. "
            "`headrace verify` says which events they held, and with --set-aside gives those up"
        )


def _summarize(files: list[str]) -> str:
    if len(files) == 1:
        return files[0]
    return f"{files[0]} and {len(files) - 1:,} more"
