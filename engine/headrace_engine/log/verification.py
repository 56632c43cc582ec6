"""`headrace verify`: finds the damaged parts of a store's log, and can set them aside.

`verify` reads every segment and batch. The range of a damaged segment may include events that are in
other, sound segments, or that have expired. So the lost offsets are the damaged ranges minus those.

`set_aside` records the lost offsets as gaps, which readers skip, so that the stream can be used
again. It deletes nothing: the damaged bytes are kept in files whose names end with `SET_ASIDE`.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from headrace_engine.log import segment_files
from headrace_engine.log.batches import tables_of
from headrace_engine.log.compaction import Compactor
from headrace_engine.log.segment_files import OFFSET
from headrace_engine.log.streams import Log, Stream
from headrace_engine.rows.tables import ARRIVED, Table
from headrace_engine.storage import BatchRecord, Store, StoreError, batches_between, checksums
from headrace_engine.storage.checksums import DamagedError
from headrace_engine.storage.directory import SET_ASIDE
from headrace_engine.storage.inventory import Inventory
from headrace_engine.storage.keys import Owner
from headrace_engine.storage.manifest import Manifest, Segment, Span, new_file_name
from headrace_engine.storage.segment_store import SegmentStore


class Damage(Struct):
    """One damaged segment or batch, and what is wrong with it."""

    part: str
    """A segment's file, or the name of a batch in the tail."""
    why: str


class Loss(Struct):
    """The damage in one stream, and the events that are lost by it."""

    stream: str
    damage: list[Damage]
    events: int
    offsets: list[Span]
    arrived_after: float | None
    """When the last sound event before the lost events arrived, if there is one."""
    arrived_before: float | None
    """When the first sound event after the lost events arrived, if there is one."""


class Findings(Struct):
    """The result of verifying a store: how much was read, and what is wrong."""

    format: int
    segments: int
    batches: int
    losses: list[Loss]
    unknown: list[str]
    """Unlisted segments and log files, with events that the database lacks."""
    ahead: list[str]
    """Listed log files that end with events that the database lacks."""


class _SoundPart(NamedTuple):
    """An undamaged segment or batch: its offsets, and when its events arrived, in seconds."""

    spans: list[Span]
    first_arrival: float
    last_arrival: float


class _DamagedPart(NamedTuple):
    """A damaged segment or batch, and the range of offsets that it should cover."""

    damage: Damage
    span: Span


class _StreamCheck:
    """Sorts the segments and batches of one stream into the sound and the damaged."""

    def __init__(self) -> None:
        self.sound: list[_SoundPart] = []
        self.damaged: list[_DamagedPart] = []

    def _add_sound(self, events: list[Table], spans: list[Span]) -> None:
        first_arrival = events[0][ARRIVED][0].as_py() / 1e6
        last_arrival = events[-1][ARRIVED][-1].as_py() / 1e6
        self.sound.append(_SoundPart(spans, first_arrival, last_arrival))

    def read_segment(self, segment_store: SegmentStore, segment: Segment) -> None:
        try:
            events = segment_files.load(segment_store, segment)
        except DamagedError as error:
            span = Span(segment.start, segment.stop)
            self.damaged.append(_DamagedPart(Damage(error.part, error.why), span))
        else:
            self._add_sound([events], _spans_of(events[OFFSET].combine_chunks()))

    def read_batch(self, batch: BatchRecord) -> None:
        span = Span(batch.start, batch.stop)
        try:
            checksums.check_batch(batch)
            self._add_sound(tables_of(batch.data), [span])
        except (OSError, pa.ArrowInvalid) as error:
            why = error.why if isinstance(error, DamagedError) else "cannot be decoded"
            self.damaged.append(_DamagedPart(Damage(checksums.name_of_batch(batch), why), span))

    def loss(self, stream: str, gone: list[Span]) -> Loss:
        """Work out what is lost. `gone` are the offsets that expired or were set aside earlier."""
        damaged_spans = _union(part.span for part in self.damaged)
        sound_spans = [span for part in self.sound for span in part.spans]
        lost = _difference(damaged_spans, _union([*sound_spans, *gone]))
        earlier: list[_SoundPart] = []
        later: list[_SoundPart] = []
        if lost:
            earlier = [part for part in self.sound if part.spans[-1].stop <= lost[0].start]
            later = [part for part in self.sound if part.spans[0].start >= lost[-1].stop]
        return Loss(
            stream=stream,
            damage=[part.damage for part in self.damaged],
            events=sum(span.stop - span.start for span in lost),
            offsets=lost,
            arrived_after=max((part.last_arrival for part in earlier), default=None),
            arrived_before=min((part.first_arrival for part in later), default=None),
        )


