"""Finds which columns a query may use, so that it need not pay for all that a stream has ever had."""

from collections.abc import Iterable

from headrace_services.warehouse import syntax
from headrace_services.warehouse.syntax import Tree

type Used = frozenset[str] | None
"""Names in lower case, among which are those of all the used columns. None stands for all columns."""

_BY_POSITION = "column_name_alias", "aliases"
_TAKING_ALL = "POSITIONAL_REFERENCE", "PIVOT"


def columns_used(query: Tree | None, views: Iterable[Tree], names: Iterable[str] = ()) -> Used:
    """Return what a query and the views that it reads use, in addition to `names`."""
    used = {name.lower() for name in names}
    roots = [*views]
    inner = [*roots]
    for tree in [query, *roots] if query else roots:
        tables = {name.lower() for name in syntax.table_names(tree)}
        for node in syntax.nodes(tree):
            # A parent comes before its children, so it has put them in `inner` by then.
            inner += _inner_queries(node)
            if _uses_all(node, tables, inner):
                return None
            used.update(map(str.lower, _names_in(node)))
    return frozenset(used)


def _inner_queries(node: Tree) -> list[Tree]:
    """Return the queries of a node whose columns matter only if something outside uses them."""
    if node.get("type") == "SUBQUERY" and node.get("subquery_type", "EXISTS") == "EXISTS":
        return [node["subquery"]["node"]]
    return [cte["value"]["query_node"] for cte in syntax.ctes_of(node)]


def _uses_all(node: Tree, tables: set[str], inner: list[Tree]) -> bool:
    if node.get("type") in _TAKING_ALL or node.get("ref_type") == "NATURAL":
        return True
    if any(key in node for key in _BY_POSITION):
        return True
    if node.get("class") == "COLUMN_REF":
        return len(node["column_names"]) == 1 and node["column_names"][0].lower() in tables
    if not syntax.is_query(node) or not syntax.has_star([*node.values()]):
        return False
    others = [item for item in node.get("select_list", ()) if not _is_plain_star(item)]
    only_passes_on = (
        any(node is each for each in inner)
        and not syntax.has_star([*others, node.get("where_clause"), node.get("from_table")])
        and node.get("aggregate_handling") == "STANDARD_HANDLING"
        and not node.keys() & {"modifiers", "group_expressions", "having", "qualify"}
    )
    return not only_passes_on


def _is_plain_star(item: Tree) -> bool:
    extras = item.keys() - {"class", "type", "relation_name", "columns"}
    return (
        item["class"] == "STAR"
        and not item["columns"]
        and all(key.startswith("query_location") for key in extras)
    )


def _names_in(node: Tree) -> list[str]:
    receiver = node.get("qualified_name", {}).get("path", [])[:-1]  # As in `name.upper()`.
    return [*receiver, *node.get("column_names", ()), *node.get("using_columns", ())]
