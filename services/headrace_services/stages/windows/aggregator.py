"""How a window's rows become its aggregates.

Each `<aggregate>` expression is split in three. The arguments of its aggregate calls become the
machine's inputs, which the engine computes for each row. The calls themselves are computed here.
What surrounds the calls becomes the machine's outputs, which the engine computes for each window.
So a row or a window whose expression fails goes to the stage's handlers.

State is a table with the key's parts `k0`, `k1`, …, a row count `n`, and what the calls need. If
every call is mergeable (see `stages/aggregates.py`), that is their partials, each named with the
index of its call, as in `s0`. Otherwise it is the inputs of every row, with its sequence number
`seq`. An input row that may be revised is never merged with others, so that it can be taken back.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions import Expression, functions, paths
from headrace_dscl.expressions.sql import NOTHING, Sql, Translator, read_as
from headrace_dscl.expressions.tree import Aggregation, Node, column, literal
from headrace_engine.rows import duck, tables
from headrace_engine.rows.tables import ARRIVED, Table
from headrace_engine.stages import Fragment
from headrace_services.stages.aggregates import MERGEABLE, SQUARES
from headrace_services.stages.keys import inputs_of
from headrace_services.stages.windows.spec import BOUNDS, WindowSpec

_SORTABLE = (pa.string(), pa.int64(), pa.float64(), pa.bool_(), pa.date32(), tables.TIME)
_NUMERIC_PARTIALS = ("n", "s", "m")


class _MergeSql(NamedTuple):
    """The parts of a query that merges partials."""

    partials: list[dict[str, str]]
    """For each call: the SQL that merges each of its partials, by the partial's name."""
    source: str
    """What to select them from."""


