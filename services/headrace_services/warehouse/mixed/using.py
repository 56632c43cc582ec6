"""Turns a join by USING into one by ON, for columns that DuckDB would match by a cast.

Such a cast takes "007" for 7, and fails on "n/a". The right side's columns get hidden names, so
that a bare name still means the left side's column. The rest of the SELECT is changed to suit.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions.operands import NUMBERS
from headrace_dscl.expressions.sql import named
from headrace_services.warehouse import syntax
from headrace_services.warehouse.mixed.editor import Editor
from headrace_services.warehouse.syntax import Tree
from headrace_services.warehouse.twins import unmarked

_SHOWING_RIGHT = "INNER", "LEFT"
_HIDING_RIGHT = "SEMI", "ANTI"

type Kinds = Mapping[str, Mapping[str, set[str]]]
"""The kinds of the scalars in each column of each stream or table, whose name is in lower case."""


def may_join_kinds(query: Tree, kinds: Kinds) -> bool:
    """Return whether a query may need `rewrite`. This is quick, as it has DuckDB bind nothing."""
    nodes = list(syntax.nodes(query))
    ctes = {cte["key"].lower() for node in nodes for cte in syntax.ctes_of(node)}
    stored = {name: columns for name, columns in kinds.items() if name not in ctes}
    for join in filter(syntax.joins_by_names, nodes):
        found: dict[str, set[str]] = {}
        for table in _tables(join):
            is_named = table["type"] == "BASE_TABLE"
            columns = stored.get(table["table_name"].lower()) if is_named else None
            if columns is None or "column_name_alias" in table:
                return True
            for name, own in columns.items():
                found.setdefault(name.lower(), set()).update(own)
        names = map(unmarked, join.get("using_columns", found))
        shared = (found.get(name.lower(), set()) for name in names)
        if any(len(each) > 1 and not each <= NUMBERS for each in shared):
            return True
    return False


def _tables(source: Tree) -> list[Tree]:
    if source["type"] != "JOIN":
        return [source]
    return [*_tables(source["left"]), *_tables(source["right"])]


def rewrite(editor: Editor, select: Tree, join: Tree, names: Sequence[str], unlike: str) -> None:
    """Rewrite a join in the FROM clause of `select`, or refuse it.

    `names` are the shared columns as the right side spells them, and `unlike` is one that needs this.
    """
    right = join["right"]
    table = right.get("alias") or right.get("table_name", "")
    stars = [node for node in _own_nodes(_clauses(select)) if node.get("class") == "STAR"]
    if (
        join["join_type"] not in (*_SHOWING_RIGHT, *_HIDING_RIGHT)
        or join["ref_type"] == "ASOF"
        or right["type"] == "JOIN"
        or not any(node is join for node in _own_nodes(select["from_table"], ("PIVOT",)))
        or any("expr" in star for star in stars)
        or _reads_whole_rows(editor, select, join, table)
    ):
        raise InvalidError(
            f"this join cannot match {unlike} by using, as its two sides have values of different kinds",
            "join with on, as in on a.id = b.id",
        )
    hidden = {name: editor.hidden_name() for name in names}
    if join["join_type"] in _SHOWING_RIGHT:
        _rename_references(select, table, hidden)
        for star in stars:
            _change_star(editor, star, table, hidden)

    renames = ", ".join(f"{named(name)} AS {named(own)}" for name, own in hidden.items())
    renamed = editor.sql.query(f"SELECT * RENAME ({renames})") | {"from_table": right}
    tests = (f"{named(name)} = {named(own)}" for name, own in hidden.items())
    join["right"] = syntax.subquery(renamed, table or editor.hidden_name())
    join["condition"] = editor.sql.expression(" AND ".join(tests))
    join["ref_type"] = "REGULAR"
    join.pop("using_columns", None)


def _reads_whole_rows(editor: Editor, select: Tree, join: Tree, table: str) -> bool:
    """Return whether a SELECT reads a table's rows as objects, which would show the hidden names."""
    paths = (node.get("column_names", ()) for node in _own_nodes(_clauses(select)))
    if not any(len(path) == 1 and path[0].lower() == table.lower() for path in paths):
        return False
    both = syntax.select([syntax.star()], syntax.cross_join(join["left"], join["right"]))
    return table.lower() not in map(str.lower, editor.types.outputs_of(both).names)


def _clauses(select: Tree) -> list[Any]:
    """Return the parts of a SELECT in which a star stands for the columns of its FROM clause."""
    return [select.get("select_list"), select.get("where_clause")]


def _own_nodes(tree: Any, closed: Sequence[str] = ()) -> Iterator[Tree]:
    """Yield the nodes that lie outside any subquery, and outside any node of the `closed` types."""
    if isinstance(tree, list):
        for each in tree:
            yield from _own_nodes(each, closed)
    elif isinstance(tree, dict) and not syntax.is_query(tree) and tree.get("type") not in closed:
        yield tree
        yield from _own_nodes([*tree.values()], closed)


def _rename_references(select: Tree, table: str, hidden: dict[str, str]) -> None:
    """Make each reference such as `b.id` read the hidden column, under the name that it had."""
    spellings = {name.lower(): name for name in hidden}
    items = select.get("select_list", ())
    for node in _references([v for key, v in select.items() if key != "cte_map"], table.lower()):
        parts = node["column_names"]
        if name := spellings.get(parts[1].lower()):
            if any(node is item for item in items):
                node.setdefault("alias", name)
            parts[1] = hidden[name]


def _references(tree: Any, table: str) -> Iterator[Tree]:
    """Yield the references to a table's columns, except in a subquery that has such a table itself."""
    if isinstance(tree, list):
        for each in tree:
            yield from _references(each, table)
    elif isinstance(tree, dict):
        own = _own_nodes(tree.get("from_table"))
        if any((n.get("alias") or n.get("table_name", "\0")).lower() == table for n in own):
            return
        parts = tree.get("column_names", ())
        if len(parts) > 1 and parts[0].lower() == table:
            yield tree
        yield from _references([*tree.values()], table)


def _change_star(editor: Editor, star: Tree, table: str, hidden: dict[str, str]) -> None:
    """Make `*` leave the hidden columns out, and `b.*` give them their own names."""
    qualifier = star.get("relation_name", "")
    if not qualifier:
        clause = f"EXCLUDE ({', '.join(map(named, hidden.values()))})"
    elif qualifier.lower() == table.lower():
        renames = (f"{named(own)} AS {named(name)}" for name, own in hidden.items())
        clause = f"RENAME ({', '.join(renames)})"
    else:
        return
    for key, entries in editor.sql.expression(f"* {clause}").items():
        if key.endswith("_list"):
            star[key] = [*star.get(key, ()), *entries]
