"""Translates a question about a cube into SQL. This runs in a query worker.

Where it can, a question is answered from the cached cells (`cube_cache.py`). It first adds the events
that have come since the last question, and then rolls the cells up to the levels that it asks for.

Any other question is computed from the events, so it is exact too. That includes a question whose
`where` names a column that is no level, and any question about a view, a table, or a stream whose
rows may be revised. The cache is only in the worker's memory.
"""

from typing import Any, NamedTuple

import duckdb

from headrace_dscl import shapes
from headrace_dscl.elements.warehouse import UNITS
from headrace_dscl.errors import InvalidError, suggest
from headrace_dscl.expressions import Expression, paths
from headrace_dscl.expressions.arithmetic import ON_INTEGERS
from headrace_dscl.expressions.sql import (
    NOTHING,
    Sql,
    Translator,
    named,
    operation_of,
    quote,
)
from headrace_dscl.expressions.tree import Node
from headrace_engine.questions import Question
from headrace_engine.rows import duck, tables
from headrace_services.warehouse.cube_cache import CellCaches, FinestCells, cache_table, roll_up_of
from headrace_services.warehouse.cube_levels import (
    TimeLevel,
    grain_column,
    hour_of,
    levels_of,
    localize_dates,
    title_of,
)
from headrace_services.warehouse.cube_operands import (
    CubeOperands,
    CubeTranslator,
    cell_key,
    with_exact_doubles,
    with_range_checks,
    with_times_read,
)
from headrace_services.warehouse.messages import CubePlan
from headrace_services.warehouse.mixed.decimal_members import IsDecimal, MayHaveDecimals
from headrace_services.warehouse.mixed.order import order_key
from headrace_services.warehouse.relations import Relation, internal
from headrace_services.warehouse.twins import marked, spelling_of, unmarked

_PIVOT_MAX = 1000


class CubeQuery(NamedTuple):
    """The SQL that answers a question about a cube."""

    sql: str
    parameters: list[Any]
    absent_columns: list[str]
    """The columns that the cube names and its source lacks."""


class Cubes:
    """Plans the questions about cubes on one worker's connection, and keeps its caches of cells."""

    def __init__(self, db: duckdb.DuckDBPyConnection) -> None:
        self._db = db
        self._caches = CellCaches(db)

    def select(
        self,
        question: Question,
        plan: CubePlan,
        source: str,
        relation: Relation | None,
        is_decimal: IsDecimal,
        may_have_decimals: MayHaveDecimals,
        has_exact_doubles: bool,
        may_round: bool,
    ) -> CubeQuery:
        """Return the SQL that answers a question. `relation` is None if `source` is a view.

        With `has_exact_doubles`, the measures take the whole numbers among doubles as integers.
        Otherwise, if they `may_round`, they fail where that would make a difference.
        """
        fields = self._fields(source)
        operands = CubeOperands(fields, is_decimal)
        over_events = operands.translator
        finest = [operands.level(name) for name in plan.columns]
        finest += [hour_of(over_events, name, zone) for name, zone, _ in plan.times]
        grain = [f"{sql.text} AS {grain_column(n)}" for n, sql in enumerate(finest)]
        levels = levels_of(plan, finest)
        time_levels = {
            prefix + unit: TimeLevel(zone, unit) for _, zone, prefix in plan.times for unit in UNITS
        }
        asked = (*question.by, question.pivot) if question.pivot else question.by
        by = list(dict.fromkeys(_level(name, levels) for name in asked))
        where = _checked_where(question, levels | fields)
        measures = {name: Expression(text).tree for name, text in plan.measures}

        absent = _absent_columns(plan, measures, fields)
        measures = {
            name: operands.with_decimals(tree, may_have_decimals) for name, tree in measures.items()
        }
        if has_exact_doubles:
            measures = {
                name: with_exact_doubles(tree, over_events) for name, tree in measures.items()
            }
        elif may_round:
            measures = {name: with_range_checks(tree) for name, tree in measures.items()}
        measures = {name: operands.measure(tree) for name, tree in measures.items()}

        def level_named(name: str) -> Sql | None:
            is_only_a_column = name in fields and name not in levels
            return None if is_only_a_column else levels.get(spelling_of(name, levels) or "")

        conditions = [paths.text_of(path) for path in paths.paths_in(where.tree)]
        is_on_levels = all(any(map(level_named, paths.columns_for(path))) for path in conditions)
        roll_up = None if has_exact_doubles else roll_up_of(measures, over_events)
        table = cache_table(question.cube)
        if (
            roll_up
            and relation
            and relation.append_only_sql
            and is_on_levels
            and self._caches.refresh(table, FinestCells(relation, grain, roll_up.partials))
        ):
            rows = table
            values = roll_up.measures
        else:
            rows = f"(SELECT {', '.join(['*', *grain])} FROM {named(source)})"
            values = {name: over_events.translate(tree).text for name, tree in measures.items()}

        def translator() -> Translator:
            return CubeTranslator(
                lambda name: question.variables[name[1:]],
                lambda name: (
                    level_named(name) or (NOTHING if is_on_levels else operands.column(name))
                ),
                is_decimal,
            )

        def unrounded(node: Node) -> Node | None:
            if operation_of(node) not in ON_INTEGERS or not may_round:
                return None
            if has_exact_doubles:
                return with_exact_doubles(node, translator())
            return with_range_checks(node)

        over_levels = translator()
        test = where.tree.rewrite(lambda node: localize_dates(node, time_levels))
        test = test.rewrite(lambda node: with_times_read(node, translator())).rewrite(unrounded)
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
        title = title_of(Sql(_output(level), levels[level].shape), time_levels.get(level))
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


def _level(name: str, levels: dict[str, Sql], what: str = "level") -> str:
    """Return a level's name as the cube spells it, or raise if there is no such level."""
    if found := spelling_of(name, levels):
        return found
    hint = suggest(name, levels, f"it has {', '.join(levels) or 'none'}")
    raise InvalidError(f"the cube has no {what} {name!r}", hint)
