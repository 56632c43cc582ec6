"""Durable storage: the `Store` interface, its records, and its two implementations.

A store is a database plus a segment store. The database holds runs and their attempts, small
*entries* that are loaded into memory, *keyed state* that is read on demand, and the *tail* of each
stream, which is its newest batches. The embedded store keeps only pointers to those, and their bytes
in log files. Older events are in segment files. The engine's state is written by one method,
`Store.commit`, which applies a `Changes` atomically.

Only one process may write. Each new writer raises the store's *epoch*, and the store refuses a
commit under an older epoch, which fences off a writer that has been replaced.

- `journal.py` collects changes in memory and commits them in groups. `state_tree.py` is the usual
  way to make such changes.
- `sqlite.py` is the embedded store, in the data directory that `directory.py` lays out.
- `postgres.py` is the store of a cluster, and `lease.py` decides which node may write to it.
- `segment_store.py` holds the segment files, `manifest.py` lists them, and `inventory.py` checks
  that the two agree.
- `purging.py` says how runs are deleted.
- `keys.py` names everything that is stored, and `migrations.py` upgrades an older format.
- `backup.py` and `copying.py` make and restore backups.
"""

from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec
from msgspec import Struct, field

from headrace_engine.storage.segment_store import SegmentStore

FORMAT_VERSION = 2
_READ_BYTES = 2**24
_encode_msgpack = msgspec.msgpack.Encoder().encode


class StoreError(Exception):
    """The store cannot be opened, read or written. What it had committed is intact."""


class SegmentStoreError(StoreError):
    """Some stored events cannot be read just now. The rest of the store may be sound."""


class StoreFullError(StoreError):
    """The disk had no room for a transaction. That was rolled back, and the store can go on."""


class RunRecord(NamedTuple):
    """A row of the table `runs`: what is needed to list a run without loading its state."""

    id: str
    name: str
    document: str
    """The digest of the run's document."""
    state: str
    started: float
    ended: float | None
    fault: bytes | None
    wake: float | None = None
    """When a parked run is due."""
    parent: str | None = None


class RunFilter(NamedTuple):
    """Selects the runs that match every field that is given. Only `states` selects hidden runs."""

    id: str | None = None
    name: str | None = None
    states: tuple[str, ...] = ()
    before: str | None = None
    """A run's id. Only older runs match."""
    ended_before: float | None = None
    parent: str | None = None


class DueRun(NamedTuple):
    """A parked run, and the time at which it must be woken."""

    id: str
    wake: float


class AttemptRecord(NamedTuple):
    """One attempt of an activity, as the run's history shows it."""

    run: str
    slot: int
    """A record replaces the one in its slot. Slots from 0 form a ring; negative ones are used once."""
    activity: str
    turn: str
    """The iteration numbers of the enclosing loops, joined by dots."""
    attempt: int
    endpoint: str | None
    started: float
    duration_s: float | None
    """None if an earlier run's result was reused."""
    fault: bytes | None
    service: str | None
    inputs: bytes | None
    signature: str | None
    """Equal for calls that make the same request. It is set if a rerun may reuse the result."""
    result: bytes | None


def pack_attempt(attempt: AttemptRecord) -> bytes:
    """Encode the fields after `run` and `slot`, which have columns of their own."""
    return _encode_msgpack(attempt[2:])


def unpack_attempts(run: str, rows: Iterable[tuple[int, bytes]]) -> list[AttemptRecord]:
    """Decode rows of a slot and a packed attempt. Return the attempts, oldest first."""
    attempts = (AttemptRecord(run, slot, *msgspec.msgpack.decode(data)) for slot, data in rows)
    return sorted(attempts, key=lambda record: (record.started, abs(record.slot)))


class BatchRecord(NamedTuple):
    """The events of a stream from the offset `start` up to, but not including, `stop`."""

    stream: str
    partition: int
    """Always 0, as a stream has one partition."""
    start: int
    stop: int
    data: bytes | memoryview
    """The encoded events, followed by their checksum. Empty if the store has lost the bytes."""


class FileMismatch(NamedTuple):
    """How a store's files differ from what its database says of them."""

    missing: list[str]
    """The files that the database needs, and that are not there."""
    unknown: list[str]
    """The files with events that the database does not know. They may be the only copy."""
    ahead: list[str]
    """The log files that the database knows, but that go on past its last commit."""


class ValueSize(NamedTuple):
    """One value of keyed state, without its content."""

    owner: str
    key: str
    size_bytes: int


