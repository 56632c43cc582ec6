"""How much larger an operator may make a batch.

An operator charges its `GrowthQuota` for the bytes that it adds, before it builds them where it can.
A charge that does not fit raises, and `streaming/batch_parts.py` then gives the operator fewer rows.
"""

import math
from typing import NamedTuple, Self

from headrace_broker.faults import FailedError, failed

GROWTH_SHARE = 1 / 32
GROWTH_BYTES_MAX = 128 * 2**20
ROW_SHARE = 1 / 8
ROW_BYTES_MAX = 2**30
WHOLE_SHARE = 1 / 4


class SizeLimits(NamedTuple):
    """The limits that follow from the memory budget."""

    growth_bytes: int
    """What an operator may add to a batch of several rows."""
    row_bytes: int
    """One row, with all that an operator makes of it."""
    whole_bytes: int
    """What an operator may add to rows that cannot be taken in parts."""

    @classmethod
    def within(cls, memory_bytes: int) -> Self:
        return cls(
            min(int(memory_bytes * GROWTH_SHARE), GROWTH_BYTES_MAX),
            min(int(memory_bytes * ROW_SHARE), ROW_BYTES_MAX),
            int(memory_bytes * WHOLE_SHARE),
        )

    def failure(self, stage: str) -> FailedError:
        """Return the error for rows that cannot be taken in parts, and that grow too large."""
        return failed(
            "error",
            f"{stage} adds over {self.whole_bytes >> 20:,} MiB to rows that cannot be taken in"
            " parts, the limit that --memory sets",
            "add the large values in a later stage, outside any group, or raise --memory",
        )


class QuotaError(Exception):
    """An operator's output would not fit in its quota."""

    def __init__(self, needed_bytes: float) -> None:
        super().__init__(needed_bytes)
        self.needed_bytes = needed_bytes
        """An estimate of what the operator would add to the whole of its input."""


class GrowthQuota:
    """Counts the bytes that one operator adds to one batch."""

    __slots__ = ("bytes_max", "used_bytes")

    def __init__(self, bytes_max: float = math.inf) -> None:
        self.bytes_max = max(bytes_max, 0)
        self.used_bytes = 0

    @property
    def left_bytes(self) -> float:
        return self.bytes_max - self.used_bytes

    def check(self, size_bytes: int) -> None:
        """Raise `QuotaError` unless so many more bytes would fit."""
        if size_bytes > self.left_bytes:
            raise QuotaError(self.used_bytes + size_bytes)

    def charge(self, size_bytes: int) -> None:
        """Count so many more bytes, or raise `QuotaError`."""
        self.check(size_bytes)
        self.used_bytes += max(size_bytes, 0)
