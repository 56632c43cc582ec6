"""The notes that `apply` adds to its answer: what is allowed, but may surprise the author."""

import math

from headrace.node.applied import BUSY
from headrace.node.catalog_updates import CatalogUpdate
from headrace_broker.broker import Broker
from headrace_dscl.durations import format_duration
from headrace_dscl.elements.document import Document
from headrace_dscl.errors import suggest
from headrace_dscl.network import Network
from headrace_engine.runtime.catalog import Catalog
from headrace_engine.storage import RunFilter, Store
from headrace_engine.workflow.lifecycle import State


async def run_notes(store: Store, document: Document, run_id: str | None, action: str) -> list[str]:
    """Return what may not be as the author expects of the document's run."""
    if not run_id or action == "started":
        return []
    for run in await store.runs(RunFilter(id=run_id), 1):
        if document.schedule:
            if action == "scheduled" and run.state in BUSY and document.overlap != "allow":
                return [f"no scheduled run starts until the run {run.id} has ended"]
        elif run.state in (State.STOPPED, State.CANCELLED) or (
            action == "unchanged" and run.state not in BUSY
        ):
            return [f"its run is {run.state}"]
    return []


def retention_notes(catalog: Catalog, update: CatalogUpdate) -> list[str]:
    """Name the streams that a document uses with no `retain`, and that expire all the same."""
    declared = update.declared
    used = {*declared.streams, *declared.reads, *declared.writes}
    notes = []
    for stream in sorted(used - declared.retain_s.keys()):
        span_s = catalog.retention_s(stream)
        if span_s == math.inf:
            continue
        entries = catalog.entries().items()
        givers = [name for name, entry in entries if entry.retain_s.get(stream) == span_s]
        if givers != [update.entry]:  # Else this very update ends the retention.
            span = format_duration(span_s)
            notes.append(
                f"the stream {stream!r} keeps its events for only {span}, "
                "as another document has declared"
            )
    return notes


def service_notes(broker: Broker, network: Network) -> list[str]:
    """Name the services that a document calls, and that have no endpoint."""
    balancers = broker.registry.balancers
    known = {name for name, one in balancers.items() if one.endpoints or one.is_growing}
    return [
        f"the service {service!r} has no endpoint, so calls will wait; "
        + suggest(service, known, "register one")
        for service in sorted(network.services - known)
    ]
