"""Refuses a submit that would take a source or a sink away from a run that is not finished.

A document replaces the catalog's entry of the same name. `apply` also changes that name's run, but
`submit` leaves the earlier runs as they are. And two files in different folders can share a name.
"""

from contextlib import suppress

from headrace.node.catalog_updates import CatalogUpdate
from headrace_dscl.errors import DocumentError
from headrace_engine.engine import Engine
from headrace_engine.runtime.catalog import Catalog
from headrace_engine.runtime.declarations import ConnectorBinding, bindings_of
from headrace_engine.storage import RunFilter
from headrace_engine.workflow.lifecycle import UNFINISHED, ConflictError


class ConnectorInUseError(ConflictError):
    """A submit would end a source or a sink that an unfinished run of the same name declares."""

    code = "connector_in_use"

    def __init__(self, name: str, run_id: str, binding: ConnectorBinding) -> None:
        super().__init__(
            f"this would replace the document {name!r}, and end the {binding.direction} of "
            f"{binding.stream!r} that its run {run_id} still has; to change that run, apply the "
            'document, or to have both, give it a name="…" of its own, or give --force'
        )


async def refuse_ending_connectors(engine: Engine, catalog: Catalog, update: CatalogUpdate) -> None:
    """Raise `ConnectorInUseError` if need be. The answer holds until the caller's next `await`."""
    checked: list[ConnectorBinding] = []
    while (ending := _ending(catalog, update)) and ending != checked:
        await engine.journal.durable()
        runs = await engine.store.runs(RunFilter(name=update.entry, states=UNFINISHED), -1)
        for document, run_id in {run.document: run.id for run in runs}.items():
            source = await engine.store.document(document)
            with suppress(DocumentError):
                for binding in bindings_of(engine.compile(source, update.entry)):
                    if binding in ending:
                        raise ConnectorInUseError(update.entry, run_id, binding)
        checked = ending


def _ending(catalog: Catalog, update: CatalogUpdate) -> list[ConnectorBinding]:
    """Return the bindings that no document would have after an update."""
    present = catalog.entry(update.entry).bindings
    dropped = [one for one in present if one not in update.declared.bindings]
    return [one for one in dropped if one not in catalog.bindings(apart_from=update.entry)]
