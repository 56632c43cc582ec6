"""Finds the damaged parts of a store's log, works out which events they cost, and sets them aside."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from headrace_engine.log import segment_files
from headrace_engine.log.compaction import Compactor
from headrace_engine.log.segment_files import OFFSET
from headrace_engine.log.streams import Log
from headrace_engine.rows import tables
from headrace_engine.rows.tables import ARRIVED, Table
from headrace_engine.storage import BatchRecord, Store, StoreError, batches_between, checksums
from headrace_engine.storage.checksums import DamagedError
from headrace_engine.storage.inventory import Inventory
from headrace_engine.storage.keys import Owner
from headrace_engine.storage.manifest import Manifest, Segment, new_file_name
from headrace_engine.storage.segment_store import SegmentStore

SET_ASIDE = ".damaged"
"""What the name of a file that has been set aside ends with."""
Span = tuple[int, int]
"""Offsets from the first up to the second."""


class Damage(Struct):
    part: str
    """A segment's file, or the name of a batch in the database."""
    why: str


class Loss(Struct):
    """What the damage to one stream costs."""

    stream: str
    damage: list[Damage]
    events: int
    offsets: list[Span]
    arrived_after: float | None
    """When the sound events before them arrived, if there are any."""
    arrived_before: float | None


class Findings(Struct):
    format: int
    segments: int
    batches: int
    losses: list[Loss]
    unknown: list[str]
    """Unlisted segments with events that the database lacks."""


class _SoundPart(NamedTuple):
    spans: list[Span]
    first_arrival: float
    last_arrival: float


class _StreamCheck:
    """What has been read of one stream."""

    def __init__(self) -> None:
        self.sound: list[_SoundPart] = []
        self.damaged: list[tuple[Damage, Span]] = []

    def note(self, events: Table, spans: list[Span]) -> None:
        arrivals = events[ARRIVED]
        self.sound.append(_SoundPart(spans, arrivals[0].as_py() / 1e6, arrivals[-1].as_py() / 1e6))

    def read_segment(self, segment_store: SegmentStore, segment: Segment) -> None:
        try:
            events = segment_files.load(segment_store, segment)
        except DamagedError as error:
            self.damaged.append((Damage(error.part, error.why), (segment.start, segment.stop)))
        else:
            self.note(events, _spans_of(events[OFFSET].combine_chunks()))

    def read_batch(self, batch: BatchRecord) -> None:
        span = batch.start, batch.stop
        try:
            checksums.check_batch(batch)
            self.note(tables.unpack(batch.data), [span])
        except (OSError, pa.ArrowInvalid) as error:
            why = error.why if isinstance(error, DamagedError) else "cannot be decoded"
            self.damaged.append((Damage(checksums.name_of_batch(batch), why), span))

    def loss(self, stream: str, gone: list[Span]) -> Loss:
        """`gone` are the events that have expired, or were set aside before."""
        held = [span for part in self.sound for span in part.spans]
        offsets = _without(_united(span for _, span in self.damaged), _united([*held, *gone]))
        after = before = None
        if offsets:
            earlier = (p.last_arrival for p in self.sound if p.spans[-1][1] <= offsets[0][0])
            later = (p.first_arrival for p in self.sound if p.spans[0][0] >= offsets[-1][1])
            after = max(earlier, default=None)
            before = min(later, default=None)
        events = sum(stop - start for start, stop in offsets)
        return Loss(stream, [damage for damage, _ in self.damaged], events, offsets, after, before)


async def verify(store: Store) -> Findings:
    """Read every stored event. It changes nothing, and a server may be using the store."""
    inventory = await Inventory.take(store)
    listing = inventory.listing
    checks = {stream: _StreamCheck() for stream in sorted(listing.heads)}
    for stream, segment in listing.segments:
        try:
            await asyncio.to_thread(checks[stream].read_segment, store.segments, segment)
        except OSError as error:
            raise StoreError(
                f"cannot read {store.segments.url_of(segment.file)}: {error}"
            ) from None
    batch_count = 0
    for stream, head in listing.heads.items():
        async for batches in batches_between(store, stream, listing.ends.get(stream, 0), head.size):
            batch_count += len(batches)
            for batch in batches:
                checks[stream].read_batch(batch)
    merged_meanwhile = listing.files - (await Manifest.read(store)).files
    lost_before = dict(await store.entries(Owner.LOST_EVENTS))
    losses = []
    for stream, check in checks.items():
        check.damaged = [pair for pair in check.damaged if pair[0].part not in merged_meanwhile]
        if check.damaged:
            gone = msgspec.json.decode(lost_before.get(stream, b"[]"), type=list[Span])
            losses.append(check.loss(stream, [(0, listing.heads[stream].first), *gone]))
    version = await store.format()
    return Findings(version, len(listing.segments), batch_count, losses, inventory.unknown)


async def set_aside(log: Log, compactor: Compactor, loss: Loss) -> None:
    """Give up those events, and keep the damaged bytes. The engine must be running nothing."""
    segment_store = log.segments.segment_store
    stream = log[loss.stream]
    parts = {damage.part for damage in loss.damage}
    segments = [segment for segment in log.segments.of(stream.name) if segment.file in parts]
    log.metadata.lost_events.set(stream.name, _united([*stream.lost, *loss.offsets]))
    for segment in segments:
        log.segments.unlist(stream.name, segment)
        log.segments.keep_columns(stream.name, segment)
    await log.journal.durable()
    for segment in segments:
        with suppress(FileNotFoundError):
            segment_store.rename(segment.file, segment.file + SET_ASIDE)
    if len(segments) == len(parts):
        return
    # The batches in the database have no gaps, so the sound ones become segments.
    start = log.segments.end(stream.name)
    async for batches in batches_between(log.journal.store, stream.name, start, stream.head.size):
        sound = []
        for batch in batches:
            if checksums.name_of_batch(batch) in parts:
                file = new_file_name(stream.name, batch.start, batch.stop - 1, ".arrow" + SET_ASIDE)
                segment_store.write(file, batch.data)
            else:
                sound.append(batch)
        await compactor.move(stream.name, sound, batches[-1].stop)


def _spans_of(offsets: pa.Array) -> list[Span]:
    jumps = pc.not_equal(pc.subtract(offsets[1:], offsets[:-1]), 1)
    starts = [offsets[0].as_py(), *offsets[1:].filter(jumps).to_pylist()]
    lasts = [*offsets[:-1].filter(jumps).to_pylist(), offsets[-1].as_py()]
    return [(start, last + 1) for start, last in zip(starts, lasts, strict=True)]


def _united(spans: Iterable[Span]) -> list[Span]:
    """The same offsets, in order, with a gap between any two spans."""
    found: list[Span] = []
    for start, stop in sorted(spans):
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(stop, found[-1][1])
        elif start < stop:
            found.append((start, stop))
    return found


def _without(spans: list[Span], holes: list[Span]) -> list[Span]:
    """Both are as `_united` gives them."""
    found = []
    for start, stop in spans:
        for hole_start, hole_stop in holes:
            if hole_start >= stop:
                break
            if start < hole_start:
                found.append((start, hole_start))
            start = max(start, hole_stop)
        if start < stop:
            found.append((start, stop))
    return found
