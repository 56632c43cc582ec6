"""Watermarks: how far event time has come for a stage, what has closed, and what has expired.

Each stage that waits for event time has a watermark, which is the greatest event time that it has
seen. A time that is far ahead of its row's arrival does not move the watermark. On a live stream
that has been idle for a while, the watermark runs on with the wall clock. The cutoff is the
watermark minus a delay (the attribute `lateness`, which is Flink's bound on out-of-orderness).
Whatever ends at or before the cutoff is closed and emitted.

A result that has closed keeps its state for the allowed lateness, which is counted in wall time.
Until then a late row revises the result. After that the state expires, and a late row becomes a
dead letter. The end of the input closes everything, but starts no expiry, because a later run may
go on from the same state.

How far things have closed and expired is a position. Its unit is up to the stage: a window number
for tumbling and sliding windows, and microseconds for sessions and joins.
"""

from collections.abc import Collection
from typing import NamedTuple

import msgspec
import pyarrow.compute as pc
from msgspec import field
from msgspec.structs import replace

from headrace_dscl.durations import format_duration
from headrace_dscl.values import format_time
from headrace_engine.rows import tables
from headrace_engine.rows.columns import EARLIEST_US, LATEST_US
from headrace_engine.rows.sharing import shared, shared_if_long
from headrace_engine.rows.tables import ARRIVED, HIDDEN, Column
from headrace_engine.stages import Batch, Moment, State
from headrace_engine.storage.keys import StateKey
from headrace_engine.system_clock import AHEAD_MAX_US
from headrace_services.stages.keys import times_us
from headrace_services.stages.timing import WatermarkPolicy

NEVER = -(2**62)
"""A time or position before all others, which stands for "none yet"."""
_LIVE_DELAY_S = 5.0
_WATERMARK = HIDDEN + "clock"
_EXPIRY_STEPS = 16
"""Expiry times are rounded up to this fraction of the allowed lateness, so that few are stored."""


class Expiry(NamedTuple):
    """After the wall-clock time `at_us`, everything up to `position` has expired."""

    at_us: int
    position: int


class WatermarkState(msgspec.Struct):
    """A stage's progress in event time, which is stored with each batch."""

    watermark_us: int = field(default=NEVER, name="clock")
    """The greatest credible event time, plus the time that the stream has been idle since."""
    quiet_us: int = 0
    """How long the pipeline has waited since the last row."""
    closed: int = field(default=NEVER, name="edge")
    """The position up to which results have been emitted."""
    expired: int = field(default=NEVER, name="horizon")
    """The position up to which results can no longer be revised."""
    newest: int = NEVER
    """The position that must be closed for all rows so far to have been emitted."""
    expiries: list[Expiry] = []
    """The future moves of `expired`, in order."""
    flushed_hash: int = field(default=0, name="part")
    """If one position has too many results for a step: the hash below which they have been emitted.
    That position is the first that has not closed."""
    row_count: int = field(default=0, name="rows")
    """How many rows have come, which gives each row a sequence number."""
    input_watermarks_us: list[int] = field(default_factory=lambda: [NEVER, NEVER], name="clocks")
    """For a join: the greatest credible event time of each of its two inputs."""
    now_us: int = NEVER
    """The greatest reading of the system clock since it was last found to have been set back."""
    reopened: int = NEVER
    """The furthest that `closed` has been before it was moved back."""
    backlog: int = 0
    """For sliding windows: how many stored parts of late rows have yet to revise their windows."""


def load_progress(state: State) -> WatermarkState:
    stored = state.get([StateKey.WATERMARK]).get(StateKey.WATERMARK, b"{}")
    return msgspec.json.decode(stored, type=WatermarkState)


def save_progress(state: State, progress: WatermarkState) -> None:
    state.put(StateKey.WATERMARK, msgspec.json.encode(progress))


class Span(NamedTuple):
    """The extremes of some times."""

    least: int
    greatest: int


@shared_if_long
def span_of(times: Column) -> Span:
    return Span(*pc.min_max(times).as_py().values())


def unusable(times: Column, what: str) -> dict[int, str]:
    """Return a dead-letter reason, by row index, for each time outside the supported years."""
    span = span_of(times)
    if not len(times) or (span.least >= EARLIEST_US and span.greatest <= LATEST_US):
        return {}
    is_outside = pc.or_(pc.less(times, EARLIEST_US), pc.greater(times, LATEST_US))
    reason = (
        f"rejected: {what} is not between the years 1000 and 9900; write it year first, "
        'or declare <field … type="dateTime" format="%d/%m/%y"/>'
    )
    return dict.fromkeys(pc.indices_nonzero(is_outside).to_pylist(), reason)


@shared
def _greatest_credible(times: Column, arrivals: Column) -> Column:
    """Return the running maximum of the times that are not too far ahead of their row's arrival."""
    is_credible = pc.less_equal(times, pc.add(arrivals, AHEAD_MAX_US))
    return pc.cumulative_max(pc.if_else(is_credible, times, NEVER), start=NEVER)


@shared
def _at_least(watermarks: Column, least_us: int) -> Column:
    return pc.max_element_wise(watermarks, least_us)


def with_watermarks(batch: Batch) -> Batch:
    """Add to each row the greatest credible event time up to that row, and set `latest_us`.

    This is done before a batch is split, so that all partitions keep the same watermark.
    """
    inputs = batch.inputs
    if batch.latest_us is not None or not inputs.num_rows:
        return batch
    watermarks = _greatest_credible(times_us(inputs), inputs[ARRIVED])
    return replace(
        batch, inputs=inputs.append_column(_WATERMARK, watermarks), latest_us=watermarks[-1].as_py()
    )


