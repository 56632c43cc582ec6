"""The manifest of a running engine: which segments each stream has, and which files may be deleted.

Only the files that the manifest lists are part of the log. A file is deleted only if the store marks
it as garbage. It has that mark from before it is written until the manifest lists it, and again once
it has been replaced or has expired. So Headrace never deletes a file that it did not write, or one
that only a newer copy of the database lists.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from headrace_engine.log import segment_files
from headrace_engine.log.segment_layout import read_schema
from headrace_engine.rows.tables import HIDDEN
from headrace_engine.storage.keys import ServerKey
from headrace_engine.storage.manifest import Segment
from headrace_engine.storage.segment_store import SegmentStore
from headrace_engine.storage.state_tree import StateTree

_TRUSTED_S = 60.0
_RECHECK_BYTES_MAX = 2**28
_REMEMBERED_COLUMNS_MAX = 1024
_REMEMBERED = "columns"


class _Checked(NamedTuple):
    """When a file last matched its checksum, and its `SegmentStore.stamp` at that time."""

    stamp: object
    time: float


class Segments:
    """Reads and changes the manifest and the garbage list. Changes commit with the journal."""

    def __init__(
        self, segment_store: SegmentStore, manifest: StateTree, garbage: StateTree
    ) -> None:
        self.segment_store = segment_store
        self._manifest = manifest
        self._garbage = garbage
        self._held: Counter[str] = Counter()
        """By file: how many readers are using it."""
        self._checked: dict[str, _Checked] = {}

    def of(self, stream: str) -> list[Segment]:
        """Return a stream's segments, in order of their first offsets."""
        tree = self._manifest.child(stream)
        found = (tree.get(file, Segment) for file in tree.values)
        return sorted(filter(None, found), key=lambda segment: segment.start)

    def end(self, stream: str) -> int:
        """Return the offset at which a stream's segments end and its tail in the store begins."""
        return self._manifest.get(stream, int) or 0

    def move_end(self, stream: str, stop: int) -> None:
        """Record that a stream's events before `stop` are now in segments."""
        self._manifest.set(stream, stop)

    def reserve(self, file: str) -> None:
        """Mark a new file as garbage. Commit this before writing it, so that a crash leaks no file."""
        self._garbage.set(file, True)

    def replace(self, stream: str, old: Iterable[Segment], new: Iterable[Segment]) -> None:
        """List the `new` segments in place of the `old`, whose files become garbage."""
        for segment in old:
            self.unlist(stream, segment)
            self._garbage.set(segment.file, True)
        for segment in new:
            self._manifest.child(stream).set(segment.file, segment)
            self._garbage.drop(segment.file)

    def unlist(self, stream: str, segment: Segment) -> None:
        """Remove a segment from the manifest, without making its file garbage."""
        self._manifest.child(stream).drop(segment.file)
        self._checked.pop(segment.file, None)

    def expired(self, stream: str, start_offset: int) -> list[Segment]:
        """Return the segments that lie wholly before the log start offset."""
        return [segment for segment in self.of(stream) if segment.stop <= start_offset]

    def expire(self, stream: str, segment: Segment) -> None:
        """Make garbage of a segment whose events have all expired."""
        self.replace(stream, [segment], ())
        self.keep_columns(stream, segment)

    def keep_columns(self, stream: str, segment: Segment) -> None:
        """Remember the columns of a removed segment."""
        self.keep_schema(stream, read_schema(segment.schema))

    def keep_schema(self, stream: str, removed: Any) -> None:
        """Remember the columns of removed events, so that queries can still name them.

        Only so many columns are remembered, the latest, each with the last type that it had.
        """
        columns: dict[str, Any] = {}
        for schema in [*self.removed_schemas(stream), removed]:
            for field in schema:
                earlier = columns.pop(field.name, pa.null())
                columns[field.name] = earlier if pa.types.is_null(field.type) else field.type
        visible = [(name, arrow) for name, arrow in columns.items() if not name.startswith(HIDDEN)]
        tree = self._schemas(stream)
        for key in tree.values.keys() - {_REMEMBERED}:  # Format 1 has an entry for each schema.
            tree.drop(key)
        remembered = pa.schema(visible[-_REMEMBERED_COLUMNS_MAX:])
        tree.set(_REMEMBERED, remembered.serialize().to_pybytes())

    def removed_schemas(self, stream: str) -> list[Any]:
        """Return Arrow schemas with the columns that `keep_columns` has remembered."""
        tree = self._schemas(stream)
        return [read_schema(tree.get(key, bytes) or b"") for key in tree.values]

    def _schemas(self, stream: str) -> StateTree:
        return self._manifest.child(stream).child(ServerKey.FORGOTTEN_SCHEMAS)

    def by_stream(self) -> dict[str, list[Segment]]:
        """Return the segments of every stream that has been compacted."""
        return {stream: self.of(stream) for stream in self._manifest.values}

    @contextmanager
    def holding(self, segments: Iterable[Segment]) -> Iterator[None]:
        """Keep these segments' files from being deleted, even if they are replaced or expire."""
        files = Counter(segment.file for segment in segments)
        self._held += files
        try:
            yield
        finally:
            self._held -= files

    def check_before_scan(self, segments: Sequence[Segment]) -> None:
        """Raise `DamagedError` unless the files match their checksums. This blocks.

        DuckDB opens the files itself, and may read little of each. So a file is checked when it is
        first scanned, and whenever it has been written to. A disk's own decay leaves no such trace,
        so each scan also checks a bounded number of bytes again, the longest unchecked first.
        """
        now = time.monotonic()
        unchanged = []
        for segment in segments:
            stamp = self.segment_store.stamp(segment.file)
            known = self._checked.get(segment.file)
            if known is None or known.stamp != stamp:
                self._check(segment, _Checked(stamp, now))
            elif now - known.time > _TRUSTED_S and not self.segment_store.is_remote:
                unchanged.append((known, segment))
        budget = _RECHECK_BYTES_MAX
        for known, segment in sorted(unchanged, key=lambda pair: pair[0].time):
            budget -= self._check(segment, known._replace(time=now))
            if budget <= 0:
                break

    def _check(self, segment: Segment, checked: _Checked) -> int:
        """Verify a file's checksum, remember that it matched, and return the file's size."""
        self._checked.pop(segment.file, None)
        size = len(segment_files.checked_bytes(self.segment_store, segment))
        self._checked[segment.file] = checked
        return size

    @property
    def garbage(self) -> list[str]:
        """The garbage files that no reader holds.

        Delete them only once the journal is durable, and while no segment is being written.
        """
        return [file for file in self._garbage.values if file not in self._held]

    async def delete(self, garbage: Iterable[str]) -> None:
        """Delete these garbage files, and remove each from the garbage list."""
        for file in garbage:
            await asyncio.to_thread(self.segment_store.delete, file)
            self._garbage.drop(file)
            self._checked.pop(file, None)
