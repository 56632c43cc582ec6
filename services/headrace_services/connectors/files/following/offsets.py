"""The stored offset of each followed file, with the fingerprint that identifies the file.

Names and inodes are reused, so a file is identified by content. There are two fingerprints.
`sample` hashes the first and last KiB of the bytes on disk, and is cheap enough to check at every
read. `checksum` covers all the decompressed content that was read, and so recognises a copy or an
archive of the file.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from headrace_services.connectors.files.following.content import LogContent, sample

WRITING_S = 1.0
"""A file that has changed more recently than this may be half written."""


class FileOffset(msgspec.Struct, frozen=True):
    """A file's read position and fingerprint. Format 1 has only the fields up to `has_grown`."""

    path: str
    inode: int
    size: int = 0
    """How many bytes on disk `sample` covers."""
    sample: int = 0
    position: int = msgspec.field(default=0, name="offset")
    """How far the file has been read, in its reader's unit. Bytes count from the start of `prefix`.
    """
    has_grown: bool = False
    """Whether the file has been seen to be appended to, as a live log is."""
    log: str = ""
    """The path that the file was written under, which all generations of a log share."""
    generation: int = 0
    """Orders the files of one log, oldest first."""
    checked: int = 0
    """How many bytes of content `checksum` covers."""
    checksum: int = 0
    prefix: bytes = b""
    """Bytes carried over from the previous generation: a CSV header, and the start of a split line.
    """
    modified_ns: int = 0
    unread: int = 0
    """How many unread bytes the file had when it was last seen."""
    is_whole: bool = False
    """Whether the file's format cannot be appended to, so that it is read in one piece."""
    is_idle: bool = False
    """Whether the file had been unchanged for a while when it was last seen."""
    is_unlisted: bool = False
    """Whether the file was deleted or moved away, and can be read only through an open handle."""
    is_skipped: bool = False
    """Whether the file must not be read, because it is a copy or a rotation that predates the
    source.
    """
    copy_of: str = ""
    """The key of the file that this file is a copy of."""
    header: bytes = b""
    """The last CSV header. Until the file is read, that of the previous one, which may be gone.
    """
    reader_state: bytes = b""
    """What the file's reader needs to resume at `position`."""
    vanished_ns: int = 0
    """When the file was found to be gone. The offset is then kept only in case the file returns."""
    vanished_from: str = ""
    """The device and inode of the log's folder at the time when the file vanished."""

    def is_start_of(self, content: LogContent) -> bool:
        """Return whether `content` begins with all that has been read of this file."""
        if self.checked:
            return content.checksum(0, self.checked) == self.checksum
        return content.sample(self.size) == self.sample

    def matches_sample(self, handle: int) -> bool:
        """Check cheaply that the open file has only been appended to."""
        return os.fstat(handle).st_size >= self.size and sample(handle, self.size) == self.sample

    def covering(self, content: LogContent, stop: int) -> FileOffset:
        """Return this offset with a fingerprint that reaches at least to `stop` in the content."""
        checked = max(stop, self.checked)
        checksum = self.checksum
        if checked > self.checked:
            checksum = content.checksum(self.checked, checked, checksum)
        size = os.fstat(content.handle).st_size if content.codec else content.hole + checked
        return replace(
            self, size=size, sample=sample(content.handle, size), checked=checked, checksum=checksum
        )

    def moved_to(self, path: str, content: LogContent) -> FileOffset:
        """Return this offset transferred to another file, which begins with what has been read."""
        status = os.fstat(content.handle)
        return replace(
            self.covering(content, self.checked or self.size),
            path=path,
            inode=status.st_ino,
            modified_ns=status.st_mtime_ns,
            is_unlisted=False,
        )


class Gap(NamedTuple):
    """A point in a file at which lines may have been missed or repeated."""

    where: str
    description: str
    file: str
    offset: int
    unread_bytes: int


class TrackedFile:
    """The in-memory state of a file that has an offset, with its handle while it is open."""

    def __init__(self, key: str, offset: FileOffset) -> None:
        self.key = key
        self.offset = offset
        self.handle: int | None = None
        self.status: os.stat_result | None = None
        """The result of `stat` in the last scan, or None while the file's location is unknown."""
        self.finished_version: object = None
        """The file's `version` when it last had no unread bytes."""
        self.read_version: object = None
        """The file's `version` when it was last read as far as possible."""
        self.provisional_sample = (0, 0)
        """A size and its `sample`, which the last scan took if the file had no fingerprint yet."""
        self.retry_at = 0.0
        self.missing_since: float | None = None
        self.error = ""

    @property
    def name(self) -> str:
        return Path(self.offset.path).name

    @property
    def is_current(self) -> bool:
        """Whether the file is still at the path that it was written under."""
        return self.offset.path == self.offset.log and not self.offset.is_unlisted

    def open(self) -> int:
        """Return the handle. Raises `FileNotFoundError` if the path now names another file."""
        if self.handle is None:
            self.handle = open_inode(self.offset.path, self.offset.inode)
        return self.handle

    def close(self) -> None:
        if self.handle is not None:
            os.close(self.handle)
        self.handle = None

    @contextmanager
    def opened(self) -> Iterator[LogContent]:
        """Open the content for the block. The file stays open afterwards only if it was open
        before.
        """
        was_open = self.handle is not None
        try:
            yield LogContent(self.open())
        finally:
            if not was_open:
                self.close()

    def gap(self, description: str) -> Gap:
        offset = self.offset
        where = f"{offset.path} at {offset.position} ({self.key[:8]})"
        return Gap(where, description, offset.path, offset.position, offset.unread)


def open_inode(path: str, inode: int) -> int:
    """Open a path. Raises `FileNotFoundError` if the path no longer has this inode."""
    handle = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if os.fstat(handle).st_ino != inode:
        os.close(handle)
        raise FileNotFoundError(path)
    return handle


@contextmanager
def opened(path: str, status: os.stat_result) -> Iterator[LogContent]:
    handle = open_inode(path, status.st_ino)
    try:
        yield LogContent(handle)
    finally:
        os.close(handle)


def version(status: os.stat_result) -> object:
    """Return a value that changes whenever the file is written to or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def quiet_s(status: os.stat_result) -> float:
    """Return the seconds since a file was last written to."""
    return abs(time.time() - status.st_mtime)


def untouched_s(status: os.stat_result) -> float:
    """Return the seconds since a file was last written to, renamed or deleted."""
    return abs(time.time() - status.st_ctime)
