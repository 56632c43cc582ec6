"""Translates a question about a cube into SQL. This runs in a query worker.

A cube's finest cells are its events grouped by every level, with time cut into hours. If every
measure is made of sums, counts and extremes (see `stages/aggregates.py`), the worker caches the
partials of those cells in a DuckDB table. Each question first adds the events that have come since
the last, and then rolls the cells up to the levels that it asks for.

Any other question is computed from the events, so it is exact too. That includes a question whose
`where` names a column that is no level, and any question about a view, a table, or a stream whose
rows may be revised. The cache is only in the worker's memory.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import duckdb
from msgspec import Struct

from headrace_dscl import shapes, times
from headrace_dscl.elements.warehouse import UNITS
from headrace_dscl.errors import InvalidError, suggest
from headrace_dscl.expressions import Expression, paths
from headrace_dscl.expressions.evaluate import field_of
from headrace_dscl.expressions.operands import as_text
from headrace_dscl.expressions.sql import (
    NOTHING,
    Sql,
    Translator,
    named,
    quote,
)
from headrace_dscl.expressions.tree import Node, column, literal
from headrace_engine.log.segment_files import OFFSET
from headrace_engine.questions import Question
from headrace_engine.rows import duck, tables
from headrace_services.stages.aggregates import MERGEABLE, Partial
from headrace_services.warehouse.cube_operands import CubeOperands, cell_key, with_times_read
from headrace_services.warehouse.messages import CubePlan
from headrace_services.warehouse.mixed.numbers import ExactTranslator
from headrace_services.warehouse.mixed.order import order_key
from headrace_services.warehouse.relations import Relation, internal
from headrace_services.warehouse.twins import marked, spelling_of, unmarked

_PIVOT_MAX = 1000
_TITLE_FORMATS = {"year": "%Y", "month": "%Y-%m", "day": "%Y-%m-%d"}
_UNMERGED_SLACK = 1000
"""A cache is merged once the rows added to it outnumber its merged cells by this many."""


class CubeQuery(NamedTuple):
    """The SQL that answers a question about a cube."""

    sql: str
    parameters: list[Any]
    absent_columns: list[str]
    """The columns that the cube names and its source lacks."""


class _TimeLevel(NamedTuple):
    """A level of a time dimension, such as the day in some time zone."""

    zone: str
    unit: str


class _PartialColumn(NamedTuple):
    """A partial that the finest cells hold, and the SQL that computes it from events."""

    partial: Partial
    from_events: str

    def merge_sql(self, column_name: str) -> str:
        sql = self.partial.merge.format_map({self.partial.name: column_name})
        if self.partial.if_empty is None:
            return sql
        # A question with no levels has one row even if there is no cell.
        return f"coalesce({sql}, {self.partial.if_empty})"


class _RollUp(NamedTuple):
    """A cube's measures in terms of partials, which are the columns `p0`, `p1` and so on."""

    partials: list[_PartialColumn]
    measures: dict[str, str]
    """The SQL that computes each measure from those columns."""


class _FinestCells(NamedTuple):
    """Writes the SQL that computes a cube's finest cells, and merges them."""

    relation: Relation
    grain: list[str]
    """The SELECT items that the cells are grouped by."""
    partials: list[_PartialColumn]

    def since(self, offset: int) -> str:
        partials = (f"{each.from_events} AS p{n}" for n, each in enumerate(self.partials))
        groups = _ordinals(len(self.grain)) or "()"
        return f"""SELECT {", ".join([*self.grain, *partials])} FROM ({self.relation.append_only_sql})
            WHERE {internal(OFFSET)} >= {offset} GROUP BY {groups}"""

    def merged(self, table: str) -> str:
        keys = [_grain_column(n) for n in range(len(self.grain))]
        partials = [
            f"CAST_TO_TYPE({each.merge_sql(f'p{n}')}, any_value(p{n})) AS p{n}"
            for n, each in enumerate(self.partials)
        ]
        groups = ", ".join(keys) or "()"
        return f"SELECT {', '.join([*keys, *partials])} FROM {table} GROUP BY {groups}"


class _Cache(Struct):
    """What is known of the table that caches a cube's finest cells."""

    definition: str
    """Identifies the source and the SQL. If it changes, the table is built anew."""
    types: str
    """The types of the table's columns. If they change, the table is built anew too."""
    stop: int = 0
    """The offset after the last event that is in the table."""
    merged_rows: int = 0
    """How many rows the table had when it was last merged."""
    added_rows: int = 0
    is_usable: bool = True
    """False once the table has run out of memory, or an event has made a measure fail."""