class Aggregator:
    """Computes the aggregates of a `<window>`: `start` makes state, `merge` compacts it, and
    `finish` turns it into values."""

    def __init__(self, spec: WindowSpec) -> None:
        self._keys = [f"k{index}" for index in range(len(spec.by))]
        self._time = spec.time.lower()
        self._input_names: dict[Node, str] = {}
        self.calls: dict[Node, str] = {}
        """Each distinct aggregate call over the inputs, and the column that holds its value."""
        inputs: dict[str, Expression] = {}
        outputs: dict[str, Expression] = {}
        for name, value in spec.aggregates.items():
            outputs[name] = Expression(value.text, value.tree.rewrite(self._extract_call))
            for tree, input_name in self._input_names.items():
                inputs.setdefault(input_name, Expression(value.text, tree))
        self.inputs = inputs_of(spec.by, spec.time, **inputs)
        self.outputs = Fragment(columns=outputs, keep=(*spec.by, *BOUNDS, *outputs, "revision"))
        self._in_order = not (spec.slide_s or spec.gap_s)
        """Whether partials are merged in the order that their rows came, which settles ties."""
        self.mergeable = all(map(self._is_mergeable, self.calls))

    def _is_mergeable(self, call: Node) -> bool:
        about: Aggregation = call.value
        if about.name not in MERGEABLE or about.distinct or about.order:
            return False
        if not MERGEABLE[about.name].picks_row:
            return about.arity <= 1
        if about.arity != 2 or call.args[1].op != "name":
            return False
        # Rows of the same time are in one partial however windows overlap, so their ties hold.
        times = [column(name) for tree, name in self._input_names.items() if tree.op == "time"]
        return self._in_order or call.args[1] in times

    def _order_by_event_time(
        self, call: Aggregation, args: list[Node]
    ) -> tuple[Aggregation, list[Node]]:
        """Make a call that orders by the window's time column compare times, not their text.

        `first` and `last` by that time become `arg_min_null` or `arg_max_null`, which merge.
        """
        if call.order:
            first_sort_key = call.arity
        elif call.name.startswith(("arg", "min_by", "max_by")):
            first_sort_key = 1
        else:
            first_sort_key = len(args)
        args = args[:first_sort_key] + [
            Node("time", (arg,)) if self._time and paths.text_of(arg).lower() == self._time else arg
            for arg in args[first_sort_key:]
        ]
        if (
            call.name in ("first", "last")
            and len(call.order) == 1
            and args[1].op == "time"
            and not call.distinct
        ):
            is_least = (call.name == "first") != call.order[0].upper().startswith("DESC")
            name = "arg_min_null" if is_least else "arg_max_null"
            call = call._replace(name=name, arity=2, order=())
        return call, args

    def _extract_call(self, node: Node) -> Node | None:
        """Replace an aggregate call with the column of its value, and make its arguments inputs."""
        if node.op != "aggregate":
            return None
        call: Aggregation = node.value
        args = list(node.args)
        condition = args.pop() if call.filtered else None
        if not call.arity and condition:
            args = [literal(1)]
            call = call._replace(arity=1)
        call, args = self._order_by_event_time(call, args)
        extracted = []
        for index, arg in enumerate(args):
            is_constant = not any(part.op == "name" for part in arg.walk())
            if index and is_constant:
                extracted.append(arg)
                continue
            if _takes_only_numbers(call, index) and arg.op != "time":
                arg = Node("number", (arg,))
            if condition:
                arg = Node("case", (condition, arg, literal(None)))
            extracted.append(self._input(arg))
        # Mergeable aggregates ignore NULL, which the rows that the filter leaves out have become.
        call = call._replace(filtered=bool(condition) and call.name not in MERGEABLE)
        if condition and call.filtered:
            extracted.append(self._input(condition))
        over_inputs = Node("aggregate", tuple(extracted), call)
        return column(self.calls.setdefault(over_inputs, f"aggregate {len(self.calls)}"))

    def _input(self, tree: Node) -> Node:
        return column(self._input_names.setdefault(tree, f"a{len(self._input_names)}"))

    def start(self, rows: Table, group: Sequence[str]) -> Table:
        """Turn rows or tombstones into state, with partials for each key and value of `group`."""
        rows = rows.drop_columns([name for name in ("t_us", ARRIVED) if name in rows.column_names])
        if not self.mergeable or _are_tombstones(rows):
            return rows.append_column("n", tables.repeat(1, rows.num_rows))
        selected = ["count(*) AS n"]
        for index, call in enumerate(self.calls):
            args = [_column_sql(rows, arg.value).text for arg in call.args] or ["*"]
            placeholders = dict(zip(("x", "y"), args, strict=False))
            for partial in MERGEABLE[call.value.name].partials:
                sql = partial.from_rows.format(**placeholders)
                selected.append(f"{sql} AS {partial.name}{index}")
        of_revisable = [name for name in ("identity", "alive") if name in rows.column_names]
        return _grouped(rows, [*group, *self._keys, *of_revisable], selected, "t")

    def merge(self, state: Table, group: Sequence[str]) -> Table:
        """Merge state into one row for each value of `group`, or return it as it is if it cannot."""
        if not self.mergeable or "identity" in state.column_names:
            return state
        state = self._json_as_numbers(state)
        merge = self._merge_sql(state, group)
        selected = [*self._key_sql(state), "sum(n) AS n"]
        for index, partials in enumerate(merge.partials):
            selected += [f"{sql} AS {name}{index}" for name, sql in partials.items()]
        return _grouped(state, group, selected, merge.source)

    def finish(self, state: Table, more: Mapping[str, str], variables: Mapping[str, Any]) -> Table:
        """Return one row for each window `w` and `key` in the state, sorted by those.

        A row has the key's parts, the values of the calls as `v0`, `v1`, …, a column for each SQL
        aggregate in `more`, and `alive`, which is false if all its input rows have been taken back.
        """
        state = self._json_as_numbers(state)
        has_dead_rows = "alive" in state.column_names and not pc.all(state["alive"]).as_py()
        group = "w", "key"
        parameters: Sequence[Any] = ()
        if self.mergeable:
            row_filter = " FILTER (WHERE t.alive)" if has_dead_rows else ""
            merge = self._merge_sql(state, group, row_filter)
            source = merge.source
            values = [
                MERGEABLE[call.value.name].value.format(**partials)
                for call, partials in zip(self.calls, merge.partials, strict=True)
            ]
        else:
            if not self._in_order and "seq" in state.column_names:
                state = state.sort_by("seq")
            translator = Translator(
                lambda name: variables.get(name[1:]), lambda name: _column_sql(state, name)
            )
            calls = list(self.calls)
            if has_dead_rows:
                calls = [_with_filter(call, column("alive")) for call in calls]
            source = "t"
            values = [translator.translate(call).text for call in calls]
            parameters = translator.parameters
        selected = [
            *self._key_sql(state),
            *(f"{sql} AS {name}" for name, sql in more.items()),
            "bool_or(alive) AS alive" if has_dead_rows else "true AS alive",
            *(f"{sql} AS v{index}" for index, sql in enumerate(values)),
        ]
        results = _grouped(state, group, selected, source, parameters)
        # Arrow sorts in a fraction of the time that DuckDB takes to begin to.
        by_key = self._keys if is_sortable(results, self._keys) else ["key"]
        return results.sort_by([(name, "ascending") for name in ("w", *by_key)])

    def _json_as_numbers(self, state: Table) -> Table:
        """Cast to numbers the JSON columns that hold only numbers, lest they be ordered as text.

        A column becomes JSON where 64-bit integers have met fractions.
        """
        for name in state.column_names:
            if name in self._keys or state[name].type != tables.JSON:
                continue
            for kind in pa.int64(), pa.float64():
                with suppress(pa.ArrowInvalid):
                    numbers = state[name].cast(pa.string()).cast(kind)
                    state = tables.with_column(state, name, numbers)
                    break
        return state

    def _key_sql(self, state: Table) -> list[str]:
        """Return the SQL that carries the key's parts through a grouping by `key`."""
        return [f"first({_column_sql(state, name).text}) AS {name}" for name in self._keys]

    def _merge_sql(self, state: Table, group: Sequence[str], row_filter: str = "") -> _MergeSql:
        merges = []
        means = []
        for index, call in enumerate(self.calls):
            partials = MERGEABLE[call.value.name].partials
            stored = {p.name: _partial_sql(state, p.name, index) for p in partials}
            mean = f"mean{index}"
            merges.append(
                {p.name: f"({p.merge.format(**stored, mean=mean)}{row_filter})" for p in partials}
            )
            if SQUARES in partials:
                over = f"{row_filter} OVER (PARTITION BY {', '.join(map(_quoted, group))})"
                means.append(f"sum({stored['s']}){over} / sum({stored['n']}){over} AS {mean}")
        if not means:
            return _MergeSql(merges, "t")
        # The window functions reorder the rows, whose order settles ties.
        listed = ", ".join(["*", *means, "row_number() OVER () AS ordinal"])
        return _MergeSql(merges, f"(SELECT {listed} FROM t ORDER BY ordinal) AS t")


