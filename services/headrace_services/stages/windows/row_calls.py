"""Aggregate calls over all the rows of a window, for a window that cannot keep partials.

A column of state has the type that suits all its rows, of whichever windows and batches. So a call
must give the same for a window whether its operand has numbers, text or JSON. To that end values
are ordered by `ordering.order_key`, and are equal if they are equal as keys.
"""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import shapes
from headrace_dscl.expressions.ordering import VALUE, order_key, with_order_key
from headrace_dscl.expressions.sql import NOTHING, Sql, Translator
from headrace_dscl.expressions.tree import Aggregation, Node, column
from headrace_engine.rows import columns, decimals, json_decimals, key_parts, tables
from headrace_engine.rows.tables import Column, Table
from headrace_services.stages.windows.operands import column_sql, needs_order_key

_BY_ORDER = ("min", "max", "quantile", "quantile_disc")
"""These give some of their operand's values, which they choose by their order."""
_BY_SECOND_OPERAND = ("arg", "min_by", "max_by")
"""How the names begin of those that choose by the order of their second operand."""
_BY_POSITION = ("first", "last", "any_value", "arbitrary", "list", "array_agg", "mode")
"""These give some of their operand's values too."""
_BY_EQUALITY = ("mode", "entropy", "histogram")
_OF_TEXT = ("string_agg", "group_concat", "listagg", "histogram")


class RowCalls:
    """Translates the aggregate calls of one query over `state`, to which it may add columns."""

    def __init__(self, state: Table, variables: Mapping[str, Any]) -> None:
        """`state` is in order of arrival, and has each row's window in `w` and `key`."""
        self.state = state
        self._operands: dict[str, Sql] = {}
        self.translator = Translator(lambda name: variables.get(name[1:]), self._column)

    def _column(self, name: str) -> Sql:
        return self._operands.get(name) or column_sql(self.state, name)

    def sql(self, call: Node) -> str:
        """Return the SQL of a call whose operands are columns of the state, or constants."""
        about: Aggregation = call.value
        if about.distinct and not self._counts_plain_values(call):
            return self.sql(self._without_distinct(call))
        args = list(call.args)
        for index in range(about.arity, about.arity + len(about.order)):
            args[index] = self._as_sort_key(args[index])
        if about.name.startswith(_BY_SECOND_OPERAND):
            args[1] = self._as_sort_key(args[1], about.name)
        return self._translate(about, args)

    def _counts_plain_values(self, call: Node) -> bool:
        """Return whether a call is a count for which SQL's own DISTINCT, which is faster, is right."""
        name = call.args[0].value
        if call.value.name != "count" or call.value.order or name not in self.state.column_names:
            return False
        return not key_parts.may_have_synonyms(self.state[name])

    def _translate(self, about: Aggregation, args: list[Node]) -> str:
        is_keyed = about.name in _BY_ORDER and needs_order_key(self.state, args[0].value)
        if is_keyed:
            args[0] = self._opaque(with_order_key(self._column(args[0].value), about.name))
        elif about.arity and self._column(args[0].value) != NOTHING:
            args[0] = self._first_operand(about, args[0].value)
        sql = self.translator.translate(Node("aggregate", tuple(args), about)).text
        if not is_keyed:
            return sql
        if self._gives_list(about, args):
            return f"list_transform({sql}, lambda keyed: keyed.{VALUE})"
        return f"({sql}).{VALUE}"

    def _gives_list(self, about: Aggregation, args: list[Node]) -> bool:
        if about.arity == 1:
            return False
        if about.name in ("min", "max"):
            return True
        return self.translator.translate(args[1]).shape.kind == "list"

    def _first_operand(self, about: Aggregation, name: str) -> Node:
        values = self.state[name]
        if about.name in _BY_EQUALITY and key_parts.may_have_synonyms(values):
            values = values.take(self._first_equal([name]))
            name = self._add(values)
        is_json = values.type == tables.JSON
        if about.name in _OF_TEXT and (about.arity == 1 or about.name != "histogram"):
            if is_json or pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
                name = self._add(pc.coalesce(*map(_texts, json_decimals.apart(values))))
        elif is_json and about.name.startswith((*_BY_POSITION, *_BY_SECOND_OPERAND)):
            return self._opaque(self._column(name).text)
        return column(name)

    def _without_distinct(self, call: Node) -> Node:
        """Turn DISTINCT into a filter that keeps the first of the equal rows in each window."""
        plain = Node(call.op, call.args, call.value._replace(distinct=False))
        return with_filter(plain, column(self.mark_distinct(call)))

    def mark_distinct(self, call: Node) -> str:
        """Add a column that is true for the first of a call's equal rows, and return its name."""
        about: Aggregation = call.value
        condition = call.args[-1:] if about.filtered else ()
        operands = [*call.args[: about.arity], *condition]
        names = [node.value for arg in operands for node in arg.walk() if node.op == "name"]
        is_first = pc.equal(self._first_equal(names), tables.indices(self.state.num_rows))
        return self._add(is_first)

    def _first_equal(self, names: list[str]) -> Column:
        """Return for each row the first row of its window that is equal to it in these columns."""
        state = self.state
        parts = [state[name] for name in (*names, "alive") if name in state.column_names]
        keys = columns.key_text(parts, state.num_rows)
        codes = columns.codes(columns.joined(state["w"], state["key"], keys))
        return pc.index_in(codes, codes).cast(pa.int64())

    def _as_sort_key(self, arg: Node, function: str = "") -> Node:
        if arg.op == "name" and needs_order_key(self.state, arg.value):
            return self._opaque(order_key(self._column(arg.value), function))
        return arg

    def _opaque(self, sql: str) -> Node:
        """Return an operand that the translator passes on as it is."""
        name = f"operand {len(self._operands)}"
        self._operands[name] = Sql(sql, shapes.OTHER)
        return column(name)

    def _add(self, values: Column) -> str:
        name = f"added{self.state.num_columns}"
        self.state = self.state.append_column(name, values)
        return name


def _texts(values: Column) -> Column:
    """Write values as a cast to text does, so that 7.0 is written 7."""
    is_decimal = pa.types.is_decimal(values.type)
    return decimals.texts_of(values) if is_decimal else key_parts.spelling(values)


def with_filter(call: Node, condition: Node) -> Node:
    """Add a condition to the FILTER clause of an aggregate call."""
    args = call.args
    if call.value.filtered:
        condition = Node("and", (args[-1], condition))
        args = args[:-1]
    return Node("aggregate", (*args, condition), call.value._replace(filtered=True))
