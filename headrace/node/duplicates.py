"""Refuses to run an endless pipeline twice, which would double its output and its alerts."""

from collections.abc import Mapping
from typing import Any

from headrace.node.catalog_updates import DEFAULT_NAME
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.network import Network, fingerprint
from headrace_engine.engine import Engine
from headrace_engine.runtime.pipeline_runs import PipelineRuns
from headrace_engine.storage.journal import canonical
from headrace_engine.workflow.lifecycle import ConflictError, State


class AlreadyRunningError(ConflictError):
    """Another run of the same document, with the same values, has the same endless pipeline."""

    code = "already_running"

    def __init__(self, run_id: str, pipeline_id: str) -> None:
        super().__init__(
            f"the run {run_id} already has the pipeline {pipeline_id!r}, with the same values, and "
            "a second would double its output; stop or cancel that run, or give --force to have both"
        )
        self.run_id = run_id


class DuplicateGuard:
    """Await `prepare`. Then `check`, and start the run before the next `await`."""

    def __init__(self, engine: Engine, runs: PipelineRuns) -> None:
        self._engine = engine
        self._runs = runs

    async def prepare(self, network: Network) -> None:
        if network.pipelines:
            await self._runs.load()

    def check(self, network: Network, given: Mapping[str, Any], run_id: str | None = None) -> None:
        """Raise `AlreadyRunningError` if a run of this document with these values is a duplicate."""
        if not network.pipelines:
            return
        reached = network.reach(network.document.composition, started=False)
        endless = {p.id: p for p in reached if isinstance(p, Pipeline) and self._is_endless(p)}
        if not endless:
            return
        values = _starting_values(network, given)
        for other in self._runs.summaries(network.name):
            if other.id == run_id or other.state not in (State.RUNNING, State.WAITING):
                continue
            theirs = _starting_values(other.network, other.given)
            if any(values[name] != theirs[name] for name in values.keys() & theirs.keys()):
                continue
            for opened in other.pipelines:
                own = endless.get(opened.pipeline.id)
                if own and self._is_same(network, own, opened.pipeline):
                    raise AlreadyRunningError(other.id, own.id)

    def _is_endless(self, pipeline: Pipeline) -> bool:
        return pipeline.until == "end" and not self._engine.log[pipeline.source].head.ended

    def _is_same(self, network: Network, own: Pipeline, other: Pipeline) -> bool:
        """An edit leaves a named document the same document, but makes an unnamed one another."""
        if network.name == DEFAULT_NAME and not network.document.name:
            return fingerprint(own) == fingerprint(other)
        return own.source == other.source and self._is_endless(other)


def _starting_values(network: Network, given: Mapping[str, Any]) -> dict[str, bytes]:
    return {
        name: canonical(given.get(name, initial.value))
        for name, initial in network.document.declared.items()
    }
