"""Checksums of batches and segment files. They detect accidental damage, not tampering."""

from typing import IO

import xxhash

from headrace_engine.storage import BatchRecord

_TRAILER_BYTES = 8
_END_OF_ARROW_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"
_CHUNK_BYTES = 2**22


class DamagedError(OSError):
    """Stored events differ from what was written. `part` names the segment file or the batch."""

    def __init__(self, part: str, why: str) -> None:
        super().__init__(f"{part} {why}; run `headrace verify`")
        self.part = part
        self.why = why


def of_bytes(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def of_file(file: IO[bytes]) -> str:
    digest = xxhash.xxh3_128()
    while chunk := file.read(_CHUNK_BYTES):
        digest.update(chunk)
    return digest.hexdigest()


def with_trailer(batch: bytes) -> bytes:
    """Append a checksum to an Arrow IPC stream. Arrow's reader stops before it."""
    return batch + xxhash.xxh3_64_digest(batch)


def check_batch(batch: BatchRecord) -> None:
    """Raise `DamagedError` if a batch does not match the checksum in its trailer."""
    trailer = batch.data[-_TRAILER_BYTES:]
    if trailer == _END_OF_ARROW_STREAM:
        return  # Format 1 wrote no trailer.
    if trailer != xxhash.xxh3_64_digest(memoryview(batch.data)[:-_TRAILER_BYTES]):
        raise DamagedError(name_of_batch(batch), "does not match its checksum")


def name_of_batch(batch: BatchRecord) -> str:
    """Return the name by which errors and reports of damage identify a batch."""
    return f"the batch of {batch.stream!r} at offset {batch.start}"
