"""Lets all readers of a batch share what one of them computes from its columns.

The pipelines and rules of one stream get slices of the same Arrow buffers, which never change. So
the addresses of its buffers identify a column's values, for as long as something keeps the buffers
from being freed. A remembered result keeps them. All callers get the same result, so what they go
on to compute from that can be shared too.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from functools import wraps
from typing import Any

import pyarrow as pa
import xxhash
from msgspec import Struct

from headrace_broker.memory import usage
from headrace_engine.rows.schema import Column, Table

_BYTES_MAX = 16 * 2**20
"""How much memory the remembered arguments and results may hold."""
_POPULAR_BYTES_MAX = 128 * 2**20
"""The same while any result is popular, as many readers then have large batches."""
_POPULAR_HITS = 4
_RESULTS_MAX = 1024
_CHUNKS_MAX = 256
_LONG_ROWS = 4096


class ByValue(Struct, frozen=True):
    """An argument that is identified by its values, as rows from a stage's own state must be."""

    table: Table


class Holder:
    """The base of a result that keeps columns in its attributes, so that their memory is counted."""


class _Entry(Struct):
    """A result, with the arguments whose buffers identify it."""

    result: Any
    arguments: tuple[Any, ...]
    buffers: dict[int, int]
    """The size of each buffer that those hold, by its address."""
    hits: int = 0


class _Results:
    """The most recently used results. A buffer that several of them hold is counted once."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._holders: Counter[tuple[int, int]] = Counter()
        """By the address and size of a buffer: how many entries hold it."""
        self._size_bytes = 0
        self._popular_count = 0
        self._lock = threading.Lock()
        usage.reclaimables.add(self)

    def get(self, key: Hashable) -> _Entry | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry:
                self._entries.move_to_end(key)
                entry.hits += 1
                if entry.hits == _POPULAR_HITS:
                    self._popular_count += 1
            return entry

    def add(self, key: Hashable, entry: _Entry) -> _Entry:
        """Return the entry to use, which is another thread's if that has been quicker."""
        with self._lock:
            if key in self._entries:
                return self._entries[key]
            self._entries[key] = entry
            for address, size_bytes in entry.buffers.items():
                if not self._holders[address, size_bytes]:
                    self._size_bytes += size_bytes
                self._holders[address, size_bytes] += 1
            while self._is_overfull():
                self._evict_oldest()
            return entry

    def reclaim(self) -> None:
        with self._lock:
            while self._entries:
                self._evict_oldest()

    def _is_overfull(self) -> bool:
        bytes_max = _POPULAR_BYTES_MAX if self._popular_count else _BYTES_MAX
        return self._size_bytes > bytes_max or len(self._entries) > _RESULTS_MAX

    def _evict_oldest(self) -> None:
        _, entry = self._entries.popitem(last=False)
        if entry.hits >= _POPULAR_HITS:
            self._popular_count -= 1
        for address, size_bytes in entry.buffers.items():
            self._holders[address, size_bytes] -= 1
            if not self._holders[address, size_bytes]:
                del self._holders[address, size_bytes]
                self._size_bytes -= size_bytes


_results = _Results()


def shared[*Arguments, Result](
    function: Callable[[*Arguments], Result],
) -> Callable[[*Arguments], Result]:
    """Remember the latest results of a pure function of columns, tables and hashable values.

    A caller must not change the result that it gets.
    """

    @wraps(function)
    def remembering(*arguments: *Arguments) -> Result:
        try:
            key = function, *map(_identity, arguments)
        except _NoIdentityError:
            return function(*arguments)
        entry = _results.get(key)
        if entry is None:
            computed = function(*arguments)
            kept = tuple(value for value in arguments if not isinstance(value, ByValue))
            buffers = {root.address: root.size for root in _roots((computed, *kept))}
            entry = _results.add(key, _Entry(computed, kept, buffers))
        result: Result = entry.result
        return result

    return remembering


def shared_if_long[Result](function: Callable[[Column], Result]) -> Callable[[Column], Result]:
    """Like `shared`, for a function that takes less time on a short column than remembering would."""
    remembering = shared(function)
    return lambda values: (function if len(values) < _LONG_ROWS else remembering)(values)


class _NoIdentityError(Exception):
    """A column has too many chunks, or is nested and has further offsets that are not looked at."""


def _identity(argument: Any) -> Hashable:
    match argument:
        case pa.Array() | pa.ChunkedArray():
            return _places(argument)
        case pa.Table():
            return *argument.column_names, *map(_places, argument.columns)
        case ByValue(table):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
            return xxhash.xxh3_128_digest(sink.getvalue())
    identity: Hashable = argument
    return identity


def _places(values: Column) -> Hashable:
    kind = values.type
    chunks = _chunks(values)
    if pa.types.is_nested(kind) or pa.types.is_dictionary(kind) or len(chunks) > _CHUNKS_MAX:
        raise _NoIdentityError
    places = [(chunk.offset, len(chunk), *map(_address, chunk.buffers())) for chunk in chunks]
    return kind, isinstance(values, pa.ChunkedArray), *places


def _chunks(values: Column) -> list[Column]:
    return list(values.chunks) if isinstance(values, pa.ChunkedArray) else [values]


def _address(buffer: Any) -> int | None:
    return None if buffer is None else int(buffer.address)


def _roots(value: Any) -> Iterator[Any]:
    """Yield the buffers that a value holds. A column that lies within a stored batch holds all of it."""
    match value:
        case pa.Array() | pa.ChunkedArray():
            for chunk in _chunks(value):
                yield from (_root(buffer) for buffer in chunk.buffers() if buffer is not None)
        case pa.Table():
            yield from _roots(tuple(value.columns))
        case dict():
            yield from _roots(tuple(value.values()))
        case Holder():
            yield from _roots(vars(value))
        case tuple():
            for item in value:
                yield from _roots(item)


def _root(buffer: Any) -> Any:
    return buffer if buffer.parent is None else _root(buffer.parent)
