"""How the commands that bring a document write it to the catalog, and when they may not.

A command first makes a `CatalogUpdate`, which changes nothing, so a dry run can stop there. It
then checks and commits the update with no `await` in between.
"""

import math
from collections.abc import Collection

from msgspec import Struct

from headrace.node.applied import AppliedDocuments
from headrace.node.unnamed import UnnamedDocuments, entry_name
from headrace.schemas.documents import ShortenedRetention
from headrace_dscl.durations import format_duration
from headrace_dscl.errors import DocumentError
from headrace_dscl.network import Network
from headrace_engine.engine import Engine
from headrace_engine.runtime.catalog import Catalog
from headrace_engine.runtime.declarations import NOTHING, Declarations
from headrace_engine.runtime.pipeline_runs import scan_runs
from headrace_engine.storage import RunRecord
from headrace_engine.workflow.lifecycle import ConflictError, State
from headrace_engine.workflow.run import Run

DEFAULT_NAME = "document"
"""What the runs of an unnamed document are called."""


class RetentionShortenedError(ConflictError):
    """A document would shorten a stream's retention, and the command has not named that stream."""

    code = "retention_shortened"


class DeclarationsDifferError(ConflictError):
    """The document of a rerun has new declarations, which a rerun cannot put in force."""

    code = "declarations_differ"


class CatalogUpdate(Struct, frozen=True):
    """A document's declarations, and the entry of the catalog that they are for."""

    entry: str
    declared: Declarations
    is_unnamed: bool = False
    replacing: str | None = None
    """The entry that ends with this update, if a change gives an unnamed document new content."""


