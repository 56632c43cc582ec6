"""The bytes of an input: a file, a pipe or a request body, plain or gzipped.

A `ByteSource` is read once, from front to back, as a pipe cannot be rewound. `open` reads the start of
the content into `head`, from which a reader tells the format and a CSV file's layout. `chunks` then
yields the content from some offset, cut wherever the reader says that a record ends. Offsets count
decompressed bytes, in the input's own encoding, though the head and the chunks are in UTF-8. All these
methods block, so callers run them on a thread.

To resume from a source offset, a plain file is sought, while a gzipped file or a pipe is read again
and its first bytes are skipped. A pipe must then give the same bytes as before. Its `digest` is stored
with the source offset, and no chunk is yielded until the pipe has been checked against that digest.
"""

import gzip
import io
import os
import select
import stat
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headrace_services.formats.records import Chunk, InputError, reason_of
from headrace_services.formats.text_encoding import Transcoder, is_utf_8

FIRST_CHUNK_BYTES = 2**20
CHUNK_BYTES = 5 * 2**20
"""A larger chunk takes more memory and saves no time."""
RECORD_BYTES_MAX = 64 * 2**20
WHOLE_BYTES_MAX = 2**30
_HEAD_PATIENCE_S = 0.2
"""How long a pipe may be silent before its head is taken to be complete."""
_POLL_S = 0.05
_GZIP_MAGIC = b"\x1f\x8b"

PipeDigest = tuple[int, int]
"""How many bytes a pipe has given, and their CRC-32."""


def format_suffix(path: str) -> str:
    """Return the suffix that names a file's format, such as ".csv" for "A.CSV.gz"."""
    return Path(path.lower().removesuffix(".gz")).suffix


class _Pipe(io.RawIOBase):
    """A pipe that another thread can abandon, and that must begin as it did when it was last read."""

    def __init__(self, handle: int, earlier: PipeDigest) -> None:
        self._handle = handle
        self._earlier = earlier
        self.is_abandoned = False
        self.digest = (0, 0)

    def readable(self) -> bool:
        return True

    def is_ready(self, within_s: float) -> bool:
        """Wait until a read would not block. Return False if the time runs out first."""
        readable, _, _ = select.select([self._handle], [], [], within_s)
        return bool(readable)

    def readinto(self, buffer: Any) -> int:
        while not self.is_ready(_POLL_S):
            if self.is_abandoned:
                raise InputError("it was not read to its end")
        size, crc = self.digest
        earlier_size = self._earlier[0]
        was_repeating = self.is_repeating
        view = memoryview(buffer)
        if was_repeating:  # Stop where the earlier digest ends, so that the two can be compared.
            view = view[: earlier_size - size]
        count = os.readv(self._handle, [view])
        self.digest = size + count, zlib.crc32(view[:count], crc)
        can_compare = was_repeating and (count == 0 or not self.is_repeating)
        if can_compare and self.digest != self._earlier:
            raise InputError(
                "it does not begin as it did before; give the same input, or use a new --data"
            )
        return count

    @property
    def is_repeating(self) -> bool:
        """Whether the pipe is still giving the bytes that it gave before, which are yet unchecked."""
        return self.digest[0] < self._earlier[0]


