"""Text and numbers as times and dates. What is neither becomes NULL."""

from contextlib import suppress
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.durations import COUNTED, EPOCH_S, EPOCH_UNITS
from headrace_dscl.expressions.sql import quote
from headrace_engine.rows import duck, tables
from headrace_engine.rows.tables import Column
from headrace_engine.streaming.state_backend.columns import EARLIEST_US, LATEST_US
from headrace_services.formats.records import InputError

_SPREADSHEET_1970 = 25_569.0
_NUMBER = r"^-?[0-9]{1,19}([.][0-9]+)?$"


def read_times(values: Column, kind: str, form: str = "") -> Column:
    """A column of the kind `time` or `date`. Without a `form`: ISO 8601, or a number whose size shows its unit."""
    if values.type != pa.string():
        times = _since_1970(values, form)
    elif form in COUNTED:
        times = _since_1970(_numbers(values), form)
    elif form:
        times = by_formats(values, [form])
    else:
        routes = [[tables.TIME], [pa.timestamp("us"), tables.TIME]]
        for route in [[pa.date32()]] if kind == "date" else routes:
            with suppress(pa.ArrowInvalid):
                return values.cast(route[0]).cast(route[-1])
        # Arrow reads a column only if all its values have a zone, or none has.
        times = _since_1970(_numbers(values), "")
        rest = pc.if_else(pc.is_null(times), values, None)
        if rest.null_count < len(rest):
            times = pc.coalesce(times, pa.array(map(_time, rest.to_pylist()), tables.TIME))
    return times.cast(pa.timestamp("us")).cast(pa.date32()) if kind == "date" else times


def time_hint(name: str) -> str:
    return f'say how it is written: <field name="{name}" type="dateTime" format="%d/%m/%Y"/>, or format="epoch-ms"'


def by_formats(texts: Column, forms: list[str]) -> Column:
    sql = f"CAST(try_strptime(trim(c), [{', '.join(map(quote, forms))}]) AS TIMESTAMPTZ)"
    try:
        return duck.query(f"SELECT {sql} AS v FROM t", {"c": texts})["v"]
    except duck.SqlError as error:
        raise InputError(f"a field's format cannot be used: {error}") from None


def _numbers(texts: Column) -> Column:
    return pc.if_else(pc.match_substring_regex(texts, _NUMBER), texts, None).cast(pa.float64())


def _since_1970(numbers: Column, form: str) -> Column:
    numbers, found = numbers.cast(pa.float64(), safe=False), pa.nulls(len(numbers), pa.float64())
    if form == "spreadsheet":
        numbers, form = (
            pc.round(pc.multiply(pc.subtract(numbers, _SPREADSHEET_1970), 86_400_000.0)),
            "epoch-ms",
        )
    low, high = (EARLIEST_US, LATEST_US) if form else (seconds * 10**6 for seconds in EPOCH_S)
    for name, unit in EPOCH_UNITS.items():
        if form in ("", name):
            us = pc.round(pc.multiply(numbers, 1e6 / unit))
            found = pc.if_else(
                pc.and_(pc.greater_equal(us, float(low)), pc.less_equal(us, float(high))), us, found
            )
    return found.cast(pa.int64(), safe=False).cast(tables.TIME)


def _time(text: str | None) -> datetime | None:
    try:
        spelt = (text or "").strip().removesuffix(" UTC").replace(" +", "+").replace(" -", "-")
        moment = datetime.fromisoformat(spelt)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None
