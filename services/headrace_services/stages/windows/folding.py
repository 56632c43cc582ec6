"""How a window's rows become its aggregates.

State is a table with the key's parts `k…`, how many rows `n`, and what the aggregates need: mergeable
partials where all have them, and otherwise their inputs, in the order `seq`. A row that may itself
be revised keeps its `identity`, and stays `alive` until it is.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions import Expression, functions
from headrace_dscl.expressions.sql import NOTHING, Sql, Translator, read_as
from headrace_dscl.expressions.tree import Aggregation, Node, column, literal
from headrace_engine.rows import duck, tables
from headrace_engine.rows.tables import ARRIVED, Table
from headrace_engine.stages import Fragment
from headrace_services.stages.keys import inputs_of
from headrace_services.stages.windows.element import BOUNDS, Window

_SPREAD = {"n": "count({x})", "s": "sum(CAST({x} AS DOUBLE))", "m": "var_pop({x}) * count({x})"}
_SAMPLE, _POPULATION = "if({n} > 1, {m} / ({n} - 1), NULL)", "{m} / {n}"
_SORTABLE = (pa.string(), pa.int64(), pa.float64(), pa.bool_(), pa.date32(), tables.TIME)
_KNOWN = "if({x} IS NULL, NULL, {y})"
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
    **dict.fromkeys(
        ["arg_min", "argmin", "min_by"],
        ({"vlo": "arg_min({x}, {y})", "lo": f"min({_KNOWN})"}, "{vlo}"),
    ),
    **dict.fromkeys(
        ["arg_max", "argmax", "max_by"],
        ({"vhi": "arg_max({x}, {y})", "hi": f"max({_KNOWN})"}, "{vhi}"),
    ),
    "arg_min_null": ({"vlo": "arg_min_null({x}, {y})", "lo": "min({y})"}, "{vlo}"),
    "arg_max_null": ({"vhi": "arg_max_null({x}, {y})", "hi": "max({y})"}, "{vhi}"),
}
_MERGES = {
    "n": "sum({n})", "s": "sum({s})", "lo": "min({lo})", "hi": "max({hi})",
    "vlo": "arg_min_null({vlo}, {lo})", "vhi": "arg_max_null({vhi}, {hi})",
    # The squared distances within each part, and of the parts' means from the mean of all.
    "m": "sum({m} + {n} * ({s} / {n} - {mean}) ** 2)",
}  # fmt: skip


class Folding:
    def __init__(self, window: Window) -> None:
        self._keys = [f"k{place}" for place in range(len(window.by))]
        self._time = window.time.lower()
        self._inputs: dict[Node, str] = {}
        self.calls: dict[Node, str] = {}
        """Each aggregate call over the inputs, and the column of its value."""
        finished: dict[str, Expression] = {}
        columns: dict[str, Expression] = {}
        for aggregate in window.aggregates:
            text = aggregate.value.text
            finished[aggregate.name] = Expression(text, aggregate.value.tree.rewrite(self._lift))
            for tree, name in self._inputs.items():
                columns.setdefault(name, Expression(text, tree))
        self.inputs = inputs_of(window.by, window.time, **columns)
        self.outputs = Fragment(columns=finished, keep=(*window.by, *BOUNDS, *finished, "revision"))
        self._in_order = not (window.slide or window.gap)
        """Whether partials are merged in the order that their rows came, which settles ties."""
        self.mergeable = all(map(self._is_mergeable, self.calls))

    def _is_mergeable(self, call: Node) -> bool:
        about: Aggregation = call.value
        if about.name not in _MERGEABLE or about.distinct or about.order:
            return False
        if "vlo" not in (parts := _MERGEABLE[about.name][0]) and "vhi" not in parts:
            return about.arity <= 1
        # Rows of the same time are in one partial, however windows overlap.
        times = [column(name) for tree, name in self._inputs.items() if tree.op == "time"]
        return (
            about.arity == 2
            and call.args[1].op == "name"
            and (self._in_order or call.args[1] in times)
        )

    def _by_time(self, call: Aggregation, args: list[Node]) -> tuple[Aggregation, list[Node]]:
        """What orders by the window's time does so by the time, however its text is spelt."""
        first = (
            call.arity
            if call.order
            else 1
            if call.name.startswith(("arg", "min_by", "max_by"))
            else len(args)
        )
        args = args[:first] + [
            Node("time", (arg,)) if arg.op == "name" and arg.value.lower() == self._time else arg
            for arg in args[first:]
        ]
        if (
            call.name in ("first", "last")
            and len(call.order) == 1
            and args[1].op == "time"
            and not call.distinct
        ):
            is_least = (call.name == "first") != call.order[0].upper().startswith("DESC")
            return call._replace(
                name="arg_min_null" if is_least else "arg_max_null", arity=2, order=()
            ), args
        return call, args

    def _lift(self, node: Node) -> Node | None:
        """Move an aggregate's arguments into the inputs, where a row that fails has handlers."""
        if node.op != "aggregate":
            return None
        call: Aggregation = node.value
        args = list(node.args)
        test = args.pop() if call.filtered else None
        if not call.arity and test:
            args, call = [literal(1)], call._replace(arity=1)
        call, args = self._by_time(call, args)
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
            if "double" in takes and not takes & {"text", "any"} and arg.op != "time":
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

    def start(self, rows: Table, group: Sequence[str]) -> Table:
        """State from rows. Partials are kept apart by the columns `group`."""
        rows = rows.drop_columns([name for name in ("t_us", ARRIVED) if name in rows.column_names])
        if not self.mergeable or (
            "identity" in rows.column_names and not pc.any(rows["alive"]).as_py()
        ):
            return rows.append_column("n", tables.repeat(1, rows.num_rows))
        partials = [
            f"{sql.format(**dict(zip('xy', [_sql(rows, arg.value).text for arg in call.args] or ['*'], strict=False)))} AS {part}{place}"
            for place, call in enumerate(self.calls)
            for part, sql in _MERGEABLE[call.value.name][0].items()
        ]
        group = [*group, *self._keys, *(n for n in ("identity", "alive") if n in rows.column_names)]
        return _grouped(rows, group, ["count(*) AS n", *partials], "t")

    def merge(self, state: Table, group: Sequence[str]) -> Table:
        """The same state in fewer rows, where that can be."""
        if not self.mergeable or "identity" in state.column_names:
            return state
        merges, source = self._merges(state := self._as_numbers(state), group)
        partials = [
            f"{sql} AS {part}{place}"
            for place, parts in enumerate(merges)
            for part, sql in parts.items()
        ]
        return _grouped(state, group, [*self._any_keys(state), "sum(n) AS n", *partials], source)

    def finish(self, state: Table, more: Mapping[str, str], variables: Mapping[str, Any]) -> Table:
        """A row for each `w` and `key`, in order: `v…` are its aggregates, and `more` are ours."""
        state = self._as_numbers(state)
        revisable = "alive" in state.column_names and not pc.all(state["alive"]).as_py()
        own = [f"{sql} AS {name}" for name, sql in more.items()]
        own.append(f"{'bool_or(alive)' if revisable else 'true'} AS alive")
        translator = Translator(
            lambda name: variables.get(name[1:]), lambda name: _sql(state, name)
        )
        group = "w", "key"
        if self.mergeable:
            merged, source = self._merges(state, group, " FILTER (WHERE t.alive)" * revisable)
            forms = (_MERGEABLE[call.value.name][1] for call in self.calls)
            values = [form.format(**parts) for form, parts in zip(forms, merged, strict=True)]
        else:
            state = (
                state if self._in_order or "seq" not in state.column_names else state.sort_by("seq")
            )
            source, living = "t", column("alive") if revisable else None
            values = [translator.translate(_only(call, living)).text for call in self.calls]
        selected = [
            *self._any_keys(state),
            *own,
            *(f"{sql} AS v{place}" for place, sql in enumerate(values)),
        ]
        found = _grouped(state, group, selected, source, translator.parameters)
        # Arrow sorts in a fraction of the time that DuckDB takes to begin to.
        is_plain = is_sortable(found, self._keys)
        return found.sort_by(
            [(name, "ascending") for name in ("w", *(self._keys if is_plain else ["key"]))]
        )

    def _as_numbers(self, state: Table) -> Table:
        """Where 64-bit integers have met fractions, the values are JSON, which would be ordered as text."""
        for name in state.column_names:
            for kind in (
                (pa.int64(), pa.float64())
                if name not in self._keys and state[name].type == tables.JSON
                else ()
            ):
                with suppress(pa.ArrowInvalid):
                    state = tables.with_column(
                        state, name, state[name].cast(pa.string()).cast(kind)
                    )
                    break
        return state

    def _any_keys(self, state: Table) -> list[str]:
        return [f"first({_sql(state, name).text}) AS {name}" for name in self._keys]

    def _merges(
        self, state: Table, group: Sequence[str], only: str = ""
    ) -> tuple[list[dict[str, str]], str]:
        """For each call, the SQL that merges each of its partials; and what to select those from."""
        merges, means = [], []
        for place, call in enumerate(self.calls):
            parts = self._parts(state, place, call)
            merges.append(
                {
                    part: f"({_MERGES[part].format(**parts, mean=f'mean{place}')}{only})"
                    for part in parts
                }
            )
            if "m" in parts:
                over = f"{only} OVER (PARTITION BY {', '.join(map(_name, group))})"
                means.append(f"sum({parts['s']}){over} / sum({parts['n']}){over} AS mean{place}")
        ordered = f"(SELECT *, {', '.join(means)}, row_number() OVER () AS place FROM t ORDER BY place) AS t"
        return merges, ordered if means else "t"

    def _parts(self, state: Table, place: int, call: Node) -> dict[str, str]:
        found = {part: _sql(state, f"{part}{place}") for part in _MERGEABLE[call.value.name][0]}
        return {
            part: (
                read_as(sql, "double") if part in ("n", "s", "m") and sql != NOTHING else sql
            ).text
            for part, sql in found.items()
        }


def is_sortable(table: Table, names: Sequence[str]) -> bool:
    return all(table[name].type in _SORTABLE for name in names)


def _name(name: str) -> str:
    return f'"{name}"'


def _grouped(
    table: Table,
    group: Sequence[str],
    selected: list[str],
    source: str,
    parameters: Sequence[Any] = (),
) -> Table:
    keys = [
        f"{duck.reference(_name(name), table[name].type).text} AS {_name(name)}" for name in group
    ]
    places = ", ".join(str(place + 1) for place in range(len(group)))
    sql = f"SELECT {', '.join([*keys, *selected])} FROM {source} GROUP BY {places}"
    return _query(sql, table, parameters)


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
    if name not in table.column_names or pa.types.is_null(table[name].type):
        return NOTHING
    return duck.reference(name, table[name].type)


def _query(sql: str, table: Table, parameters: Sequence[Any] = ()) -> Table:
    result = duck.query(sql, tables.columns_of(table), parameters)
    # A column with no value yet has no type yet, whatever DuckDB has made of it.
    for name in result.column_names:
        if 0 < result[name].null_count == result.num_rows:
            result = tables.with_column(result, name, pa.nulls(result.num_rows))
    return result
