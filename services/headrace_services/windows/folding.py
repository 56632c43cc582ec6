"""How a window's rows become its aggregates.

State is a table with the window's start `w`, the keys `k…`, how many rows came `early` and `late`,
and what the aggregates need: mergeable partials where all have them, and otherwise their inputs.
A row that may itself be revised keeps its `identity`, and stays `alive` until it is.
"""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from headrace_dscl.expressions import Expression, functions
from headrace_dscl.expressions.sql import NOTHING, Sql, Translator, read_as
from headrace_dscl.expressions.tree import Aggregation, Node, column, literal
from headrace_engine.rows import duck, tables
from headrace_engine.rows.tables import Table
from headrace_engine.stages import Fragment
from headrace_services.keys import key_inputs, key_text, time_input
from headrace_services.windows.element import BOUNDS, Window

_SPREAD = {"n": "count({x})", "s": "sum(CAST({x} AS DOUBLE))", "m": "var_pop({x}) * count({x})"}
_SAMPLE, _POPULATION = "if({n} > 1, {m} / ({n} - 1), NULL)", "{m} / {n}"
_MERGEABLE: dict[str, tuple[dict[str, str], str]] = {
    # By function: its partials from the rows, and its value from the partials.
    "count": ({"n": "count({x})"}, "{n}"),
    "sum": ({"s": "sum({x})"}, "{s}"),
    "min": ({"lo": "min({x})"}, "{lo}"),
    "max": ({"hi": "max({x})"}, "{hi}"),
    **dict.fromkeys(["avg", "mean"], ({"n": "count({x})", "s": "sum({x})"}, "{s} / {n}")),
    **dict.fromkeys(["var_samp", "variance"], (_SPREAD, _SAMPLE)),
    **dict.fromkeys(["stddev_samp", "stddev"], (_SPREAD, f"sqrt({_SAMPLE})")),
    "var_pop": (_SPREAD, _POPULATION),
    "stddev_pop": (_SPREAD, f"sqrt({_POPULATION})"),
}
_MERGES = {
    "n": "sum({n})", "s": "sum({s})", "lo": "min({lo})", "hi": "max({hi})",
    # The squared distances within each part, and of the parts' means from the mean of all.
    "m": "sum({m} + {n} * ({s} / {n} - {mean}) ** 2)",
}  # fmt: skip


