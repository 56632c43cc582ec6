"""The SQL by which times that are held as text or JSON compare and sort as instants."""

from headrace_dscl import shapes
from headrace_dscl.expressions.operands import Sql, let, quote, unwrapped
from headrace_dscl.expressions.time_sql import EVIDENT_TIME
from headrace_dscl.times import evident, evident_time, spellings
from headrace_services.stages import aggregates


def is_time(value: object) -> bool:
    """Return whether a constant is text that spells a time or a date, as a key has it."""
    return isinstance(value, str) and evident_time(value) is not None


def instant(text: str) -> str:
    """Return SQL for the time that a text spells, which is NULL if it spells none."""
    is_worth_reading = f"regexp_matches({text}, {quote('^' + spellings.START)})"
    return f"if({is_worth_reading}, {EVIDENT_TIME}({text}), NULL)"


def exact_instant(text: str) -> str:
    """Like `instant`, but NULL too for a time that has more digits than DuckDB keeps."""
    is_finer = f"regexp_matches({text}, {quote(evident.BEYOND_MICROSECONDS)})"
    return f"if({is_finer}, NULL, {instant(text)})"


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
