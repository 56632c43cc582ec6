"""The keys of one batch, which all rules with the same `by` share."""

from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import columns
from headrace_engine.rows.sharing import shared
from headrace_engine.rows.tables import Column, Table

_SCANS_BEFORE_SORTING = 4
_SORTED_FROM_ROWS = 4096
_ROWS_PER_SEARCH = 16
"""A binary search for one key costs about as much as scanning this many rows."""


class KeyIndex:
    """Each row's key as text, and a way to find the rows of a few keys.

    The first rules to ask scan all rows. Once several have, the keys are sorted, and each further
    rule pays only for the rows that it finds.
    """

    def __init__(self, keys: Column) -> None:
        self.keys = keys
        self._scans = 0
        self._sorted: tuple[Column, Column] | None = None
        """The keys in order, and the index of each one's row."""

    def rows_of(self, wanted: Column) -> Column:
        """Return the indices of the rows that have any of these keys, in ascending order."""
        count = len(self.keys)
        self._scans += 1
        is_scan_cheap = count < max(_SORTED_FROM_ROWS, len(wanted) * _ROWS_PER_SEARCH)
        if is_scan_cheap or self._scans <= _SCANS_BEFORE_SORTING:
            return pc.indices_nonzero(pc.is_in(self.keys, wanted))

        if self._sorted is None:
            order = pc.sort_indices(self.keys)
            self._sorted = self.keys.take(order), order
        ordered, order = self._sorted
        starts = pc.search_sorted(ordered, wanted).to_pylist()
        stops = pc.search_sorted(ordered, wanted, side="right").to_pylist()
        spans = set(zip(starts, stops, strict=True))
        places = list(chain.from_iterable(range(start, stop) for start, stop in spans))
        return order.take(pa.array(places, pa.int64())).sort()


def key_index(inputs: Table) -> KeyIndex:
    """Return the index of the keys in a machine's inputs."""
    if columns.KEY in inputs.column_names:
        return KeyIndex(columns.keys_of(inputs))
    return _index_of(inputs.num_rows, *(inputs[name] for name in columns.key_names(inputs)))


@shared
def _index_of(count: int, *parts: Column) -> KeyIndex:
    return KeyIndex(columns.key_text(parts, count))
