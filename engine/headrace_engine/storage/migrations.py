"""Brings a store of an earlier format up to the present one.

A step only reads, and returns its changes. They commit in one transaction with the new format's
number. So until a step has succeeded, the store is as the earlier release left it.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from headrace_engine.storage import FORMAT_VERSION, Changes, Store, StoreError, checksums
from headrace_engine.storage.keys import (
    PATH_SEPARATOR,
    CatalogKey,
    Format1Key,
    Format1State,
    JobKey,
    Owner,
    ServerKey,
)
from headrace_engine.storage.manifest import FileName, Manifest, Segment, entry_key
from headrace_engine.storage.segment_store import SegmentStore


async def _from_format_1(store: Store) -> Changes:
    changes = Changes()
    await _add_checksums(store, changes)
    await _note_text_fields(store, changes)
    await _move_job_state(store, changes)
    await _build_catalog(store, changes)
    changes.entries[Owner.STORE, ServerKey.FORMAT_1_UNTIL] = b"%d" % (time.time_ns() // 1000)
    return changes


async def format_1_until_us(store: Store) -> int | None:
    """Return the time until which a store had format 1, or None if it never had."""
    stored = dict(await store.entries(Owner.STORE)).get(ServerKey.FORMAT_1_UNTIL)
    return int(stored) if stored else None


async def _note_text_fields(store: Store, changes: Changes) -> None:
    """Format 1 gave each field one type. Only that tells a stored key "1.10" from a decimal's."""
    schemas = [value for _, value in await store.entries(Owner.FIELDS)]
    for path, value in await store.entries(Owner.JOB):
        if path.partition(PATH_SEPARATOR)[0] in (Owner.FIELDS, JobKey.INPUTS):
            schemas.append(value)
    for schema in schemas:
        for path in _text_paths(msgspec.json.decode(schema).get("fields", {}).items()):
            changes.keyed_state[Format1State.TEXT_FIELDS, path] = b"true"


def _text_paths(fields: Iterable[tuple[str, Any]]) -> Iterator[str]:
    for name, shape in fields:
        if shape.get("kind") == "text":
            yield name.lower()
        yield from (f"{name.lower()}.{path}" for path in _text_paths(shape.get("fields", ())))


async def _move_job_state(store: Store, changes: Changes) -> None:
    """Format 1 kept these under `Owner.JOB` for `headrace run`, and as owners for a server."""
    job_entries = await store.entries(Owner.JOB)
    for owner in Owner.FIELDS, Format1Key.WAREHOUSE, Owner.CONNECTORS:
        prefix = owner + PATH_SEPARATOR
        taken = dict(await store.entries(owner))
        for path, value in job_entries:
            if path.startswith(prefix):
                changes.entries[Owner.JOB, path] = None
                if path.removeprefix(prefix) not in taken:
                    changes.entries[owner, path.removeprefix(prefix)] = value


async def _build_catalog(store: Store, changes: Changes) -> None:
    """Format 1 had no catalog. Connectors, retention and the warehouse each kept a part of it."""

    def put(branch: str, name: str, value: object) -> None:
        changes.entries[Owner.CATALOG, branch + PATH_SEPARATOR + name] = msgspec.json.encode(value)

    async def take(owner: str, key: str) -> dict[str, Any]:
        return await _take_entries(store, changes, owner, key)

    declared: dict[str, dict[str, Any]] = defaultdict(dict)
    for document, bindings in (await take(Owner.CONNECTORS, Format1Key.BINDINGS)).items():
        declared[document]["bindings"] = bindings

    longest_s: dict[str, float] = {}
    for document, spans in (await take(Owner.RETENTION, Format1Key.RETENTION_SPANS)).items():
        declared[document]["retain_s"] = spans
        for stream, span_s in spans.items():
            longest_s[stream] = max(span_s, longest_s.get(stream, 0))

    # One list had the views and cubes of all documents, those that take precedence at its end.
    versions = {}
    for definitions in (await take(Format1Key.WAREHOUSE, Format1Key.WAREHOUSE_DOCUMENTS)).values():
        for version, (document, views_and_cubes) in enumerate(definitions, 1):
            declared[document] |= views_and_cubes
            versions[document] = version

    for document, declarations in declared.items():
        entry = {"declarations": declarations, "version": versions.get(document, 0)}
        put(CatalogKey.DOCUMENTS, document, entry)
    for stream, span_s in longest_s.items():
        put(CatalogKey.RETENTIONS, stream, span_s)
    for stream, element in (await take(Format1Key.WAREHOUSE, Format1Key.WAREHOUSE_STREAMS)).items():
        put(CatalogKey.FORMATS, stream, element)
    changes.entries[Owner.CATALOG, CatalogKey.LACKS_USAGE] = b"true"


async def _take_entries(store: Store, changes: Changes, owner: str, key: str) -> dict[str, Any]:
    """Delete an owner's value or branch of that name, and return it decoded, by path within it."""
    entries: dict[str, bytes | None] = dict(await store.entries(owner))
    entries |= {path: value for (one, path), value in changes.entries.items() if one == owner}
    taken = {}
    for path, value in entries.items():
        first, _, rest = path.partition(PATH_SEPARATOR)
        if first == key and value is not None:
            taken[rest] = msgspec.json.decode(value)
            changes.entries[owner, path] = None
    return taken


async def _add_checksums(store: Store, changes: Changes) -> None:
    """Give each segment a checksum, and list the files that merges and crashes have left over."""
    listing = await Manifest.read(store)
    files = set(await asyncio.to_thread(store.segments.files))
    for stream, segment in listing.segments:
        if segment.file in files:
            measured = await asyncio.to_thread(_measured, store.segments, segment)
            changes.entries[entry_key(stream, segment)] = msgspec.json.encode(measured)
    for file in files - listing.files - set(listing.unknown(files, listing.files - files)):
        name = FileName.parse(file)
        if name and name.suffix.isdigit() and int(name.suffix) < store.epoch:
            changes.entries[Owner.SEGMENT_GARBAGE, file] = b"true"


def _measured(segment_store: SegmentStore, segment: Segment) -> Segment:
    """Return a segment's record with the checksum and the size of its file."""
    with segment_store.open(segment.file) as source:
        return replace(segment, file_bytes=source.size(), checksum=checksums.of_file(source))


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
