"""Finds how much memory reading Arrow IPC would take, from its metadata alone.

Arrow's reader allocates whatever a compressed buffer says that it needs, and has no limit to set.
pyarrow does not show a message's buffers, so this reads them from the message's FlatBuffer. The
numbers of the fields are those of `Message.fbs` and `File.fbs` in Arrow's format.
"""

import struct
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

FILE_MAGIC = b"ARROW1"
_ARRAY_BYTES = 256
"""About what Arrow allocates to describe one array."""
_OLD_COMPRESSION_KEY = b"ARROW:experimental_compression"

_MESSAGE_HEADER = 2
_BATCH_NODES, _BATCH_BUFFERS, _BATCH_COMPRESSION = 1, 2, 3
_DICTIONARY_ID, _DICTIONARY_BATCH, _DICTIONARY_IS_DELTA = 0, 1, 2
_FOOTER_DICTIONARIES, _FOOTER_BATCHES = 2, 3


class _FlatTable(NamedTuple):
    """A table in a FlatBuffer. Reading beyond the data raises `struct.error`."""

    data: bytes
    start: int

    @classmethod
    def root(cls, data: bytes) -> _FlatTable:
        return cls(data, _number("<I", data, 0))

    def position(self, field: int) -> int:
        """Return where a field is, or 0 if it is absent."""
        vtable = self.start - _number("<i", self.data, self.start)
        entry = 4 + 2 * field
        if entry >= _number("<H", self.data, vtable):
            return 0
        offset = _number("<H", self.data, vtable + entry)
        return self.start + offset if offset else 0

    def number(self, field: int, layout: str) -> int:
        position = self.position(field)
        return _number(layout, self.data, position) if position else 0

    def table(self, field: int) -> _FlatTable:
        return _FlatTable(self.data, self.position(field) + self.number(field, "<I"))

    def structs(self, field: int, layout: str) -> Iterator[tuple[int, ...]]:
        if not self.position(field):
            return iter(())
        start = self.table(field).start + 4
        size_bytes = _number("<I", self.data, start - 4) * struct.calcsize(layout)
        return struct.iter_unpack(layout, self.data[start : start + size_bytes])


def _number(layout: str, data: Any, position: int) -> int:
    return int(struct.unpack_from(layout, data, position)[0])


def exceeds(data: bytes | memoryview, bytes_max: int) -> bool:
    """Return whether the buffers of a stream or a file, decompressed, are over `bytes_max`.

    Raises `ValueError` or `OSError` if its metadata is damaged.
    """
    total_bytes = 0
    dictionary_bytes = Counter[int]()
    try:
        for message, body in _messages(pa.py_buffer(data)):
            if message.type == "record batch":
                total_bytes += _batch_bytes(_header(message), body)
            elif message.type == "dictionary":
                header = _header(message)
                key = header.number(_DICTIONARY_ID, "<q")
                # A delta makes a new copy of the whole dictionary.
                if not header.number(_DICTIONARY_IS_DELTA, "<B"):
                    dictionary_bytes[key] = 0
                dictionary_bytes[key] += _batch_bytes(header.table(_DICTIONARY_BATCH), body)
                total_bytes += dictionary_bytes[key]
            if total_bytes > bytes_max:
                return True
    except struct.error, EOFError, IndexError, OverflowError:
        raise ValueError("its metadata is damaged") from None
    return False


def _messages(data: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each message that Arrow would read, with its body. A file may list one many times."""
    if data[: len(FILE_MAGIC)].to_pybytes() != FILE_MAGIC:
        for message in pa.ipc.MessageReader.open_stream(data):
            yield message, message.body
        return
    footer_stop = len(data) - len(FILE_MAGIC) - 4
    footer_start = footer_stop - _number("<i", data, footer_stop)
    footer = _FlatTable.root(data[footer_start:footer_stop].to_pybytes())
    for field in _FOOTER_DICTIONARIES, _FOOTER_BATCHES:
        for offset, metadata_bytes, _ in footer.structs(field, "<qi4xq"):
            yield pa.ipc.read_message(data[offset:]), data[offset + metadata_bytes :]


def _header(message: Any) -> _FlatTable:
    return _FlatTable.root(message.metadata.to_pybytes()).table(_MESSAGE_HEADER)


def _batch_bytes(batch: _FlatTable, body: Any) -> int:
    is_compressed = batch.position(_BATCH_COMPRESSION) or _OLD_COMPRESSION_KEY in batch.data
    size_bytes = _ARRAY_BYTES * (1 + sum(1 for _ in batch.structs(_BATCH_NODES, "<qq")))
    for offset, length in batch.structs(_BATCH_BUFFERS, "<qq"):
        # A compressed buffer begins with the size that it will have.
        stated = _number("<q", body or b"", offset) if is_compressed and length else 0
        size_bytes += max(stated, length, 0)
    return size_bytes
