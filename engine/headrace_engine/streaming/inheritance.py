"""The state that a pipeline with `start="last-run"` takes over from its document's last run.

Such a pipeline is like a Kafka consumer group with a single member. Its keyed state is stored under
a name that all runs of the document share, and each commit records its position under that name
too. Only one run at a time may use the state, and only from the position at which it was left.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from headrace_broker.faults import failed
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.network import layout_digest
from headrace_engine.stages import StatefulStage
from headrace_engine.streaming.planner import Position
from headrace_engine.workflow.context import Environment


class InheritedState:
    """What earlier runs have left under the name of one pipeline's state, and the lock on it.

    The state of any other pipeline has a name of its own, under which nothing is ever left.
    """

    def __init__(self, environment: Environment, owner: str) -> None:
        self._tree = environment.inheritance
        self._locks = environment.state_locks
        self._owner = owner

    @property
    def position(self) -> Position | None:
        """The position that was last committed with this state, by any run."""
        return self._tree.get(self._owner, Position)

    def is_usable_from(self, offset: int, first_retained: int) -> bool:
        """Whether no run holds the state, and it was left at `offset` if it was left at all.

        `first_retained` is the first offset that retention has left in the pipeline's stream.
        """
        if self._owner in self._locks:
            return False
        latest = self.position
        return latest is None or max(latest.offset, first_retained) == offset

    def claim_source(self, pipeline: Pipeline) -> None:
        """Record which stream the offset belongs to. Raise if it belongs to another."""
        layouts = self._tree.child(self._owner)
        recorded = layouts.get(pipeline.id, str)
        if recorded not in (None, pipeline.source) and self.position and self.position.offset:
            raise failed(
                "error",
                f"{pipeline.id!r} has its offset in {recorded!r}, and cannot go on in {pipeline.source!r}",
                "undo the change, or give it a new activityID to read that stream from its start",
            )
        layouts.set(pipeline.id, pipeline.source)

    def claim_layouts(self, stages: Iterable[StatefulStage]) -> None:
        """Record how each stage lays out its state. Raise if an earlier run had another layout."""
        layouts = self._tree.child(self._owner)
        for stage in stages:
            layout = layout_digest(stage)
            if layouts.get(stage.id, str) not in (None, layout):
                raise failed(
                    "error",
                    f"{stage.id!r} has changed, and cannot go on from the state of the last run",
                    "undo the change, or give it a new activityID to start it empty",
                )
            layouts.set(stage.id, layout)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other runs from using the state while the block lasts."""
        self._locks.add(self._owner)
        try:
            yield
        finally:
            self._locks.remove(self._owner)