class ByteSource:
    """The content of a file or a pipe, decompressed if it is gzipped."""

    is_growing = False
    """Whether more may be appended later, so that the last bytes need not end a record."""
    _transcoder: Transcoder | None = None
    _original_head = b""
    """With a transcoder, the bytes that the head was converted from."""

    def __init__(self, path: str, earlier: PipeDigest = (0, 0)) -> None:
        """`path` may be "-", for standard input. `earlier` is a pipe's `digest` from its last read."""
        self.path = path
        self.suffix = format_suffix(path)
        with _as_input_error():
            if path == "-":
                self._handle = os.dup(sys.stdin.fileno())
            else:
                # It must not block, as opening a named pipe would wait for its writer.
                self._handle = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            status = os.fstat(self._handle)
        is_file = stat.S_ISREG(status.st_mode)
        self.size = status.st_size if is_file else None
        """The size of the file on disk, or None for a pipe."""
        self._pipe = None if is_file else _Pipe(self._handle, earlier)
        self._bytes: io.BufferedIOBase = io.BufferedReader(
            self._pipe or io.FileIO(self._handle, closefd=False)
        )
        self.gzipped = False
        self._lines_end_in_cr = False
        self.head = b""
        """The start of the content, enough to tell its format."""

    def open(self) -> None:
        """Detect gzip, and read the head."""
        assert isinstance(self._bytes, io.BufferedReader)
        with _as_input_error():
            self.gzipped = self._bytes.peek(2).startswith(_GZIP_MAGIC)
        if self.gzipped:
            self._bytes = gzip.GzipFile(fileobj=self._bytes)
        self.extend_head()

    def decode_as(self, encoding: str) -> None:
        """Convert the head, and all that follows it, from a declared encoding to UTF-8."""
        if is_utf_8(encoding):
            return
        self._transcoder = Transcoder(encoding, self.head)
        self._original_head = self.head
        self.head = self._transcoder.convert(self.head)
        self._notice_carriage_returns()

    def extend_head(self, size: int = 0) -> bool:
        """Add up to `size` bytes to the head, or a first chunk's worth. Return False at the end."""
        more = bytearray()
        count = self._read(more, size or FIRST_CHUNK_BYTES, _HEAD_PATIENCE_S)
        if self._transcoder:
            self._original_head += more
        self._convert(more, 0)
        self.head += more
        self._notice_carriage_returns()
        return count > 0

    def _notice_carriage_returns(self) -> None:
        """Give text whose lines end in a bare carriage return with line feeds instead."""
        if b"\n" not in self.head and b"\r" in self.head.rstrip() and b"\0" not in self.head:
            self._lines_end_in_cr = True
            self.head = self.head.replace(b"\r", b"\n")

    @property
    def share_read(self) -> float | None:
        """The fraction of the file that has been read, or None for a pipe or an empty file."""
        return os.lseek(self._handle, 0, os.SEEK_CUR) / self.size if self.size else None

    @property
    def digest(self) -> PipeDigest:
        """The digest of what a pipe has given so far. That of a file is always (0, 0)."""
        return self._pipe.digest if self._pipe else (0, 0)

    def abandon(self) -> None:
        """Make a thread that is waiting for the pipe raise `InputError`."""
        if self._pipe:
            self._pipe.is_abandoned = True

    def close(self) -> None:
        os.close(self._handle)

    def _fill(self, data: bytearray) -> bool:
        """Append up to a chunk's worth of content to `data`. Return False at the end."""
        before = len(data)
        count = self._read(data, CHUNK_BYTES)
        self._convert(data, before, is_last=not count)
        return count > 0

    def _convert(self, data: bytearray, start: int, is_last: bool = False) -> None:
        """Turn the bytes from `start` on, which have just been read, into UTF-8 with line feeds."""
        if self._transcoder:
            data[start:] = self._transcoder.convert(bytes(data[start:]), is_last)
        if self._lines_end_in_cr:
            data[start:] = data[start:].replace(b"\r", b"\n")

    def _read(self, data: bytearray, size: int, patience_s: float = 0.0) -> int:
        """Append up to `size` bytes to `data`. Return how many, which is 0 at the end.

        From a plain pipe this takes only what has arrived, so that a quiet pipe holds no record up.
        """
        before = len(data)
        with _as_input_error():
            if self._pipe and not self.gzipped:
                while part := self._bytes.read1(min(before + size - len(data), 2**20)):
                    data += part
                    patience_s *= 0.8  # A steady trickle must not be waited for without end.
                    if not self._pipe.is_ready(patience_s):
                        break
            elif self._is_large_file:
                data.resize(before + size)
                with memoryview(data) as view:
                    count = self._bytes.readinto(view[before:])
                data.resize(before + count)
            else:
                # Small parts stay in the processor's cache on their way.
                while part := self._bytes.read(min(before + size - len(data), 2**18)):
                    data += part
        return len(data) - before

    @property
    def _is_large_file(self) -> bool:
        """Whether it is worth making room for a whole chunk before reading it."""
        return (self.size or 0) > CHUNK_BYTES and not (self.gzipped or self.is_growing)

    def parts(self) -> Iterator[bytearray]:
        """Yield all of the content, for a format that cannot be used until it has ended."""
        part = bytearray(self.head)
        size = 0
        has_more = True
        while has_more:
            has_more = self._fill(part)
            size += len(part)
            if size > WHOLE_BYTES_MAX:
                raise InputError(
                    f"it must be read whole, and is over {WHOLE_BYTES_MAX >> 30} GiB; "
                    "use JSON Lines or plain Parquet"
                )
            yield part
            part = bytearray()

    def chunks(
        self, offset: int, whole_size: Callable[[bytearray], int], start: int = 0
    ) -> Iterator[Chunk]:
        """Yield the content from `offset` on, in chunks of whole records.

        `whole_size` is given bytes that begin with a record, and says how many are whole records.
        If `offset` is 0, the first record is at `start` in the head.
        """
        pending = self._resume(offset) if offset else bytearray(self.head[start:])
        offset = offset or start
        while True:
            if not (self._pipe and self._pipe.is_repeating):
                size = whole_size(pending)
                if size:
                    _check_record_size(pending.find(b"\n"), offset)
                    # Only the short remainder is copied. The chunk keeps the large buffer.
                    content = pending
                    pending = content[size:]
                    del content[size:]
                    offset = (
                        self._transcoder.offset_of(pending) if self._transcoder else offset + size
                    )
                    yield Chunk(content, offset)
                    del content
                _check_record_size(len(pending), offset)
            if not self._fill(pending):
                break
        # In a growing file, whole lines that are left over cannot be judged until more is written.
        if pending and not (self.is_growing and pending.endswith(b"\n")):
            end = self._transcoder.offset_of(b"") if self._transcoder else offset + len(pending)
            yield Chunk(pending, end)

    def _resume(self, offset: int) -> bytearray:
        """Pass over the content before `offset`, and return the part of the head that follows it."""
        head = self._original_head if self._transcoder else self.head
        reached = len(head)
        if reached < offset and self.size and not self.gzipped:
            reached = self._bytes.seek(offset)
        while reached < offset:
            skipped = self._read(bytearray(), min(offset - reached, CHUNK_BYTES))
            if not skipped:
                break
            reached += skipped
        rest = bytearray(head[offset:])
        if self._transcoder:
            self._transcoder.restart(offset)
            self._convert(rest, 0)
        return rest


