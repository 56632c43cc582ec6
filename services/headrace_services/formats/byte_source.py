"""The bytes of an input: a file or a pipe, plain or gzipped."""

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

from headrace_services.formats.records import Chunk, InputError

FIRST_CHUNK_BYTES = 2**20
CHUNK_BYTES = 8 * 2**20
RECORD_BYTES_MAX = 64 * 2**20
WHOLE_BYTES_MAX = 2**30
_SETTLE_S = 0.2


class _Pipe(io.RawIOBase):
    """A pipe whose reader can be told to give up, and that must begin as it did the last time."""

    def __init__(self, handle: int, earlier: tuple[int, int]) -> None:
        self.handle, self.abandoned, self._earlier = handle, False, earlier
        self.digest = (0, 0)

    def readable(self) -> bool:
        return True

    def ready(self, within_s: float) -> bool:
        return bool(select.select([self.handle], [], [], within_s)[0])

    def readinto(self, buffer: Any) -> int:
        while not self.ready(0.05):
            if self.abandoned:
                raise InputError("it was not read to its end")
        size, crc = self.digest
        view = (
            memoryview(buffer)[: self._earlier[0] - size]
            if size < self._earlier[0]
            else memoryview(buffer)
        )
        count = os.readv(self.handle, [view])
        self.digest = size + count, zlib.crc32(view[:count], crc)
        if (
            size < self._earlier[0]
            and self.digest != self._earlier
            and (not count or size + count == self._earlier[0])
        ):
            raise InputError(
                "it does not begin as it did before; give the same input, or use a new --data"
            )
        return count

    @property
    def is_repeating(self) -> bool:
        return self.digest[0] < self._earlier[0]


class ByteSource:
    _is_growing = False

    def __init__(self, path: str, earlier: tuple[int, int] = (0, 0)) -> None:
        """`earlier` is the `digest` that a pipe had when it was last read."""
        self.path = path
        self.suffix = Path(path.lower().removesuffix(".gz")).suffix
        with explained():
            # Not blocking, as opening a named pipe would wait for its writer.
            self._handle = (
                os.dup(sys.stdin.fileno())
                if path == "-"
                else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            )
            about = os.fstat(self._handle)
        self.size = about.st_size if stat.S_ISREG(about.st_mode) else None
        self._pipe = None if self.size is not None else _Pipe(self._handle, earlier)
        self._bytes: io.BufferedIOBase = io.BufferedReader(
            self._pipe or io.FileIO(self._handle, closefd=False)
        )
        self.gzipped = self._ends_in_cr = False
        self.head = b""
        """The start of the content, enough to tell its format."""

    def open(self) -> None:
        """Read the head. On a pipe, this blocks."""
        assert isinstance(self._bytes, io.BufferedReader)
        with explained():
            self.gzipped = self._bytes.peek(2).startswith(b"\x1f\x8b")
        if self.gzipped:
            self._bytes = gzip.GzipFile(fileobj=self._bytes)
        self.extend_head()

    def extend_head(self, size: int = 0) -> bool:
        self._fill(more := bytearray(), size or FIRST_CHUNK_BYTES, _SETTLE_S)
        self.head += more
        if b"\n" not in self.head and b"\r" in self.head.rstrip() and b"\0" not in self.head:
            self._ends_in_cr, self.head = True, self.head.replace(b"\r", b"\n")
        return bool(more)

    @property
    def share_read(self) -> float | None:
        return os.lseek(self._handle, 0, os.SEEK_CUR) / self.size if self.size else None

    @property
    def digest(self) -> tuple[int, int]:
        return self._pipe.digest if self._pipe else (0, 0)

    def abandon(self) -> None:
        if self._pipe:
            self._pipe.abandoned = True

    def close(self) -> None:
        os.close(self._handle)

    def _fill(self, data: bytearray, size: int, patience_s: float = 0.0) -> int:
        """Add up to `size` bytes. From a pipe, only what has come: a quiet one holds nothing up."""
        before = len(data)
        with explained():
            if self._pipe and not self.gzipped:
                while part := self._bytes.read1(min(before + size - len(data), 2**20)):
                    data += part
                    if not self._pipe.ready(patience_s := patience_s * 0.8):
                        break
            else:
                # In small parts, which stay in the processor's cache on their way.
                while part := self._bytes.read(min(before + size - len(data), 2**18)):
                    data += part
        if self._ends_in_cr:
            data[before:] = data[before:].replace(b"\r", b"\n")
        return len(data) - before

    def whole(self) -> bytearray:
        data = bytearray(self.head)
        while self._fill(data, CHUNK_BYTES):
            if len(data) > WHOLE_BYTES_MAX:
                raise InputError(
                    f"it must be read whole, and is over {WHOLE_BYTES_MAX >> 30} GiB; use JSON Lines or plain Parquet"
                )
        return data

    def chunks(self, offset: int, cut: Callable[[bytearray], int]) -> Iterator[Chunk]:
        """The content from `offset`. `cut` says how much of some bytes is whole records."""
        pending, reached = bytearray(self.head[offset:]), len(self.head)
        if reached < offset and self.size and not self.gzipped:
            reached = self._bytes.seek(offset)
        while reached < offset and (
            skipped := self._fill(bytearray(), min(offset - reached, CHUNK_BYTES))
        ):
            reached += skipped
        while True:
            if not (self._pipe and self._pipe.is_repeating) and (size := cut(pending)):
                self._validate(pending.find(b"\n"), offset)
                offset += size
                whole, pending = pending, pending[size:]
                del whole[size:]
                yield Chunk(whole, offset)
                del whole
            if not (self._pipe and self._pipe.is_repeating):
                self._validate(len(pending), offset)
            if not self._fill(pending, CHUNK_BYTES):
                break
        # In a growing file, whole lines that are left over are a record with its quote still open.
        if pending and not (self._is_growing and pending.endswith(b"\n")):
            yield Chunk(pending, offset + len(pending))

    @staticmethod
    def _validate(size: int, offset: int) -> None:
        if size > RECORD_BYTES_MAX:
            raise InputError(f"the record at byte {offset:,} is over {RECORD_BYTES_MAX >> 20} MiB")


class Opened(ByteSource):
    """An input that the caller has opened and decompressed."""

    def __init__(
        self, stream: io.BufferedReader, suffix: str, size: int, path: str, is_growing: bool
    ) -> None:
        """`path` has the same bytes, or is "-". Of one that `is_growing`, only whole records are given."""
        self.path = path
        self.suffix = suffix
        self.size = size
        self.head = b""
        self.gzipped = False
        self._bytes = stream
        self._is_growing = is_growing
        self._pipe = None
        self._ends_in_cr = False

    def open(self) -> None:
        self.extend_head()


class Body(Opened):
    """An input that is all there, as the body of a request is."""

    def __init__(self, data: bytes, suffix: str) -> None:
        super().__init__(io.BufferedReader(io.BytesIO(data)), suffix, len(data), "-", False)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"its gzip data is cut short or damaged ({error})") from None
    except OSError as error:
        raise InputError(error.strerror or str(error)) from None
