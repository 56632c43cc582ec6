"""How a window's rows become its aggregates.

Each `<aggregate>` expression is split in three. The arguments of its aggregate calls become the
machine's inputs, which the engine computes for each row. The calls themselves are computed here.
What surrounds the calls becomes the machine's outputs, which the engine computes for each window.
So a row or a window whose expression fails goes to the stage's handlers.

State is a table with the key's parts `k0`, `k1`, …, a row count `n`, and what the calls need. If
every call is mergeable (see `partials.py`), that is their partials, each named with the
index of its call, as in `s0`. Otherwise it is the inputs of every row, with its sequence number
`seq`. An input row that may be revised is never merged with others, so that it can be taken back.

A column may have another type in each batch, and no result depends on that: see `sums.py` for sums,
`ordering.order_key` for the order of values, and `row_calls.py` for the calls that need all rows.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions import Expression, paths
from headrace_dscl.expressions.sql import named
from headrace_dscl.expressions.tree import Aggregation, Node, column, literal
from headrace_engine.rows import columns, duck, json_decimals, key_parts, splitting, tables
from headrace_engine.rows.columns import KEY
from headrace_engine.rows.tables import ARRIVED, Table
from headrace_engine.stages import Fragment
from headrace_services.stages.aggregates import takes_only_numbers
from headrace_services.stages.keys import inputs_of
from headrace_services.stages.windows import operands, partials, sums
from headrace_services.stages.windows.partials import MERGEABLE, SUMMING
from headrace_services.stages.windows.row_calls import RowCalls, with_filter
from headrace_services.stages.windows.spec import BOUNDS, WindowSpec
from headrace_services.stages.windows.totals import COUNT, Total, with_integers

_SORTABLE = (
    pa.string(),
    pa.int64(),
    pa.float64(),
    pa.bool_(),
    pa.date32(),
    tables.TIME,
    tables.DECIMAL,
)
_AS_WRITTEN = "written "
"""Before the name of an input that is read as a number: the input that has its value as it came."""


class _Value(NamedTuple):
    """The SQL of a call's value."""

    aggregates: Mapping[str, str]
    """What to compute over a window's state, by the name of the result."""
    total: Total
    """The value, in terms of those results."""


