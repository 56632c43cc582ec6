"""Finds the rows of a lookup table by key, without a copy of the table."""

import threading
from collections.abc import Iterator, Sequence
from weakref import WeakValueDictionary

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import columns
from headrace_engine.rows.columns import keys_of
from headrace_engine.rows.tables import Column, Table
from headrace_engine.stages import Batch

SLICE_ROWS = 2**16
"""Hashing keys holds the GIL, and makes a Python object of each, so it is done in slices."""

_shared: WeakValueDictionary[tuple[int, tuple[str, ...]], TableIndex] = WeakValueDictionary()
_lock = threading.Lock()


class TableIndex:
    """The hash of each key of a table, in order, with the number of that key's last row."""

    def __init__(self, table: Batch) -> None:
        self._identity = table.rows
        """Keeps the table's `id` from being used again."""
        self._rows = table.rows.combine_chunks()  # Each `take` from chunks would copy them all.
        self._inputs = table.inputs.select(columns.key_names(table.inputs)).combine_chunks()
        parts = [columns.hashes(keys_of(part)) for part in _slices(self._inputs)]
        self._hashes = pa.concat_arrays(parts)
        del parts
        self._numbers = pc.sort_indices(self._hashes).cast(pa.uint32())
        self._hashes = self._hashes.take(self._numbers)
        self._drop_earlier_rows()

    @classmethod
    def of(cls, table: Batch, key: Sequence[str]) -> TableIndex | None:
        """Return the index that all lookups by these columns share, or None if there are no rows."""
        if not table.rows.num_rows:
            return None
        name = id(table.rows), tuple(key)
        if table.rows.num_rows <= SLICE_ROWS:
            return cls(table)
        with _lock:  # Building one takes memory, so large ones take turns.
            index = _shared.get(name) or cls(table)
            _shared[name] = index
            return index

    def find(self, hashes: Column) -> Batch:
        """Return the rows whose keys have these hashes."""
        _, places = columns.matches(self._hashes, hashes)
        numbers = self._numbers.take(places)
        return Batch(self._rows.take(numbers), self._inputs.take(numbers))

    def _drop_earlier_rows(self) -> None:
        """Keep one row of a key that is repeated. The sort is stable, so it is followed by its later rows."""
        may_repeat = pc.equal(self._hashes[:-1], self._hashes[1:])
        if not may_repeat.true_count:
            return
        pairs = pa.table({"row": self._numbers[:-1], "next": self._numbers[1:]}).filter(may_repeat)
        verdicts = [
            columns.contiguous(pc.equal(self._keys(part["row"]), self._keys(part["next"])))
            for part in _slices(pairs)
        ]
        repeats = pc.replace_with_mask(may_repeat, may_repeat, pa.concat_arrays(verdicts))
        is_kept = pa.concat_arrays([pc.invert(repeats), pa.array([True])])
        self._hashes = self._hashes.filter(is_kept)
        self._numbers = self._numbers.filter(is_kept)

    def _keys(self, numbers: Column) -> Column:
        return keys_of(self._inputs.take(numbers))


def _slices(table: Table) -> Iterator[Table]:
    return (table.slice(start, SLICE_ROWS) for start in range(0, table.num_rows, SLICE_ROWS))
