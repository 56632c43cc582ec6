"""Exponential backoff: the one place that computes how long to wait before trying again.

A `Backoff` is an immutable policy. It neither sleeps nor counts, so the caller keeps the state in
whichever form suits it: a count of retries (`delay_s`), the previous delay (`next_s`), or an
iterator (`delays`).
"""

import random
from collections.abc import Iterator

from msgspec import Struct


class Backoff(Struct, frozen=True):
    """Delays that start at `first_s` and grow by `factor` each time, up to `max_s`."""

    first_s: float
    max_s: float
    factor: float = 2.0
    jitter: tuple[float, float] | None = None
    """The range of a random multiplier, such as (0.75, 1.25). It is applied after the cap."""

    def delay_s(self, retries: int) -> float:
        """Return the delay, with jitter, after this many earlier retries: `first_s` for 0."""
        try:
            delay_s = self.first_s * float(self.factor) ** retries
        except OverflowError:
            delay_s = self.max_s if self.first_s else 0.0
        return jittered(min(delay_s, self.max_s), self.jitter)

    def next_s(self, previous_s: float) -> float:
        """Return the delay that follows `previous_s`, or `first_s` after 0.

        The result has no jitter, because it is meant to be passed in again.
        """
        return min(max(previous_s * self.factor, self.first_s), self.max_s)

    def delays(self) -> Iterator[float]:
        """Yield each delay in turn, with jitter, without end."""
        delay_s = 0.0
        while True:
            delay_s = self.next_s(delay_s)
            yield jittered(delay_s, self.jitter)


def jittered(delay_s: float, jitter: tuple[float, float] | None) -> float:
    """Multiply a delay by a random number in the range `jitter`, so that retries spread out."""
    if jitter is None:
        return delay_s
    return delay_s * random.uniform(*jitter)
