"""Log files: the append-only files in which the embedded store keeps the tail of every stream.

All streams share one file at a time, so a commit costs one synchronous write however many streams
it appends to. That write is a *frame*:

    header    the magic number, the commit's number, and where the index begins and ends
    batches   each as it was given, so each ends in its own checksum
    index     JSON: the `Pointer` of each batch
    padding   zeros, up to a whole number of blocks

Readers follow the database's pointers straight to a batch. The header shows whether a file is ahead
of the database, and the index lets a person salvage a file whose database is lost.

A frame never shares a block with an earlier one, and a file is written only by the process that
created it. So a torn write cannot harm acknowledged bytes, and there is no torn end to repair.

Writes and large reads bypass the page cache where the system allows it, because filling the cache
costs several times the CPU of the I/O itself. Everything here blocks, and fails with `OSError`.
"""

import errno
import fcntl
import mmap
import os
import re
import shutil
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from headrace_engine.storage import BatchRecord
from headrace_engine.storage.directory import SET_ASIDE, open_private, sync_directory

FILE_BYTES = 2**26
"""A file that has reached this size gets no more frames."""
NO_COMMIT = 0
"""The commit number of a frame whose batches are copies of some that were committed earlier."""

_NAME = re.compile(r"\d{12}-[0-9a-f]{12}\.batches")
_MAGIC = b"Headrace"
_HEADER = struct.Struct("<8sQQQ")
_BLOCK_BYTES = 4096
"""A direct write must be aligned to this, both in memory and in the file."""
_IN_PLACE_BYTES = 2**17
"""A batch this large is written from where it lies in memory. A smaller one is copied first."""
_STAGING_BYTES = 2**20
_ZEROS_BYTES = 2**18
_BUFFERS_PER_WRITE = 1024
_GAP_BYTES = 2**15
"""Small batches that are at most this far apart are fetched with one read."""
_READ_BYTES = 2**20
"""The most that such a read fetches. A larger batch bypasses the page cache."""
_O_DIRECT = getattr(os, "O_DIRECT", 0)


class Pointer(NamedTuple):
    """Where a batch is stored: a row of the table `batch_pointers`."""

    stream: str
    partition: int
    start: int
    stop: int
    file: str
    position: int
    length: int

    @property
    def end(self) -> int:
        return self.position + self.length

    def batch(self, data: bytes | memoryview) -> BatchRecord:
        return BatchRecord(self.stream, self.partition, self.start, self.stop, data)


def new_name(commit: int) -> str:
    """Return a name that sorts by age, and that no other copy of the store will choose."""
    return f"{commit:012}-{os.urandom(6).hex()}.batches"


def names_in(folder: Path) -> set[str]:
    """Return the names of the log files in a folder, which need not exist."""
    with suppress(FileNotFoundError):
        return {path.name for path in folder.iterdir() if _NAME.fullmatch(path.name)}
    return set()


class _Stretch(NamedTuple):
    """Whole blocks of a frame: parts to copy into aligned memory, then bytes that are aligned."""

    copied: list[bytes | memoryview]
    in_place: memoryview


class Frame:
    """The layout of some batches at a position in a file. Making one copies and writes nothing."""

    def __init__(self, file: str, start: int, commit: int, batches: Sequence[BatchRecord]) -> None:
        self.start = start
        self.end = start + _HEADER.size
        self.pointers: list[Pointer] = []
        self.stretches: list[_Stretch] = []
        self._copied: list[bytes | memoryview] = []
        first_parts = self._copied
        for stream, partition, first, stop, data in batches:
            length = len(data)
            if length < _IN_PLACE_BYTES:
                self._add(data)
            else:
                self._add_in_place(memoryview(data))
            position = self.end - length
            self.pointers.append(Pointer(stream, partition, first, stop, file, position, length))
        index_start = self.end
        self._add(msgspec.json.encode(self.pointers))
        first_parts.insert(0, _HEADER.pack(_MAGIC, commit, index_start, self.end))
        self._add(bytes(-self.end % _BLOCK_BYTES))
        self.stretches.append(_Stretch(self._copied, memoryview(b"")))

    def _add(self, part: bytes | memoryview) -> None:
        self._copied.append(part)
        self.end += len(part)

    def _add_in_place(self, data: memoryview) -> None:
        """Place a batch so that its blocks in memory are blocks of the file. Only its ends are copied."""
        from pyarrow import py_buffer  # Not needed by plain control flow.

        self._add(bytes((py_buffer(data).address - self.end) % _BLOCK_BYTES))
        head_bytes = -self.end % _BLOCK_BYTES
        rest_start = len(data) - (len(data) - head_bytes) % _BLOCK_BYTES
        self._add(data[:head_bytes])
        self.stretches.append(_Stretch(self._copied, data[head_bytes:rest_start]))
        self.end += rest_start - head_bytes
        self._copied = []
        self._add(data[rest_start:])


