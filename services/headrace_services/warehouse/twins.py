"""Keeps apart columns whose names differ only in letter case, such as `t` and `T`: *twins*.

DuckDB's names have no letter case. So inside a worker a twin's name has a *mark*, which spells out
where its capitals are. The names in a query get the same marks, and an answer has them removed.
"""

import re
from collections.abc import Callable, Collection, Iterable

from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions.sql import named
from headrace_services.warehouse import syntax
from headrace_services.warehouse.syntax import Syntax, Tree

_MARK = "\x02[0-9a-f]+\x02"
_LISTS_OF_NAMES = "using_columns", "exclude_list", "column_name_alias", "aliases", "groups"


def marked(name: str) -> str:
    """Return a name that is not empty, and equals no other marked name in any letter case."""
    if name and name == name.lower():
        return name
    capitals = sum(1 << index for index, letter in enumerate(name) if letter != letter.lower())
    return f"{name}\x02{capitals:x}\x02"


def unmarked(text: str) -> str:
    """Remove the marks from a name or a message."""
    return re.sub(_MARK, "", text)


def spelling_of(name: str, known: Collection[str]) -> str | None:
    """Return the known name that matches exactly, or else the only one that does in any case."""
    if name in known:
        return name
    matches = sorted(each for each in known if each.lower() == name.lower())
    if len(matches) > 1:
        message = f"{name!r} may mean {' or '.join(map(named, matches))}"
        raise InvalidError(message, "write it in the letter case of one of them")
    return matches[0] if matches else None


def _by_lower_case(names: Iterable[str]) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for name in names:
        found.setdefault(name.lower(), set()).add(name)
    return found


class Twins:
    """The twins among the columns that one query can see."""

    def __init__(self, relations: Iterable[Collection[str]], trees: Iterable[Tree]) -> None:
        """`relations` has the column names of each stream and table that the `trees` read.

        Names are twins only if one relation or one SELECT has both. So `ID` in one stream still
        joins with `id` in another.
        """
        lists = [*relations]
        for tree in trees:
            selects = (node for node in syntax.nodes(tree) if "select_list" in node)
            lists += ([i["alias"] for i in n["select_list"] if "alias" in i] for n in selects)
        grouped = [_by_lower_case(names) for names in lists]
        clashes = {key for groups in grouped for key, names in groups.items() if len(names) > 1}
        self._spellings = {
            key: {name for groups in grouped for name in groups.get(key, ())} for key in clashes
        }

    def inner_name(self, name: str) -> str:
        """Return the name that a column has inside DuckDB."""
        return marked(name) if name.lower() in self._spellings or not name else name

    def mark(self, query: Tree, sql: Syntax) -> None:
        """Give the twins in a query their inner names. Refuse a name that may mean several."""
        if not self._spellings:
            return
        tables = syntax.table_names(query)
        for node in list(syntax.nodes(query)):
            if node.get("class") == "COLUMN_REF":
                self._mark_reference(node["column_names"], tables)
            elif node.get("type") == "SHOW_REF":
                _unmark_description(node, sql)
            _rename_elsewhere(node, self.inner_name)

    def _mark_reference(self, parts: list[str], tables: set[str]) -> None:
        first = parts[0]
        is_column = first in self._spellings.get(first.lower(), ())
        is_table = first in tables or (not is_column and first.lower() in map(str.lower, tables))
        index = 1 if is_table and len(parts) > 1 else 0
        spellings = self._spellings.get(parts[index].lower())
        if spellings:
            parts[index] = marked(spelling_of(parts[index], spellings) or "")


def _rename_elsewhere(node: Tree, rename: Callable[[str], str]) -> None:
    """Rename the columns that a node names other than by an expression."""
    for key in _LISTS_OF_NAMES:
        if key in node:
            node[key] = [rename(name) for name in node[key]]
    for item in node.get("select_list", ()):
        if "alias" in item:
            item["alias"] = rename(item["alias"])
    for entry in node.get("replace_list", ()):
        entry["key"] = rename(entry["key"])
    for entry in node.get("rename_list", ()):
        entry["value"] = rename(entry["value"])
    if isinstance(node.get("column"), str):
        node["column"] = rename(node["column"])


def _unmark_description(show: Tree, sql: Syntax) -> None:
    """Wrap a DESCRIBE or SUMMARIZE in a query that removes the marks from the names that it lists."""
    plain = f"regexp_replace(column_name, '{_MARK}', '', 'g')"
    outer = sql.query(f"SELECT * REPLACE ({plain} AS column_name)")
    outer["from_table"] = syntax.subquery(syntax.select([syntax.star()], dict(show)))
    syntax.overwrite(show, syntax.subquery(outer))