def is_sortable(table: Table, names: Sequence[str]) -> bool:
    """Return whether Arrow can sort a table by these columns."""
    return all(table[name].type in _SORTABLE for name in names)


def _are_tombstones(rows: Table) -> bool:
    return "identity" in rows.column_names and not pc.any(rows["alive"]).as_py()


def _takes_only_numbers(call: Aggregation, index: int) -> bool:
    """Return whether an argument of an aggregate function takes numbers but not text."""
    kinds = {
        signature.takes[index]
        for signature in functions.signatures(call.name)
        if index < min(call.arity, len(signature.takes))
    }
    return "double" in kinds and not kinds & {"text", "any"}


def _with_filter(call: Node, condition: Node) -> Node:
    """Add a condition to the FILTER clause of an aggregate call."""
    args = call.args
    if call.value.filtered:
        condition = Node("and", (args[-1], condition))
        args = args[:-1]
    return Node("aggregate", (*args, condition), call.value._replace(filtered=True))


def _quoted(name: str) -> str:
    return f'"{name}"'


def _column_sql(table: Table, name: str) -> Sql:
    """Return the SQL that reads a column, which is NULL if the column is absent or has no type."""
    if name not in table.column_names or pa.types.is_null(table[name].type):
        return NOTHING
    return duck.reference(name, table[name].type)


def _partial_sql(state: Table, name: str, call_index: int) -> str:
    sql = _column_sql(state, f"{name}{call_index}")
    if name in _NUMERIC_PARTIALS and sql != NOTHING:
        sql = read_as(sql, "double")
    return sql.text


def _grouped(
    table: Table,
    group: Sequence[str],
    selected: list[str],
    source: str,
    parameters: Sequence[Any] = (),
) -> Table:
    """Select the columns `group` and the aggregates `selected` from `source`, in which `table` is `t`."""
    keys = [
        f"{duck.reference(_quoted(name), table[name].type).text} AS {_quoted(name)}"
        for name in group
    ]
    ordinals = ", ".join(str(index + 1) for index in range(len(group)))
    sql = f"SELECT {', '.join([*keys, *selected])} FROM {source} GROUP BY {ordinals}"
    result = duck.query(sql, tables.columns_of(table), parameters)
    # A column with no value yet has no type yet, whatever DuckDB has made of it.
    for name in result.column_names:
        if 0 < result[name].null_count == result.num_rows:
            result = tables.with_column(result, name, pa.nulls(result.num_rows))
    return result
