"""The keys of one batch, which all rules with the same `by` share."""

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import columns
from headrace_engine.rows.sharing import Holder, shared
from headrace_engine.rows.tables import Column, Table
from headrace_services.stages.keys import encoded

_SCANS_BEFORE_SORTING = 4
_SORTED_FROM_KEYS = 4096
_KEYS_PER_SEARCH = 16
"""A binary search for one key costs about as much as scanning this many."""


def batch_keys(inputs: Table) -> Column:
    """Return the key of each row of a machine's inputs, as text."""
    if columns.KEY in inputs.column_names:
        return columns.keys_of(inputs)
    return _key_text(inputs.num_rows, *(inputs[name] for name in columns.key_names(inputs)))


@shared
def _key_text(count: int, *parts: Column) -> Column:
    return columns.key_text(parts, count)


class KeyIndex(Holder):
    """The rows of a batch that count, by key. It finds a few rows at a cost that follows their number.

    Rows are given and returned as indices in the batch.
    """

    def __init__(self, keys: Column, is_counted: Column) -> None:
        coded = encoded(keys)
        self._distinct = coded.dictionary
        self._codes = pc.if_else(is_counted, coded.indices, None)
        """For each row: the code of its key, or NULL if the row does not count."""
        rows = pc.sort_indices(self._codes).cast(pa.int64())[: len(keys) - self._codes.null_count]
        codes = self._codes.take(rows)
        next_row = pc.if_else(pc.equal(codes[:-1], codes[1:]), rows[1:], None)
        self._next = pc.scatter(next_row, rows[:-1], max_index=len(keys) - 1)
        """For each row: the next of its key."""
        starts = pc.fill_null(pc.not_equal(pc.pairwise_diff(codes), 0), True)
        last_code = len(self._distinct) - 1
        self._first = pc.scatter(rows.filter(starts), codes.filter(starts), max_index=last_code)
        """For each code: its first row."""
        self._scans = 0
        self._sorted: tuple[Column, Column] | None = None
        """The distinct keys in order, and the first row of each."""

    def first_rows(self, keys: Column) -> Column:
        """Return the first row of each of these keys that has one.

        The first rules to ask scan all keys. Once several have, the keys are sorted.
        """
        self._scans += 1
        is_scan_cheap = len(self._distinct) < max(_SORTED_FROM_KEYS, len(keys) * _KEYS_PER_SEARCH)
        if is_scan_cheap or self._scans <= _SCANS_BEFORE_SORTING:
            return self._first.filter(pc.is_in(self._distinct, keys)).drop_null()
        if self._sorted is None:
            order = pc.sort_indices(self._distinct)
            self._sorted = self._distinct.take(order), self._first.take(order)
        ordered, first = self._sorted
        places = pc.search_sorted(ordered[:-1], keys)
        return first.take(places.filter(pc.equal(ordered.take(places), keys))).drop_null()

    def next_rows(self, rows: Column) -> Column:
        """Return the row that follows each of these among the rows of its key, if one does."""
        return self._next.take(rows).drop_null()

    def rows_like(self, rows: Column) -> Column:
        """Return all the rows that have the key of any of these."""
        has_key = columns.among(self._codes, self._codes.take(rows))
        return pc.indices_nonzero(has_key).cast(pa.int64())


@shared
def index_of(keys: Column, is_counted: Column) -> KeyIndex:
    return KeyIndex(keys, is_counted)