class WatermarkTracker:
    """Keeps one machine's `WatermarkState`. Each step calls `begin` first and `end` last."""

    def __init__(self, state: State, policy: WatermarkPolicy) -> None:
        self._state = state
        self._policy = policy
        self._idle_us = round(policy.idle_s * 1e6)
        self.progress = load_progress(state)
        self.delay_us: int | None = None
        """How far the cutoff trails the watermark. With None, only the end of the input closes."""

    def begin(self, moment: Moment, batch: Batch) -> None:
        """Account for the wall time since the last step: apply expiries, and run an idle watermark on."""
        progress = self.progress
        delay_s = self._policy.delay_s
        if delay_s is None and moment.quiet_us is not None:
            delay_s = _LIVE_DELAY_S
        self.delay_us = None if delay_s is None else round(delay_s * 1e6)

        if moment.now_us < progress.now_us - AHEAD_MAX_US:
            self._follow_system_clock_back(moment, batch)
        progress.now_us = max(progress.now_us, moment.now_us)
        while progress.expiries and progress.expiries[0].at_us < moment.now_us:
            progress.expired = progress.expiries.pop(0).position

        quiet_us = progress.quiet_us + (moment.quiet_us or 0)
        if progress.watermark_us > NEVER:
            idle_before_us = max(progress.quiet_us - self._idle_us, 0)
            idle_now_us = max(quiet_us - self._idle_us, 0)
            progress.watermark_us += idle_now_us - idle_before_us
        has_rows = batch.rows.num_rows or batch.other or batch.latest_us is not None
        progress.quiet_us = 0 if has_rows else quiet_us

    def _follow_system_clock_back(self, moment: Moment, batch: Batch) -> None:
        """Accept that the system clock has been set back, once a row's time agrees with it."""
        latest = [with_watermarks(side).latest_us for side in (batch, batch.other) if side]
        if all(time_us in (None, NEVER) for time_us in latest):
            return
        progress = self.progress
        limit_us = moment.now_us + AHEAD_MAX_US
        if progress.watermark_us > limit_us:
            progress.watermark_us = NEVER
        progress.input_watermarks_us = [
            NEVER if time_us > limit_us else time_us for time_us in progress.input_watermarks_us
        ]
        progress.expiries.clear()
        progress.now_us = moment.now_us

    @property
    def passed(self) -> int:
        """The position that the cutoff has passed.

        `progress.closed` is further if the end of an earlier run closed more, or if the system
        clock has been set back.
        """
        expiries = self.progress.expiries
        return expiries[-1].position if expiries else self.progress.expired

    def reopen(self, moment: Moment) -> bool:
        """Move `progress.closed` back to what the cutoff has passed. Return whether it moved."""
        progress = self.progress
        if moment.final or progress.closed <= self.passed:
            return False
        progress.reopened = max(progress.reopened, progress.closed + bool(progress.flushed_hash))
        progress.flushed_hash = 0
        progress.closed = self.passed
        return True

    def refusals(self, times: Column, first_us: int) -> dict[int, str]:
        """Return a dead-letter reason, by row index, for each time that is unusable or too late.

        A time is too late if it is before `first_us`.
        """
        refused = unusable(times, "its time")
        if first_us > EARLIEST_US:
            ago = format_duration(self._policy.allowed_lateness_s)
            for index in pc.indices_nonzero(pc.less(times, first_us)).to_pylist():
                if index not in refused:
                    when = format_time(times[index].as_py() / 1e6)
                    refused[index] = f"rejected: the window of {when} closed more than {ago} ago"
        return refused

    def advance(self, batch: Batch, refused: Collection[int]) -> Column | None:
        """Move the watermark over a batch, and return its reading after each row that is not refused."""
        before_us = self.progress.watermark_us
        batch = with_watermarks(batch)
        if batch.latest_us is not None:
            self.progress.watermark_us = max(before_us, batch.latest_us)
        if not batch.inputs.num_rows:
            return None
        watermarks = tables.without(batch.inputs.select([_WATERMARK]), refused)[_WATERMARK]
        return _at_least(watermarks, before_us)

    @property
    def cutoff_us(self) -> int | None:
        """The cutoff, if there is one yet. Whatever ends at or before it is due to close."""
        if self.delay_us is None or self.progress.watermark_us == NEVER:
            return None
        return min(max(self.progress.watermark_us - self.delay_us, EARLIEST_US), LATEST_US)

    def end(self, closed: int, passed: int | None, moment: Moment) -> None:
        """Store the progress of a step that has emitted everything up to the position `closed`.

        `passed` is the position of the cutoff. Only what the cutoff has passed is scheduled
        to expire, not what the end of the input alone has closed, nor what is yet to be emitted.
        """
        progress = self.progress
        progress.closed = closed
        if passed is not None:
            passed = min(passed, closed)
        if passed is not None and passed > self.passed:
            allowed_us = round(self._policy.allowed_lateness_s * 1e6)
            step_us = allowed_us // _EXPIRY_STEPS + 1
            expires_us = -(-(moment.now_us + allowed_us) // step_us) * step_us
            if progress.expiries and progress.expiries[-1].at_us == expires_us:
                progress.expiries.pop()
            progress.expiries.append(Expiry(expires_us, passed))
        save_progress(self._state, progress)

    def wake_us(self, end_us: int | None) -> int | None:
        """Return how much longer the stream must stay quiet for the cutoff to reach `end_us`."""
        progress = self.progress
        if end_us is None or self.delay_us is None or progress.watermark_us == NEVER:
            return None
        until_idle_us = max(self._idle_us - progress.quiet_us, 0)
        return until_idle_us + end_us + self.delay_us - progress.watermark_us
