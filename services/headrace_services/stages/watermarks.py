"""Event time for the stages that wait for it: how far it has come, what has closed, what has expired."""

from collections.abc import Collection

import msgspec
import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_dscl.durations import format_duration
from headrace_dscl.values import format_time
from headrace_engine.rows import tables
from headrace_engine.rows.tables import ARRIVED, HIDDEN, Column, Table
from headrace_engine.stages import Batch, Moment, State
from headrace_engine.storage.keys import StateKey
from headrace_engine.streaming.state_backend.columns import EARLIEST_US, LATEST_US
from headrace_engine.system_clock import AHEAD_MAX_US
from headrace_services.stages.keys import times_us
from headrace_services.stages.timing import Timed

NEVER = -(2**62)
_LIVE_LATENESS_S = 5.0
_CLOCK = HIDDEN + "clock"
_GRAINS = 16
"""What closes within this share of `retain` expires together, at the later time."""


class WatermarkState(msgspec.Struct):
    clock: int = NEVER
    quiet_us: int = 0
    """How long the pipeline has waited since the last row."""
    edge: int = NEVER
    """All up to this has closed. It is in the stage's own measure, as are the next three."""
    horizon: int = NEVER
    """All up to this can no longer be revised."""
    newest: int = NEVER
    expiries: list[tuple[int, int]] = []
    """When, by the wall clock, the horizon moves to where."""
    part: int = 0
    """At the end: how far, by the hashes of its keys, the window after the edge has been emitted."""
    rows: int = 0
    """How many have come."""
    clocks: list[int] = msgspec.field(default_factory=lambda: [NEVER, NEVER])
    """Of each stream, where there are two."""
    now_us: int = NEVER
    """The greatest reading of the system clock since it was last found to have been set back."""
    reopened: int = NEVER
    """Up to this, what is after the edge may have closed before. In the stage's own measure."""


def unusable(times: Column, what: str) -> dict[int, str]:
    """The places of the times that are none, each with the reason."""
    span = pc.min_max(times).as_py()
    if not len(times) or (span["min"] >= EARLIEST_US and span["max"] <= LATEST_US):
        return {}
    odd = pc.or_(pc.less(times, EARLIEST_US), pc.greater(times, LATEST_US))
    reason = (
        f"rejected: {what} is not between the years 1000 and 9900; write it year first, "
        'or declare <field … type="dateTime" format="%d/%m/%y"/>'
    )
    return dict.fromkeys(pc.indices_nonzero(odd).to_pylist(), reason)


def credible(inputs: Table, times: Column) -> Column:
    """The times that may move a clock."""
    return pc.if_else(pc.less_equal(times, pc.add(inputs[ARRIVED], AHEAD_MAX_US)), times, NEVER)


def with_clock(batch: Batch) -> Batch:
    """It says how far the rows up to each have moved the clock, so that partitions all keep one time."""
    if batch.latest_us is not None or not (inputs := batch.inputs).num_rows:
        return batch
    clocks = pc.cumulative_max(credible(inputs, times_us(inputs)), start=NEVER)
    return replace(batch, inputs=inputs.append_column(_CLOCK, clocks), latest_us=clocks[-1].as_py())


