"""In a worker: a cube's cells, as SQL.

Where every measure is made of sums, counts and extremes, the worker keeps those for the finest
cells, and each question first adds the events that have come since the last. Anything else is
computed from the events, so it is exact too.
"""

from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import duckdb
from msgspec import Struct

from headrace_dscl import shapes
from headrace_dscl.elements.warehouse import UNITS
from headrace_dscl.errors import InvalidError, suggest
from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.evaluate import field_of
from headrace_dscl.expressions.sql import NOTHING, Sql, Translator, named, quote
from headrace_dscl.expressions.tree import Node, column, literal
from headrace_engine.log.segment_files import OFFSET
from headrace_engine.rows import tables
from headrace_services.warehouse.fence import resolve
from headrace_services.warehouse.messages import CubePlan, Request
from headrace_services.warehouse.relations import Relation, ours

_MERGES = {"count": "coalesce(sum({}), 0)", "sum": "sum({})", "min": "min({})", "max": "max({})"}
_PIVOT_MAX = 1000
_TITLES = {"year": "%Y", "month": "%Y-%m", "day": "%Y-%m-%d"}


class _Kept(Struct):
    recipe: str
    stop: int = 0
    cells: int = 0
    """Since they were last merged."""
    added: int = 0
    fits: bool = True


class _Cells(NamedTuple):
    """How a cube's finest cells are made, and merged."""

    relation: Relation
    grain: list[str]
    partials: list[tuple[str, str]]

    def since(self, offset: int) -> str:
        partials = (f"{sql} AS p{n}" for n, (_, sql) in enumerate(self.partials))
        places = ", ".join(str(place + 1) for place in range(len(self.grain))) or "()"
        return f"""SELECT {", ".join([*self.grain, *partials])} FROM ({self.relation.growing})
            WHERE {ours(OFFSET)} >= {offset} GROUP BY {places}"""

    def merged(self, rows: str) -> str:
        keys = [ours(f"g{n}") for n in range(len(self.grain))]
        partials = [
            f"CAST_TO_TYPE({_MERGES[kind].format(f'p{n}')}, any_value(p{n})) AS p{n}"
            for n, (kind, _) in enumerate(self.partials)
        ]
        groups = ", ".join(keys) or "()"
        return f"SELECT {', '.join([*keys, *partials])} FROM {rows} GROUP BY {groups}"