class CatalogUpdates:
    """Plans, checks and commits updates of a server's catalog."""

    def __init__(self, engine: Engine, catalog: Catalog, unnamed: UnnamedDocuments) -> None:
        self._engine = engine
        self._catalog = catalog
        self._unnamed = unnamed

    def plan(self, network: Network, is_unnamed: bool = False) -> CatalogUpdate:
        declared = Declarations.of(network)
        if not is_unnamed:
            return CatalogUpdate(network.name, declared)
        # Most documents declare nothing, and their digest is not worth its time.
        entry = "" if declared is NOTHING else entry_name(network)
        return CatalogUpdate(entry, declared, is_unnamed=True)

    def plan_for(self, run: Run, network: Network) -> CatalogUpdate:
        """Plan the update for a new version of a run's document. `network` is the whole document."""
        if not self._is_unnamed(run):
            return self.plan(network)
        ending = self._unnamed.held_only_by(run.id)
        return CatalogUpdate(entry_name(network), Declarations.of(network), True, ending)

    def differences(self, update: CatalogUpdate) -> list[str]:
        """Return, in words, the parts of the catalog that an update would change."""
        found = list(self._catalog.differences(update.entry, update.declared))
        entry = self._catalog.entry(update.entry)
        if (entry.reads, entry.writes) != (update.declared.reads, update.declared.writes):
            found.append("streams read and written")
        return found

    def shortened(self, update: CatalogUpdate) -> list[ShortenedRetention]:
        """Return the streams whose retention an update would shorten, with something at stake."""
        found: list[ShortenedRetention] = []
        for stream, span_s in update.declared.retain_s.items():
            if span_s < self._catalog.retention_s(stream):
                head = self._engine.log[stream].head
                events = head.end_offset - head.start_offset
                if events or self._other_users(update, stream):
                    found.append({"stream": stream, "retain_s": span_s, "events": events})
        return found

    def check(self, update: CatalogUpdate, shorten: Collection[str]) -> None:
        """Raise a `ConflictError` if an update would take something from a stream or a document.

        `shorten` must name each stream that `shortened` finds.
        """
        self._refuse_shared_offsets(update)
        refused = [one for one in self.shortened(update) if one["stream"] not in shorten]
        if refused:
            raise RetentionShortenedError("; ".join(self._explain(update, one) for one in refused))

    def _refuse_shared_offsets(self, update: CatalogUpdate) -> None:
        """Inherited state is kept under a document's name, and all unnamed documents have one name."""
        own = {source.state_owner: source for source in update.declared.inherited_inputs}
        if not (update.is_unnamed and own):
            return
        for name, entry in self._catalog.entries().items():
            shared = own.keys() & {source.state_owner for source in entry.inherited_inputs}
            if shared and name not in (update.entry, update.replacing):
                raise ConflictError(
                    f"{own[min(shared)].activity!r} would go on from the last run of another unnamed "
                    "document. Give this document a name of its own; if it is a new version of the "
                    f'other, give it name="{DEFAULT_NAME}"'
                )

    def commit(self, update: CatalogUpdate, run: Run | None = None) -> None:
        """Write an update. An unnamed document's entry lasts as long as `run` and its like."""
        if update.entry:
            self._catalog.declare(update.entry, update.declared, update.replacing)
            if update.is_unnamed and run:
                self._unnamed.hold(update.entry, run.id)

    def check_rerun(self, old: Run, network: Network) -> None:
        """Refuse a rerun whose document has declarations that are both new and not in force.

        A rerun repeats past work, and must not change what everything else on the server depends
        on. But to run a document while ignoring the sink or retention that was just written into
        it would lose data just as silently.
        """
        declared = Declarations.of(network)
        before = Declarations.of(
            self._engine.compile(old.network.source, old.network.document_name)
        )
        if declared.declares_same(before):
            self._refuse_disconnected(old, declared)
            return
        entry = self.plan_for(old, network).entry
        if parts := list(self._catalog.differences(entry, declared)):
            raise DeclarationsDifferError(
                f"the document has other {' and '.join(parts)} than the server has, and a rerun "
                "declares nothing; first apply the document, or submit it with --no-start"
            )

    def _refuse_disconnected(self, old: Run, declared: Declarations) -> None:
        """An unnamed document's connectors end with its runs, and a rerun would sit idle without."""
        if old.origin or not self._is_unnamed(old):
            return
        in_force = self._catalog.bindings()
        for binding in declared.bindings:
            if binding not in in_force:
                raise DeclarationsDifferError(
                    f"the {binding.direction} of {binding.stream!r} has ended, and a rerun declares "
                    "nothing; submit the document again"
                )

    def note_rerun(self, old: Run, network: Network, new: Run) -> None:
        """Let a rerun of an unnamed document keep that document's entry alive, if it has one."""
        if self._is_unnamed(old):
            entry = entry_name(network)
            if self._catalog.entry(entry) is not NOTHING:
                self._unnamed.hold(entry, new.id)

    async def complete_migration(self, documents: AppliedDocuments) -> None:
        """Tell a catalog that comes from format 1 which streams each document reads and writes.

        A document that was submitted rather than applied is known by its newest run.
        """
        if not self._catalog.lacks_usage:
            return
        applied = documents.all()
        newest: dict[tuple[str, str], RunRecord] = {}
        async for record in scan_runs(self._engine.store):
            if record.parent or record.name in applied:
                continue
            if record.name != DEFAULT_NAME:
                newest.setdefault((record.name, ""), record)
            elif record.state != State.CANCELLED:
                newest.setdefault((record.name, record.document), record)
        sources = [(name, one.source, "") for name, one in applied.items()]
        for record in newest.values():
            sources.append(
                (record.name, await self._engine.store.document(record.document), record.id)
            )

        usage = {}
        for name, source, run_id in sources:
            try:
                network = self._engine.compile(source, name)
            except DocumentError:
                continue
            update = self.plan(network, is_unnamed=bool(run_id) and _has_default_name(network))
            if update.entry:
                usage[update.entry] = update.declared
                if update.is_unnamed:
                    self._unnamed.hold(update.entry, run_id)
        self._catalog.add_usage(usage)

    def _is_unnamed(self, run: Run) -> bool:
        """A run of a file called document.xml has the default name too, but its entry has a name."""
        if not _has_default_name(run.network):
            return False
        return self._unnamed.is_holder(run.id) or self._catalog.entry(DEFAULT_NAME) is NOTHING

    def _other_users(self, update: CatalogUpdate, stream: str) -> list[str]:
        own = update.entry, update.replacing
        return [entry for entry in self._catalog.users(stream) if entry not in own]

    def _explain(self, update: CatalogUpdate, shortened: ShortenedRetention) -> str:
        stream = shortened["stream"]
        present_s = self._catalog.retention_s(stream)
        present = "ever" if present_s == math.inf else format_duration(present_s)
        message = (
            f"the stream {stream!r} is kept for {present}, and "
            f'retain="{format_duration(shortened["retain_s"])}" would shorten that for its '
            f"{shortened['events']:,} stored events"
        )
        if users := self._other_users(update, stream):
            names = (repr(user) if user.isprintable() else "an unnamed document" for user in users)
            message += f" and for {', '.join(dict.fromkeys(names))}"
        return f"{message} (to do so, give --shorten {stream})"


def _has_default_name(network: Network) -> bool:
    return not network.document.name and network.document_name == DEFAULT_NAME
