"""How many rows a pipeline's next batch may have."""

from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.stages import InvokeStage
from headrace_engine.log.streams import BATCH_ROWS_MAX
from headrace_engine.stages import StatefulStage
from headrace_engine.streaming.invoke_operator import HTTP_ROWS

_QUICK_S = 0.5
_SLOW_S = 4.0
_ROWS_PER_CALLER = 128
"""With `each="row"`: how many rows the first batch has for each call that may be under way."""
_CHILD_RUNS_MAX = 1000
"""Runs are created on the event loop, which a larger batch of them would hold up."""


class BatchSizer:
    """Doubles the size of batches while they are quick, and halves it when they are slow.

    Nothing of a batch is visible until all its calls are answered, so a pipeline that calls
    services starts with small batches. Any other pipeline always takes the largest.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        initial_sizes = map(_initial_rows, within(pipeline, InvokeStage))
        self._floor = max(initial_sizes, default=BATCH_ROWS_MAX)
        self._target = self._floor
        starts_runs = any(hasattr(stage, "workflow") for stage in within(pipeline, StatefulStage))
        self._ceiling = _CHILD_RUNS_MAX if starts_runs else BATCH_ROWS_MAX
        self.is_unlimited = not (starts_runs or any(within(pipeline, InvokeStage)))
        """Whether the pipeline gains by batches that are as large as memory allows."""

    @property
    def rows_max(self) -> int:
        return min(self._target, self._ceiling)

    def observe(self, took_s: float) -> None:
        """Adapt to how long a batch took, from its start until it was on disk."""
        if took_s < _QUICK_S and self._target * 2 <= BATCH_ROWS_MAX:
            self._target *= 2
        elif took_s > _SLOW_S:
            self._target = max(self._target // 2, self._floor)


def _initial_rows(stage: InvokeStage) -> int:
    if stage.each == "row":
        return stage.concurrency * _ROWS_PER_CALLER
    return stage.concurrency * (stage.max_rows or HTTP_ROWS)
