"""The manifest: what the database records about each stream's offsets and segment files.

This module has the stored records, the scheme by which files are named, and `Manifest`, a snapshot
for tools that read a store without running it. A running engine changes the same entries through
`log/streams.py` and `log/segments.py`.
"""

import os
import re
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import quote

import msgspec
from msgspec import Struct, field

from headrace_dscl.network import digest
from headrace_engine.storage import Store
from headrace_engine.storage.keys import PATH_SEPARATOR, Owner

_FILE_NAME = re.compile(r"([^/]+)/(\d{15})-(\d{15})-([0-9a-f]+)\.(?:parquet|arrow|partial)")


class Span(NamedTuple):
    """The offsets from `start` up to, but not including, `stop`."""

    start: int
    stop: int


class StreamHead(Struct):
    """The range of offsets that a stream has, and whether it can still grow."""

    end_offset: int = field(default=0, name="size")
    """The log end offset: the offset that the next event will get."""
    ended: bool = False
    """No more events will be appended."""
    start_offset: int = field(default=0, name="first")
    """The log start offset. The events before it have expired."""


class Segment(Struct, frozen=True):
    """The manifest's record of one segment file.

    The file has events of compatible schemas, with offsets from `start` up to `stop`. Some offsets
    in that range may belong to other events, which are in another file.
    """

    file: str
    """The path within the segment store."""
    start: int
    stop: int
    size: int
    """The size of the events in memory, in bytes."""
    schema: bytes
    """The serialized Arrow schema: the columns of the events, and then a column of offsets."""
    checksum: str = ""
    """The checksum of the file. Format 1 has none."""
    rows: int = 0
    """How many events it has. Format 1 does not say."""
    wide: tuple[tuple[str, ...], ...] | None = None
    """The paths that have an integer which a double might round. Format 1 does not say."""
    file_bytes: int = 0
    """The size of the file. The migration from format 1 fills it in."""

    @property
    def is_parquet(self) -> bool:
        return self.file.endswith(".parquet")


class ListedSegment(NamedTuple):
    """A segment, with the stream that it belongs to."""

    stream: str
    segment: Segment


class FileName(NamedTuple):
    """The parts of a segment file's path, which is `FOLDER/START-LAST-SUFFIX.parquet`."""

    folder: str
    start: int
    last: int
    """The offset of the last event."""
    suffix: str
    """Random, so that no file is ever overwritten. In format 1 it is the writer's epoch."""

    @classmethod
    def parse(cls, file: str) -> FileName | None:
        """Return the parts of a path, or None if it is not the name of a segment file."""
        match = _FILE_NAME.fullmatch(file)
        if match is None:
            return None
        return cls(match[1], int(match[2]), int(match[3]), match[4])

    def overlaps(self, other: FileName) -> bool:
        return self.folder == other.folder and self.start <= other.last and other.start <= self.last


def folder_of(stream: str) -> str:
    """Return the folder for a stream's segments: the stream's name, if that is plain and lowercase.

    Any other name is escaped, shortened and given a hash, because some file systems limit the length
    of names or ignore letter case.
    """
    if stream.isascii() and stream.replace("-", "_").isidentifier() and stream.islower():
        return stream
    return f"{quote(stream, '')[:80]}~{digest(stream.encode())[:12]}"


def new_file_name(stream: str, start: int, last: int, ending: str) -> str:
    """Return an unused path for a file of a stream's events from `start` to `last`, inclusive."""
    return f"{folder_of(stream)}/{start:015}-{last:015}-{os.urandom(6).hex()}{ending}"


def entry_key(stream: str, segment: Segment) -> tuple[str, str]:
    """Return the owner and the key of the entry that lists a segment."""
    return Owner.SEGMENTS, stream + PATH_SEPARATOR + segment.file


class Manifest(NamedTuple):
    """A snapshot of the committed manifest, for tools that read a store without running it."""

    heads: dict[str, StreamHead]
    segments: list[ListedSegment]
    """In order of stream, and then of first offset."""
    ends: dict[str, int]
    """By stream: the offset at which its segments end and its batches in the database begin."""

    @classmethod
    async def read(cls, store: Store) -> Manifest:
        segments = []
        ends = {}
        for key, value in await store.entries(Owner.SEGMENTS):
            match key.split(PATH_SEPARATOR):
                case [stream]:
                    ends[stream] = int(value)
                case [stream, _]:
                    segment = msgspec.json.decode(value, type=Segment)
                    segments.append(ListedSegment(stream, segment))
        segments.sort(key=lambda listed: (listed.stream, listed.segment.start))
        stored_heads = await store.entries(Owner.STREAM_HEADS)
        heads = {name: msgspec.json.decode(value, type=StreamHead) for name, value in stored_heads}
        return cls(heads, segments, ends)

    @property
    def files(self) -> set[str]:
        return {segment.file for _, segment in self.segments}

    def unknown(self, files: set[str], absent: Collection[str]) -> list[str]:
        """Return the unlisted segments among `files` that may hold the only copy of some events.

        Such a file reaches past its stream's end offset, or overlaps one of the files in `absent`,
        which are listed but missing.
        """
        end_offsets = {folder_of(stream): head.end_offset for stream, head in self.heads.items()}
        holes = [name for name in map(FileName.parse, absent) if name]
        unknown = []
        for file in sorted(files - self.files):
            name = FileName.parse(file)
            if name is None:
                continue
            is_past_the_end = name.last >= end_offsets.get(name.folder, 0)
            if is_past_the_end or any(name.overlaps(hole) for hole in holes):
                unknown.append(file)
        return unknown
