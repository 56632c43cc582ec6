"""The SQL by which times that are held as text or JSON compare and sort as instants."""

from headrace_dscl.expressions.operands import let, quote
from headrace_dscl.expressions.time_sql import EVIDENT_TIME
from headrace_dscl.times import evident, evident_time, spellings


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
