"""What is stored of each followed file, and how a file is told to be the one that was read."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from headrace_services.connectors.following.content import LogContent, sample


class Mark(msgspec.Struct, frozen=True):
    """A file's offset and fingerprint. Format 1 has the fields up to `has_grown`."""

    path: str
    inode: int
    size: int = 0
    """How many of its bytes on disk `sample` stands for."""
    sample: int = 0
    offset: int = 0
    """How far it has been read, in its reader's unit. Bytes count from the start of `prefix`."""
    has_grown: bool = False
    log: str = ""
    """The path that it was written under. The rotations of one log share it."""
    generation: int = 0
    """Orders the files of one log, oldest first."""
    checked: int = 0
    """How many bytes of its content `checksum` stands for."""
    checksum: int = 0
    prefix: bytes = b""
    """What it takes over from the file before it: a CSV header, and the first half of a line."""
    modified_ns: int = 0
    unread: int = 0
    """How many bytes it was last seen to have that are not read."""
    is_whole: bool = False
    """It is in a format that cannot be appended to."""
    is_idle: bool = False
    """It had been left alone for a while when it was last seen."""
    is_unlisted: bool = False
    """It has been deleted or moved out of sight, and is read only through an open handle."""
    is_skipped: bool = False
    """It is not to be read: it is a copy, or a rotation from before the source began."""
    copy_of: str = ""
    """The key of the file that has its lines."""
    header: bytes = b""
    """Its CSV header. Until it is read, that of the file before it, which may be gone."""
    vanished_ns: int = 0
    """When it was found to be gone. Such a mark is kept only to know the file if it comes back."""
    vanished_from: str = ""
    """The device and inode of the folder that was at its log's place then."""

    def is_start_of(self, content: LogContent) -> bool:
        """Whether some content begins with all that has been read."""
        if self.checked:
            return content.checksum(0, self.checked) == self.checksum
        return content.sample(self.size) == self.sample

    def fits(self, handle: int) -> bool:
        """The quick test that a file has only been appended to."""
        return os.fstat(handle).st_size >= self.size and sample(handle, self.size) == self.sample

    def covering(self, content: LogContent, stop: int) -> "Mark":
        """This mark with a fingerprint that reaches at least to `stop` in the content."""
        checked = max(stop, self.checked)
        checksum = self.checksum
        if checked > self.checked:
            checksum = content.checksum(self.checked, checked, checksum)
        size = os.fstat(content.handle).st_size if content.codec else content.hole + checked
        return replace(
            self, size=size, sample=sample(content.handle, size), checked=checked, checksum=checksum
        )

    def moved_to(self, path: str, content: LogContent) -> "Mark":
        """This mark for another file that begins with what has been read."""
        status = os.fstat(content.handle)
        return replace(
            self.covering(content, self.checked or self.size),
            path=path,
            inode=status.st_ino,
            modified_ns=status.st_mtime_ns,
            is_unlisted=False,
        )


class Gap(NamedTuple):
    """The arguments of `SourceLink.report_gap`."""

    where: str
    known: str
    facts: dict[str, Any]


class File:
    """A file that the source knows, and its handle while it is open."""

    def __init__(self, key: str, mark: Mark) -> None:
        self.key = key
        self.mark = mark
        self.handle: int | None = None
        self.status: os.stat_result | None = None
        """As the last scan found it. None while it is not known where the file is."""
        self.done_with: object = None
        """Its `version` when there was last nothing more to read."""
        self.read_at: object = None
        """Its `version` when it was last read as far as it could be."""
        self.provisional_sample = (0, 0)
        """A size and its `sample`, if the last scan took them in the place of a fingerprint."""
        self.retry_at = 0.0
        self.missing_since: float | None = None
        self.trouble = ""

    @property
    def name(self) -> str:
        return Path(self.mark.path).name

    @property
    def is_current(self) -> bool:
        """Whether it is under the name that it was written under."""
        return self.mark.path == self.mark.log and not self.mark.is_unlisted

    def open(self) -> int:
        """Raises `FileNotFoundError` if its path names another file by now."""
        if self.handle is None:
            self.handle = open_inode(self.mark.path, self.mark.inode)
        return self.handle

    def close(self) -> None:
        if self.handle is not None:
            os.close(self.handle)
        self.handle = None

    @contextmanager
    def opened(self) -> Iterator[LogContent]:
        """Its content. It is left open only if it was."""
        was_open = self.handle is not None
        try:
            yield LogContent(self.open())
        finally:
            if not was_open:
                self.close()

    def gap(self, known: str) -> Gap:
        mark = self.mark
        facts = {"file": mark.path, "offset": mark.offset, "unread_bytes": mark.unread}
        return Gap(f"{mark.path} at {mark.offset} ({self.key[:8]})", known, facts)


def open_inode(path: str, inode: int) -> int:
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
    return status.st_ino, status.st_size, status.st_mtime_ns


def quiet_s(status: os.stat_result) -> float:
    """For how long a file has not been written to."""
    return abs(time.time() - status.st_mtime)


def untouched_s(status: os.stat_result) -> float:
    """For how long a file has not been written to, renamed or deleted."""
    return abs(time.time() - status.st_ctime)
