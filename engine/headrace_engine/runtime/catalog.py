"""The catalog: the one owner of what has been declared about each stream.

It stores two things. Each document has an *entry*, its `Declarations`, which the next version of
that document replaces. Connector bindings, views, cubes, and who reads and writes a stream, are
derived from the entries. Each stream has a *record format* and a *retention*, which documents
update and which outlast them, as the stream's events do.

Only a command that brings a document writes here: submit, apply, or a change by hand. Executing a
run never does, so no rerun, scheduled run or child can bring back what an older document said.

The warehouse and retention read the catalog whenever they need it. The connector manager and the
stream writers listen to `changes`, so what they store commits together with the declaration.
"""

import math
from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from headrace_dscl.elements.document import Stream
from headrace_engine.listeners import Listeners
from headrace_engine.runtime.declarations import (
    NOTHING,
    ConnectorBinding,
    CubeDefinition,
    Declarations,
    RecordFormat,
)
from headrace_engine.storage.keys import CatalogKey
from headrace_engine.storage.state_tree import StateTree


class _Entry(Struct, frozen=True):
    """A document's declarations. Of two views or cubes with one name, the higher version counts."""

    declarations: Declarations
    version: int


class Catalog:
    """What documents have declared. Every change commits with the journal's next transaction."""

    def __init__(self, tree: StateTree) -> None:
        self._tree = tree
        self._entries = tree.child(CatalogKey.DOCUMENTS)
        self._formats = tree.child(CatalogKey.FORMATS)
        self._retentions = tree.child(CatalogKey.RETENTIONS)
        self.changes: Listeners[Declarations] = Listeners()
        """Told of each entry that has just been stored, and of `NOTHING` when one has ended."""
        in_order = sorted(self._entries.values, key=self._version)
        self._last_version = max(map(self._version, in_order), default=0)
        self._definers = {name: None for name in in_order if self.entry(name).defines_anything}
        """The documents that have a binding, a view or a cube, the latest last. Most have none."""

    # Reading.

    def entry(self, document: str) -> Declarations:
        stored = self._entries.get(document, _Entry)
        return stored.declarations if stored else NOTHING

    def entries(self) -> dict[str, Declarations]:
        """Return the entries by document."""
        return {document: self.entry(document) for document in self._entries.values}

    def declared_streams(self) -> list[str]:
        return list(self._formats.values)

    def record_format(self, stream: str) -> Stream | None:
        """Return all that documents have said of how to read a stream's records."""
        stored = self._formats.get(stream, RecordFormat)
        return stored.as_element(stream) if stored else None

    def retention_s(self, stream: str) -> float:
        """Return how long a stream keeps its events, which is infinite by default."""
        return self._retentions.get(stream, float) or math.inf

    def retentions(self) -> dict[str, float]:
        """Return the retention, in seconds, of each stream that does not keep its events for ever."""
        return {stream: self.retention_s(stream) for stream in self._retentions.values}

    def bindings(self, apart_from: str | None = None) -> list[ConnectorBinding]:
        """Return each binding once. `apart_from` is a document to leave out."""
        entries = [self.entry(name) for name in self._definers if name != apart_from]
        return list(dict.fromkeys(binding for entry in entries for binding in entry.bindings))

    def views(self) -> dict[str, str]:
        """Return the SQL of each view, by name."""
        entries = map(self.entry, self._definers)
        return {name: sql for entry in entries for name, sql in entry.views.items()}

    def cubes(self) -> dict[str, CubeDefinition]:
        entries = map(self.entry, self._definers)
        return {name: cube for entry in entries for name, cube in entry.cubes.items()}

    def users(self, stream: str) -> list[str]:
        """Return the documents that declare, read or write a stream."""
        return [document for document, entry in self.entries().items() if entry.uses(stream)]

    def differences(self, document: str, declared: Declarations) -> Iterator[str]:
        """Yield, in words, each part of a document's declarations that is not in force."""
        entry = self.entry(document)
        if set(entry.bindings) != set(declared.bindings):
            yield "sources and sinks"
        if not _is_in_force(declared.retain_s, entry.retain_s, self.retentions):
            yield "retention"
        if self._changed_formats(declared):
            yield "record formats"
        if not _is_in_force(declared.views, entry.views, self.views):
            yield "views"
        if not _is_in_force(declared.cubes, entry.cubes, self.cubes):
            yield "cubes"
        if set(entry.inherited_inputs) != set(declared.inherited_inputs):
            yield 'pipelines with start="last-run"'

    # Writing.

    def declare(self, document: str, declared: Declarations, replacing: str | None = None) -> None:
        """Put a document's declarations in force, in place of those that it had.

        `replacing` is the name that the document had until now, if that was another. The caller
        has decided that any shorter retention is wanted.
        """
        previous = document if replacing is None else replacing
        earlier = self.entry(previous)
        is_same = previous == document and earlier == declared
        if is_same and (declared is NOTHING or not any(self.differences(document, declared))):
            return
        self._put(previous, NOTHING, 0)
        self._definers.pop(document, None)  # So that it becomes the latest.
        self._last_version += 1
        self._put(document, declared, self._last_version)
        for stream, merged in self._changed_formats(declared).items():
            self._formats.set(stream, merged)
        for stream, span_s in declared.retain_s.items():
            self._retentions.set(stream, span_s)
        for stream in earlier.retain_s.keys() - declared.retain_s.keys():
            # To fall back on another document's shorter retention would delete events unasked.
            wanted = (entry.retain_s.get(stream) for entry in self.entries().values())
            if self.retention_s(stream) not in wanted:
                self._retentions.drop(stream)
        self.changes.notify(declared)

    def remove(self, document: str) -> None:
        """End a document's entry. Its streams keep their record formats and their retention."""
        self._amend(document, NOTHING)

    def unbind(self, stream: str) -> None:
        """End a stream's sources and sinks, until a document declares them again."""
        for document, entry in self.entries().items():
            kept = [binding for binding in entry.bindings if binding.stream != stream]
            self._amend(document, replace(entry, bindings=kept))

    def expect_no_runs(self, document: str) -> None:
        """Stop counting a document's next run among the consumers of its streams."""
        self._amend(document, replace(self.entry(document), inherited_inputs=[]))

    def copy_definitions(self, other: Catalog) -> None:
        """Take over another catalog's record formats, views and cubes, but no connector."""
        formats = {
            name: other._formats.get(name, RecordFormat) or RecordFormat()
            for name in other.declared_streams()
        }
        self.declare("", Declarations(streams=formats, views=other.views(), cubes=other.cubes()))

    # Completing a migration. Format 1 did not store who reads and writes a stream, and to find
    # that out takes a compiler, which a step of a migration does not have.

    @property
    def lacks_usage(self) -> bool:
        return CatalogKey.LACKS_USAGE in self._tree.values

    def add_usage(self, documents: Mapping[str, Declarations]) -> None:
        """Record which streams those documents use, and leave all else as it was migrated."""
        for document, declared in documents.items():
            completed = replace(
                self.entry(document),
                streams=declared.streams,
                inherited_inputs=declared.inherited_inputs,
                reads=declared.reads,
                writes=declared.writes,
            )
            self._put(document, completed, self._version(document))
        self._tree.drop(CatalogKey.LACKS_USAGE)

    def _amend(self, document: str, declared: Declarations) -> None:
        if declared != self.entry(document):
            self._put(document, declared, self._version(document))
            self.changes.notify(declared)

    def _put(self, document: str, declared: Declarations, version: int) -> None:
        if declared == NOTHING:
            self._entries.drop(document)
        else:
            self._entries.set(document, _Entry(declared, version))
        if declared.defines_anything:
            self._definers[document] = None
        else:
            self._definers.pop(document, None)

    def _version(self, document: str) -> int:
        stored = self._entries.get(document, _Entry)
        return stored.version if stored else 0

    def _changed_formats(self, declared: Declarations) -> dict[str, RecordFormat]:
        """Return the record formats that those declarations would change, as they would become."""
        changed = {}
        for stream, stated in declared.streams.items():
            present = self._formats.get(stream, RecordFormat)
            updated = (present or RecordFormat()).updated(stated)
            if updated != present:
                changed[stream] = updated
        return changed


def _is_in_force(
    declared: Mapping[str, object],
    stored: Mapping[str, object],
    in_force: Callable[[], Mapping[str, object]],
) -> bool:
    """Whether a document's entry has these definitions, and no later document has overruled one."""
    return declared == stored and (not declared or declared.items() <= in_force().items())
