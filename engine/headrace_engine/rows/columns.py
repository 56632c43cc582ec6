"""Keys as text, their hashes, and the operations on Arrow columns that work by key needs.

All work on whole columns, with no Python object for each row. The text of keys, their hashes and
the addresses made from those are stored, so none of them may change.
"""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from headrace_engine.rows import key_parts, tables
from headrace_engine.rows.tables import Column, Table

EARLIEST_US = -30_610_224_000_000_000
LATEST_US = 250_246_627_200_000_000
"""The years 1000 and 9900, between which all times lie."""
# In the text of a key, a NUL begins an escape. A NUL in a value is written as "\0\1".
_NULL = "\0\2"
SEPARATOR = "\0\3"
KEY = "_key"
"""A column that a machine's inputs may have: the text of each row's key, if that is known."""
_WRAPPED = "."


def contiguous(values: Column) -> Column:
    """Return a column as one array, and not in chunks."""
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def key_text(columns: Sequence[Column], count: int) -> Column:
    """Return each row's key as one text, which is the same for equal values (see `key_parts`)."""
    return _one_text([key_parts.canonical(values) for values in columns], count)


def key_spelling(columns: Sequence[Column], count: int) -> Column:
    """Return each row's key as one text that keeps apart the ways to write a time or a decimal."""
    return _one_text([key_parts.spelling(values) for values in columns], count)


def _one_text(texts: list[Column], count: int) -> Column:
    if not texts:
        return tables.repeat("", count)
    parts = [pc.fill_null(part, _NULL) if part.null_count else part for part in texts]
    return contiguous(parts[0] if len(parts) == 1 else joined(*parts))


def key_parts_in(key: str) -> list[str | None]:
    """Return the text of each part of a key, or None for a NULL."""
    return [None if part == _NULL else part.replace("\0\1", "\0") for part in key.split(SEPARATOR)]


def key_names(table: Table) -> list[str]:
    """Return the names of the columns that make up a key: `k0`, `k1` and so on."""
    return [name for name in table.column_names if name[0] == "k" and name[1:].isdigit()]


def keys_of(inputs: Table) -> Column:
    """Return the key of each row of a machine's inputs, as text."""
    if KEY in inputs.column_names:
        return contiguous(inputs[KEY])
    return key_text([inputs[name] for name in key_names(inputs)], inputs.num_rows)


def joined(*parts: Column | str) -> Column:
    """Join texts or integers row by row, with a separator that no part of a key contains."""
    texts = (part if isinstance(part, str) else part.cast(pa.string()) for part in parts)
    return pc.binary_join_element_wise(*texts, SEPARATOR)


def hashes(keys: Column) -> Column:
    """Return a 62-bit hash of each text. It is stored, so it must not depend on a library's version."""
    coded = contiguous(keys).dictionary_encode()
    digests = b"".join(map(xxhash.xxh3_64_digest, coded.dictionary.cast(pa.binary()).to_pylist()))
    found = pa.Array.from_buffers(pa.int64(), len(coded.dictionary), [None, pa.py_buffer(digests)])
    return pc.bit_wise_and(found, 2**62 - 1).take(coded.indices)


class Slots:
    """Makes state table addresses that sort by time first and by key second.

    Time is divided into slots of one width. An address has the slot in its high bits and a key's
    hash in the rest. New rows thus go to the end of a table, and old state is not rewritten.
    """

    def __init__(self, width_us: int | None, origin_us: int | None = None) -> None:
        """With no width, all time is one slot."""
        self.width_us = width_us
        if origin_us is None:
            origin_us = EARLIEST_US - (width_us or 0)
        self._origin_us = origin_us
        last_slot = (LATEST_US - origin_us) // width_us if width_us else 0
        self.bits = 61 - last_slot.bit_length()
        """How many bits of an address come from the key's hash."""

    def of(self, times_us: Column) -> Column:
        """Return the slot of each time."""
        if not self.width_us:
            return tables.repeat(0, len(times_us))
        return pc.divide(pc.subtract(times_us, self._origin_us), self.width_us)

    def address(self, slots: Column, key_hashes: Column) -> Column:
        return pc.add(
            pc.multiply(slots, 1 << self.bits), pc.shift_right(key_hashes, 62 - self.bits)
        )

    def around(self, addresses: Column) -> list[Column]:
        """Return the addresses of the same keys in the slots before, at and after these."""
        steps = (-1, 0, 1) if self.width_us else (0,)
        return [pc.add(addresses, step << self.bits) for step in steps]


