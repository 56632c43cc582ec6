"""Finds which null members are its own in an object that an expression has computed from others.

Such an object has the padding of those it came from. So if it has a null member, the expression is
evaluated once more, on objects that are tagged (see `object_tags.py`). That result gives only marks,
so a tag can never change a value.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from headrace_dscl.expressions import Expression, paths
from headrace_dscl.expressions.tree import Node, literal
from headrace_engine.rows import null_padding, object_tags, tables
from headrace_engine.rows.null_marks import Entry, Kind
from headrace_engine.rows.object_tags import TAG, may_hold_objects
from headrace_engine.rows.tables import Table
from headrace_engine.stages import Fragment

_COMBINING = ("case", "coalesce", "list", "call", "||")


def doubtful_columns(fragments: Sequence[Fragment], rows: Table, result: Table) -> list[str]:
    """Return the columns of the fragments' result whose objects may have padding that no mark shows."""
    if not any(map(may_hold_objects, result.schema.types)):
        return []
    holders = {field.name for field in rows.schema if may_hold_objects(field.type)}
    computed: set[str] = set()
    for fragment in fragments:
        for name, expression in fragment.columns.items():
            reads_objects = any(paths.can_read(path, holders) for path in expression.paths)
            if path := paths.text_of(expression.tree):
                is_computed = paths.can_read(path, computed)
            else:
                # The objects within one variable may be padded for each other.
                reads_objects = reads_objects or _has_variable(expression.tree)
                is_computed = reads_objects or _combines_literals(expression.tree)
            if is_computed:
                computed.add(name)
            if reads_objects or _literals(expression.tree):
                holders.add(name)
        computed |= {name for name in fragment.keep or () if paths.can_read(name, computed)}
    names = (name for name in result.column_names if name in computed)
    return [name for name in names if null_padding.has_null_member(result[name])]


def _literals(tree: Node) -> set[tuple[str, ...]]:
    """Return the members' names of each object that is written out in an expression."""
    return {tuple(node.value) for node in tree.walk() if node.op == "struct"}


def _has_variable(tree: Node) -> bool:
    return any(node.op == "variable" for node in tree.walk())


def _combines_literals(tree: Node) -> bool:
    return len(_literals(tree)) > 1 and any(node.op in _COMBINING for node in tree.walk())


def tagging(fragment: Fragment, names: Collection[str], rows: Table) -> tuple[Fragment, Table]:
    """Return a fragment and its input, which give these columns of a fragment's result with tags."""
    columns = {
        name: Expression(each.text, _with_tagged_literals(each.tree))
        for name, each in fragment.columns.items()
        if name in names
    }
    read = {path for each in columns.values() for path in each.paths}
    used = [name for name in tables.visible(rows) if any(paths.can_read(p, [name]) for p in read)]
    return Fragment(columns=columns, keep=tuple(columns)), object_tags.with_tags(rows, used)


def _with_tagged_literals(node: Node) -> Node:
    """Every member of an object that is written out is its own."""
    args = tuple(map(_with_tagged_literals, node.args))
    if node.op != "struct":
        return Node(node.op, args, node.value)
    tag = Node("list", tuple(map(literal, node.value)))
    return Node("struct", (*args, tag), (*node.value, TAG))


def tagged_variables(fragment: Fragment, variables: Mapping[str, Any]) -> dict[str, Any]:
    """Return the variables, with tags in those that a fragment reads. Every null there is its own."""
    nodes = (node for each in fragment.expressions for node in each.tree.walk())
    read = {node.value for node in nodes if node.op == "variable"}
    return {name: _tagged(value) if name in read else value for name, value in variables.items()}


def _tagged(value: Any) -> Any:
    if type(value) is list:
        return list(map(_tagged, value))
    if type(value) is not dict:
        return value
    members = {name: _tagged(inner) for name, inner in value.items()}
    nulls = [name for name, inner in value.items() if inner is None]
    return members | {TAG: nulls} if nulls else members


def with_marks(result: Table, tagged: Table) -> Table:
    """Mark the own nulls within those columns of a result that are also given with tags."""
    marks = {
        name: object_tags.marks_of(tagged[name], Entry(Kind.EXPLICIT, (name,)))
        for name in tables.visible(tagged)
    }
    return null_padding.with_entries(result, marks)


def with_tags(fragment: Fragment, result: Table, tagged: Table) -> Table:
    """Tag the objects in those columns of a fragment's result that are also given with tags."""
    for name in tables.visible(tagged):
        values = tagged[name]
        if not paths.parts_of(fragment.columns[name].tree):  # Tags may have changed these values.
            marked = with_marks(result.select([name, tables.ARRIVED]), tagged.select([name]))
            values = object_tags.with_tags(marked, [name])[name]
        result = tables.with_column(result, name, values)
    return result
