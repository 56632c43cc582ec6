"""Keys, and the few operations on columns that finding rows by key comes down to."""

from collections.abc import Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import Column, Table

EARLIEST_US, LATEST_US = -30_610_224_000_000_000, 250_246_627_200_000_000
"""The years 1000 and 9900, between which all times lie."""
_NULL, _BETWEEN = "\0\2", "\0\3"
_WRAPPED = "."


def whole(values: Column) -> Column:
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _canonical(value: Any) -> Any:
    """The same for values that differ only by what other rows have made of their column's type."""
    if isinstance(value, dict):
        return {name: _canonical(inner) for name, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_canonical(inner) for inner in value]
    return (
        int(value)
        if isinstance(value, float) and value.is_integer() and abs(value) < 9e18
        else value
    )


def _text(values: Column) -> Column:
    kind = values.type
    if pa.types.is_floating(kind):
        is_whole = pc.and_(pc.equal(values, pc.trunc(values)), pc.less(pc.abs(values), 9e18))
        integers = pc.if_else(is_whole, values, None).cast(pa.int64(), safe=False)
        return pc.coalesce(integers.cast(pa.string()), values.cast(pa.string()))
    if kind == tables.JSON or pa.types.is_nested(kind) or pa.types.is_binary(kind):
        texts = whole(jsonrows.json_column(values).cast(pa.string())).dictionary_encode()
        plain = (_canonical(msgspec.json.decode(text)) for text in texts.dictionary.to_pylist())
        distinct = [
            v if v is None or isinstance(v, str) else msgspec.json.encode(v, order="sorted")
            for v in plain
        ]
        return _text(pa.array(distinct, pa.string()).take(texts.indices))
    if kind != pa.string():
        return values.cast(pa.string())
    chunks = values.chunks if isinstance(values, pa.ChunkedArray) else [values]
    # Looking through the bytes takes a tenth of the time, unless these are a few of many.
    if values.get_total_buffer_size() < 4 * values.nbytes and not any(
        b"\0" in bytes(chunk.buffers()[2] or b"") for chunk in chunks
    ):
        return values
    return pc.replace_substring(values, "\0", "\0\1")


def key_text(columns: Sequence[Column], count: int) -> Column:
    """Each row's key as one text. 7, 7.0 and "7" are the same key, as a field may widen so."""
    parts = [pc.fill_null(_text(values), _NULL) for values in columns] or [tables.repeat("", count)]
    return whole(parts[0] if len(parts) == 1 else joined(*parts))


def key_names(table: Table) -> list[str]:
    """The parts of a key are the columns `k0`, `k1` and so on."""
    return [name for name in table.column_names if name[0] == "k" and name[1:].isdigit()]


def keys_of(inputs: Table) -> Column:
    return key_text([inputs[name] for name in key_names(inputs)], inputs.num_rows)


def joined(*parts: Column | str) -> Column:
    """Texts or integers, end to end."""
    texts = (part if isinstance(part, str) else part.cast(pa.string()) for part in parts)
    return pc.binary_join_element_wise(*texts, _BETWEEN)


def hashes(keys: Column) -> Column:
    """62 bits for each text. They are stored, so they must not change with a library's version."""
    coded = whole(keys).dictionary_encode()
    digests = b"".join(map(xxhash.xxh3_64_digest, coded.dictionary.cast(pa.binary()).to_pylist()))
    found = pa.Array.from_buffers(pa.int64(), len(coded.dictionary), [None, pa.py_buffer(digests)])
    return pc.bit_wise_and(found, 2**62 - 1).take(coded.indices)


