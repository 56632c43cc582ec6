"""A cube's levels: the SQL that cuts time into units, and that reads and writes their values."""

from contextlib import suppress
from typing import NamedTuple

from headrace_dscl import shapes, times
from headrace_dscl.elements.warehouse import UNITS
from headrace_dscl.expressions.evaluate import field_of
from headrace_dscl.expressions.operands import as_text
from headrace_dscl.expressions.sql import (
    Sql,
    Translator,
    quote,
)
from headrace_dscl.expressions.tree import Node, column, literal
from headrace_services.warehouse.messages import CubePlan
from headrace_services.warehouse.relations import internal

_TITLE_FORMATS = {"year": "%Y", "month": "%Y-%m", "day": "%Y-%m-%d"}


class TimeLevel(NamedTuple):
    """A level of a time dimension, such as the day in some time zone."""

    zone: str
    unit: str


def grain_column(index: int) -> str:
    return internal(f"g{index}")


def hour_of(over_events: Translator, name: str, zone: str) -> Sql:
    """Return the SQL for the start of an event's local hour, which is NULL if it has no time.

    An hour that daylight saving repeats counts as two.
    """
    time = f"TRY({over_events.translate(Node('time', (column(name),), True)).text})"
    local = f"epoch_us({time})" if zone == "UTC" else f"epoch_us(timezone({quote(zone)}, {time}))"
    past = f"({local} % 3600000000 + 3600000000) % 3600000000"
    return Sql(f"make_timestamptz(epoch_us({time}) - {past})", shapes.TIME)


def levels_of(plan: CubePlan, finest: list[Sql]) -> dict[str, Sql]:
    """Return the SQL that computes each level from the columns of the finest cells."""
    levels = {name: Sql(grain_column(n), finest[n].shape) for n, name in enumerate(plan.columns)}
    for n, (_, zone, prefix) in enumerate(plan.times, len(plan.columns)):
        for unit in UNITS:
            levels[prefix + unit] = Sql(_truncated(grain_column(n), unit, zone), shapes.TIME)
    return levels


def _truncated(hour: str, unit: str, zone: str) -> str:
    if unit == "hour":
        return hour
    if zone == "UTC":
        return f"make_timestamptz(epoch_us(date_trunc('{unit}', make_timestamp(epoch_us({hour})))))"
    return f"timezone({quote(zone)}, date_trunc('{unit}', timezone({quote(zone)}, {hour})))"


def title_of(level: Sql, time_level: TimeLevel | None) -> str:
    """Return the SQL that writes a value of a pivoted level for the name of a column."""
    if time_level is None:
        text = as_text(level).text
    elif time_level.unit in _TITLE_FORMATS:
        local = f"timezone({quote(time_level.zone)}, {level.text})"
        text = f"strftime({local}, '{_TITLE_FORMATS[time_level.unit]}')"
    else:
        # Hours are in UTC, as an hour that daylight saving repeats needs two titles.
        text = f"strftime(timezone('UTC', {level.text}), '%Y-%m-%dT%H:%MZ')"
    return f"coalesce({text}, 'null')"


def localize_dates(node: Node, time_levels: dict[str, TimeLevel]) -> Node | None:
    """In a comparison with a time level, read each date in that level's time zone.

    A year or a month stands for its first day.
    """
    if node.op not in ("=", "<>", "<", "<=", ">", ">=", "in"):
        return None
    names = [arg.value for arg in node.args if arg.op == "name"]
    level = field_of(time_levels, names[0]) if names else None
    if not level:
        return None

    def localized(arg: Node) -> Node:
        if arg.op == "cast" and arg.value == "DATE" and arg.args[0].op == "literal":
            arg = arg.args[0]
        if arg.op == "literal":
            with suppress(ValueError):
                time = times.read_time(str(arg.value), level.zone)
                return literal(times.as_datetime(time).isoformat())
        return arg

    return Node(node.op, tuple(map(localized, node.args)))
