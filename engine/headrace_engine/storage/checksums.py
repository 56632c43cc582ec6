"""Checksums of batches and segment files. They detect accidental damage, not tampering."""

from typing import IO

import xxhash

from headrace_engine.storage import BatchRecord

TRAILER_BYTES = 8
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


def trailer_of(batch: bytes | memoryview) -> bytes:
    """Return the checksum that must follow these bytes in a `BatchRecord`."""
    return xxhash.xxh3_64_digest(batch)


def with_trailer(batch: bytes) -> bytes:
    """Append a checksum to an Arrow IPC stream. Arrow's reader stops before it."""
    return batch + trailer_of(batch)


def has_trailer(data: bytes | memoryview) -> bool:
    """Return False for a batch of format 1, which is a bare Arrow IPC stream."""
    return data[-TRAILER_BYTES:] != _END_OF_ARROW_STREAM


def require_data(batches: list[BatchRecord]) -> list[BatchRecord]:
    """Return the batches. Raise `DamagedError` if the store could not find the bytes of one."""
    for batch in batches:
        if not batch.data:
            raise DamagedError(
                name_of_batch(batch), "is in a log file that is missing or cut short"
            )
    return batches


def check_batch(batch: BatchRecord) -> None:
    """Raise `DamagedError` if a batch does not match the checksum in its trailer."""
    require_data([batch])
    data = memoryview(batch.data)
    if has_trailer(data) and data[-TRAILER_BYTES:] != trailer_of(data[:-TRAILER_BYTES]):
        raise DamagedError(name_of_batch(batch), "does not match its checksum")


def name_of_batch(batch: BatchRecord) -> str:
    """Return the name by which errors and reports of damage identify a batch."""
    return f"the batch of {batch.stream!r} at offset {batch.start}"
