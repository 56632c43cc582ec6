"""Where nothing is live, a stream ends once its file and the pipelines that write to it have."""

from collections.abc import Callable

from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.network import Network
from headrace_engine.stages import BUILT_IN
from headrace_engine.tasks import Scope
from headrace_engine.workflow.position import may_run
from headrace_engine.workflow.run import Run


def writers(network: Network, stream: str) -> list[Pipeline]:
    """The pipelines that must end before a stream does."""
    if stream in BUILT_IN:
        return [p for p in network.pipelines if not {*p.streams_read()} & {*BUILT_IN}]
    return [p for p in network.pipelines if stream in network.feeds.get(p.id, ())]


async def end_streams(
    run: Run, being_read: Callable[[], set[str]], being_written: Callable[[], set[str]]
) -> None:
    """The callables name the streams that a file still feeds, and those that another run may."""
    engine, network = run.engine, run.network
    leading = {
        name: network.leading_to(writers(network, name))
        for p in network.pipelines
        for name in p.streams_read()
        if name not in engine.tables or name == p.source
    }

    def ending() -> list[str]:
        reading, writing = being_read(), being_written()
        return [
            name
            for name, steps in leading.items()
            if not (
                engine.log[name].head.ended
                or (reading if name in BUILT_IN else name in reading or name in writing)
                or may_run(network.document.composition, steps, run.tree, network)
            )
        ]

    while leading:
        await run.progressed.wait_for(ending, Scope())
        await engine.journal.durable()  # The last attempts join their stream as they commit.
        for name in ending():
            engine.log[name].end()
