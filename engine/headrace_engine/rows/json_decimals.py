"""Decimals within JSON, which has no such type.

A column of mixed values is JSON, and so is one that has decimals beside other numbers. There a decimal
is *tagged*: its digits end in `decimals.TAG`, an exponent of zero that no double is written with. So
the kind goes wherever the value goes, and any parser that knows nothing of tags reads the same number.

No tag leaves Headrace. `jsonrows.py` writes tags only on request, and Arrow columns go out through
the broker's `kit/decimal_tags.py`. A user's JSON that has such an exponent loses it on the way in.
"""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace_broker.kit.decimal_tags import has_tags as has_tags
from headrace_broker.kit.decimal_tags import rewritten
from headrace_dscl.decimals import STRING_OR_TAG, TAG
from headrace_engine.rows.decimals import decimals_of
from headrace_engine.rows.schema import JSON, Column, as_json

_TAGGED = rf"-?[\d.]+{TAG}\b"


def holds_json(arrow: Any) -> bool:
    """Return whether a type is JSON, or has JSON at any depth."""
    inner = (arrow.field(index).type for index in range(arrow.num_fields))
    return arrow == JSON or any(map(holds_json, inner))


def is_decimal(texts: Column) -> Column:
    """Return for each JSON text whether it is a tagged number."""
    return pc.fill_null(pc.ends_with(texts, TAG), False)


def apart(values: Column) -> list[Column]:
    """Return a column as variants (see `splitting.py`): its other values, and then its decimals.

    A column that has no tagged numbers is returned as it is.
    """
    if values.type != JSON:
        return [values]
    texts = values.cast(pa.string())
    if isinstance(texts, pa.ChunkedArray):
        texts = texts.combine_chunks()
    decimals = decimals_of(
        pc.if_else(is_decimal(texts), pc.utf8_slice_codeunits(texts, 0, -len(TAG)), None)
    )
    if decimals.null_count == len(decimals):
        return [values]
    others = pc.if_else(decimals.is_valid(), None, texts)
    return [decimals] if others.null_count == len(others) else [as_json(others), decimals]


def as_typed(values: Column) -> Column:
    """Return a column for a file with a schema. Numbers beside tagged ones become decimals if they fit."""

    def convert(texts: Column) -> Column:
        plain = _replaced(texts, STRING_OR_TAG, r"\1")
        decimals = decimals_of(plain)
        return decimals if decimals.null_count == texts.null_count else as_json(plain)

    return rewritten(values, convert)


def as_strings(values: Column) -> Column:
    """Make a string of each tagged number, so that DuckDB does not round it when it reads a member."""

    def convert(texts: Column) -> Column:
        # A replacement cannot depend on the group that has matched. JSON has no raw control codes.
        texts = _replaced(texts, rf'("(?:[^"\\]|\\.)*")|({_TAGGED})', "\\1\x01\\2\x02")
        texts = pc.replace_substring(texts, "\x01\x02", "")
        return as_json(_replaced(texts, "\x01([^\x02]*)\x02", r'"\\u0001\1"'))

    return rewritten(values, convert)


def from_strings(values: Column) -> Column:
    """Undo `as_strings`."""
    pattern = rf'"\\u0001({_TAGGED})"'
    return rewritten(values, lambda texts: as_json(_replaced(texts, pattern, r"\1")))


def as_digits(texts: Column) -> Column:
    """Undo `as_strings` in text that was taken from the JSON, or in lists of such text."""
    if pa.types.is_list(texts.type):
        return pa.ListArray.from_arrays(
            texts.offsets, as_digits(texts.values), mask=texts.is_null()
        )
    if pa.types.is_null(texts.type):
        return texts
    digits = rf"(-?[\d.]+){TAG}"
    return _replaced(texts.cast(pa.string()), rf'"\\u0001{digits}"|^\x01{digits}$', r"\1\2")


def _replaced(texts: Column, pattern: str, replacement: str) -> Column:
    return pc.replace_substring_regex(texts, pattern, replacement)