class Cubes:
    """Plans the questions about cubes on one worker's connection, and keeps its caches of cells."""

    def __init__(self, db: duckdb.DuckDBPyConnection) -> None:
        self._db = db
        self._caches: dict[str, _Cache] = {}

    def select(
        self, question: Question, plan: CubePlan, source: str, relation: Relation | None
    ) -> CubeQuery:
        """Return the SQL that answers a question. `relation` is None if `source` is a view."""
        fields = self._fields(source)
        operands = CubeOperands(fields)
        over_events = operands.translator
        finest = [operands.level(name) for name in plan.columns]
        finest += [_hour(over_events, name, zone) for name, zone, _ in plan.times]
        grain = [f"{sql.text} AS {_grain_column(n)}" for n, sql in enumerate(finest)]
        levels = _levels(plan, finest)
        time_levels = {
            prefix + unit: _TimeLevel(zone, unit)
            for _, zone, prefix in plan.times
            for unit in UNITS
        }
        asked = (*question.by, question.pivot) if question.pivot else question.by
        by = list(dict.fromkeys(_level(name, levels) for name in asked))
        where = _checked_where(question, levels | fields)
        measures = {name: Expression(text).tree for name, text in plan.measures}

        absent = _absent_columns(plan, measures, fields)
        measures = {name: operands.measure(tree) for name, tree in measures.items()}

        def level_named(name: str) -> Sql | None:
            is_only_a_column = name in fields and name not in levels
            return None if is_only_a_column else levels.get(spelling_of(name, levels) or "")

        conditions = [paths.text_of(path) for path in paths.paths_in(where.tree)]
        is_on_levels = all(any(map(level_named, paths.columns_for(path))) for path in conditions)
        roll_up = _roll_up(measures, over_events)
        table = _cache_table(question.cube)
        if (
            roll_up
            and relation
            and relation.append_only_sql
            and is_on_levels
            and self._refresh(table, _FinestCells(relation, grain, roll_up.partials))
        ):
            rows = table
            values = roll_up.measures
        else:
            rows = f"(SELECT {', '.join(['*', *grain])} FROM {named(source)})"
            values = {name: over_events.translate(tree).text for name, tree in measures.items()}

        def translator() -> Translator:
            return ExactTranslator(
                lambda name: question.variables[name[1:]],
                lambda name: (
                    level_named(name) or (NOTHING if is_on_levels else operands.column(name))
                ),
            )

        over_levels = translator()
        test = where.tree.rewrite(lambda node: _localize_dates(node, time_levels))
        test = test.rewrite(lambda node: with_times_read(node, translator()))
        listed = [f"{_shown(levels[name])} AS {_output(name)}" for name in by]
        listed += [f"{sql} AS {_output(name)}" for name, sql in values.items()]
        # The condition is inside, where no measure's name can hide a column's.
        sql = f"SELECT {', '.join(listed)} FROM (FROM {rows} WHERE {over_levels.condition(test)})"
        if by:
            keys = (cell_key(levels[name]) or str(n) for n, name in enumerate(by, 1))
            sql = f"FROM ({sql} GROUP BY {', '.join(keys)}) ORDER BY {_sort_keys(by, levels)}"

        if relation and relation.append_only_sql is not None and not relation.stop:
            absent = []  # The stream is empty.
        if not question.pivot:
            return CubeQuery(sql, over_levels.parameters, absent)
        cells = internal("pivot")
        self._db.execute(f"CREATE OR REPLACE TABLE {cells} AS {sql}", over_levels.parameters)
        level = _level(question.pivot, levels)
        title = _title(Sql(_output(level), levels[level].shape), time_levels.get(level))
        grouped = {name: levels[name] for name in by}
        return CubeQuery(self._pivoted(cells, grouped, level, title, list(values)), [], absent)

    def _fields(self, source: str) -> dict[str, Sql]:
        """Return the SQL and the type of each column of a stream, view or table."""
        relation = self._db.sql(f"FROM {named(source)} LIMIT 0")
        return {
            unmarked(field.name): Sql(
                named(field.name), tables.shape_of(duck.with_json(field.type, kind))
            )
            for field, kind in zip(relation.to_arrow_table().schema, relation.types, strict=True)
        }

    def _refresh(self, table: str, cells: _FinestCells) -> bool:
        """Bring a table of finest cells up to date. Return False if the events must be scanned."""
        db = self._db
        relation = cells.relation
        cache = self._caches.get(table)
        definition = repr((relation.name, relation.first, cells.grain, cells.partials))
        if cache and cache.stop == relation.stop and cache.definition == definition:
            return cache.is_usable
        types = str(db.sql(cells.since(0)).types)
        if (
            not cache
            or cache.definition != definition
            or cache.types != types
            or cache.stop > relation.stop
        ):
            cache = _Cache(definition, types)
            db.execute(f"CREATE OR REPLACE TABLE {table} AS {cells.since(0)} LIMIT 0")
        self._caches.pop(table, None)  # After a failure below, the table is built anew.
        try:
            if cache.is_usable:
                self._add_new_events(table, cells, cache)
        except duckdb.OutOfMemoryException, duckdb.DataError, duckdb.InvalidInputException:
            # A scan fails only if `where` lets the event at fault through.
            db.execute(f"DROP TABLE {table}")
            cache.is_usable = False
        cache.stop = relation.stop
        self._caches[table] = cache
        return cache.is_usable

    def _add_new_events(self, table: str, cells: _FinestCells, cache: _Cache) -> None:
        inserted = self._db.execute(f"INSERT INTO {table} {cells.since(cache.stop)}")
        cache.added_rows += inserted.fetchall()[0][0]
        if cache.added_rows <= cache.merged_rows + _UNMERGED_SLACK:
            return
        if cache.stop:
            merged = self._db.execute(f"CREATE OR REPLACE TABLE {table} AS {cells.merged(table)}")
            cache.merged_rows = merged.fetchall()[0][0]
        else:  # The first insert has each cell once.
            cache.merged_rows = cache.added_rows
        cache.added_rows = 0

    def _pivoted(
        self, cells: str, by: dict[str, Sql], level: str, title: str, measures: list[str]
    ) -> str:
        """Return a SELECT from the table `cells` with a column for each value of `level` and measure."""
        distinct = f"GROUP BY {_output(level)} ORDER BY {_sort_keys([level], by)}"
        select = f"SELECT {title} FROM {cells} {distinct} LIMIT {_PIVOT_MAX + 1}"
        titles = self._db.execute(select).fetchall()
        if len(titles) > _PIVOT_MAX:
            raise InvalidError(f"{level!r} has over {_PIVOT_MAX:,} values", "narrow it with where")
        others = [name for name in by if name != level]
        keys = [_output(name) for name in others]
        columns = [
            f"any_value({_output(name)}) FILTER ({title} = {quote(value)}) AS {_output(f'{value} {name}')}"
            for (value,) in titles
            for name in measures
        ]
        listed = ", ".join([*keys, *columns]) or f"NULL AS {named(level)}"
        sql = f"SELECT {listed} FROM {cells}"
        if keys:
            sql += f" GROUP BY {', '.join(keys)} ORDER BY {_sort_keys(others, by)}"
        return sql