class Aggregator:
    """Computes the aggregates of a `<window>`: `start` makes state, `merge` compacts it, and
    `finish` turns it into values."""

    def __init__(self, spec: WindowSpec) -> None:
        self._keys = [f"k{index}" for index in range(len(spec.by))]
        self._time = spec.time.lower()
        self._input_names: dict[Node, str] = {}
        self._costly_constants: list[Node] = []
        self.calls: dict[Node, str] = {}
        """Each distinct aggregate call over the inputs, and the column that holds its value."""
        inputs: dict[str, Expression] = {}
        outputs: dict[str, Expression] = {}
        for name, value in spec.aggregates.items():
            outputs[name] = Expression(value.text, value.tree.rewrite(self._extract_call))
            for tree, input_name in self._input_names.items():
                inputs.setdefault(input_name, Expression(value.text, tree))
        self._numeric_inputs = []
        for tree, input_name in self._input_names.items():
            if written := _read_as_number(tree):
                self._numeric_inputs.append(input_name)
                if paths.parts_of(written):
                    inputs[_AS_WRITTEN + input_name] = Expression(inputs[input_name].text, written)
        # A costly constant is computed with its call, in the server. The sandbox tries it first.
        for index, constant in enumerate(self._costly_constants):
            length = Node("call", (Node("cast", (constant,), "VARCHAR"),), "length")
            inputs[f"tried {index}"] = Expression("an aggregate's constant argument", length)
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
                if Expression("", arg).cost is None:
                    self._costly_constants.append(arg)
                extracted.append(arg)
                continue
            if index < call.arity and takes_only_numbers(call.name, index) and arg.op != "time":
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
        rows = self._with_exact_numbers(rows)
        if not self.mergeable or _are_tombstones(rows):
            return rows.append_column("n", tables.repeat(1, rows.num_rows))
        rows = partials.with_inputs_split(self.calls, rows)
        selected = ["count(*) AS n"]
        for index, call in enumerate(self.calls):
            started = partials.start_sql(rows, call, index)
            selected += [f"{sql} AS {name}{index}" for name, sql in started.items()]
        group = [*group, *(name for name in ("identity", "alive") if name in rows.column_names)]
        if KEY not in rows.column_names:
            # Grouping by the key's parts saves making the text of each row's key.
            state = _grouped(rows, [*group, *self._keys], selected)
            if not self._splits_a_key(state, group):
                return sums.with_stored_types(state)
            rows = rows.append_column(KEY, columns.keys_of(rows))
        selected = [*self._key_sql(rows), *selected]
        return sums.with_stored_types(_grouped(rows, [*group, KEY], selected))

    def _with_exact_numbers(self, rows: Table) -> Table:
        """Make each numeric input the same whatever type its column had in this batch."""
        for name in self._numeric_inputs:
            if name not in rows.column_names:
                continue
            numbers, *decimals = json_decimals.apart(rows[name])
            numbers = operands.booleans_as_numbers(numbers)
            written = _AS_WRITTEN + name
            if written in rows.column_names:
                numbers = operands.with_exact_integers(numbers, rows[written])
                rows = rows.drop_columns(written)
            numbers = splitting.column_of([numbers, *decimals], rows.num_rows)
            rows = tables.with_column(rows, name, numbers)
        return rows

    def _splits_a_key(self, state: Table, group: Sequence[str]) -> bool:
        """Return whether a group has several rows for one key, which is spelt in several ways."""
        if not any(key_parts.may_have_synonyms(state[name]) for name in self._keys):
            return False
        whole = columns.key_text([state[name] for name in (*group, *self._keys)], state.num_rows)
        return len(pc.unique(whole)) < len(whole)

    def merge(self, state: Table, group: Sequence[str]) -> Table:
        """Merge state into one row for each value of `group`, or return it as it is if it cannot."""
        if not self.mergeable or "identity" in state.column_names:
            return state
        state = partials.with_partials_split(self.calls, state)
        selected = [*self._key_sql(state), "sum(n) AS n"]
        for index, call in enumerate(self.calls):
            merged = partials.merge_sql(state, call, index)
            selected += [f"{sql} AS {name}{index}" for name, sql in merged.items()]
        return sums.with_stored_types(_grouped(state, group, selected))

    def finish(self, state: Table, more: Mapping[str, str], variables: Mapping[str, Any]) -> Table:
        """Return one row for each window `w` and `key` in the state, sorted by those.

        A row has the key's parts, the values of the calls as `v0`, `v1`, …, a column for each SQL
        aggregate in `more`, and `alive`, which is false if all its input rows have been taken back.
        """
        parts = [state]
        if not self.mergeable:
            for name in self._input_names.values():
                parts = [alike for part in parts for alike in operands.by_decimals(part, name)]
        return self._sorted(
            tables.concat_unmarked(self._values(part, more, variables) for part in parts)
        )

    def _values(self, state: Table, more: Mapping[str, str], variables: Mapping[str, Any]) -> Table:
        has_dead_rows = "alive" in state.column_names and not pc.all(state["alive"]).as_py()
        row_filter = " FILTER (WHERE t.alive)" if has_dead_rows else ""
        group = "w", "key"
        parameters: Sequence[Any] = ()
        if self.mergeable:
            state = partials.with_partials_split(self.calls, state)
            values = [
                _value_of_partials(call, index, partials.merge_sql(state, call, index, row_filter))
                for index, call in enumerate(self.calls)
            ]
        else:
            if not self._in_order and "seq" in state.column_names:
                state = state.sort_by("seq")
            state = partials.with_inputs_split(self.calls, state)
            row_calls = RowCalls(state, variables)
            values = [
                _value_of_rows(call, index, row_calls, row_filter)
                for index, call in enumerate(self.calls)
            ]
            state = row_calls.state
            parameters = row_calls.translator.parameters
        selected = [
            *self._key_sql(state),
            *(f"{sql} AS {name}" for name, sql in more.items()),
            "bool_or(alive) AS alive" if has_dead_rows else "true AS alive",
        ]
        final = [*map(named, group), *self._keys, *more, "alive"]
        for index, value in enumerate(values):
            selected += [f"{sql} AS {name}" for name, sql in value.aggregates.items()]
            final.append(f"{value.total.sql} AS v{index}")
            if value.total.sums_sql:
                final.append(f"{value.total.sums_sql} AS sums{index}")
        results = _grouped(state, group, selected, parameters, final)
        for index, value in enumerate(values):
            if value.total.sums_sql:
                exact = value.total.completed(results[f"v{index}"], results[f"sums{index}"])
                results = tables.with_column(results, f"v{index}", exact)
            elif value.total.is_whole:
                exact = with_integers(results[f"v{index}"])
                results = tables.with_column(results, f"v{index}", exact)
        return results

    def _sorted(self, results: Table) -> Table:
        """Sort by window and key. In a column of JSON, numbers come first and by value."""
        if is_sortable(results, self._keys):
            # Arrow sorts in a fraction of the time that DuckDB takes to begin to.
            return results.sort_by([(name, "ascending") for name in ("w", *self._keys)])
        order = ["w"]
        for name in self._keys:
            sql = operands.column_sql(results, name)
            if results[name].type == tables.JSON:
                text = f"({sql.text} ->> '$')"
                is_string = f"json_type({sql.text}) = 'VARCHAR'"
                order += [f"if({is_string}, NULL, TRY_CAST({text} AS DOUBLE))", text]
            elif is_sortable(results, [name]):
                order.append(sql.text)
        given = {name: results[name] for name in ("w", "key", *self._keys)}
        given["i"] = tables.indices(results.num_rows)
        indices = duck.query(f"SELECT i FROM t ORDER BY {', '.join(order)}, key", given)["i"]
        return results.take(indices)

    def _key_sql(self, state: Table) -> list[str]:
        """Return the SQL that carries the key's parts through a grouping by the key's text.

        Of several spellings it takes the first, or the least if state is not in order of arrival.
        """
        choose = "first" if self._in_order else "min"
        return [
            f"{choose}({operands.column_sql(state, name).text}) AS {name}" for name in self._keys
        ]


