"""Starts a burst of child runs, a slice at a time.

The children of a batch must commit with that batch, but creating thousands of runs in one transaction
would stall the event loop. So the batch commits only a list of them, in the parent's state tree. Each
part of that list is then deleted in the transaction that creates its runs. The parent does not finish
before the list is empty, and a cancelled parent empties it in its clean-up.
"""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

from msgspec import Raw

from headrace_broker.pacing import Flow
from headrace_engine.stages import Child
from headrace_engine.storage.journal import encode
from headrace_engine.storage.keys import RunKey
from headrace_engine.tasks import Scope
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.ports import Supervisor
from headrace_engine.workflow.run import Run

PART_RUNS = 16
"""Creating and starting a run costs as much as several of the pacer's usual steps."""
_MEMORY_POLL_S = 0.05


class _Part(NamedTuple):
    """Children of one `<start>` that are created in one transaction."""

    stage: str
    children: Sequence[Child]


def encode_parts(stage: str, children: Sequence[Child]) -> list[Raw]:
    """Return a stage's children in the form that `add` takes. Any thread may call this."""
    return [Raw(encode(_Part(stage, part))) for part in batched(children, PART_RUNS, strict=False)]


def add(parent: Run, parts: Sequence[Raw]) -> None:
    """Store children that are yet to be created."""
    due = parent.tree.child(RunKey.CHILDREN_DUE)
    first = max(map(int, due.values), default=-1) + 1
    for number, part in enumerate(parts, first):
        due.set(str(number), part)


async def start_due(parent: Run, supervisor: Supervisor) -> None:
    """Create and start all the stored children of a run, in order.

    While memory is short, this waits. Only then does halting end it, and the rest stay stored.
    """
    due = parent.tree.children.get(RunKey.CHILDREN_DUE)
    if due is None:
        return
    due.values = dict(sorted(due.values.items(), key=lambda item: int(item[0])))
    while due.values:
        if parent.engine.memory.is_short():
            await _wait_for_memory(parent)
            continue
        key = next(iter(due.values))
        part = due.get(key, _Part)
        assert part
        due.drop(key)
        workflow = part.children[0].workflow
        if workflow not in parent.network.workflows:
            continue  # The document was changed after a crash, and has nothing for them to run.
        supervisor.start_children(parent, part.stage, part.children)
        if due.values:
            # Waiting in the children's queue starts no more of them than the process keeps up with.
            await Flow(parent.network.rooted(workflow).name).pause()


async def _wait_for_memory(parent: Run) -> None:
    """Wait for a moment. The clean-up of a cancelled run cannot be halted."""
    scope = Scope() if parent.state is State.CANCELLED else parent.scope
    with parent.tracker.waiting("memory", "child runs", "memory is short"):
        await scope.sleep(_MEMORY_POLL_S)
