"""The SQL of function calls: the choice of an overload, and the conversion of each argument."""

import re
from collections.abc import Sequence
from typing import cast

from headrace_dscl.expressions import arithmetic, comparisons, functions, ordering, time_sql
from headrace_dscl.expressions.operands import (
    NOTHING,
    NUMBERS,
    SQL_TYPES,
    TEXTS,
    Sql,
    as_decimal,
    as_double,
    as_integer,
    as_json,
    as_text,
    canonical,
    failure,
    read_as,
)
from headrace_dscl.shapes import BOOLEAN, DECIMAL, DOUBLE, INTEGER, JSON, OTHER, TEXT, Kind, Shape


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SHOWS_TYPE = _names("hash format printf list_histogram map hive_partition_component")
"""These would tell 7 from 7.0, so they must be given a whole number as an integer."""
_INTEGER_ARGUMENT = {
    "round": 1, "trunc": 1, "round_even": 1, "roundbankers": 1, "lpad": 1, "rpad": 1, "chr": 0,
    "factorial": 0,
}  # fmt: skip
"""The index of the argument that must be a 32-bit integer. DuckDB does not narrow a BIGINT itself."""
_ROUNDS = _names("round trunc round_even roundbankers")
_KEEPS_DECIMAL = _names("abs ceil ceiling floor")
_ON_VECTORS = ("_distance", "_similarity", "_product")
_GIVES_TEXT = _names("split_part array_to_string array_to_string_comma_default list_string_agg")
_FINDS_ITEM = _names("list_contains list_has array_contains array_has")
_JOINS_ITEMS = _names("array_to_string array_to_string_comma_default list_string_agg")
_PICKS_ITEM = _names(
    "list_first list_last list_any_value list_extract list_element array_extract list_min list_max"
)
_NEEDS_NUMBERS = _names(
    "list_sum list_avg list_min list_max list_median list_product list_sort list_reverse_sort "
    "list_grade_up grade_up array_sort array_reverse_sort array_grade_up list_mad list_sem "
    "list_stddev_pop list_stddev_samp list_var_pop list_var_samp list_kurtosis list_skewness"
)
"""These compute with the items of a list, or order them. DuckDB would take JSON items for text."""
_INSPECTS_JSON = _names(
    "json_contains json_exists json_extract_path_text json_extract_string json_keys json_normalize "
    "json_pretty json_structure json_type json_value"
)
_PICKS_ROW = _names(
    "min max first last any_value arbitrary arg_min arg_max argmin argmax min_by max_by "
    "arg_min_null arg_max_null mode"
)
_PRINTF_FIELD = re.compile(r"%%|%(?:(\d+)\$)?([^a-zA-Z%]*[a-zA-Z])")
_FORMAT_FIELD = re.compile(r"\{\{|\{(\d*)(:[^}]*)?\}")


def scalar(name: str, args: list[Sql]) -> Sql:
    """Return the SQL of a call of a scalar function."""
    if special := _special(name, args):
        return special
    args = _prepared(name, args)
    texts, gives = _resolve_overload(name, args)
    texts = time_sql.strptime_arguments(name, texts)
    index = _INTEGER_ARGUMENT.get(name)
    if index is not None and index < len(texts):
        texts[index] = f"CAST({texts[index]} AS INTEGER)"
    if name in _GIVES_TEXT:
        gives = TEXT
    elif name in (*_PICKS_ITEM, "list_sum") and args[0].shape.item:
        is_sum_of_others = name == "list_sum" and args[0].shape.item.kind not in NUMBERS
        gives = OTHER if is_sum_of_others else args[0].shape.item
    return Sql(f'"{name}"({", ".join(texts)})', gives)


