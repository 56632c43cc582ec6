"""How long the catalog keeps the entry of a document that has no name.

A named document's entry is replaced by the next document of that name. An unnamed document has no
next version. It is known by a digest of what it says, so two different ones never replace each
other, and any number of submissions of one share an entry. The entry is held by the document's
runs, and ends once they have all been cancelled or deleted.
"""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from headrace_dscl.network import Network, fingerprint
from headrace_engine.incidents import Incidents
from headrace_engine.runtime.catalog import Catalog
from headrace_engine.storage.keys import CatalogKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.run import Run
from headrace_services.connectors.manager import ConnectorManager

CONNECTORS_ENDED = "headrace.connectors-ended"


class _Hold(Struct, frozen=True):
    """A run's hold on an entry."""

    entry: str
    has_finished: bool = False


def entry_name(network: Network) -> str:
    """Return the name of an unnamed document's entry in the catalog."""
    return CatalogKey.UNNAMED + fingerprint(network.document)


class UnnamedDocuments:
    """Counts the runs that hold each unnamed entry, and ends the entry with the last of them."""

    def __init__(
        self, catalog: Catalog, tree: StateTree, incidents: Incidents, connectors: ConnectorManager
    ) -> None:
        self._connectors = connectors
        self._catalog = catalog
        self._holds = tree
        self._incidents = incidents
        self._counts = Counter[str]()
        self._last_finished: dict[str, str] = {}
        """By entry: the one finished run that holds it. Earlier ones are deleted sooner."""
        for run_id in tree.values:
            if hold := tree.get(run_id, _Hold):
                self._counts[hold.entry] += 1
                if hold.has_finished:
                    self._last_finished[hold.entry] = run_id

    def is_holder(self, run_id: str) -> bool:
        return run_id in self._holds.values

    def held_only_by(self, run_id: str) -> str | None:
        """Return the entry that this run holds, if no other run does."""
        hold = self._holds.get(run_id, _Hold)
        return hold.entry if hold and self._counts[hold.entry] == 1 else None

    def hold(self, entry: str, run_id: str) -> None:
        """Keep an entry for as long as a run. The run lets go of any other entry."""
        self._counts[entry] += 1
        self._release(run_id)
        self._holds.set(run_id, _Hold(entry))

    def note_transition(self, run: Run) -> None:
        hold = self._holds.get(run.id, _Hold)
        if hold and run.state is State.CANCELLED:
            self._release_cancelled(run.id)
        elif hold and run.state is State.FINISHED:
            if earlier := self._last_finished.get(hold.entry):
                self._release(earlier)
            self._last_finished[hold.entry] = run.id
            self._holds.set(run.id, _Hold(hold.entry, has_finished=True))

    def _release_cancelled(self, run_id: str) -> None:
        """Release a run's hold, and report each sink that this ends before it has delivered all."""
        entry = self.held_only_by(run_id)
        has_bindings = entry and self._catalog.entry(entry).bindings
        statuses = self._connectors.listing() if has_bindings else []
        self._release(run_id)
        for status in statuses:
            stream = status["stream"]
            sink = stream, "sink", status["connector"]
            remaining = [(b.stream, b.direction, b.connector) for b in self._catalog.bindings()]
            if status["behind"] and sink not in remaining:
                message = (
                    f"The sink of {stream} has ended with {status['behind']:,} events undelivered, "
                    "as the last run of the unnamed document that declared it was cancelled. To "
                    "deliver them, submit the document again with --no-start"
                )
                facts = {"undelivered": status["behind"]}
                self._incidents.report(CONNECTORS_ENDED, {"stream": stream}, message, facts)

    def note_deleted(self, run_ids: Iterable[str]) -> None:
        """No command has asked for this, so an operator is told of each connector that it ends."""
        for run_id in run_ids:
            entry = self.held_only_by(run_id)
            bindings = self._catalog.entry(entry).bindings if entry else []
            self._release(run_id)
            ended = {one.stream for one in bindings if one not in self._catalog.bindings()}
            for stream in sorted(ended):
                message = (
                    f"A source or sink of {stream} has ended, as the last run of the unnamed "
                    "document that declared it was deleted. Give the document a name, and submit it again"
                )
                self._incidents.report(CONNECTORS_ENDED, {"stream": stream}, message, {})

    def _release(self, run_id: str) -> None:
        hold = self._holds.get(run_id, _Hold)
        if hold is None:
            return
        self._holds.drop(run_id)
        if hold.has_finished:
            del self._last_finished[hold.entry]
        self._counts[hold.entry] -= 1
        if not self._counts[hold.entry]:
            del self._counts[hold.entry]
            self._catalog.remove(hold.entry)
