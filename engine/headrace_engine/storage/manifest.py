"""What the store records of the log: each stream's head, and its segments and their names."""

import os
import re
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import quote

import msgspec
from msgspec import Struct

from headrace_dscl.network import digest
from headrace_engine.storage import Store
from headrace_engine.storage.keys import PATH_SEPARATOR, Owner

_FILE_NAME = re.compile(r"([^/]+)/(\d{15})-(\d{15})-([0-9a-f]+)\.(?:parquet|arrow|partial)")


class StreamHead(Struct):
    size: int = 0
    ended: bool = False
    first: int = 0
    """The events before this offset are forgotten."""


class Segment(Struct, frozen=True):
    file: str
    """On the shelf."""
    start: int
    stop: int
    size: int
    """In memory."""
    schema: bytes
    """That of its events, and then their offsets."""
    checksum: str = ""
    """Of the file. Format 1 has none."""

    @property
    def is_parquet(self) -> bool:
        return self.file.endswith(".parquet")


class FileName(NamedTuple):
    """The parts of a segment's path on the shelf."""

    folder: str
    start: int
    last: int
    suffix: str
    """Random, so that no file is ever written over. In format 1 it is the writer's epoch."""

    @classmethod
    def parse(cls, file: str) -> "FileName | None":
        match = _FILE_NAME.fullmatch(file)
        if match is None:
            return None
        return cls(match[1], int(match[2]), int(match[3]), match[4])

    def overlaps(self, other: "FileName") -> bool:
        return self.folder == other.folder and self.start <= other.last and other.start <= self.last


def folder_of(stream: str) -> str:
    # Some file systems have short names, and no letter case.
    if stream.isascii() and stream.replace("-", "_").isidentifier() and stream.islower():
        return stream
    return f"{quote(stream, '')[:80]}~{digest(stream.encode())[:12]}"


def new_file_name(stream: str, start: int, last: int, ending: str) -> str:
    return f"{folder_of(stream)}/{start:015}-{last:015}-{os.urandom(6).hex()}{ending}"


def entry_key(stream: str, segment: Segment) -> tuple[str, str]:
    return Owner.SEGMENTS, stream + PATH_SEPARATOR + segment.file


class Manifest(NamedTuple):
    """The log as it is committed, for those who read a store without running it."""

    heads: dict[str, StreamHead]
    segments: list[tuple[str, Segment]]
    """Each with its stream."""
    ends: dict[str, int]
    """By stream: where its segments end, and its batches begin."""

    @classmethod
    async def read(cls, store: Store) -> "Manifest":
        segments = []
        ends = {}
        for key, value in await store.entries(Owner.SEGMENTS):
            match key.split(PATH_SEPARATOR):
                case [stream]:
                    ends[stream] = int(value)
                case [stream, _]:
                    segments.append((stream, msgspec.json.decode(value, type=Segment)))
        segments.sort(key=lambda pair: (pair[0], pair[1].start))
        stored_heads = await store.entries(Owner.STREAM_HEADS)
        heads = {name: msgspec.json.decode(value, type=StreamHead) for name, value in stored_heads}
        return cls(heads, segments, ends)

    @property
    def files(self) -> set[str]:
        return {segment.file for _, segment in self.segments}

    def unknown(self, files: set[str], absent: Collection[str]) -> list[str]:
        """The unlisted segments among `files` that may hold the only copy of some events.

        They reach past the end of their stream, or overlap one of the listed files in `absent`.
        """
        sizes = {folder_of(stream): head.size for stream, head in self.heads.items()}
        holes = [name for name in map(FileName.parse, absent) if name]
        found = []
        for file in sorted(files - self.files):
            name = FileName.parse(file)
            if name and (name.last >= sizes.get(name.folder, 0) or any(map(name.overlaps, holes))):
                found.append(file)
        return found