class OpenedSource(ByteSource):
    """A byte source over a stream that the caller has opened and decompressed, and will close."""

    def __init__(
        self, stream: io.BufferedReader, suffix: str, size: int, path: str, is_growing: bool
    ) -> None:
        """`path` names a file with the same bytes, or is "-".

        If the input `is_growing`, a last CSV record whose quote is still open is held back.
        """
        self.path = path
        self.suffix = suffix
        self.size = size
        self.head = b""
        self.gzipped = False
        self._bytes = stream
        self.is_growing = is_growing
        self._pipe = None
        self._lines_end_in_cr = False

    def open(self) -> None:
        self.extend_head()


class MemorySource(OpenedSource):
    """A byte source over bytes in memory, such as the body of a request."""

    def __init__(self, data: bytes, suffix: str) -> None:
        stream: io.BufferedReader = io.BufferedReader(io.BytesIO(data))
        super().__init__(stream, suffix, len(data), path="-", is_growing=False)

    def decode_as(self, encoding: str) -> None:
        """Do nothing. A body is converted when it is received, as it may name its own charset."""


def _check_record_size(size: int, offset: int) -> None:
    if size > RECORD_BYTES_MAX:
        raise InputError(f"the record at byte {offset:,} is over {RECORD_BYTES_MAX >> 20} MiB")


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"its gzip data is cut short or damaged ({error})") from None
    except OSError as error:
        raise InputError(reason_of(error)) from None