class Appender:
    """Creates one log file, and appends frames to it."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self.size = 0
        """Where the next frame begins."""
        self._allocated = 0
        self._staging = _aligned_zeros(_STAGING_BYTES)
        self._zeros = _aligned_zeros(_ZEROS_BYTES)
        folder.mkdir(mode=0o700, exist_ok=True)
        flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY | os.O_DSYNC
        self._handle = open_private(str(folder / name), flags)
        try:
            sync_directory(folder)
            sync_directory(folder.parent)
        except OSError:
            self.close()
            raise
        self._is_direct = False
        with suppress(OSError):  # Not every file system has direct I/O.
            self._set_direct(True)

    def _set_direct(self, is_direct: bool) -> None:
        fcntl.fcntl(self._handle, fcntl.F_SETFL, os.O_DSYNC | (_O_DIRECT if is_direct else 0))
        self._is_direct = is_direct

    def next_frame(self, commit: int, batches: Sequence[BatchRecord]) -> Frame:
        return Frame(self.name, self.size, commit, batches)

    def append(self, frame: Frame, expects_more: bool) -> None:
        """Write the result of `next_frame`, and return once it would survive a power cut."""
        assert frame.start == self.size
        buffers = self._aligned_buffers(frame)
        is_small = frame.end - frame.start < _IN_PLACE_BYTES
        if expects_more and is_small and frame.end > self._allocated:
            # The next small frames overwrite these zeros, which needs no sync of the file's size.
            buffers.append(self._zeros)
            self._allocated = frame.end + len(self._zeros)
        self._write(buffers, frame.start)
        if hasattr(fcntl, "F_FULLFSYNC"):  # Only this reaches the platter on macOS.
            fcntl.fcntl(self._handle, fcntl.F_FULLFSYNC)
        self.size = frame.end

    def cut_back(self, size: int) -> None:
        """Remove what a commit that has been rolled back may have written after this position."""
        os.ftruncate(self._handle, size)
        os.fsync(self._handle)
        self.size = size
        self._allocated = size

    def _aligned_buffers(self, frame: Frame) -> list[memoryview]:
        in_place_bytes = sum(len(stretch.in_place) for stretch in frame.stretches)
        copied_bytes = frame.end - frame.start - in_place_bytes
        staging = self._staging if copied_bytes <= _STAGING_BYTES else _aligned_zeros(copied_bytes)
        buffers: list[memoryview] = []
        used = 0
        for copied, in_place in frame.stretches:
            first = used
            for part in copied:
                staging[used : used + len(part)] = part
                used += len(part)
            buffers += staging[first:used], in_place
        return [buffer for buffer in buffers if buffer]

    def _write(self, buffers: list[memoryview], position: int) -> None:
        while buffers:
            try:
                written = os.pwritev(self._handle, buffers[:_BUFFERS_PER_WRITE], position)
            except OSError as error:
                if error.errno != errno.EINVAL or not self._is_direct:
                    raise
                self._set_direct(False)  # The device needs a coarser alignment.
                continue
            position += written
            while buffers and written >= len(buffers[0]):
                written -= len(buffers.pop(0))
            if written:
                buffers[0] = buffers[0][written:]

    def close(self) -> None:
        os.close(self._handle)


def _aligned_zeros(size: int) -> memoryview:
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


@contextmanager
def _reading(path: Path) -> Iterator[int]:
    handle = os.open(path, os.O_RDONLY)
    try:
        if hasattr(os, "posix_fadvise"):
            # Reading ahead would cache blocks that a direct write is about to replace.
            os.posix_fadvise(handle, 0, 0, os.POSIX_FADV_RANDOM)
        yield handle
    finally:
        os.close(handle)


def read(folder: Path, pointers: Sequence[Pointer]) -> list[BatchRecord]:
    """Return the batches, in order. One that its file lacks, in whole or in part, has no data."""
    batches = []
    for neighbours in _neighbours(pointers):
        first = neighbours[0]
        length = neighbours[-1].end - first.position
        content: bytes | memoryview = b""
        with suppress(FileNotFoundError), _reading(folder / first.file) as handle:
            read_range = os.pread if length <= _READ_BYTES else _read_directly
            content = read_range(handle, length, first.position)
        for pointer in neighbours:
            data = content[pointer.position - first.position : pointer.end - first.position]
            batches.append(pointer.batch(data if len(data) == pointer.length else b""))
    return batches


def _read_directly(handle: int, length: int, position: int) -> bytes | memoryview:
    """Read as `os.pread` does, but past the page cache, and into memory that Arrow's pool reuses."""
    from pyarrow import allocate_buffer  # Not needed by plain control flow.

    skipped = position % _BLOCK_BYTES
    size = _whole_blocks(skipped + length)
    room = allocate_buffer(size + _BLOCK_BYTES)
    blocks = memoryview(room).cast("B")[-room.address % _BLOCK_BYTES :][:size]
    try:
        fcntl.fcntl(handle, fcntl.F_SETFL, _O_DIRECT)
        count = os.preadv(handle, [blocks], position - skipped)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        fcntl.fcntl(handle, fcntl.F_SETFL, 0)
        return os.pread(handle, length, position)
    return blocks[skipped : min(count, skipped + length)]