class Slots:
    """Addresses that go by time first and by key second, so that old state is left where it lies."""

    def __init__(self, width_us: int | None, origin_us: int | None = None) -> None:
        """With no width, all time is one slot."""
        self.width_us = width_us
        self._origin_us = EARLIEST_US - (width_us or 0) if origin_us is None else origin_us
        span = (LATEST_US - self._origin_us) // width_us if width_us else 0
        self.bits = 61 - span.bit_length()

    def of(self, times_us: Column) -> Column:
        if not self.width_us:
            return tables.repeat(0, len(times_us))
        return pc.divide(pc.subtract(times_us, self._origin_us), self.width_us)

    def address(self, slots: Column, key_hashes: Column) -> Column:
        return pc.add(
            pc.multiply(slots, 1 << self.bits), pc.shift_right(key_hashes, 62 - self.bits)
        )

    def around(self, addresses: Column) -> list[Column]:
        """Where the rows of the same keys are that lie within one width."""
        steps = (-1, 0, 1) if self.width_us else (0,)
        return [pc.add(addresses, step << self.bits) for step in steps]


def spread(starts: Column, stops: Column) -> tuple[Column, Column]:
    """For each number in each range: which range, and the number."""
    starts, stops = whole(starts).cast(pa.int64()), whole(stops).cast(pa.int64())
    sizes = pc.max_element_wise(pc.subtract(stops, starts), 0)
    offsets = pa.concat_arrays([pa.array([0]), pc.cumulative_sum(sizes)])
    total = offsets[-1].as_py()
    ranges = pc.list_parent_indices(pa.LargeListArray.from_arrays(offsets, pa.nulls(total)))
    return ranges, pc.add(tables.places(total), pc.subtract(starts, offsets[:-1]).take(ranges))


def matches(ordered: Column, wanted: Column) -> tuple[Column, Column]:
    """The places, in `wanted` and in the sorted column, of each pair that is equal."""
    wanted = whole(wanted)
    if not (len(ordered) and len(wanted)):
        return tables.places(0), tables.places(0)
    starts = pc.search_sorted(ordered, wanted).cast(pa.int64())
    at = ordered.take(pc.min_element_wise(starts, len(ordered) - 1))
    hits = pc.indices_nonzero(pc.equal(at, wanted)).cast(pa.int64())
    stops = pc.search_sorted(ordered, wanted.take(hits), side="right")
    ranges, places = spread(starts.take(hits), stops)
    return hits.take(ranges), places


def codes(keys: Column) -> Column:
    """Equal keys get equal numbers from 0, and NULL none."""
    return whole(keys).dictionary_encode().indices


def last_by(values: Column, groups: Column) -> Column:
    """For each row, the last value of its group that is not NULL. `groups` are codes."""
    values, groups = whole(values), whole(groups)
    if not len(groups):
        return values
    known = pc.is_valid(values)
    size = pc.max(groups).as_py() or 0
    return pc.scatter(values.filter(known), groups.filter(known), max_index=size).take(groups)


def greatest_by(values: Column, groups: Column) -> Column:
    """For each row, the greatest value in its group."""
    order = pc.sort_indices(values := whole(values))
    return pc.scatter(last_by(values.take(order), groups.take(order)), order.cast(pa.int64()))


def earlier(keys: Column, values: Column) -> Column:
    """For each row, the place of the last one before it with its key and a value."""
    if not len(groups := codes(keys)):
        return tables.places(0)
    order = pc.sort_indices(groups).cast(pa.int64())
    valued = pc.if_else(whole(pc.is_valid(values)).take(order), order, None)
    found = pc.fill_null_forward(pa.concat_arrays([pa.nulls(1, pa.int64()), valued[:-1]]))
    return pc.scatter(
        pc.if_else(pc.equal(groups.take(found), groups.take(order)), found, None), order
    )


def is_last(keys: Column) -> Column:
    """Whether no later row has the same key."""
    places = tables.places(len(keys))
    return pc.fill_null(pc.equal(places, last_by(places, codes(keys))), True)


def among(values: Column, others: Column) -> Column:
    return pc.is_in(values, whole(others).cast(values.type), skip_nulls=True)


def wrap(rows: Table, also: Sequence[str] = ()) -> dict[str, Column]:
    """A user's columns, and those hidden ones, under names that none of a stage's own can clash with."""
    names = [*tables.visible(rows), *(name for name in also if name in rows.column_names)]
    return {_WRAPPED + name: rows[name] for name in names}


def unwrap(table: Table) -> Table:
    names = [name for name in table.column_names if name.startswith(_WRAPPED)]
    return table.select(names).rename_columns([name[1:] for name in names])
