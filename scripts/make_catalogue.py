"""Print headrace_dscl/expressions/catalogue.py from the installed DuckDB. `make generated` runs it."""

import re
from collections import defaultdict

import duckdb

LETTERS = {
    "b": "boolean", "i": "integer", "d": "double", "s": "text", "t": "time", "D": "date",
    "v": "interval", "l": "list", "j": "json", "a": "any",
}  # fmt: skip
TYPES = {
    r".*\]|LIST|ARRAY": "l", "BOOLEAN": "b", "U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER": "i",
    "FLOAT|DOUBLE|DECIMAL.*": "d", "VARCHAR": "s", "TIMESTAMP.*": "t", "DATE": "D",
    "INTERVAL": "v", "JSON": "j", "ANY|[A-Z]": "a",
}  # fmt: skip
# Whatever looks at the clock, the session or the catalogue, is inexact, or is DuckDB's own plumbing.
REFUSED = re.compile(
    r"_.*|(pg|has|collate|current|get_current|txid|transaction|inet|icu|st|variant|enum|index|duckdb)_.*"
    r"|.*(approx|reservoir|serialize|_description|uuid|random|aggr|constant_or_null).*"
    r"|now|today|age|ago|user|session_user|version|getenv|getvariable|in_search_path|format_type"
    r"|format_pg_type|get_block_size|combine|finalize|alias|stats|vector_type|lttb|repeat_row"
    r"|sum_no_overflow|count_star|parse_duckdb_log_message|create_sort_key|switch|invoke|typeof|get_type|generate_subscripts|regexp_split_to_table"
)
AGGREGATE_MACROS = {"geomean", "geometric_mean", "wavg", "weighted_avg"}
# Forms that DuckDB's parser handles, or whose listed signature says too little.
SCALARS = {"coalesce": {"a+a>a"}, "ifnull": {"aa>a"}, "if": {"baa>a"}, "nullif": {"aa>a"}}
AGGREGATES = {"count": {">i", "a>i"}, "median": {"d>d", "t>t"}}


def letter(sql_type: str | None) -> str:
    matches = (code for pattern, code in TYPES.items() if re.fullmatch(pattern, sql_type or "ANY"))
    return next(matches, "?")


def main() -> None:
    found: dict[bool, dict[str, set[str]]] = {False: defaultdict(set), True: defaultdict(set)}
    for name, kind, takes, more, gives in duckdb.sql("""
        SELECT function_name, function_type, parameter_types, varargs, return_type
        FROM duckdb_functions()
        WHERE function_type IN ('scalar', 'macro', 'aggregate')
          AND stability IS DISTINCT FROM 'VOLATILE' AND regexp_full_match(function_name, '\\w+')
    """).fetchall():
        grouping = kind == "macro" and (name in AGGREGATE_MACROS or "_group_" in name)
        if REFUSED.fullmatch(name) or grouping or any("LAMBDA" in (t or "") for t in takes):
            continue
        signature = "".join(map(letter, takes)) + (f"+{letter(more)}" if more else "")
        found[kind == "aggregate"][name].add(f"{signature}>{letter(gives).replace('?', 'a')}")
    print('"""DuckDB\'s exact, deterministic functions. Made by scripts/make_catalogue.py.')
    print(
        '\nA signature is a letter for each argument, `+` and one for any more, `>` and the result.\n"""'
    )
    print(f"\nLETTERS = {LETTERS}")
    for title, table in (
        ("SCALARS", found[False] | SCALARS),
        ("AGGREGATES", found[True] | AGGREGATES),
    ):
        print(f'{title} = """')
        for name, signatures in sorted(table.items()):
            # Overloads on types that no stream has matter only where there is no other.
            usual = {signature for signature in signatures if "?" not in signature}
            print(name, *sorted(usual or {s.replace("?", "a") for s in signatures}))
        print('"""')


if __name__ == "__main__":
    main()
