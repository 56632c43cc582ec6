"""A backup is a tar file of the database and the segments, laid out as in a data directory.

Its last member, the manifest, holds the database's checksum, and the database holds those of the
segments. In format 1 the manifest is empty.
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
    make_private,
    sync_directory,
)
from headrace_engine.storage.segment_store import SegmentStore

_MANIFEST = "complete"
"""Without a last member that is known, a tar file that is cut between members looks whole."""
_CHUNK_BYTES = 2**22


def archive(copy: Path, segment_store: SegmentStore, segments: Iterable[str]) -> Iterator[bytes]:
    """The backup of a copy of the database, and of the segments that this lists."""
    with copy.open("rb") as database:
        manifest = msgspec.json.encode({DATABASE: checksums.of_file(database)})
    yield from _file_member(DATABASE, SegmentStore(str(copy.parent), "."), copy.name)
    for file in segments:
        yield from _file_member(f"{SEGMENTS}/{file}", segment_store, file)
    yield from _member(_MANIFEST, len(manifest), [manifest])
    yield bytes(2 * tarfile.BLOCKSIZE)


def _file_member(name: str, segment_store: SegmentStore, file: str) -> Iterator[bytes]:
    with segment_store.open(file) as source:
        yield from _member(name, source.size(), iter(lambda: source.read(_CHUNK_BYTES), b""))


def _member(name: str, size: int, content: Iterable[bytes]) -> Iterator[bytes]:
    header = tarfile.TarInfo(name)
    header.size = size
    header.mode = 0o600
    yield header.tobuf()
    yield from content
    yield bytes(-size % tarfile.BLOCKSIZE)


def unpack(backup: Path, folder: Path) -> None:
    """Make a data directory of it, in a private folder. Only the database is checked here."""
    not_whole = f"{backup} is cut short or damaged, or no backup"
    try:
        with tarfile.open(backup, "r:") as tar:
            if tar.getnames()[-1:] != [_MANIFEST]:
                raise StoreError(not_whole)
            tar.extractall(folder, filter="data")
        manifest = (folder / _MANIFEST).read_bytes()
        with (folder / DATABASE).open("rb") as database:
            expected = msgspec.json.encode({DATABASE: checksums.of_file(database)})
    except tarfile.TarError:
        raise StoreError(not_whole) from None
    except OSError as error:
        raise StoreError(f"cannot unpack {backup}: {error.strerror}") from None
    if manifest not in (b"", expected):
        raise StoreError(
            f"the database in {backup} does not match its checksum; use another backup"
        )
    make_private(folder)


def refuse_occupied(directory: Path) -> None:
    """SQLite would even apply another store's write-ahead log to the restored database."""
    for name in *DATABASE_FILES, SEGMENTS:
        if (directory / name).exists():
            raise StoreError(
                f"{directory} holds a store already ({name}); restore into a new directory"
            )


def move_into(folder: Path, directory: Path) -> None:
    """Make `directory` the data directory of the closed store in `folder`."""
    os.sync()
    if (folder / SEGMENTS).exists():
        (folder / SEGMENTS).rename(directory / SEGMENTS)
    (folder / DATABASE).rename(directory / DATABASE)
    sync_directory(directory)
