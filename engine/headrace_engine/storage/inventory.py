"""Whether a store's database and its segments belong together."""

import asyncio
from typing import NamedTuple

from headrace_engine.storage import Store, StoreError
from headrace_engine.storage.manifest import Manifest


class Inventory(NamedTuple):
    listing: Manifest
    missing: set[str]
    """The segments that the database lists, and that are not there."""
    unknown: list[str]
    """The segments that hold events which the database lacks, and that it does not list."""

    @classmethod
    async def take(cls, store: Store) -> "Inventory":
        """It reads the database twice, so that a server may be compacting meanwhile."""
        before = await Manifest.read(store)
        try:
            present = set(await asyncio.to_thread(store.segments.files))
        except OSError as error:
            raise StoreError(f"cannot list {store.segments.url_of('')}: {error}") from None
        after = await Manifest.read(store)
        missing = (before.files & after.files) - present
        return cls(after, missing, after.unknown(present, missing))


async def refuse_mismatch(store: Store) -> None:
    """Raise `StoreError`, with the ways to recover, unless they belong together."""
    inventory = await Inventory.take(store)
    where = store.segments.url_of("")
    if inventory.unknown:
        raise StoreError(
            f"{where} has events that the database does not know, in {_some(inventory.unknown)}; "
            "so the database is an older copy, or another store's. Nothing was deleted. "
            "Put the right database back, or restore a backup to a new place. To go on without "
            "those events, move the files that `headrace verify` lists out of that folder"
        )
    if inventory.missing:
        raise StoreError(
            f"{where} lacks {_some(sorted(inventory.missing))}, which the database lists. "
            "Nothing was deleted. Put the files back, or restore a backup to a new place. "
            "`headrace verify` says which events they held, and with --set-aside gives those up"
        )


def _some(files: list[str]) -> str:
    if len(files) == 1:
        return files[0]
    return f"{files[0]} and {len(files) - 1:,} more"