def columns_read(plan: CubePlan, question: Question) -> list[str]:
    """Return the names of the source's columns that a question about a cube may read."""
    texts = [question.where or "true", *(text for _, text in plan.measures)]
    used = [*plan.columns, *(name for name, _, _ in plan.times)]
    used += [
        paths.text_of(path) for text in texts for path in paths.paths_in(Expression(text).tree)
    ]
    return [name for path in used for name in paths.columns_for(path)]


def _output(name: str) -> str:
    """Return the identifier for a column of the answer."""
    return named(marked(name))


def _shown(level: Sql) -> str:
    """Return the SQL of a level in an answer. Of a value's spellings, every row shows the same."""
    key = cell_key(level)
    if key is None:
        return level.text
    least = f"min(min({level.text})) OVER (PARTITION BY {key})"
    return f"CAST({least} AS JSON)" if level.shape == shapes.JSON else least


def _sort_keys(names: list[str], levels: dict[str, Sql]) -> str:
    """Return the keys that order an answer by these levels."""
    values = [Sql(_output(name), levels[name].shape) for name in names]
    return ", ".join(order_key(v) if v.shape == shapes.JSON else v.text for v in values)


def _no_variable(name: str) -> None:
    return None


def _ordinals(count: int) -> str:
    return ", ".join(str(index + 1) for index in range(count))


def _grain_column(index: int) -> str:
    return internal(f"g{index}")


def _cache_table(cube: str) -> str:
    return internal(f"cube {cube.encode().hex()}")  # DuckDB's names have no letter case.


def _checked_where(question: Question, known: dict[str, Sql]) -> Expression:
    """Parse a question's condition, and refuse it unless it uses only known names and variables."""
    where = Expression(question.where or "true")
    for name in paths.absent_names(where.tree, known):
        _level(name, known, "level or column")
    missing = {*where.named("variable")} - question.variables.keys()
    if missing:
        raise InvalidError(f"where has no value for ${min(missing)}", "write the value")
    if any(node.op == "aggregate" for node in where.tree.walk()):
        raise InvalidError("where picks events, so it takes no aggregate", "filter the answer")
    return where