class Cubes:
    def __init__(self, db: duckdb.DuckDBPyConnection) -> None:
        self._db = db
        self._kept: dict[str, _Kept] = {}

    def select(
        self, request: Request, source: str, relation: Relation | None
    ) -> tuple[str, list[Any], list[str]]:
        """The SQL, its parameters, and the columns that the cube names and its source lacks."""
        question, plan, fields = request.question, request.cube, self._fields(source)
        assert plan
        raw = Translator(dict[str, Any]().get, lambda name: field_of(fields, name) or NOTHING)
        finest = [raw.translate(column(name)) for name in plan.columns]
        finest += [_hour(raw, name, zone) for name, zone, _ in plan.times]
        grain = [f"{sql.text} AS {ours(f'g{n}')}" for n, sql in enumerate(finest)]
        levels = _levels(plan, finest)
        by = [_level(name, levels) for name in (*question.by, *filter(None, [question.pivot]))]
        where = Expression(question.where or "true")
        for name in where.named("name"):
            _level(name, levels | fields, "level or column")
        for name in {*where.named("variable")} - question.variables.keys():
            raise InvalidError(f"where has no value for ${name}", "write the value")
        if any(node.op == "aggregate" for node in where.tree.walk()):
            raise InvalidError("where picks events, so it takes no aggregate", "filter the answer")

        measures = {name: Expression(text).tree for name, text in plan.measures}
        times = {prefix + unit: (zone, unit) for _, zone, prefix in plan.times for unit in UNITS}
        test = where.tree.rewrite(lambda node: _as_meant(node, times))
        used = [*plan.columns, *(name for name, _, _ in plan.times)]
        used += [n.value for tree in measures.values() for n in tree.walk() if n.op == "name"]
        is_fed = not relation or relation.growing is None or relation.stop
        absent = [name for name in dict.fromkeys(used) if is_fed and not field_of(fields, name)]
        partials = _partials(measures, raw)
        on_levels = all(resolve(name, levels) for name in where.named("name"))
        dicing = Translator(
            lambda name: question.variables[name[1:]],
            lambda name: field_of(levels, name) or field_of(fields, name),
        )
        by = list(dict.fromkeys(by))
        cells = None
        if partials and relation and relation.growing and on_levels:
            cells = _Cells(relation, grain, partials[0])
        table = _table(question.cube)
        if partials and cells and self._keep(table, cells):
            rows, values = table, partials[1]
        else:
            rows = f"(SELECT {', '.join(['*', *grain])} FROM {named(source)})"
            values = {name: raw.translate(tree).text for name, tree in measures.items()}
        listed = [f"{levels[name].text} AS {named(name)}" for name in by]
        listed += [f"{sql} AS {named(name)}" for name, sql in values.items()]
        places = ", ".join(str(place + 1) for place in range(len(by)))
        # The condition is inside, where no measure's name can hide a column's.
        sql = f"SELECT {', '.join(listed)} FROM (FROM {rows} WHERE {dicing.condition(test)})"
        sql += f" GROUP BY {places} ORDER BY {places}" * bool(by)
        if question.pivot:
            self._db.execute(f"CREATE OR REPLACE TABLE {ours('pivot')} AS {sql}", dicing.parameters)
            level = _level(question.pivot, levels)
            title = f"CAST({named(level)} AS VARCHAR)"
            if level in times:
                zone, unit = times[level]
                # Hours are in UTC, as one that clocks repeat needs two titles.
                local = f"timezone({quote(zone if unit in _TITLES else 'UTC')}, {named(level)})"
                title = f"strftime({local}, '{_TITLES.get(unit, '%Y-%m-%dT%H:%MZ')}')"
            return self._pivoted(by, level, f"coalesce({title}, 'null')", list(values)), [], absent
        return sql, dicing.parameters, absent

    def _fields(self, source: str) -> dict[str, Sql]:
        relation = self._db.sql(f"FROM {named(source)} LIMIT 0")
        return {
            field.name: Sql(
                named(field.name),
                shapes.JSON if str(kind) == "JSON" else tables.shape_of(field.type),
            )
            for field, kind in zip(relation.to_arrow_table().schema, relation.types, strict=True)
        }

    def _keep(self, table: str, cells: _Cells) -> bool:
        """Bring the finest cells up to date, if they can be kept."""
        db, relation = self._db, cells.relation
        kept = self._kept.get(table)
        about = f"{relation.name}\0{relation.first}\0{cells[1:]}\0"
        if kept and kept.stop == relation.stop and kept.recipe.startswith(about):
            return kept.fits
        recipe = f"{about}{db.sql(cells.since(0)).types}"
        if not kept or kept.recipe != recipe or kept.stop > relation.stop:
            kept = _Kept(recipe)
            db.execute(f"CREATE OR REPLACE TABLE {table} AS {cells.since(0)} LIMIT 0")
        self._kept.pop(table, None)  # After a failure it starts afresh.
        try:
            if kept.fits:
                added = db.execute(f"INSERT INTO {table} {cells.since(kept.stop)}")
                kept.added += added.fetchall()[0][0]
            if kept.fits and kept.added > kept.cells + 1000:
                if kept.stop:
                    merged = db.execute(f"CREATE OR REPLACE TABLE {table} AS {cells.merged(table)}")
                    kept.added = merged.fetchall()[0][0]
                kept.cells, kept.added = kept.added, 0
        except duckdb.OutOfMemoryException:
            db.execute(f"DROP TABLE {table}")
            kept.fits = False
        kept.stop, self._kept[table] = relation.stop, kept
        return kept.fits

    def _pivoted(self, by: list[str], level: str, text: str, measures: list[str]) -> str:
        cells = ours("pivot")
        found = self._db.execute(
            f"SELECT {text} FROM {cells} GROUP BY {named(level)} ORDER BY {named(level)} LIMIT {_PIVOT_MAX + 1}"
        ).fetchall()
        if len(found) > _PIVOT_MAX:
            raise InvalidError(f"{level!r} has over {_PIVOT_MAX:,} values", "narrow it with where")
        keys = [named(name) for name in by if name != level]
        columns = [
            f"any_value({named(name)}) FILTER ({text} = {quote(value)}) AS {named(f'{value} {name}')}"
            for (value,) in found
            for name in measures
        ]
        listed = ", ".join([*keys, *columns]) or f"NULL AS {named(level)}"
        return (
            f"SELECT {listed} FROM {cells}"
            + f" GROUP BY {', '.join(keys)} ORDER BY {', '.join(keys)}" * bool(keys)
        )


