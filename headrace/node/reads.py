"""How far each run's endless pipelines have read, and what they have produced from those events.

`duplicates.py` compares a pipeline that is about to start with these records. For an unfinished
run they are derived from its position. A cancelled run is not in the index of runs, and is deleted
in time, while its output stays. So its records are stored with the cancel, and kept until the
events that it has read have expired.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.common import Step
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.network import Network, digest, fingerprint
from headrace_engine.engine import Engine
from headrace_engine.runtime.pipeline_runs import begun_pipelines, value_digests
from headrace_engine.stages import BUILT_IN
from headrace_engine.storage.journal import canonical
from headrace_engine.storage.keys import RunKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.run import Run
from headrace_services.alerting.element import Alert, Start


class Output(NamedTuple):
    """Something that a pipeline does with its rows, and that can be seen outside its run."""

    kind: Literal["stream", "alert", "call", "workflow"]
    name: str


class Read(Struct, frozen=True):
    """A run's pipeline has made these outputs from the events of `source` before `offset`."""

    run: str
    document: str
    source: str
    offset: int
    outputs: list[Output]
    values: dict[str, str]
    """The digests of the values that the run was given, or of their defaults."""
    content: str
    """The pipeline's fingerprint, without its ids."""

    @classmethod
    def of(
        cls,
        run_id: str,
        network: Network,
        given: Mapping[str, Any],
        pipeline: Pipeline,
        offset: int,
    ) -> Read:
        return cls(
            run=run_id,
            document=network.name,
            source=pipeline.source,
            offset=offset,
            outputs=sorted(set(_outputs(pipeline))),
            values=value_digests(network, given),
            content=fingerprint(pipeline, ("id",)),
        )

    def shared_outputs(self, other: Read) -> list[Output]:
        return [output for output in self.outputs if output in other.outputs]


class CancelledReads:
    """The stored `Read`s of cancelled runs, by the stream that was read."""

    def __init__(self, engine: Engine, tree: StateTree) -> None:
        self._engine = engine
        self._tree = tree

    def note(self, run: Run) -> None:
        """Store a run's reads if it is cancelled. Of equal reads, only the furthest is kept."""
        if run.state is not State.CANCELLED or not run.network.pipelines:
            return
        given = run.tree.get(RunKey.GIVEN, dict) or {}
        for opened in begun_pipelines(run):
            if opened.position and opened.has_read and is_guarded(run.network, opened.pipeline):
                read = Read.of(
                    run.id, run.network, given, opened.pipeline, opened.position.read_until
                )
                self._keep(self._tree.child(read.source), read)

    def of(self, stream: str) -> list[Read]:
        branch = self._tree.children.get(stream)
        return list(_stored(branch).values()) if branch else []

    def drop_expired(self) -> None:
        """Forget the reads whose events are all gone, and so cannot be read again."""
        for branch in self._tree.children.values():
            for key, read in _stored(branch).items():
                if read.offset <= self._engine.log[read.source].head.start_offset:
                    branch.drop(key)

    def _keep(self, branch: StateTree, read: Read) -> None:
        key = digest(canonical(replace(read, run="", offset=0)))
        earlier = branch.get(key, Read)
        if read.outputs and (earlier is None or earlier.offset <= read.offset):
            branch.set(key, read)


def is_guarded(network: Network, pipeline: Pipeline) -> bool:
    """Whether a pipeline must not repeat what another run of its document has done.

    Bounded pipelines, scheduled runs and children are meant to run many times. A run reads a
    built-in stream only from the time at which it began.
    """
    is_repeated = network.document.schedule or network.workflow
    return pipeline.until == "end" and not is_repeated and pipeline.source not in BUILT_IN


def _stored(branch: StateTree) -> dict[str, Read]:
    return {key: read for key in branch.values if (read := branch.get(key, Read))}


def _outputs(pipeline: Pipeline) -> Iterator[Output]:
    for step in within(pipeline, Step):
        for stream in step.streams_written():
            if stream not in BUILT_IN:
                yield Output("stream", stream)
        if isinstance(step, Alert):
            yield Output("alert", step.name)
        elif isinstance(step, InvokeStage):
            yield Output("call", f"{step.service}.{step.operation}".removeprefix("."))
        elif isinstance(step, Start):
            yield Output("workflow", step.workflow)
