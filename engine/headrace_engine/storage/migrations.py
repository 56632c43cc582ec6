"""Brings a store of an earlier format up to the present one.

A step only reads, and gives its changes. They commit in one transaction with the new format's
number. So until a step has succeeded, the store is as the earlier release left it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

import msgspec
from msgspec.structs import replace

from headrace_engine.storage import FORMAT_VERSION, Changes, Store, StoreError, checksums
from headrace_engine.storage.keys import PATH_SEPARATOR, Owner
from headrace_engine.storage.manifest import FileName, Manifest, entry_key
from headrace_engine.storage.segment_store import SegmentStore


async def _from_format_1(store: Store) -> Changes:
    changes = Changes()
    await _add_checksums(store, changes)
    await _move_job_state(store, changes)
    return changes


async def _move_job_state(store: Store, changes: Changes) -> None:
    """Format 1 kept these under `Owner.JOB` for `headrace run`, and as owners for a server."""
    job_entries = await store.entries(Owner.JOB)
    for owner in Owner.FIELDS, Owner.WAREHOUSE, Owner.CONNECTORS:
        prefix = owner + PATH_SEPARATOR
        taken = dict(await store.entries(owner))
        for path, value in job_entries:
            if path.startswith(prefix):
                changes.entries[Owner.JOB, path] = None
                if path.removeprefix(prefix) not in taken:
                    changes.entries[owner, path.removeprefix(prefix)] = value


async def _add_checksums(store: Store, changes: Changes) -> None:
    """Give each segment a checksum, and list the files that merges and crashes have left over."""
    listing = await Manifest.read(store)
    files = set(await asyncio.to_thread(store.segments.files))
    for stream, segment in listing.segments:
        if segment.file in files:
            checksum = await asyncio.to_thread(_checksum, store.segments, segment.file)
            with_checksum = replace(segment, checksum=checksum)
            changes.entries[entry_key(stream, segment)] = msgspec.json.encode(with_checksum)
    for file in files - listing.files - set(listing.unknown(files, listing.files - files)):
        name = FileName.parse(file)
        if name and name.suffix.isdigit() and int(name.suffix) < store.epoch:
            changes.entries[Owner.SEGMENT_GARBAGE, file] = b"true"


def _checksum(segment_store: SegmentStore, file: str) -> str:
    with segment_store.open(file) as source:
        return checksums.of_file(source)


_STEPS: Mapping[int, Callable[[Store], Awaitable[Changes]]] = {1: _from_format_1}
"""By the format that each starts from."""


def refuse_newer(version: int, what: object) -> None:
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{what} has format {version}, and this Headrace reads up to format "
            f"{FORMAT_VERSION}; use a newer Headrace"
        )


async def migrate(store: Store) -> None:
    """The caller must own the store, and have committed nothing to it yet."""
    first = await store.format()
    refuse_newer(first, "the store")
    for version in range(first, FORMAT_VERSION):
        try:
            changes = await _STEPS[version](store)
        except OSError as error:
            raise StoreError(
                f"cannot migrate the store from format {version}: {error}; it is unchanged"
            ) from error
        changes.format = version + 1
        await store.commit(changes)
