"""Gives the columns of a reply the types that were lost on the way to the service and back.

JSON has no times, bytes or decimals, and each data-frame library lacks some type. So a column of
the reply is compared, leaf by leaf, with the column of that name as the service has seen it. A value
that has come back unchanged is replaced by the value that was sent.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace_broker.kit.frames import as_durations
from headrace_dscl import decimals
from headrace_engine.rows import json_decimals, jsonrows, splitting, tables
from headrace_engine.rows.columns import contiguous
from headrace_engine.rows.decimals import decimals_of, texts_of
from headrace_engine.rows.schema import list_column, struct_column
from headrace_engine.rows.tables import Column
from headrace_engine.rows.uniting import unite

_NUMBERS = (int, float, Decimal)

type _LeafRule = Callable[[Column, Column], Column]
"""Takes the values that were received and those that were sent, and restores the former."""


def from_json(received: Column, sent: Column) -> Column:
    """Restore a column that has gone to a service as JSON."""
    return _restored(received, sent, _leaf_from_json)


def from_frame(received: Column, sent: Column) -> Column:
    """Restore a column that a service has returned in a data frame."""
    return _restored(received, sent, _leaf_from_frame)


def _restored(received: Column, sent: Column, rule: _LeafRule) -> Column:
    if received.null_count == len(received):
        return received
    if sent.type == tables.JSON and json_decimals.has_tags(sent):
        return _with_decimals(received, sent)
    if received.type == sent.type and not json_decimals.has_tags(sent):
        return received
    received = contiguous(received)
    sent = contiguous(sent)
    if pa.types.is_list(received.type) and pa.types.is_list(sent.type):
        items = _restored(received.flatten(), sent.flatten(), rule)
        return list_column(pc.list_value_length(received), items)
    if pa.types.is_struct(received.type) and pa.types.is_struct(sent.type):
        members = dict(zip(received.type.names, received.flatten(), strict=True))
        for name, sent_member in zip(sent.type.names, sent.flatten(), strict=True):
            if name in members:
                members[name] = _restored(members[name], sent_member, rule)
        return struct_column(members, received.is_null())
    return rule(received, sent)


def _leaf_from_json(received: Column, sent: Column) -> Column:
    if pa.types.is_decimal(sent.type):
        return _as_decimals(received, sent)
    if (sent.type, received.type) == (pa.uint64(), tables.JSON):
        with suppress(pa.ArrowInvalid):
            return received.cast(pa.string()).cast(pa.uint64())
    if received.type == pa.string() and (
        pa.types.is_temporal(sent.type) or pa.types.is_binary(sent.type)
    ):
        return _if_unchanged(received, pc.utf8_trim(_json_texts(sent), '"'), sent)
    return received


def _leaf_from_frame(received: Column, sent: Column) -> Column:
    if (sent.type, received.type) == (pa.date32(), tables.TIME):  # pandas gives its midnight.
        dates = received.cast(pa.date32())
        return dates if dates.cast(tables.TIME).equals(received) else received
    if pa.types.is_decimal(sent.type) and pa.types.is_decimal(received.type):
        with suppress(pa.ArrowInvalid):  # pandas has Python's decimals, which have no fixed scale.
            return received.cast(sent.type)
    if pa.types.is_interval(sent.type) and pa.types.is_duration(received.type):
        return _if_unchanged(received, as_durations(sent), sent)
    return received


def _if_unchanged(received: Column, seen: Column, sent: Column) -> Column:
    """Return the values as they were sent if all are among those that the service has `seen`."""
    if seen.type != received.type:
        return received
    found = pc.index_in(received, seen, skip_nulls=True)
    return sent.take(found) if found.null_count == received.null_count else received


def _as_decimals(received: Column, sent: Column) -> Column:
    """Return numbers as decimals, with the digits that reading them as doubles has rounded away."""
    if not (
        received.type in (pa.int64(), pa.float64(), tables.JSON) and sent.null_count < len(sent)
    ):
        return received
    texts = _json_texts(received)
    exact = decimals_of(texts)
    others = contiguous(received).take(
        pc.if_else(exact.is_null(), tables.indices(len(exact)), None)
    )
    rest = (
        exact
        if exact.null_count == received.null_count
        else splitting.column_of([exact, others], len(exact))
    )
    # A whole number has all its digits in JSON, and so has what has come back as a decimal.
    is_decimal = json_decimals.is_decimal(_json_texts(received, tags=True))
    is_double = pc.and_not(pc.match_substring_regex(texts, r"^-?\d+[.eE]"), is_decimal)
    doubles = pc.if_else(is_double, texts, None).cast(pa.float64())
    origins = _origins(doubles, texts_of(sent).cast(pa.float64()), sent)
    own = pa.arange(len(sent), len(sent) + len(received))
    return unite([sent, rest]).take(pc.coalesce(origins, own))


def _origins(doubles: Column, seen: Column, sent: Column) -> Column:
    """Return for each double the index of the decimal that it was read from, or NULL.

    If several decimals give that double, only the one in the same row counts.
    """
    distinct = pa.table({"seen": seen, "sent": sent}).group_by(["seen", "sent"]).aggregate([])
    counts = pc.value_counts(distinct["seen"])
    ambiguous = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    clear = pc.if_else(pc.is_in(doubles, ambiguous), None, doubles)
    origins = pc.index_in(clear, seen, skip_nulls=True).cast(pa.int64())
    if len(doubles) != len(seen):
        return origins
    is_in_place = pc.fill_null(pc.equal(doubles, seen), False)
    return pc.if_else(is_in_place, tables.indices(len(seen)), origins)


def _with_decimals(received: Column, sent: Column) -> Column:
    """Restore a mixed column that was sent with decimals in it.

    A number is a decimal if it was sent as one. So is a new number in the place of a decimal.
    """
    values, originals = (
        [
            text and decimals.decode_exactly(text)
            for text in _json_texts(each, tags=True).to_pylist()
        ]
        for each in (received, sent)
    )
    numbers = list(_numbers(originals))
    known = {float(number): number for number in numbers}
    known |= {float(number): number for number in numbers if type(number) is Decimal}

    def restored(value: Any, original: Any) -> Any:
        if type(value) is dict:
            members = original if type(original) is dict else {}
            return {name: restored(inner, members.get(name)) for name, inner in value.items()}
        if type(value) is list:
            is_paired = type(original) is list and len(original) == len(value)
            items = original if is_paired else [None] * len(value)
            return list(map(restored, value, items, strict=True))
        if type(value) is Decimal and type(original) is int and value == original:
            return original  # A frame has one type for both.
        if type(value) not in (int, float) or abs(value) >= 10**decimals.WHOLE_DIGITS:
            return value
        if type(original) not in _NUMBERS or float(original) != float(value):
            original = known.get(float(value), original)
        if type(original) is not Decimal:
            return value
        if type(value) is float and float(original) == value:
            return original
        exact = decimals.of(value)
        return value if exact is None else exact

    return tables.column_of(restored(values, originals))


def _numbers(value: Any) -> Iterator[Any]:
    """Yield the numbers within a value that are small enough to be decimals."""
    if type(value) in (list, dict):
        for inner in value.values() if type(value) is dict else value:
            yield from _numbers(inner)
    elif type(value) in _NUMBERS and abs(value) < 10**decimals.WHOLE_DIGITS:
        yield value


def _json_texts(values: Column, *, tags: bool = False) -> Column:
    return contiguous(jsonrows.json_column(values, tags=tags).cast(pa.string()))