def _table(cube: str) -> str:
    return ours(f"cube {cube.encode().hex()}")  # DuckDB's names have no letter case.


def _as_meant(node: Node, times: dict[str, tuple[str, str]]) -> Node | None:
    """Beside a level of time, a date is on the cube's clocks, and a year or a month will do for one."""
    if node.op not in ("=", "<>", "<", "<=", ">", ">=", "in"):
        return None
    if not (level := next((field_of(times, a.value) for a in node.args if a.op == "name"), None)):
        return None

    def instant(arg: Node) -> Node:
        if arg.op == "cast" and arg.value == "DATE" and arg.args[0].op == "literal":
            arg = arg.args[0]
        if arg.op == "literal":
            text = str(arg.value)
            with suppress(ValueError):
                moment = datetime.fromisoformat(text + {4: "-01-01", 7: "-01"}.get(len(text), ""))
                return literal(
                    moment.replace(tzinfo=moment.tzinfo or ZoneInfo(level[0])).isoformat()
                )
        return arg

    return Node(node.op, tuple(map(instant, node.args)))


def _level(name: str, levels: dict[str, Sql], what: str = "level") -> str:
    if found := resolve(name, levels):
        return found
    hint = suggest(name, levels, f"it has {', '.join(levels) or 'none'}")
    raise InvalidError(f"the cube has no {what} {name!r}", hint)


def _hour(raw: Translator, name: str, zone: str) -> Sql:
    """The start of a row's hour, or NULL if it has no time. An hour that clocks repeat is two."""
    time = f"TRY({raw.translate(Node('time', (column(name),))).text})"
    local = f"epoch_us({time})" if zone == "UTC" else f"epoch_us(timezone({quote(zone)}, {time}))"
    past = f"({local} % 3600000000 + 3600000000) % 3600000000"
    return Sql(f"make_timestamptz(epoch_us({time}) - {past})", shapes.TIME)


def _levels(plan: CubePlan, finest: list[Sql]) -> dict[str, Sql]:
    levels = {name: Sql(ours(f"g{n}"), finest[n].shape) for n, name in enumerate(plan.columns)}
    for n, (_, zone, prefix) in enumerate(plan.times, len(plan.columns)):
        hour = ours(f"g{n}")
        for unit in UNITS:
            cut = f"make_timestamptz(epoch_us(date_trunc('{unit}', make_timestamp(epoch_us({hour})))))"
            if zone != "UTC":
                cut = f"timezone({quote(zone)}, date_trunc('{unit}', timezone({quote(zone)}, {hour})))"
            levels[prefix + unit] = Sql(hour if unit == "hour" else cut, shapes.TIME)
    return levels


def _partials(
    measures: dict[str, Node], raw: Translator
) -> tuple[list[tuple[str, str]], dict[str, str]] | None:
    """Each partial's kind and SQL, and each measure from those. None if they do not merge."""
    partials: list[tuple[str, str]] = []
    values: dict[str, Sql] = {}

    def merged(call: Node, kind: str) -> str:
        partial = (
            kind,
            raw.translate(Node("aggregate", call.args, call.value._replace(name=kind))).text,
        )
        if partial not in partials:
            partials.append(partial)
        return _MERGES[kind].format(f"p{partials.index(partial)}")

    def lift(node: Node) -> Node | None:
        if node.op != "aggregate":
            return None
        is_mean = node.value.name in ("avg", "mean")
        text = (
            f"({merged(node, 'sum')} / {merged(node, 'count')})"
            if is_mean
            else merged(node, node.value.name)
        )
        values[name := str(len(values))] = Sql(text, raw.translate(node).shape)
        return column(name)

    for call in (
        node for tree in measures.values() for node in tree.walk() if node.op == "aggregate"
    ):
        about = call.value
        if (
            about.name not in (*_MERGES, "avg", "mean")
            or about.distinct
            or about.order
            or about.arity > 1
        ):
            return None
        if about.name in ("avg", "mean") and raw.translate(call).shape != shapes.DOUBLE:
            return None
    finishing = Translator(dict[str, Any]().get, values.__getitem__)
    return partials, {
        name: finishing.translate(tree.rewrite(lift)).text for name, tree in measures.items()
    }