def _absent_columns(plan: CubePlan, measures: dict[str, Node], fields: dict[str, Sql]) -> list[str]:
    used = [*plan.columns, *(name for name, _, _ in plan.times)]
    absent = [path for path in used if not paths.can_read(path, fields)]
    absent += [name for tree in measures.values() for name in paths.absent_names(tree, fields)]
    return list(dict.fromkeys(absent))


def _title(level: Sql, time_level: _TimeLevel | None) -> str:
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


def _localize_dates(node: Node, time_levels: dict[str, _TimeLevel]) -> Node | None:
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


def _level(name: str, levels: dict[str, Sql], what: str = "level") -> str:
    """Return a level's name as the cube spells it, or raise if there is no such level."""
    if found := spelling_of(name, levels):
        return found
    hint = suggest(name, levels, f"it has {', '.join(levels) or 'none'}")
    raise InvalidError(f"the cube has no {what} {name!r}", hint)


def _hour(over_events: Translator, name: str, zone: str) -> Sql:
    """Return the SQL for the start of an event's local hour, which is NULL if it has no time.

    An hour that daylight saving repeats counts as two.
    """
    time = f"TRY({over_events.translate(Node('time', (column(name),), True)).text})"
    local = f"epoch_us({time})" if zone == "UTC" else f"epoch_us(timezone({quote(zone)}, {time}))"
    past = f"({local} % 3600000000 + 3600000000) % 3600000000"
    return Sql(f"make_timestamptz(epoch_us({time}) - {past})", shapes.TIME)


def _levels(plan: CubePlan, finest: list[Sql]) -> dict[str, Sql]:
    """Return the SQL that computes each level from the columns of the finest cells."""
    levels = {name: Sql(_grain_column(n), finest[n].shape) for n, name in enumerate(plan.columns)}
    for n, (_, zone, prefix) in enumerate(plan.times, len(plan.columns)):
        for unit in UNITS:
            levels[prefix + unit] = Sql(_truncated(_grain_column(n), unit, zone), shapes.TIME)
    return levels


def _truncated(hour: str, unit: str, zone: str) -> str:
    if unit == "hour":
        return hour
    if zone == "UTC":
        return f"make_timestamptz(epoch_us(date_trunc('{unit}', make_timestamp(epoch_us({hour})))))"
    return f"timezone({quote(zone)}, date_trunc('{unit}', timezone({quote(zone)}, {hour})))"


def _can_roll_up(call: Node, over_events: Translator) -> bool:
    """Return whether an aggregate call merges from partials that are each a plain function call."""
    about = call.value
    if about.name not in MERGEABLE or about.distinct or about.order or about.arity > 1:
        return False
    partials = MERGEABLE[about.name].partials
    if not all(partial.function for partial in partials):
        return False
    # An average is a sum divided by a count only if it is one of numbers.
    return len(partials) == 1 or over_events.translate(call).shape == shapes.DOUBLE


def _roll_up(measures: dict[str, Node], over_events: Translator) -> _RollUp | None:
    """Express the measures in terms of partials, or return None if any of them cannot be."""
    calls = [node for tree in measures.values() for node in tree.walk() if node.op == "aggregate"]
    if not all(_can_roll_up(call, over_events) for call in calls):
        return None
    partials: list[_PartialColumn] = []
    values: dict[str, Sql] = {}

    def merged(call: Node, partial: Partial) -> str:
        partial_call = Node("aggregate", call.args, call.value._replace(name=partial.function))
        wanted = _PartialColumn(partial, over_events.translate(partial_call).text)
        if wanted not in partials:
            partials.append(wanted)
        return wanted.merge_sql(f"p{partials.index(wanted)}")

    def replace_call(node: Node) -> Node | None:
        if node.op != "aggregate":
            return None
        aggregate = MERGEABLE[node.value.name]
        merges = {partial.name: merged(node, partial) for partial in aggregate.partials}
        name = str(len(values))
        values[name] = Sql(
            f"({aggregate.value.format(**merges)})", over_events.translate(node).shape
        )
        return column(name)

    over_partials = ExactTranslator(_no_variable, lambda name: values.get(name, NOTHING))
    rolled_up = {
        name: over_partials.translate(tree.rewrite(replace_call)).text
        for name, tree in measures.items()
    }
    return _RollUp(partials, rolled_up)
