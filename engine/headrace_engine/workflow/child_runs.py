"""Starts a burst of child runs, a slice at a time.

The children of a batch must commit with that batch, but creating thousands of runs in one transaction
would stall the event loop. So the batch commits only a list of them, in the parent's state tree. Each
part of that list is then deleted in the transaction that creates its runs. The parent neither ends nor
is parked before the list is empty, and a cancelled parent empties it in its clean-up.
"""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

from msgspec import Raw

from headrace_broker.pacing import SLICE, Flow
from headrace_engine.stages import Child
from headrace_engine.storage.journal import encode
from headrace_engine.storage.keys import RunKey
from headrace_engine.workflow.ports import Supervisor
from headrace_engine.workflow.run import Run


class _Part(NamedTuple):
    """Children of one `<start>` that are created in one transaction."""

    stage: str
    children: Sequence[Child]


def encode_parts(stage: str, children: Sequence[Child]) -> list[Raw]:
    """Return a stage's children in the form that `add` takes. Any thread may call this."""
    return [Raw(encode(_Part(stage, part))) for part in batched(children, SLICE, strict=False)]


def add(parent: Run, parts: Sequence[Raw]) -> None:
    """Store children that are yet to be created."""
    due = parent.tree.child(RunKey.CHILDREN_DUE)
    first = max(map(int, due.values), default=-1) + 1
    for number, part in enumerate(parts, first):
        due.set(str(number), part)


async def start_due(parent: Run, supervisor: Supervisor) -> None:
    """Create and start all the stored children of a run, in order. Halting does not end this."""
    due = parent.tree.children.get(RunKey.CHILDREN_DUE)
    while due and due.values:
        key = min(due.values, key=int)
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
