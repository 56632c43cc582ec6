"""The SQL by which times that are held as text or JSON compare and sort as instants."""

import re

from headrace_dscl import shapes
from headrace_dscl.expressions.operands import Sql, let, quote, unwrapped
from headrace_engine.rows import key_parts
from headrace_services.stages import aggregates

_SPELLINGS = rf"{key_parts.TIME_PATTERN}|[1-9]\d{{3}}-\d\d-\d\d"
_BEYOND_MICROSECONDS = r"[.,]\d{6}0*[1-9]"


def is_time(value: object) -> bool:
    """Return whether a constant is text that spells a time or a date, as a key has it."""
    return isinstance(value, str) and bool(re.fullmatch(_SPELLINGS, value))


def instant(text: str) -> str:
    """Return SQL for the time that a text spells, which is NULL if it spells none."""
    is_spelled = f"regexp_full_match({text}, {quote(_SPELLINGS)})"
    return f"if({is_spelled}, try_read_time_as_timestamptz({text}), NULL)"


def exact_instant(text: str) -> str:
    """Like `instant`, but NULL too for a time that has more digits than DuckDB keeps."""
    return f"if(regexp_matches({text}, '{_BEYOND_MICROSECONDS}'), NULL, {instant(text)})"


def in_utc(json: str) -> str:
    """Return SQL for a JSON value, in which a time is written in one way."""
    time = exact_instant("(v['j'] ->> '$')")
    text = f"rtrim(rtrim(strftime({time}, '%Y-%m-%dT%H:%M:%S.%f'), '0'), '.') || 'Z'"
    return let(f"coalesce(to_json({text}), v['j'])", j=json)


def order_key(value: Sql, function: str = "") -> str:
    """Like `aggregates.order_key`, but in JSON a time sorts as a number: its microseconds."""
    if value.shape != shapes.JSON:
        return aggregates.order_key(value, function)
    sorted_as = f"coalesce(epoch_us({instant("v['t']")})::VARCHAR, v['t'])"
    key = aggregates.order_key(Sql("v['s']", shapes.TEXT), function)
    return let(key, s=let(sorted_as, t=unwrapped(value).text))


def with_order_key(value: Sql, function: str = "") -> str:
    """Return SQL for a key that also holds the value, which settles ties."""
    keyed = f"{{'key': {order_key(value, function)}, '{aggregates.VALUE}': {value.text}}}"
    return f"if({unwrapped(value).text} IS NULL, NULL, {keyed})"
