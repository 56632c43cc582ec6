"""Going back: to a checkpoint, to a new run that reuses results, or to where a value came from."""

from collections.abc import Collection, Mapping
from typing import Any

from headrace.node.errors import RequestError
from headrace.node.node import Node, conformed
from headrace_dscl.errors import suggest
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.storage.keys import RunKey
from headrace_engine.workflow import checkpoints, reuse
from headrace_engine.workflow.lifecycle import AT_REST, ConflictError, State
from headrace_engine.workflow.view import RunView, shown_state, view
from headrace_services.diagnosis.values import last_change


async def roll_back(node: Node, name: str, checkpoint: str) -> RunView:
    async with node.runs.hold(name) as run:
        if run.state not in (State.STOPPED, State.FAILED):
            raise ConflictError(f"cannot roll back a run that is {shown_state(run)}")
        if checkpoint not in (known := checkpoints.names(run)):
            hint = suggest(checkpoint, known, f"it has {', '.join(known) or 'none'}")
            raise UnknownError(f"the run has no checkpoint {checkpoint!r}; {hint}")
        if not run.network.can_roll_back(checkpoint):
            raise ConflictError(
                "that would go back over a pipeline, and what that has committed stays"
            )
        checkpoints.restore(checkpoint, run)
        return view(run)


async def rerun(
    node: Node, name: str, document: bytes, values: Mapping[str, Any], again: Collection[str]
) -> str:
    """Gives the new run's id."""
    async with node.runs.hold(name) as old:
        if old.state not in AT_REST:
            raise ConflictError(f"cannot rerun a run that is {shown_state(old)}; stop it first")
        for step in {*again} - old.network.steps.keys():
            hint = suggest(step, old.network.steps, "`headrace status` lists them")
            raise RequestError(f"the run has no activity {step!r}; {hint}")
        network = node.compile_for(old, document or old.network.source)
        declared = network.document.declared
        given = {
            key: v for key, v in (old.tree.get(RunKey.GIVEN, dict) or {}).items() if key in declared
        }
        given = conformed(network, given | dict(values))
        await node.engine.journal.durable()
        results = reuse.reusable(old, await node.engine.store.attempts(old.id), again)
        node.catalog.declare(network)
        reuse.give(results, run := node.runs.repository.create(network, given, old.origin))
        node.runs.launch(run, "start")
        return run.id


async def provenance(node: Node, name: str) -> dict[str, dict[str, Any]]:
    async with node.runs.hold(name) as run:
        await node.engine.journal.durable()
        return reuse.provenance(run, await node.engine.store.attempts(run.id))


async def previous_document(node: Node, name: str) -> bytes:
    async with node.runs.hold(name) as run:
        if not (changed := await last_change(run, node.runs.repository)):
            raise UnknownError(f"the document of run {run.id} has not changed")
        return changed.source