def _whole_blocks(size: int) -> int:
    return size + -size % _BLOCK_BYTES


def _neighbours(pointers: Sequence[Pointer]) -> list[list[Pointer]]:
    """Group consecutive pointers that one read can serve."""
    groups: list[list[Pointer]] = []
    for pointer in pointers:
        if (
            groups
            and pointer.file == groups[-1][0].file
            and 0 <= pointer.position - groups[-1][-1].end <= _GAP_BYTES
            and pointer.end - groups[-1][0].position <= _READ_BYTES
        ):
            groups[-1].append(pointer)
        else:
            groups.append([pointer])
    return groups


def last_commit(path: Path, position: int) -> int:
    """Return the highest commit number among a file's frames from `position` on, or `NO_COMMIT`."""
    highest = NO_COMMIT
    with suppress(FileNotFoundError), _reading(path) as handle:
        while len(header := os.pread(handle, _HEADER.size, position)) == _HEADER.size:
            magic, commit, index_start, index_end = _HEADER.unpack(header)
            if magic != _MAGIC or not position < index_start < index_end < 2**62:
                break
            highest = max(highest, commit)
            position = _whole_blocks(index_end)
    return highest


def set_aside_end(path: Path, size: int) -> None:
    """Keep a copy of a file under another name, and then cut the file down to `size`."""
    with path.open("r+b") as file:
        with open(path.with_suffix(SET_ASIDE), "wb", opener=open_private) as copy:
            shutil.copyfileobj(file, copy)
            copy.flush()
            os.fsync(copy.fileno())
        sync_directory(path.parent)
        file.truncate(size)
        os.fsync(file.fileno())


def delete(folder: Path, name: str) -> None:
    """Delete a file, if it exists, so that no power cut brings it back."""
    with suppress(FileNotFoundError):
        (folder / name).unlink(missing_ok=True)
        sync_directory(folder)