def expand_ranges(starts: Column, stops: Column) -> tuple[Column, Column]:
    """Expand ranges into their numbers. Return the index of each number's range, and the number.

    The ranges 5 to 7 and 1 to 2 give `[0, 0, 1]` and `[5, 6, 1]`.
    """
    starts = contiguous(starts).cast(pa.int64())
    stops = contiguous(stops).cast(pa.int64())
    sizes = pc.max_element_wise(pc.subtract(stops, starts), 0)
    offsets = pa.concat_arrays([pa.array([0]), pc.cumulative_sum(sizes)])
    total = offsets[-1].as_py()
    ranges = pc.list_parent_indices(pa.LargeListArray.from_arrays(offsets, pa.nulls(total)))
    return ranges, pc.add(tables.indices(total), pc.subtract(starts, offsets[:-1]).take(ranges))


def matches(ordered: Column, wanted: Column) -> tuple[Column, Column]:
    """Join by binary search. For each equal pair, return its index in `wanted` and in `ordered`."""
    wanted = contiguous(wanted)
    if not (len(ordered) and len(wanted)):
        return tables.indices(0), tables.indices(0)
    starts = pc.search_sorted(ordered, wanted).cast(pa.int64())
    nearest = ordered.take(pc.min_element_wise(starts, len(ordered) - 1))
    hits = pc.indices_nonzero(pc.equal(nearest, wanted)).cast(pa.int64())
    stops = pc.search_sorted(ordered, wanted.take(hits), side="right")
    ranges, indices = expand_ranges(starts.take(hits), stops)
    return hits.take(ranges), indices


def codes(keys: Column) -> Column:
    """Number the distinct keys from 0, and return the number of each row's key. NULL stays NULL."""
    return contiguous(keys).dictionary_encode().indices


def last_by(values: Column, groups: Column) -> Column:
    """Return for each row the last value of its group that is not NULL. `groups` are from `codes`."""
    values = contiguous(values)
    groups = contiguous(groups)
    if not len(groups):
        return values
    known = pc.is_valid(values)
    size = pc.max(groups).as_py() or 0
    return pc.scatter(values.filter(known), groups.filter(known), max_index=size).take(groups)


def greatest_by(values: Column, groups: Column) -> Column:
    """Return for each row the greatest value in its group."""
    values = contiguous(values)
    order = pc.sort_indices(values)
    return pc.scatter(last_by(values.take(order), groups.take(order)), order.cast(pa.int64()))


def running_max(values: Column, groups: Column) -> Column:
    """Return for each row the greatest value of its group so far. `groups` are from `codes`."""
    # Numbered by group and then by value, all of a group's rows exceed those of the groups before it.
    by_value = pc.sort_indices(
        pa.table([groups, values], ["g", "v"]), [("g", "ascending"), ("v", "ascending")]
    )
    numbers = pc.inverse_permutation(by_value.cast(pa.int64()))
    by_group = pc.sort_indices(groups).cast(pa.int64())
    greatest = pc.scatter(pc.cumulative_max(numbers.take(by_group)), by_group)
    return values.take(by_value.take(greatest))


def earlier(keys: Column, values: Column) -> Column:
    """Return for each row the index of the last earlier row with the same key and a value, or NULL."""
    groups = codes(keys)
    if not len(groups):
        return tables.indices(0)
    order = pc.sort_indices(groups).cast(pa.int64())
    valued = pc.if_else(contiguous(pc.is_valid(values)).take(order), order, None)
    found = pc.fill_null_forward(pa.concat_arrays([pa.nulls(1, pa.int64()), valued[:-1]]))
    has_same_key = pc.equal(groups.take(found), groups.take(order))
    return pc.scatter(pc.if_else(has_same_key, found, None), order)


def is_last(keys: Column) -> Column:
    """Return for each row whether no later row has the same key."""
    indices = tables.indices(len(keys))
    return pc.fill_null(pc.equal(indices, last_by(indices, codes(keys))), True)


def among(values: Column, others: Column) -> Column:
    """Return for each value whether it occurs in `others`. NULL never does."""
    return pc.is_in(values, contiguous(others).cast(values.type), skip_nulls=True)


def wrap(rows: Table, also: Sequence[str] = ()) -> dict[str, Column]:
    """Return the visible columns, and the hidden ones in `also`, for a stage to store beside its own.

    Their names get a prefix, so that they cannot clash with those of the stage.
    """
    names = [*tables.visible(rows), *(name for name in also if name in rows.column_names)]
    return {_WRAPPED + name: rows[name] for name in names}


def unwrap(table: Table) -> Table:
    """Return the columns that `wrap` has given, under their first names."""
    names = [name for name in table.column_names if name.startswith(_WRAPPED)]
    return table.select(names).rename_columns([name[1:] for name in names])
