"""Lets all readers of a batch share what one of them computes from its columns.

The pipelines and rules of one stream get slices of the same Arrow buffers, which never change. So
the addresses of its buffers identify a column's values, for as long as something keeps the buffers
from being freed. A remembered result keeps them.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, NamedTuple

import pyarrow as pa
import xxhash

from headrace_engine.rows import tables
from headrace_engine.rows.schema import Column

_BYTES_MAX = 16 * 2**20
"""How much memory the remembered arguments may hold. Their results are of a like size."""
_POPULAR_BYTES_MAX = 96 * 2**20
"""The same while any result is popular, as many readers are then spread over several batches."""
_POPULAR_HITS = 4
_RESULTS_MAX = 256
_CHUNKS_MAX = 64


class _Entry(NamedTuple):
    """A result, with the arguments whose buffers identify it."""

    result: Any
    arguments: tuple[Any, ...]
    size_bytes: int


class _Results:
    """The most recently used results."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._size_bytes = 0
        self._hits: Counter[Hashable] = Counter()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _Entry | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry:
                self._entries.move_to_end(key)
                self._hits[key] += 1
            return entry

    def add(self, key: Hashable, entry: _Entry) -> None:
        with self._lock:
            if key in self._entries:
                return  # Another thread has computed it meanwhile.
            self._entries[key] = entry
            self._size_bytes += entry.size_bytes
            is_popular = max(self._hits.values(), default=0) >= _POPULAR_HITS
            bytes_max = _POPULAR_BYTES_MAX if is_popular else _BYTES_MAX
            while self._size_bytes > bytes_max or len(self._entries) > _RESULTS_MAX:
                evicted, oldest = self._entries.popitem(last=False)
                del self._hits[evicted]
                self._size_bytes -= oldest.size_bytes


_results = _Results()


def shared[*Arguments, Result](
    function: Callable[[*Arguments], Result],
) -> Callable[[*Arguments], Result]:
    """Remember the latest results of a pure function of columns and hashable values.

    An argument may also be a small table, which is identified by its values and not by its buffers.
    A caller must not change the result that it gets.
    """

    @wraps(function)
    def remembering(*arguments: *Arguments) -> Result:
        if not all(map(_can_identify, filter(_is_column, arguments))):
            return function(*arguments)
        key = function, *map(_identity, arguments)
        entry = _results.get(key)
        if entry is None:
            size_bytes = sum(map(_size_bytes, arguments))
            entry = _Entry(function(*arguments), arguments, size_bytes)
            _results.add(key, entry)
        result: Result = entry.result
        return result

    return remembering


def _is_column(value: object) -> bool:
    return isinstance(value, pa.Array | pa.ChunkedArray)


def _can_identify(values: Column) -> bool:
    """Whether a column is quick to identify. A nested one has further offsets, which are not looked at."""
    kind = values.type
    if pa.types.is_nested(kind) or pa.types.is_dictionary(kind):
        return False
    return isinstance(values, pa.Array) or values.num_chunks <= _CHUNKS_MAX


def _size_bytes(value: Any) -> int:
    """Return how much memory a value keeps. A column that lies within a stored batch keeps all of it."""
    if isinstance(value, pa.Table):
        return sum(map(_size_bytes, value.columns))
    if not _is_column(value):
        return 0
    chunks = value.chunks if isinstance(value, pa.ChunkedArray) else [value]
    roots = (_root(buffer) for chunk in chunks for buffer in chunk.buffers() if buffer is not None)
    return sum({root.address: root.size for root in roots}.values())


def _root(buffer: Any) -> Any:
    return buffer if buffer.parent is None else _root(buffer.parent)


def _identity(argument: Any) -> Hashable:
    if isinstance(argument, pa.Table):
        return xxhash.xxh3_128_digest(tables.pack(argument))
    return _places(argument) if _is_column(argument) else argument


def _places(values: Column) -> Hashable:
    is_chunked = isinstance(values, pa.ChunkedArray)
    places = [
        (chunk.offset, len(chunk), *map(_address, chunk.buffers()))
        for chunk in (values.chunks if is_chunked else [values])
    ]
    return values.type, is_chunked, *places


def _address(buffer: Any) -> int | None:
    return None if buffer is None else int(buffer.address)
