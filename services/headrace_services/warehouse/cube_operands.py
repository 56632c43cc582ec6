"""A cube's levels and measures as SQL that groups and orders values as a window does."""

from headrace_dscl import shapes
from headrace_dscl.expressions.sql import NOTHING, SQL_TYPES, Sql, Translator
from headrace_dscl.expressions.tree import Node, column
from headrace_services.stages.aggregates import NUMERAL, VALUE, order_key, with_order_key
from headrace_services.warehouse.column_types import CANONICAL
from headrace_services.warehouse.twins import spelling_of

_MAY_HOLD_NUMBERS = shapes.TEXT, shapes.JSON
_BY_ORDER = "min", "max", "quantile", "quantile_disc"
"""These give one of their operand's values, which they choose by its order."""
_BY_SECOND_OPERAND = "arg", "min_by", "max_by"
_BY_POSITION = "first", "last", "any_value", "arbitrary", "list", "array_agg", "mode"
"""These give some of their operand's values too."""


class CubeOperands:
    """Translates expressions over the columns of a cube's source."""

    def __init__(self, fields: dict[str, Sql]) -> None:
        self._fields = fields
        self._added: dict[str, Sql] = {}
        self.translator = Translator(lambda name: None, self.column)

    def column(self, name: str) -> Sql:
        """Return the SQL of a column, which is NULL if no event has had it."""
        if name in self._added:
            return self._added[name]
        spelling = spelling_of(name, self._fields)
        return NOTHING if spelling is None else self._fields[spelling]

    def level(self, path: str) -> Sql:
        """Return the SQL to group by for a column or path. As in a key, 7, 7.0 and "7" are one."""
        value = self.translator.translate(column(path))
        if value.shape != shapes.JSON:
            return value
        text = f"({value.text} ->> '$')"
        is_number = f"if(regexp_full_match({text}, '{NUMERAL}'), {CANONICAL}({text})::VARCHAR = {text}, false)"
        return Sql(f"if({is_number}, {text}::JSON, {CANONICAL}({value.text}))", shapes.JSON)

    def measure(self, tree: Node) -> Node:
        """Return a measure in which no aggregate orders numbers as text."""
        return tree.rewrite(lambda node: self._call(node) if node.op == "aggregate" else None)

    def _call(self, call: Node) -> Node:
        about = call.value
        args = list(call.args)
        sort_keys = [*range(about.arity, about.arity + len(about.order))]
        if about.name.startswith(_BY_SECOND_OPERAND):
            sort_keys.append(1)
        for index in sort_keys:
            key = self.translator.translate(args[index])
            if key.shape in _MAY_HOLD_NUMBERS:
                args[index] = self._opaque(
                    order_key(key, about.name if index < about.arity else "")
                )
        first = self.translator.translate(args[0]) if about.arity else NOTHING
        if about.name in _BY_ORDER and first.shape in _MAY_HOLD_NUMBERS:
            keyed = Node(
                "aggregate", (self._opaque(with_order_key(first, about.name)), *args[1:]), about
            )
            return self._values_of(keyed, first)
        if (
            about.name.startswith((*_BY_POSITION, *_BY_SECOND_OPERAND))
            and first.shape == shapes.JSON
        ):
            args[0] = self._opaque(first.text)
        return Node("aggregate", tuple(args), about)

    def _values_of(self, keyed: Node, operand: Sql) -> Node:
        """Take the value out of the key that an aggregate gives, or the values out of the keys."""
        about = keyed.value
        gives_list = about.arity > 1 and (
            about.name in ("min", "max") or keyed.args[1].op == "list"
        )
        if gives_list:
            keys = self.translator.translate(keyed).text
            return self._opaque(f"list_transform({keys}, lambda keyed: keyed.{VALUE})")
        return Node("cast", (Node("field", (keyed,), VALUE),), SQL_TYPES[operand.shape.kind])

    def _opaque(self, sql: str) -> Node:
        """Return an operand that the translator passes on as it is."""
        name = f"\x01operand {len(self._added)}"
        self._added[name] = Sql(sql, shapes.OTHER)
        return column(name)
