"""The data directory: the names of Headrace's files in it, and keeping them from other users."""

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
CRASH_FILE = "headrace.running"
SPARE_FILE = "headrace.spare"
SEGMENTS = "segments"
TAIL = "tail"
SET_ASIDE = ".damaged"
"""The suffix of a file that has been set aside."""
_SCRATCH = ".headrace-scratch"
DATABASE_FILES = (DATABASE, WRITE_AHEAD_LOG, f"{DATABASE}-shm", COMMIT_COUNT)
_OWN_NAMES = {*DATABASE_FILES, CRASH_FILE, SPARE_FILE, SEGMENTS, TAIL, _SCRATCH}
_GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def sync_directory(directory: Path) -> None:
    """Make the creation, renaming or deletion of a directory's files survive a power cut."""
    handle = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def open_private(path: str, flags: int) -> int:
    """An opener for `open` that creates files which only their owner can read or write."""
    return os.open(path, flags, 0o600)


def make_private(directory: Path) -> None:
    """Create a data directory if there is none, and deny other users access to it.

    A directory that holds other things as well, such as a home directory or /tmp, keeps its own mode.
    Headrace's files in it are restricted all the same.
    """
    created = [folder for folder in (directory, *directory.parents) if not folder.exists()]
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    for folder in created:
        sync_directory(folder.parent)
    names = set(os.listdir(directory))  # noqa: PTH208  # Only the names matter.
    is_shared = directory.stat().st_mode & stat.S_ISVTX
    if names <= _OWN_NAMES and not is_shared:
        with suppress(PermissionError):  # A mounted volume often belongs to root.
            _restrict_to_owner(directory)
    if DATABASE in names:
        for name in names & _OWN_NAMES:
            _restrict_to_owner(directory / name)


def _restrict_to_owner(path: Path) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & _GROUP_AND_OTHERS:
        path.chmod(mode & ~_GROUP_AND_OTHERS)


def scratch_root(directory: Path) -> Path:
    """Return the folder, which may not exist yet, whose contents each start deletes."""
    return directory / _SCRATCH


@contextmanager
def scratch_folder(directory: Path) -> Iterator[Path]:
    """Lend a private folder in a data directory. It is deleted afterwards, or at the next start."""
    (directory / _SCRATCH).mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory / _SCRATCH) as folder:
        yield Path(folder)


def clear_scratch(directory: Path) -> None:
    """Delete any scratch folders that a crash has left behind."""
    shutil.rmtree(directory / _SCRATCH, ignore_errors=True)
