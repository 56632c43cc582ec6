"""Decides when a pipeline's next batch starts.

A batch is due as soon as there is anything to process, or when a timer fires for stages that wait
for time to pass. While events keep coming in bulk, the pipeline then lingers for a full batch, as a
Kafka producer does. Nothing here is stored: whatever a batch depends on is in its `BatchPlan`.
"""

import asyncio
from contextlib import suppress

from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.stages import InvokeStage
from headrace_engine.streaming.planner import BatchPlan, BatchPlanner
from headrace_engine.tasks import Condition
from headrace_engine.workflow.context import Context

_TIMER_MIN_S = 0.05
_LINGER_S = 0.15
_LINGERS_MAX = 16


class InputWaiter:
    """Waits until a planner should plan. Call `wait` before each batch, and `note_batch` after."""

    def __init__(self, pipeline: Pipeline, context: Context, planner: BatchPlanner) -> None:
        self._planner = planner
        self._cursor = planner.cursor
        self._stream = planner.cursor.stream
        self._scope = context.scope
        self._engine = context.run.engine
        self._calls_services = any(within(pipeline, InvokeStage))

        self._loop = asyncio.get_running_loop()
        self._input_changed = Condition()
        self._quiet_since = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None
        # After a restart only the stages know whether they are waiting for time to pass.
        self._is_timer_due = self._engine.inputs.is_live and planner.next_number > 0
        self._was_bulk = False
        self._has_deferred = False

    async def wait(self) -> float:
        """Wait until there is a reason for a batch. Return for how many seconds there was none."""
        cursor = self._cursor
        self._quiet_since = self._loop.time()
        streams = [self._stream, *(side.stream for side in cursor.side_inputs.values())]
        if not cursor.is_blocked:
            self._stream.note_reader(cursor.offset)
        self._stream.note_wanted(self._planner.reader.wanted)
        for stream in streams:
            stream.conditions.add(self._input_changed)
        try:
            await self._input_changed.wait_for(self._is_batch_due, self._scope)
        finally:
            for stream in streams:
                stream.conditions.discard(self._input_changed)
        quiet_s = self._loop.time() - self._quiet_since
        if self._should_linger(quiet_s):
            await self._linger()
        while self._engine.disk_is_low():
            await self._planner.reader.wait_for_disk("the disk is down to its reserve")
        return quiet_s

    def note_batch(self, plan: BatchPlan) -> None:
        """Note a batch that has just been planned. It does the job of any timer that is set."""
        self.cancel_timer()
        self._is_timer_due = False
        self._was_bulk = self._cursor.is_bulk(plan.stop - plan.offset)
        self._has_deferred = plan.may_defer

    def set_timer(self, quiet_s: float) -> None:
        """Make a batch due, if only an empty one, once there has been no input for that long.

        Bounded input has no use for time, so there it only releases what a stage has deferred.
        """
        self.cancel_timer()
        if self._engine.inputs.is_live or self._has_deferred:
            due = self._quiet_since + max(quiet_s, _TIMER_MIN_S)
            self._timer = self._loop.call_at(due, self._fire_timer)

    def wake(self) -> None:
        """Ask the planner again whether it has work."""
        self._input_changed.notify_all()

    def cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _fire_timer(self) -> None:
        self._is_timer_due = True
        self._input_changed.notify_all()

    def _is_batch_due(self) -> bool:
        return self._is_timer_due or self._planner.has_work

    def _should_linger(self, quiet_s: float) -> bool:
        """Whether events keep coming in bulk, so that more are likely to follow."""
        if self._calls_services or not self._was_bulk:
            return False
        # Many pipelines may themselves have kept the stream's writer from the workers.
        gap_max_s = self._linger_s * (_LINGERS_MAX if self._cursor.is_one_of_many else 1)
        return quiet_s < gap_max_s and self._cursor.is_bulk(self._cursor.backlog)

    @property
    def _linger_s(self) -> float:
        """How long to wait for more events. Many pipelines wait longer for those of a file."""
        is_loading = self._cursor.is_still_loading(self._stream)
        return _LINGER_S * (self._cursor.scan.scale if is_loading else 1)

    async def _linger(self) -> None:
        """Wait briefly for a full batch.

        Wait on while many pipelines keep the workers busy, as a batch would only queue for them.
        """
        cursor = self._cursor

        def is_full() -> bool:
            self._stream.note_reader(self._stream.head.end_offset)  # The writer must not wait.
            is_last = self._stream.head.ended or cursor.until is not None
            return is_last or self._stream.fills_batch(cursor.offset)

        self._stream.conditions.add(self._input_changed)
        try:
            was_contended = cursor.is_one_of_many  # They are about to run the batch before.
            for _ in range(_LINGERS_MAX):
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._linger_s):
                        await self._input_changed.wait_for(is_full, self._scope)
                is_contended = cursor.is_one_of_many and self._engine.log.workers.is_saturated
                if is_full() or not (was_contended or is_contended):
                    break
                was_contended = is_contended
        finally:
            self._stream.conditions.discard(self._input_changed)
