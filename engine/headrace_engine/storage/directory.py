"""The data directory: what Headrace keeps in it, and that no other user can read any of that."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DATABASE = "headrace.db"
WRITE_AHEAD_LOG = f"{DATABASE}-wal"
COMMIT_COUNT = f"{DATABASE}-commits"
SEGMENTS = "segments"
_SCRATCH = ".headrace-scratch"
DATABASE_FILES = (DATABASE, WRITE_AHEAD_LOG, f"{DATABASE}-shm", COMMIT_COUNT)
_OWN_NAMES = {*DATABASE_FILES, SEGMENTS, _SCRATCH}
_OF_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def sync_directory(directory: Path) -> None:
    handle = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def open_private(path: str, flags: int) -> int:
    """An opener for `open`, by which a new file is its owner's alone."""
    return os.open(path, flags, 0o600)


def make_private(directory: Path) -> None:
    """Make a data directory if it is not there, and close it to other users.

    One that holds other things as well, such as a home or /tmp, keeps its own mode. What Headrace
    has in it is closed all the same.
    """
    fresh = [folder for folder in (directory, *directory.parents) if not folder.exists()]
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    for folder in fresh:
        sync_directory(folder.parent)
    names = set(os.listdir(directory))  # noqa: PTH208  # Only the names matter.
    is_shared = directory.stat().st_mode & stat.S_ISVTX
    if names <= _OWN_NAMES and not is_shared:
        with suppress(PermissionError):  # A mounted volume often belongs to root.
            _close_to_others(directory)
    if DATABASE in names:
        for name in names & _OWN_NAMES:
            _close_to_others(directory / name)


def _close_to_others(path: Path) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & _OF_OTHERS:
        path.chmod(mode & ~_OF_OTHERS)


@contextmanager
def scratch_folder(directory: Path) -> Iterator[Path]:
    """A private folder in a data directory, which is deleted afterwards or else at the next start."""
    (directory / _SCRATCH).mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory / _SCRATCH) as folder:
        yield Path(folder)


def clear_scratch(directory: Path) -> None:
    """Delete what a crash has left of scratch folders."""
    shutil.rmtree(directory / _SCRATCH, ignore_errors=True)