class WatermarkTracker:
    def __init__(self, state: State, stage: Timed) -> None:
        self._state, self._stage = state, stage
        self.marks = msgspec.json.decode(
            state.get([StateKey.WATERMARK]).get(StateKey.WATERMARK, b"{}"), type=WatermarkState
        )
        self._idle_us = round(stage.idle * 1e6)
        self.lateness_us: int | None = None
        """None: nothing closes before the end."""

    def begin(self, moment: Moment, batch: Batch) -> None:
        has_rows = batch.rows.num_rows or batch.other or batch.latest_us is not None
        marks, lateness = self.marks, self._stage.lateness
        if lateness is None and moment.quiet_us is not None:
            lateness = _LIVE_LATENESS_S
        self.lateness_us = None if lateness is None else round(lateness * 1e6)
        if moment.now_us < marks.now_us - AHEAD_MAX_US:
            self._set_back(moment, batch)
        marks.now_us = max(marks.now_us, moment.now_us)
        while marks.expiries and marks.expiries[0][0] < moment.now_us:
            marks.horizon = marks.expiries.pop(0)[1]
        # Once no row has come for `idle`, the clock runs on at the pace of the wall clock.
        quiet_us = marks.quiet_us + (moment.quiet_us or 0)
        if marks.clock > NEVER:
            marks.clock += max(quiet_us - self._idle_us, 0) - max(marks.quiet_us - self._idle_us, 0)
        marks.quiet_us = 0 if has_rows else quiet_us

    def _set_back(self, moment: Moment, batch: Batch) -> None:
        """The system clock has been set back. Follow it once a row's time agrees with it."""
        marks, limit_us = self.marks, moment.now_us + AHEAD_MAX_US
        latest = [with_clock(some).latest_us for some in (batch, batch.other) if some]
        if not any(time_us not in (None, NEVER) for time_us in latest):
            return
        if marks.clock > limit_us:
            marks.clock = NEVER
        marks.clocks = [NEVER if time_us > limit_us else time_us for time_us in marks.clocks]
        marks.expiries.clear()
        marks.now_us = moment.now_us

    @property
    def passed(self) -> int:
        """How far the clock itself has closed. The edge is further if the end of an earlier run has
        closed more, or the system clock has been set back."""
        return self.marks.expiries[-1][1] if self.marks.expiries else self.marks.horizon

    def reopen(self, moment: Moment) -> bool:
        """Move the edge back to how far the clock has closed, and return whether it has moved."""
        marks = self.marks
        if moment.final or marks.edge <= self.passed:
            return False
        marks.reopened = max(marks.reopened, marks.edge)
        marks.edge = self.passed
        return True

    def refusals(self, times: Column, first_us: int) -> dict[int, str]:
        """The rows that have no place. Those before `first_us` are too late."""
        refused = unusable(times, "its time")
        if first_us > EARLIEST_US:
            ago = format_duration(self._stage.retain)
            for place in pc.indices_nonzero(pc.less(times, first_us)).to_pylist():
                if place not in refused:
                    when = format_time(times[place].as_py() / 1e6)
                    refused[place] = f"rejected: the window of {when} closed more than {ago} ago"
        return refused

    def advance(self, batch: Batch, refused: Collection[int]) -> Column | None:
        """Gives the clock as each row that is not refused has left it."""
        before, batch = self.marks.clock, with_clock(batch)
        self.marks.clock = max(before, NEVER if batch.latest_us is None else batch.latest_us)
        if not batch.inputs.num_rows:
            return None
        clocks = tables.without(batch.inputs.select([_CLOCK]), refused)[_CLOCK]
        return pc.max_element_wise(clocks, before)

    @property
    def watermark_us(self) -> int | None:
        """What ends at or before this is to close."""
        if self.lateness_us is None or self.marks.clock == NEVER:
            return None
        return min(max(self.marks.clock - self.lateness_us, EARLIEST_US), LATEST_US)

    def end(self, edge: int, passed: int | None, moment: Moment) -> None:
        """`passed` is how far the clock itself has closed. What only an end has closed does not expire."""
        marks, retain_us = self.marks, round(self._stage.retain * 1e6)
        marks.edge = edge
        if passed is not None and passed > self.passed:
            grain_us = retain_us // _GRAINS + 1
            expires_us = -(-(moment.now_us + retain_us) // grain_us) * grain_us
            if marks.expiries and marks.expiries[-1][0] == expires_us:
                marks.expiries.pop()
            marks.expiries.append((expires_us, passed))
        self._state.put(StateKey.WATERMARK, msgspec.json.encode(marks))

    def wake_us(self, end_us: int | None) -> int | None:
        """How much more quiet it takes to close what ends then."""
        marks = self.marks
        if end_us is None or self.lateness_us is None or marks.clock == NEVER:
            return None
        return max(self._idle_us - marks.quiet_us, 0) + end_us + self.lateness_us - marks.clock