async def verify(store: Store) -> Findings:
    """Read every stored event. This changes nothing, and a server may be using the store."""
    inventory = await Inventory.take(store)
    manifest = inventory.manifest
    checks = {stream: _StreamCheck() for stream in sorted(manifest.heads)}
    for stream, segment in manifest.segments:
        try:
            await asyncio.to_thread(checks[stream].read_segment, store.segments, segment)
        except OSError as error:
            raise StoreError(
                f"cannot read {store.segments.url_of(segment.file)}: {error}"
            ) from None
    batch_count = 0
    for stream, head in manifest.heads.items():
        tail_start = manifest.ends.get(stream, 0)
        async for batches in batches_between(store, stream, tail_start, head.end_offset):
            batch_count += len(batches)
            for batch in batches:
                checks[stream].read_batch(batch)
    # A file that a running server has merged or expired meanwhile is missing, but is no damage.
    removed_meanwhile = manifest.files - (await Manifest.read(store)).files
    lost_before = dict(await store.entries(Owner.LOST_EVENTS))
    losses = []
    for stream, check in checks.items():
        check.damaged = [one for one in check.damaged if one.damage.part not in removed_meanwhile]
        if check.damaged:
            gone = msgspec.json.decode(lost_before.get(stream, b"[]"), type=list[Span])
            head = manifest.heads[stream]
            expired = Span(0, head.start_offset)
            losses.append(check.loss(stream, [expired, *gone]))
    version = await store.format()
    log_files = await store.compare_log_files()
    unknown = inventory.unknown + log_files.unknown
    return Findings(version, len(manifest.segments), batch_count, losses, unknown, log_files.ahead)


async def set_aside(log: Log, compactor: Compactor, loss: Loss) -> None:
    """Give up the lost events, and keep the damaged bytes. The engine must be running nothing."""
    segment_store = log.segments.segment_store
    stream = log[loss.stream]
    parts = {damage.part for damage in loss.damage}
    segments = [segment for segment in log.segments.of(stream.name) if segment.file in parts]
    log.metadata.lost_events.set(stream.name, _union([*stream.lost, *loss.offsets]))
    for segment in segments:
        log.segments.unlist(stream.name, segment)
        log.segments.keep_columns(stream.name, segment)
    await log.journal.durable()
    for segment in segments:
        with suppress(FileNotFoundError):
            segment_store.rename(segment.file, segment.file + SET_ASIDE)
    if len(segments) < len(parts):
        await _set_aside_batches(log, compactor, stream, parts)


async def _set_aside_batches(
    log: Log, compactor: Compactor, stream: Stream, damaged: set[str]
) -> None:
    """Move the damaged batches of a stream's tail into files.

    A tail can have no gaps, so all of its sound batches become segments.
    """
    segment_store = log.segments.segment_store
    start = log.segments.end(stream.name)
    async for batches in batches_between(
        log.journal.store, stream.name, start, stream.head.end_offset
    ):
        sound = []
        for batch in batches:
            if checksums.name_of_batch(batch) in damaged:
                file = new_file_name(stream.name, batch.start, batch.stop - 1, ".arrow" + SET_ASIDE)
                segment_store.write(file, batch.data)
            else:
                sound.append(batch)
        await compactor.move(stream.name, sound, batches[-1].stop)


def _spans_of(offsets: pa.Array) -> list[Span]:
    """Return ascending offsets as spans of consecutive offsets."""
    jumps = pc.not_equal(pc.subtract(offsets[1:], offsets[:-1]), 1)
    starts = [offsets[0].as_py(), *offsets[1:].filter(jumps).to_pylist()]
    lasts = [*offsets[:-1].filter(jumps).to_pylist(), offsets[-1].as_py()]
    return [Span(start, last + 1) for start, last in zip(starts, lasts, strict=True)]


def _union(spans: Iterable[Span]) -> list[Span]:
    """Return the union of spans, in order, with a gap between any two."""
    found: list[Span] = []
    for start, stop in sorted(spans):
        if found and start <= found[-1].stop:
            found[-1] = Span(found[-1].start, max(stop, found[-1].stop))
        elif start < stop:
            found.append(Span(start, stop))
    return found


def _difference(spans: list[Span], holes: list[Span]) -> list[Span]:
    """Return the parts of `spans` that are outside `holes`. Both must be results of `_union`."""
    found = []
    for start, stop in spans:
        for hole_start, hole_stop in holes:
            if hole_start >= stop:
                break
            if start < hole_start:
                found.append(Span(start, hole_start))
            start = max(start, hole_stop)
        if start < stop:
            found.append(Span(start, stop))
    return found
