"""The backup format: a tar file of the database and the segments, laid out as a data directory.

The database holds the tail of each stream inline, so a backup has no log files.

The tar file's last member is an end marker, which holds the checksum of the database. The database
in turn holds the checksums of the segments. In format 1 the end marker is empty.
"""

import os
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from headrace_engine.storage import StoreError, checksums
from headrace_engine.storage.directory import (
    DATABASE,
    DATABASE_FILES,
    SEGMENTS,
    TAIL,
    make_private,
    sync_directory,
)
from headrace_engine.storage.segment_store import SegmentStore

_END_MARKER = "complete"
"""Without a known last member, a tar file that is truncated between members would look whole."""
_CHUNK_BYTES = 2**22


def archive(copy: Path, segment_store: SegmentStore, segments: Iterable[str]) -> Iterator[bytes]:
    """Yield a backup, in chunks, of a copy of the database and of the segments that it lists."""
    with copy.open("rb") as database:
        marker = msgspec.json.encode({DATABASE: checksums.of_file(database)})
    yield from _file_member(DATABASE, SegmentStore(str(copy.parent), "."), copy.name)
    for file in segments:
        yield from _file_member(f"{SEGMENTS}/{file}", segment_store, file)
    yield from _member(_END_MARKER, len(marker), [marker])
    yield bytes(2 * tarfile.BLOCKSIZE)  # A tar file ends with two empty blocks.


def _file_member(name: str, segment_store: SegmentStore, file: str) -> Iterator[bytes]:
    with segment_store.open(file) as source:
        yield from _member(name, source.size(), iter(lambda: source.read(_CHUNK_BYTES), b""))


def _member(name: str, size: int, content: Iterable[bytes]) -> Iterator[bytes]:
    """Yield one member of a tar file: its header, its content, and padding to a whole block."""
    header = tarfile.TarInfo(name)
    header.size = size
    header.mode = 0o600
    yield header.tobuf()
    yield from content
    yield bytes(-size % tarfile.BLOCKSIZE)


def unpack(backup: Path, folder: Path) -> None:
    """Extract a backup into `folder`, which becomes a private data directory.

    Only the database's checksum is checked here. `log/verification.py` checks the segments.
    """
    not_whole = f"{backup} is cut short or damaged, or no backup"
    try:
        with tarfile.open(backup, "r:") as tar:
            if tar.getnames()[-1:] != [_END_MARKER]:
                raise StoreError(not_whole)
            tar.extractall(folder, filter="data")
        marker = (folder / _END_MARKER).read_bytes()
        with (folder / DATABASE).open("rb") as database:
            expected = msgspec.json.encode({DATABASE: checksums.of_file(database)})
    except tarfile.TarError:
        raise StoreError(not_whole) from None
    except OSError as error:
        raise StoreError(f"cannot unpack {backup}: {error.strerror}") from None
    if marker not in (b"", expected):
        raise StoreError(
            f"the database in {backup} does not match its checksum; use another backup"
        )
    make_private(folder)


def refuse_occupied(directory: Path) -> None:
    """Raise `StoreError` if the directory holds any file of a store.

    Even a leftover write-ahead log does harm: SQLite would apply it to the restored database.
    """
    for name in *DATABASE_FILES, SEGMENTS, TAIL:
        if (directory / name).exists():
            raise StoreError(
                f"{directory} holds a store already ({name}); restore into a new directory"
            )


def move_into(folder: Path, directory: Path) -> None:
    """Move the closed store in `folder` into `directory`. The database goes last."""
    os.sync()
    for name in SEGMENTS, TAIL:
        if (folder / name).exists():
            (folder / name).rename(directory / name)
    (folder / DATABASE).rename(directory / DATABASE)
    sync_directory(directory)
