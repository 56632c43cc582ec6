"""Keeps a rewritten aggregate in the form that PIVOT takes: one call, with no name outside it."""

from hashlib import sha256

import duckdb

from headrace_dscl.expressions.sql import named
from headrace_services.warehouse import syntax
from headrace_services.warehouse.mixed.grouping import is_aggregate
from headrace_services.warehouse.syntax import Syntax, Tree

_CELL = named("\x01cell")


def keep_names(sql: Syntax, table: Tree) -> None:
    """If a PIVOT names its columns after its aggregates, fix those names before a rewriting."""
    items = table.get("aggregates", ())
    for item in items if len(items) > 1 else ():
        item.setdefault("alias", sql.sql_of_expression(item))


def has_one_aggregate(item: Tree) -> bool:
    return sum(map(is_aggregate, syntax.nodes(item))) == 1


def make_one_aggregate(db: duckdb.DuckDBPyConnection, item: Tree) -> None:
    """Move all that surrounds an item's aggregate into a macro, into which PIVOT does not look.

    An exact sum or mean has become several aggregates. Those are computed from one list of operands.
    """
    sql = Syntax(db)
    calls = list(filter(is_aggregate, syntax.nodes(item)))
    texts = list(map(sql.sql_of_expression, calls))
    if len(set(texts)) == 1:
        aggregate, values = texts[0], [_CELL] * len(calls)
    else:
        operands = (sql.sql_of_expression(syntax.arguments_of(call)[0]) for call in calls)
        members = ", ".join(f"'m{index}': {text}" for index, text in enumerate(operands))
        listing = sql.expression(f"list({{{members}}})")
        # The calls have the DISTINCT and the FILTER of the one that the user wrote.
        shared = {key: calls[0][key] for key in ("distinct", "filter") if key in calls[0]}
        aggregate = sql.sql_of_expression(listing | shared)
        values = [
            f"list_aggregate(list_transform({_CELL}, lambda r: r['m{index}']), '{call['function_name']}')"
            for index, call in enumerate(calls)
        ]
    for call, value in zip(calls, values, strict=True):
        syntax.overwrite(call, sql.expression(value))
    body = sql.sql_of_expression(item)
    macro = named(f"\x01pivot {sha256(body.encode()).hexdigest()}")
    db.execute(f"CREATE MACRO IF NOT EXISTS {macro}({_CELL}) AS {body}")
    syntax.overwrite(item, sql.expression(f"{macro}({aggregate})"))