class Folding:
    def __init__(self, window: Window) -> None:
        self.keys = list(key_inputs(window.by))
        self._inputs: dict[Node, str] = {}
        self.calls: dict[Node, str] = {}
        """Each aggregate call over the inputs, and the column of its value."""
        finished = {}
        columns = key_inputs(window.by) | ({"t": time_input(window.time)} if window.time else {})
        for aggregate in window.aggregates:
            text = aggregate.value.text
            finished[aggregate.name] = Expression(text, aggregate.value.tree.rewrite(self._lift))
            for tree, name in self._inputs.items():
                columns.setdefault(name, Expression(text, tree))
        self.inputs = Fragment(
            columns=columns, keep=tuple(columns), required=("t",) if window.time else ()
        )
        self.outputs = Fragment(columns=finished, keep=(*window.by, *BOUNDS, *finished, "revision"))
        self.mergeable = all(_is_mergeable(call) for call in self.calls)

    def _lift(self, node: Node) -> Node | None:
        """Move an aggregate's arguments into the inputs, where a row that fails has handlers."""
        if node.op != "aggregate":
            return None
        call: Aggregation = node.value
        args = list(node.args)
        test = args.pop() if call.filtered else None
        if not call.arity and test:
            args, call = [literal(1)], call._replace(arity=1)
        lifted = []
        for place, arg in enumerate(args):
            if place and not any(part.op == "name" for part in arg.walk()):
                lifted.append(arg)
                continue
            takes = {
                s.takes[place]
                for s in functions.signatures(call.name)
                if place < min(call.arity, len(s.takes))
            }
            if "double" in takes and not takes & {"text", "any"}:
                arg = Node("number", (arg,))
            lifted.append(self._input(Node("case", (test, arg, literal(None))) if test else arg))
        # These ignore NULL, which the rows that the filter leaves out have become.
        call = call._replace(filtered=bool(test) and call.name not in _MERGEABLE)
        if test and call.filtered:
            lifted.append(self._input(test))
        return column(
            self.calls.setdefault(
                Node("aggregate", tuple(lifted), call), f"aggregate {len(self.calls)}"
            )
        )

    def _input(self, tree: Node) -> Node:
        return column(self._inputs.setdefault(tree, f"a{len(self._inputs)}"))

    def start(self, rows: Table) -> Table:
        """State from rows, each with its inputs."""
        if not self.mergeable:
            return rows
        partials = [
            f"{sql.format(x=_sql(rows, call.args[0].value).text if call.args else '*')} AS {part}{place}"
            for place, call in enumerate(self.calls)
            for part, sql in _MERGEABLE[call.value.name][0].items()
        ]
        return self._grouped(rows, self._group(rows), partials, "t")

    def merge(self, state: Table) -> Table:
        """The same state, with one row for each group where that can be, in order of windows."""
        return self._merged(state, self._group(state)) if self.mergeable else state.sort_by("w")

    def finish(self, state: Table, salt: str, variables: Mapping[str, Any]) -> Table:
        """A row for each group that is `touched`, from merged state: `v…` are its aggregates."""
        group, revisable = ["w", *self.keys], "alive" in state.column_names
        if revisable:
            state = tables.with_column(
                state, "alive", state["alive"].cast(pa.bool_()).fill_null(True)
            )
        if revisable and self.mergeable:
            state = self._merged(state, group, " FILTER (WHERE alive)")
        translator = Translator(
            lambda name: variables.get(name[1:]), lambda name: _sql(state, name)
        )
        if self.mergeable:
            values = [
                _MERGEABLE[c.value.name][1].format(**self._parts(state, place, c))
                for place, c in enumerate(self.calls)
            ]
            revision, alive, clauses = "late - CAST(early = 0 AS INTEGER)", "alive", "WHERE touched"
        else:
            values = [
                translator.translate(_only(call, column("alive") if revisable else None)).text
                for call in self.calls
            ]
            revision, alive = "sum(late) - CAST(sum(early) = 0 AS INTEGER)", "bool_or(alive)"
            clauses = f"GROUP BY {', '.join(group)} HAVING bool_or(touched)"
        selected = [
            *(f"{duck.reference(name, state[name].type).text} AS {name}" for name in group),
            f"md5('{salt}' || {key_text(state, group)}) AS identity",
            f"{revision} AS revision, {alive if revisable else 'true'} AS alive",
            *(f"{value} AS v{place}" for place, value in enumerate(values)),
        ]
        return _query(
            f"SELECT {', '.join(selected)} FROM t {clauses} ORDER BY {', '.join(group)}",
            state,
            translator.parameters,
        )

    def _group(self, state: Table) -> list[str]:
        return [
            "w",
            *self.keys,
            *(name for name in ("identity", "alive") if name in state.column_names),
        ]

    def _merged(self, state: Table, group: list[str], only: str = "") -> Table:
        merges, means = ["bool_or(alive) AS alive"] if only else [], [""]
        for place, call in enumerate(self.calls):
            parts = self._parts(state, place, call)
            merges += [
                f"{_MERGES[part].format(**parts, mean=f'mean{place}')}{only} AS {part}{place}"
                for part in parts
            ]
            if "m" in parts:
                over = f"{only} OVER (PARTITION BY {', '.join(group)})"
                means.append(f"sum({parts['s']}){over} / sum({parts['n']}){over} AS mean{place}")
        return self._grouped(
            state, group, merges, f"(SELECT *{', '.join(means)} FROM t)", "ORDER BY w"
        )

    def _parts(self, state: Table, place: int, call: Node) -> dict[str, str]:
        found = {part: _sql(state, f"{part}{place}") for part in _MERGEABLE[call.value.name][0]}
        return {
            part: (read_as(sql, "double") if part in "nsm" and sql != NOTHING else sql).text
            for part, sql in found.items()
        }

    def _grouped(
        self, table: Table, group: list[str], selected: list[str], source: str, order: str = ""
    ) -> Table:
        keys = [f"{duck.reference(name, table[name].type).text} AS {name}" for name in group]
        counts = ["sum(early) AS early", "sum(late) AS late", "bool_or(touched) AS touched"]
        return _query(
            f"SELECT {', '.join([*keys, *counts, *selected])} FROM {source} GROUP BY {', '.join(group)} {order}",
            table,
        )


def _is_mergeable(call: Node) -> bool:
    about: Aggregation = call.value
    return about.name in _MERGEABLE and about.arity <= 1 and not (about.distinct or about.order)


def _only(call: Node, test: Node | None) -> Node:
    if test is None:
        return call
    args = (
        (*call.args[:-1], Node("and", (call.args[-1], test)))
        if call.value.filtered
        else (*call.args, test)
    )
    return Node("aggregate", args, call.value._replace(filtered=True))


def _sql(table: Table, name: str) -> Sql:
    return NOTHING if pa.types.is_null(table[name].type) else duck.reference(name, table[name].type)


def _query(sql: str, table: Table, parameters: list[Any] | None = None) -> Table:
    result = duck.query(
        sql, dict(zip(table.column_names, table.columns, strict=True)), parameters or ()
    )
    # A column with no value yet has no type yet, whatever DuckDB has made of it.
    for name in result.column_names:
        if 0 < result[name].null_count == result.num_rows:
            result = tables.with_column(result, name, pa.nulls(result.num_rows))
    return result