class Changes(Struct):
    """Everything that one transaction writes."""

    documents: dict[str, bytes] = field(default_factory=dict)
    """The source text of documents, by digest."""
    runs: dict[str, RunRecord] = field(default_factory=dict)
    attempts: list[AttemptRecord] = field(default_factory=list)
    entries: dict[tuple[str, str], bytes | None] = field(default_factory=dict)
    """By owner and key. None deletes the entry."""
    dropped: list[tuple[str, str]] = field(default_factory=list)
    """Owners and prefixes of keys whose entries are deleted, before `entries` is applied."""
    cleared: list[str] = field(default_factory=list)
    """Prefixes of owners whose keyed state is deleted, before `keyed_state` is applied."""
    keyed_state: dict[tuple[str, str], bytes | None] = field(default_factory=dict)
    """By owner and key. None deletes the value."""
    batches: list[BatchRecord] = field(default_factory=list)
    trimmed: dict[str, int] = field(default_factory=dict)
    """By stream: the offset up to which batches are deleted, as they are in segments or have expired."""
    format: int | None = None
    """The store's new format, if this transaction is a migration."""


class RunStore(Protocol):
    """Reads runs, their documents and their attempts, and the entries of any owner."""

    async def runs(self, wanted: RunFilter, limit: int) -> list[RunRecord]:
        """Return the matching runs, newest first. A negative `limit` means no limit."""

    async def next_due_runs(self, limit: int) -> list[DueRun]:
        """Return the parked runs that are due first, earliest first."""

    async def count_runs_by_state(self) -> dict[str, int]:
        """Return the number of runs in each state."""

    async def document(self, digest: str) -> bytes:
        """Return the source text of a stored document."""

    async def entries(self, owner: str) -> list[tuple[str, bytes]]:
        """Return the key and value of all of an owner's entries, which are few enough for memory."""

    async def attempts(self, run: str) -> list[AttemptRecord]:
        """Return a run's stored attempts, oldest first."""


class KeyedStateStore(Protocol):
    """Reads keyed state, such as that of stages. One owner may have more than fits in memory."""

    async def keyed_state(self, owner: str, keys: list[str]) -> dict[str, bytes]:
        """Return the values of these keys. A key that has no value is left out."""

    async def scan(self, owner: str, start: str, stop: str, limit: int) -> list[tuple[str, bytes]]:
        """Return the first keys and values with `start <= key < stop`, in order of code points."""

    async def value_sizes(self, prefixes: list[str], limit: int) -> list[ValueSize]:
        """Return up to `limit` of the values of the owners whose names have these prefixes."""


class LogStore(Protocol):
    """Reads the events of streams."""

    segments: SegmentStore
    """Where the older part of the log is kept."""
    epoch: int
    """The fencing token under which this process commits. Each new writer has a higher epoch."""

    async def batches(
        self, stream: str, start: int, stop: int, bytes_max: int
    ) -> list[BatchRecord]:
        """Return the batches that hold these offsets, in order. Stop early at `bytes_max`."""

    async def batch_bytes(self, stream: str, start: int, stop: int) -> int:
        """Return the stored size of the batches that end after `start`, and no later than `stop`."""


class Store(RunStore, KeyedStateStore, LogStore, Protocol):
    """All that the engine needs of a database. tests/cluster/test_stores.py is its contract."""

    async def format(self) -> int:
        """Return the version of the stored format, which `migrations.migrate` raises."""

    async def commit(self, changes: Changes) -> None:
        """Apply all of the changes or none, and return once they would survive a power cut."""

    async def hide_runs(self, run_ids: list[str]) -> None:
        """Begin to delete runs that nothing will write to again.

        This and the next three methods work in small transactions between the commits. Call one at
        a time. They may raise `StoreFullError`, and can be called again after that.
        """

    async def purge_runs(self, run_ids: list[str]) -> None:
        """Delete hidden runs, with their attempts, entries and keyed state."""

    async def purge_documents(self) -> None:
        """Delete the documents that no run refers to."""

    async def shrink(self, is_urgent: bool) -> None:
        """Give the database's free space back: all of it if urgent, or else if there is much."""

    async def reclaim_space(self, on_damage: Callable[[str, str], None]) -> None:
        """Keep freeing the space of trimmed batches until cancelled, if that takes any work.

        If a damaged file prevents that, `on_damage` is given its path, and what is wrong with it.
        """

    async def compare_log_files(self) -> FileMismatch:
        """Check the log files, if the store has any. Paths are relative to the data directory."""

    async def copy_to(self, file: Path) -> None:
        """Write a consistent copy of all but the segments as one SQLite file, while commits go on."""

    async def aclose(self) -> None:
        """Release what the store holds open."""


async def batches_between(
    store: LogStore, stream: str, start: int, stop: int
) -> AsyncIterator[list[BatchRecord]]:
    """Yield all the batches that hold these offsets, in lists that fit easily in memory."""
    while start < stop:
        batches = await store.batches(stream, start, stop, _READ_BYTES)
        if not batches:
            return
        yield batches
        start = batches[-1].stop
