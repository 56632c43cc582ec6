"""Ends streams in a runtime with bounded inputs, as under `headrace run` and `headrace try`.

A pipeline finishes only when its stream has ended. A stream ends once its file has been read, and
no pipeline that writes to it can still run.
"""

from collections.abc import Callable

from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.network import Network
from headrace_engine.stages import BUILT_IN
from headrace_engine.tasks import Scope
from headrace_engine.workflow.position import may_run
from headrace_engine.workflow.run import Run


def writers(network: Network, stream: str) -> list[Pipeline]:
    """Return the pipelines that must end before a stream does."""
    if stream in BUILT_IN:
        return [p for p in network.pipelines if not {*p.streams_read()} & {*BUILT_IN}]
    return [p for p in network.pipelines if stream in network.output_streams.get(p.id, ())]


async def end_streams(
    run: Run, being_read: Callable[[], set[str]], being_written: Callable[[], set[str]]
) -> None:
    """End each stream that a run reads, once nothing can append to it. Cancel this with the run.

    `being_read` returns the streams that a file or a source still feeds, and `being_written` the
    streams that another run may write to.
    """
    engine = run.engine
    network = run.network
    steps_to_writers = {
        name: network.leading_to(writers(network, name))
        for pipeline in network.pipelines
        for name in pipeline.streams_read()
        if name not in engine.tables or name == pipeline.source
    }

    def ready_to_end() -> list[str]:
        reading = being_read()
        writing = being_written()
        ready = []
        for name, steps in steps_to_writers.items():
            # Any input may add to a built-in stream, such as by a dead letter.
            is_fed = bool(reading) if name in BUILT_IN else name in reading or name in writing
            if engine.log[name].head.ended or is_fed:
                continue
            if not may_run(network.document.composition, steps, run.tree, network):
                ready.append(name)
        return ready

    while steps_to_writers:
        await run.progressed.wait_for(ready_to_end, Scope())
        await engine.journal.durable()  # The last attempts join their stream as they commit.
        for name in ready_to_end():
            engine.log[name].end()
