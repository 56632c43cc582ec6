"""Reads the bytes that were written to a file, whether or not it has been compressed since."""

import io
import lzma
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import pyarrow as pa
import xxhash

from headrace_services.formats.records import InputError

_BLOCK_BYTES = 2**18
_SAMPLE_BYTES = 1024
_CODECS = {
    b"\x1f\x8b": "gzip",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
    **{b"BZh%d" % level: "bz2" for level in range(1, 10)},
}


def sample(handle: int, size: int) -> int:
    """Hash the first and the last KiB of a file's first `size` bytes, as they are on disk."""
    count = min(size, _SAMPLE_BYTES)
    return _hash_ends(os.pread(handle, count, 0), os.pread(handle, count, size - count))


def _hash_ends(first: bytes, last: bytes) -> int:
    return xxhash.xxh32_intdigest(first + last) if first else 0


class LogContent:
    """The content of an open file: decompressed, and without any leading zero bytes.

    A writer without `O_APPEND` leaves such a hole of zeros when its log is truncated.
    """

    def __init__(self, handle: int) -> None:
        self.handle = handle
        start = os.pread(handle, 8, 0)
        self.codec = next((name for magic, name in _CODECS.items() if start.startswith(magic)), "")
        self.hole = _hole(handle) if start.startswith(bytes(4)) else 0

    def blocks(self, start: int = 0, stop: int = 2**62) -> Iterator[bytes]:
        """Yield the content from `start` to `stop`. Raises `InputError` for a damaged archive."""
        if not self.codec:
            yield from _stored_blocks(self.handle, self.hole + start, self.hole + stop)
            return
        reached = 0
        for block in self._decompressed():
            if reached >= stop:
                return
            wanted = block[max(start - reached, 0) : stop - reached]
            reached += len(block)
            if wanted:
                yield wanted

    def _decompressed(self) -> Iterator[bytes]:
        stored = io.BufferedReader(_Blocks(_stored_blocks(self.handle, 0, 2**62)))
        try:
            with (
                lzma.LZMAFile(stored)
                if self.codec == "xz"
                else pa.CompressedInputStream(stored, self.codec)
            ) as stream:
                is_in_hole = True
                while block := stream.read(_BLOCK_BYTES):
                    if is_in_hole:
                        block = block.lstrip(b"\0")
                        is_in_hole = not block
                    yield block
        except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
            raise InputError(f"its {self.codec} data is cut short or damaged ({error})") from None

    def read(self, start: int, count: int) -> bytes:
        return b"".join(self.blocks(start, start + count))

    @cached_property
    def size(self) -> int:
        if self.codec:
            return sum(map(len, self.blocks()))
        return os.fstat(self.handle).st_size - self.hole

    def checksum(self, start: int, stop: int, so_far: int = 0) -> int:
        """Extend the CRC-32 of the bytes before `start` to those before `stop`."""
        for block in self.blocks(start, stop):
            so_far = zlib.crc32(block, so_far)
        return so_far

    def sample(self, size: int) -> int:
        """Return what the function `sample` returned for this content before it was compressed."""
        count = min(size, _SAMPLE_BYTES)
        return _hash_ends(self.read(0, count), self.read(size - count, count))

    def is_prefix_of(self, other: LogContent) -> bool:
        theirs = io.BufferedReader(_Blocks(other.blocks()))
        return all(block == theirs.read(len(block)) for block in self.blocks())

    def stream(self, prefix: bytes, stop: int) -> io.BufferedReader:
        """Return a file object that reads `prefix`, and then the content up to `stop`."""
        return io.BufferedReader(_Prefixed(self, prefix, stop))


def _stored_blocks(handle: int, start: int, stop: int) -> Iterator[bytes]:
    while start < stop and (block := os.pread(handle, min(_BLOCK_BYTES, stop - start), start)):
        start += len(block)
        yield block


def _hole(handle: int) -> int:
    """Return how many zero bytes the file begins with."""
    size = 0
    with suppress(OSError):
        size = os.lseek(handle, 0, os.SEEK_DATA)
    for block in _stored_blocks(handle, size, 2**62):
        rest = block.lstrip(b"\0")
        size += len(block) - len(rest)
        if rest:
            break
    return size


class _Blocks(io.RawIOBase):
    """A readable file object over an iterator of byte blocks."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._pending = memoryview(b"")
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not self._pending:
            self._pending = memoryview(next(filter(None, self._blocks), b""))
        count = min(len(buffer), len(self._pending))
        buffer[:count] = self._pending[:count]
        self._pending = self._pending[count:]
        self._position += count
        return count


class _Prefixed(_Blocks):
    """A seekable file object over a prefix and then a file's content."""

    def __init__(self, content: LogContent, prefix: bytes, stop: int) -> None:
        self._content = content
        self._prefix = prefix
        self._stop = stop
        super().__init__(self._from(0))

    def _from(self, position: int) -> Iterator[bytes]:
        yield self._prefix[position:]
        yield from self._content.blocks(max(position - len(self._prefix), 0), self._stop)

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        assert whence == os.SEEK_SET
        self._blocks = self._from(position)
        self._pending = memoryview(b"")
        self._position = position
        return position
