"""Splits a column by the kinds of its values, so that each has the type that it would have alone.

A *variant* is a column as long as the whole, which has the values of one type and is NULL elsewhere.
"""

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import decimals
from headrace_dscl.shapes import EXACT_IN_DOUBLE, NESTING_MAX
from headrace_engine.rows import json_decimals, json_parsing, tables
from headrace_engine.rows.tables import Column
from headrace_engine.rows.uniting import unite

type Part = tuple[Column, Column]
"""The indices of some rows, and their values."""

_INTEGER = r"^-?\d{1,18}$"
_LONG_INTEGER = r"^-?\d{19,}$"


def split(values: Column, *, reads_numbers: bool = False, depth: int = 0) -> Iterator[Part]:
    """Yield the rows of each kind, with their values in the narrowest type. NULL is a kind too.

    A whole double becomes an integer. With `reads_numbers`, so does text that spells one.
    `depth` is how many lists are around the values. Past a few, JSON stays as it is.
    """
    indices = tables.indices(len(values))
    if values.null_count:
        yield indices.filter(values.is_null()), pa.nulls(values.null_count)
        indices = indices.filter(values.is_valid())
        values = values.take(indices)
    if not len(values):
        return
    if values.type == tables.JSON and depth < NESTING_MAX:
        parts = _split_json(values.cast(pa.string()), reads_numbers, depth)
    elif pa.types.is_list(values.type):
        parts = _split_lists(values, depth)
    elif pa.types.is_floating(values.type):
        is_small = pc.less_equal(pc.abs(values), float(EXACT_IN_DOUBLE))
        parts = _integers_apart(values, pc.and_(is_small, pc.equal(values, pc.trunc(values))))
    elif reads_numbers and pa.types.is_string(values.type):
        parts = _integers_apart(values, _is_integer(values))
    else:
        parts = iter([(tables.indices(len(values)), values)])
    for within, part in parts:
        yield indices.take(within), part


def variants_of(parts: Sequence[Part], count: int) -> list[Column]:
    """Return a variant of that many rows for each type among the parts."""
    by_type: dict[object, list[Part]] = {}
    for part in parts:
        if part[1].null_count < len(part[1]):
            by_type.setdefault(part[1].type, []).append(part)
    return [_scattered(alike, count) for alike in by_type.values()]


def parts_of(variants: Sequence[Column]) -> list[Part]:
    """Return the rows for which each variant has a value, and those values."""
    # `drop_null` fails on some columns that hold JSON.
    valid = [(variant.is_valid(), variant) for variant in variants]
    return [(true_indices(mask), variant.filter(mask)) for mask, variant in valid]


def column_of(variants: Sequence[Column], count: int) -> Column:
    """Return the one column that holds the values of all the variants."""
    if len(variants) < 2:
        return variants[0] if variants else pa.nulls(count)
    return _scattered(parts_of(variants), count)


def true_indices(mask: Column) -> Column:
    return pc.indices_nonzero(mask).cast(pa.int64())


def renumbered(by_place: Mapping[int, str], indices: Column) -> dict[int, str]:
    """Key what is known of a part's rows by their indices, and not by their places in the part."""
    rows = indices.take(pa.array(list(by_place), pa.int64())).to_pylist()
    return dict(zip(rows, by_place.values(), strict=True))


def _scattered(parts: Sequence[Part], count: int) -> Column:
    indices = pa.concat_arrays([rows for rows, _ in parts])
    places = pc.inverse_permutation(indices, max_index=count - 1)
    return unite([values for _, values in parts]).take(places)


def _groups(codes: Column) -> Iterator[Column]:
    """Yield the indices of the rows of each distinct code."""
    return (true_indices(pc.equal(codes, code)) for code in pc.unique(codes))


def _integers_apart(values: Column, is_integer: Column) -> Iterator[Part]:
    for rows in _groups(is_integer):
        part = values.take(rows)
        yield rows, part.cast(pa.int64()) if is_integer[rows[0].as_py()].as_py() else part


def _is_integer(texts: Column) -> Column:
    """Return for each text whether it spells an integer of 64 bits."""
    is_short = pc.match_substring_regex(texts, _INTEGER)
    digits = pc.if_else(pc.match_substring_regex(texts, r"^-?\d{19}$"), texts, None)
    numbers = digits.cast(pa.decimal128(19))
    lowest, highest = (pa.scalar(bound, pa.int64()) for bound in (-(2**63), 2**63 - 1))
    fits = pc.and_(pc.greater_equal(numbers, lowest), pc.less_equal(numbers, highest))
    return pc.or_(is_short, pc.fill_null(fits, False))


def _split_json(texts: Column, reads_numbers: bool, depth: int) -> Iterator[Part]:
    """Split JSON texts by their first character, which shows their kind."""
    texts = pc.ascii_trim_whitespace(texts)
    starts = pc.utf8_slice_codeunits(texts, 0, 1)
    kinds = pc.if_else(pc.is_in(starts, pa.array(list('"[{tfn'))), starts, "number")
    # These would make JSON of the values beside them.
    kinds = pc.if_else(pc.equal(texts, "{}"), "empty", kinds)
    kinds = pc.if_else(pc.match_substring_regex(texts, _LONG_INTEGER), "long", kinds)
    kinds = pc.if_else(_is_integer(texts), "integer", kinds)
    has_tag = pc.and_(pc.match_substring(texts, decimals.TAG), pc.not_equal(starts, '"'))
    kinds = pc.if_else(has_tag, pc.binary_join_element_wise(kinds, "tagged", " "), kinds)
    for rows in _groups(kinds):
        read = _with_decimals if has_tag[rows[0].as_py()].as_py() else json_parsing.typed
        typed = read(texts.take(rows))
        if typed.type == tables.JSON:
            yield rows, typed
            continue
        for within, part in split(typed, reads_numbers=reads_numbers, depth=depth):
            yield rows.take(within), part


def _with_decimals(texts: Column) -> Column:
    """Parse JSON texts of one kind that have tags."""
    variants = json_decimals.apart(tables.as_json(texts))
    if len(variants) == 1 and variants[0].type != tables.JSON:
        return variants[0]
    return tables.column_of(list(map(decimals.decode_tagged, texts.to_pylist())))


def _split_lists(lists: Column, depth: int) -> Iterator[Part]:
    """Split lists by the types of the items that each has."""
    parents = pc.list_parent_indices(lists).cast(pa.int64())
    items = variants_of(list(split(lists.flatten(), depth=depth + 1)), len(parents))
    everyone = tables.indices(len(lists))
    marks = [
        pc.is_in(everyone, parents.filter(variant.is_valid())).cast(pa.string())
        for variant in items
    ]
    codes = pc.binary_join_element_wise(tables.repeat("", len(lists)), *marks, "")
    for rows in _groups(codes):
        is_own = pc.is_in(parents, rows)
        own = [variant.filter(is_own) for variant in items]
        present = [variant for variant in own if variant.null_count < len(variant)]
        lengths = pc.list_value_length(lists.take(rows))
        yield rows, tables.list_column(lengths, column_of(present, is_own.true_count))