def _value_of_partials(call: Node, index: int, merged: Mapping[str, str]) -> _Value:
    """`merged` has the SQL that merges each of the call's partials."""
    names = {partial: f"merged_{partial}{index}" for partial in merged}
    aggregates = {names[partial]: sql for partial, sql in merged.items()}
    if call.value.name in SUMMING:
        return _Value(aggregates, SUMMING[call.value.name].total(names))
    return _Value(aggregates, Total(MERGEABLE[call.value.name].value.format(**names)))


def _value_of_rows(call: Node, index: int, row_calls: RowCalls, row_filter: str) -> _Value:
    if call.value.name not in SUMMING or call.args[0].value not in row_calls.state.column_names:
        sql = row_calls.sql(with_filter(call, column("alive")) if row_filter else call)
        return _Value({f"value{index}": sql}, Total(f"value{index}"))
    if call.value.distinct:
        is_first = row_calls.mark_distinct(call)
        row_filter = f" FILTER (WHERE {is_first}{' AND t.alive' if row_filter else ''})"
    merged = sums.added(row_calls.state, str(index), row_filter)
    merged[COUNT] = f"count({call.args[0].value}){row_filter}"
    return _value_of_partials(call, index, merged)


def _read_as_number(tree: Node) -> Node | None:
    """For an input that is read as a number, perhaps under a filter: return what it reads."""
    if tree.op == "case":
        tree = tree.args[1]
    return tree.args[0] if tree.op == "number" else None


def is_sortable(table: Table, names: Sequence[str]) -> bool:
    """Return whether Arrow can sort a table by these columns."""
    return all(table[name].type in _SORTABLE for name in names)


def _are_tombstones(rows: Table) -> bool:
    return "identity" in rows.column_names and not pc.any(rows["alive"]).as_py()


def _grouped(
    table: Table,
    group: Sequence[str],
    selected: list[str],
    parameters: Sequence[Any] = (),
    final: Sequence[str] = (),
) -> Table:
    """Select the columns `group` and the aggregates `selected` from a table.

    If `final` is given, select that from the result.
    """
    keys = [
        f"{duck.reference(named(name), table[name].type).text} AS {named(name)}" for name in group
    ]
    ordinals = ", ".join(str(index + 1) for index in range(len(group)))
    sql = f"SELECT {', '.join([*keys, *selected])} FROM t GROUP BY {ordinals}"
    if final:
        sql = f"SELECT {', '.join(final)} FROM ({sql})"
    result = duck.query(sql, tables.columns_of(table), parameters)
    # A column with no value yet has no type yet, whatever DuckDB has made of it.
    for name in result.column_names:
        if 0 < result[name].null_count == result.num_rows:
            result = tables.with_column(result, name, pa.nulls(result.num_rows))
    return result
