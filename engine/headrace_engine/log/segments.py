"""Which segments hold the older part of each stream, and which files may be deleted.

The catalogue lists the segments that count. A file is deleted only if the store lists it as
garbage: from before it is written until the catalogue has it, and again once it is replaced or
has expired. So a file that Headrace did not write, or that a newer copy of the database lists, stays.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa

from headrace_dscl.network import digest
from headrace_engine.log import segment_files
from headrace_engine.log.segment_files import OFFSET
from headrace_engine.rows.tables import Table
from headrace_engine.storage.keys import ServerKey
from headrace_engine.storage.manifest import Segment
from headrace_engine.storage.segment_store import SegmentStore
from headrace_engine.storage.state_tree import StateTree

_TRUSTED_S = 60.0
_RECHECK_BYTES_MAX = 2**28


class _Checked(NamedTuple):
    stamp: object
    time: float


class Segments:
    """The catalogue of a running store. Its changes commit with the journal."""

    def __init__(
        self, segment_store: SegmentStore, manifest: StateTree, garbage: StateTree
    ) -> None:
        self.segment_store = segment_store
        self._manifest = manifest
        self._garbage = garbage
        self._held: Counter[str] = Counter()
        self._checked: dict[str, _Checked] = {}

    def of(self, stream: str) -> list[Segment]:
        tree = self._manifest.child(stream)
        found = (tree.get(file, Segment) for file in tree.values)
        return sorted(filter(None, found), key=lambda segment: segment.start)

    def end(self, stream: str) -> int:
        """The events before this offset are in segments, and the rest in the store."""
        return self._manifest.get(stream, int) or 0

    def move_end(self, stream: str, stop: int) -> None:
        self._manifest.set(stream, stop)

    def reserve(self, file: str) -> None:
        """Make this durable before the file is written, so that a crash leaves nothing behind."""
        self._garbage.set(file, True)

    def replace(self, stream: str, old: Iterable[Segment], new: Iterable[Segment]) -> None:
        for segment in old:
            self.unlist(stream, segment)
            self._garbage.set(segment.file, True)
        for segment in new:
            self._manifest.child(stream).set(segment.file, segment)
            self._garbage.drop(segment.file)

    def unlist(self, stream: str, segment: Segment) -> None:
        """Take it out of the catalogue, and leave its file."""
        self._manifest.child(stream).drop(segment.file)
        self._checked.pop(segment.file, None)

    def expire(self, stream: str, first: int) -> None:
        """Drop those with no event from `first` on."""
        old = [segment for segment in self.of(stream) if segment.stop <= first]
        self.replace(stream, old, ())
        for segment in old:
            self.keep_columns(stream, segment)

    def keep_columns(self, stream: str, segment: Segment) -> None:
        """Queries may still name the columns of a segment that has gone."""
        self._schemas(stream).set(digest(segment.schema), segment.schema)

    def forgotten(self, stream: str) -> list[Table]:
        """Empty tables with the columns of the segments that have gone."""
        tree = self._schemas(stream)
        schemas = (pa.ipc.read_schema(pa.py_buffer(tree.get(key, bytes))) for key in tree.values)
        return [pa.Table.from_batches([], schema).drop_columns(OFFSET) for schema in schemas]

    def _schemas(self, stream: str) -> StateTree:
        return self._manifest.child(stream).child(ServerKey.FORGOTTEN_SCHEMAS)

    def by_stream(self) -> dict[str, list[Segment]]:
        return {stream: self.of(stream) for stream in self._manifest.values}

    @contextmanager
    def holding(self, segments: Iterable[Segment]) -> Iterator[None]:
        """Their files stay meanwhile, even if they are replaced."""
        files = Counter(segment.file for segment in segments)
        self._held += files
        try:
            yield
        finally:
            self._held -= files

    def check_before_scan(self, segments: Sequence[Segment]) -> None:
        """Raise `DamagedError` unless they match their checksums. It blocks.

        DuckDB opens the files itself, and may read little of each. So a file is checked when it is
        first scanned and whenever it has been written to. A disk's own decay leaves no such trace,
        so each scan also checks a bounded amount again, the longest unchecked first.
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
        self._checked.pop(segment.file, None)
        size = len(segment_files.checked_bytes(self.segment_store, segment))
        self._checked[segment.file] = checked
        return size

    @property
    def garbage(self) -> list[str]:
        """The files that can be deleted, once the journal is durable and no file is under way."""
        return [file for file in self._garbage.values if file not in self._held]

    async def delete(self, garbage: Iterable[str]) -> None:
        for file in garbage:
            await asyncio.to_thread(self.segment_store.delete, file)
            self._garbage.drop(file)
            self._checked.pop(file, None)