def aggregate(name: str, args: list[Sql]) -> tuple[str, list[str], Shape]:
    """Return the function that computes an aggregate, its arguments, and the shape of its result."""
    kinds = [arg.kind for arg in args]
    if name in ("min", "max") and kinds == ["json"]:
        return f"arg_{name}", [args[0].text, comparisons.sort_key(args[0])], JSON
    if name in _PICKS_ROW and len(args) < 3 and {"json", "decimal"} & {*kinds}:
        keys = [order_key(arg) for arg in args[1:]]
        return name, [args[0].text, *keys], args[0].shape
    if name in ("sum", "avg", "mean") and kinds == ["decimal"]:
        return name if name == "sum" else "decimal_average", [as_decimal(args[0]).text], DECIMAL
    return name, *_resolve_overload(name, args)


def order_key(sql: Sql) -> str:
    """Return the SQL by which an aggregate orders its rows."""
    return comparisons.sort_key(sql) if sql.kind == "json" else sql.text


def _special(name: str, args: list[Sql]) -> Sql | None:
    """Return the SQL of a call that DuckDB's function of that name would get wrong."""
    first = args[0] if args else NOTHING
    if name in ("len", "length") and first.kind == "json":
        items = f"CAST(json_array_length({first.text}) AS BIGINT)"
        characters = f"length({as_text(first).text})"
        return Sql(f"if(json_type({first.text}) = 'ARRAY', {items}, {characters})", INTEGER)
    if name in _FINDS_ITEM or (name == "contains" and first.kind in ("list", "null")):
        return Sql(comparisons.contains(first, args[1]), BOOLEAN)
    if name in ordering.OF_ITEMS and first.shape.item and ordering.needs_key(first.shape):
        return ordering.of_items(name, first, args[1:])
    if name == "nullif":
        is_equal = comparisons.compare("=", first, args[1])
        return Sql(f"CASE WHEN {is_equal} THEN NULL ELSE {first.text} END", first.shape)
    if name == "concat_ws" or (name == "concat" and not are_lists(args)):
        return Sql(f"{name}({', '.join(as_text(arg).text for arg in args)})", TEXT)
    if name == "json_type" and len(args) == 1 and first.kind == "text":
        is_other_text = f"NOT json_valid({first.text})"
        return Sql(f"if({is_other_text}, 'VARCHAR', json_type({first.text}))", TEXT)
    if name == "to_json" and len(args) == 1:
        return as_json(first)
    if first.kind == "decimal" and name in _ROUNDS:
        return arithmetic.rounded(name, first, args[1] if args[1:] else None)
    if first.kind == "decimal" and name in _KEEPS_DECIMAL:
        return as_decimal(Sql(f"{name}({first.text})", first.shape))
    return None


def are_lists(args: Sequence[Sql]) -> bool:
    """Whether `concat` or `||` joins these operands as lists, and not as text."""
    kinds = {arg.kind for arg in args}
    return "list" in kinds and kinds <= {"list", "null", "other"}


def _prepared(name: str, args: list[Sql]) -> list[Sql]:
    """Convert the arguments of which the catalogue says too little."""
    if not args:
        return args
    first, *rest = args
    if name in _JOINS_ITEMS and first.shape.item:
        item = as_text(Sql("item", first.shape.item)).text
        return [
            Sql(f"list_transform({first.text}, lambda item: {item})", Shape("list", TEXT)),
            *rest,
        ]
    if name in _NEEDS_NUMBERS and JSON in (first.shape, first.shape.item):
        return [Sql(f"CAST({first.text} AS DOUBLE[])", Shape("list", DOUBLE)), *rest]
    if name in _INSPECTS_JSON and first.kind not in ("text", "null"):
        return [Sql(f"CAST({canonical(first)} AS JSON)", JSON), *rest]
    if name in ("hash", "format", "printf"):
        fractional = _fractional_arguments(name, first.constant)
        return [_shown(arg, index in fractional) for index, arg in enumerate(args)]
    return args


