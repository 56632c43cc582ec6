"""A backup is a tar file of the store and the segments, laid out as in a data directory."""

import os
import sqlite3
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from headrace_engine.store import FORMAT_VERSION, SEGMENTS, StoreError
from headrace_engine.store.shelf import Shelf, sync_directory
from headrace_engine.store.sqlite import FILE_NAME

_LAST = "complete"
"""An empty member. A tar file that is cut between members looks whole otherwise."""


def archive(copy: Path, shelf: Shelf, segments: Iterable[str]) -> Iterator[bytes]:
    members = [(FILE_NAME, Shelf(str(copy.parent), "."), copy.name)]
    for name, home, file in members + [(f"{SEGMENTS}/{file}", shelf, file) for file in segments]:
        with home.open(file) as source:
            member = tarfile.TarInfo(name)
            member.size, member.mode = source.size(), 0o600
            yield member.tobuf()
            while part := source.read(2**22):
                yield part
        yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield tarfile.TarInfo(_LAST).tobuf() + bytes(2 * tarfile.BLOCKSIZE)


def restore(backup: Path, directory: Path) -> None:
    """Make a new data directory."""
    if (directory / FILE_NAME).exists() or (directory / SEGMENTS).exists():
        raise StoreError(f"{directory} holds a store already; restore into a new directory")
    with unpacked(backup, directory) as folder:
        for name in SEGMENTS, FILE_NAME:
            if (folder / name).exists():
                (folder / name).rename(directory / name)
        directory.chmod(0o700)
        sync_directory(directory)


@contextmanager
def unpacked(backup: Path, directory: Path) -> Iterator[Path]:
    """A sound copy on disk, in a folder within `directory` that goes afterwards."""
    try:
        with tarfile.open(backup, "r:") as tar:
            if tar.getnames()[-1:] != [_LAST]:
                raise StoreError(f"{backup} is cut short, or no backup")
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=directory) as folder:
                tar.extractall(folder, filter="data")
                _vet(Path(folder), backup)
                os.sync()
                yield Path(folder)
    except (sqlite3.Error, tarfile.TarError, OSError) as error:
        raise StoreError(f"cannot restore {backup}: {str(error).splitlines()[0]}") from None


def _vet(folder: Path, backup: Path) -> None:
    with closing(sqlite3.connect(folder / FILE_NAME)) as db:
        (version,), (verdict,) = (
            db.execute(f"PRAGMA {name}").fetchone() for name in ("user_version", "quick_check")
        )
        if verdict != "ok" or version != FORMAT_VERSION:
            raise StoreError(f"{backup} is damaged, or no backup of format {FORMAT_VERSION}")
        db.execute("PRAGMA journal_mode = WAL")