def _fractional_arguments(name: str, template: object) -> set[int]:
    """Return the indices of the arguments that a template writes with a fraction, as `%.2f` does."""
    if name not in ("format", "printf") or not isinstance(template, str):
        return set()
    pattern, first = (_PRINTF_FIELD, 0) if name == "printf" else (_FORMAT_FIELD, 1)
    fields = [found for found in pattern.finditer(template) if found[0] not in ("%%", "{{")]
    return {
        int(found[1]) + first if found[1] else count
        for count, found in enumerate(fields, 1)
        if re.search(r"[aAeEfFgG%]$|\.\d+$", found[2] or "")
    }


def _shown(arg: Sql, with_fraction: bool) -> Sql:
    if with_fraction and arg.kind in NUMBERS:
        return as_double(arg)
    return as_text(arg) if arg.kind in ("decimal", "list", "struct", "json") else arg


def _cost(name: str, index: int, arg: Sql, wanted: str) -> float:
    """Return how unwelcome it is to convert an argument to the kind that an overload wants."""
    if arg.kind == wanted or (arg.kind, wanted) == ("decimal", "double"):
        return 0
    is_widening = (arg.kind, wanted) in (("integer", "double"), ("date", "time"))
    if wanted == "any" or arg.kind in ("other", "null") or is_widening:
        return 0.1
    if arg.kind in NUMBERS and wanted == "integer":
        return 20
    if arg.kind in (*NUMBERS, "boolean") and wanted == "text":
        return 50
    if arg.kind not in TEXTS:
        return 100
    preference = ["text", "time", "double"]
    if functions.is_aggregate(name):
        preference = ["text", "double", "time"]
    rank = preference.index(wanted) if wanted in preference else 3
    constant_penalty = 4 if arg.is_constant else 0
    return 1 + index / 100 + constant_penalty + rank


def _resolve_overload(name: str, args: list[Sql]) -> tuple[list[str], Shape]:
    """Choose the overload of a function whose conversions cost least.

    Return the SQL of the arguments, converted for that overload, and the shape of the result.
    """

    def total_cost(takes: tuple[str, ...]) -> float:
        return sum(_cost(name, index, args[index], wanted) for index, wanted in enumerate(takes))

    options = [
        (takes, signature.gives)
        for signature in functions.signatures(name)
        if (takes := signature.taking(len(args))) is not None
    ]
    takes, gives = min(options, key=lambda option: total_cost(option[0]))
    texts = [_argument(name, arg, wanted) for arg, wanted in zip(args, takes, strict=True)]
    if gives == "list":
        return texts, Shape("list", TEXT if set(takes) == {"text"} else OTHER)
    return texts, OTHER if gives == "any" else Shape(cast(Kind, gives))


def _argument(name: str, arg: Sql, wanted: str) -> str:
    if arg.kind == "null":
        # Without a type, DuckDB could not choose among overloads.
        if wanted == "list":
            return "CAST(NULL AS DOUBLE[])" if name.endswith(_ON_VECTORS) else "if(false, [], NULL)"
        return f"CAST(NULL AS {SQL_TYPES[wanted]})" if wanted in SQL_TYPES else arg.text
    if wanted == "any":
        is_read_as_text = arg.kind == "json" and functions.is_aggregate(name)
        return as_text(arg).text if is_read_as_text else arg.text
    if arg.kind == "struct" and wanted not in ("any", "json"):
        # DuckDB would take an object that is held as JSON for text.
        refusal = (
            f"CASE WHEN {arg.text} IS NOT NULL THEN {failure(f'{name}() takes no object')} END"
        )
        return f"CAST({refusal} AS {SQL_TYPES.get(wanted, 'VARCHAR[]')})"
    if wanted == "integer":
        return as_integer(arg).text
    if wanted == "text" and arg.kind in (*NUMBERS, "boolean", "json"):
        return as_text(arg).text
    if (arg.kind, wanted) == ("decimal", "double"):
        return as_double(arg).text
    return read_as(arg, wanted).text
