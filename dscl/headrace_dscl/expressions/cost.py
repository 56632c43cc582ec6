"""Tells the expressions whose time and memory are linear in the size of a row from all others.

Only the first may be computed in the server's own process. The rule is closed: an operation counts
as linear only if it is listed here. Some are listed only with small literals as their other
arguments, as `repeat(s, 3)` is linear and `repeat(s, n)` is not. Linear operations can still
multiply when they are nested, so the size of each result is estimated, and must stay small.
What the estimate comes to depends on the rows and the variables, and is for the caller to weigh.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from headrace_dscl.expressions.tree import Node

type Size = Mapping[str, float]
"""An estimate of a value's size: how many copies it may hold of each column or variable."""

CONSTANT = ""
"""In a `Size`: the part that comes from literals, in units of `UNIT_BYTES`."""
UNIT_BYTES = 256
STEP = "\0"
"""In a `Size`: after a variable's name, and before each field or `ANY_MEMBER` that is taken of it."""
ANY_MEMBER = "\1"
_COPIES_MAX = 16
_PATTERN_CHARS_MAX = 256
_NESTED_CALLS_MAX = 8
"""The SQL of some calls repeats their arguments, so its length can be exponential in their depth."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_GIVE_LITTLE = _names("""
    and or not is in = <> < <= > >= + - * / // % ** negate interval number time truth
    abs acos acosh ascii asin asinh atan atan2 atanh bit_count bit_length cbrt ceil ceiling century
    char_length character_length chr cos cosh cot date_add date_diff date_part date_sub date_trunc
    datediff datepart datesub datetrunc day dayname dayofmonth dayofweek dayofyear days_in_month
    decade degrees divide ends_with epoch epoch_ms epoch_ns epoch_us even exp fdiv floor fmod
    format_bytes gcd hamming hash hour isfinite isinf isnan isodow isoyear json_valid julian last_day
    lcm len length ln log log10 log2 make_date make_time make_timestamp make_timestamp_ms
    make_timestamp_ns make_timestamptz md5 microsecond millisecond minute mod month monthname
    multiply octet_length ord pi pow power prefix quarter radians round round_even second sha1 sha256
    sign sin sinh sqrt starts_with strlen subtract suffix tan tanh time_bucket timezone to_days
    to_hours to_microseconds to_milliseconds to_minutes to_months to_seconds to_timestamp to_weeks
    to_years trunc unicode week weekday weekofyear xor year yearweek
    array_length list_avg list_bool_and list_bool_or list_cosine_distance list_cosine_similarity
    list_count list_distance list_dot_product list_product list_stddev_pop list_stddev_samp list_sum
    list_var_pop list_var_samp
""")
"""These read their operands once, and give a number, a time or the like."""
_ZONE_OPERAND = {("timezone", 2): 0, ("time_bucket", 3): 2, ("make_timestamptz", 7): 6}
"""By name and arity: the index of a zone's name. An unknown name is compared with all known ones."""
_FIND_AN_ITEM = _names(
    "array_contains array_has array_position list_contains list_has list_indexof list_position"
)
"""These may convert the value that they look for once for each item, so their cost is a product."""
_GIVE_A_PART = _names("""
    case coalesce field greatest index least nullif read
    array_extract array_slice lcase left list_distinct list_element list_extract list_first list_last
    list_max list_median list_min list_reverse list_reverse_sort list_slice list_sort lower ltrim
    reverse right rtrim strip_accents struct_extract substr substring trim ucase upper url_decode
""")
"""These give about as much as their largest operand, at most."""
_COPIES = {
    **dict.fromkeys(_names("|| concat array_append array_concat flatten"), 1),
    **dict.fromkeys(_names("list_append list_concat list_prepend cast try_cast"), 1),
    # Quotes within these are escaped when they become text.
    **dict.fromkeys(_names("list struct list_value json_array json_object"), 1.5),
    **dict.fromkeys(_names("base64 encode hex to_base64 to_hex to_json"), 2),
    "url_encode": 3,
}
"""These give up to so many copies of all their operands."""
_COPIES_BY_PATTERN = {
    **dict.fromkeys(_names("contains instr position strpos like ilike strftime"), 0),
    **dict.fromkeys(_names("regexp_full_match regexp_matches strptime try_strptime"), 0),
    **dict.fromkeys(_names("json_array_length json_exists json_type"), 0),
    **dict.fromkeys(_names("json_extract json_extract_string json_keys json_value"), 1),
    **dict.fromkeys(_names("regexp_extract split_part"), 1),
    **dict.fromkeys(_names("split str_split string_split string_to_array"), 4),
}
"""These are linear if their second operand is a plain pattern, and give so many copies of the first."""


class _NotLinearError(Exception):
    """An operation is not known to be linear."""


@dataclass
class Cost:
    """What some linear expressions need for one row."""

    peak: dict[str, float] = field(default_factory=dict)
    """The `Size` of their results, or of the largest value on the way to each."""
    searched: list[Size] = field(default_factory=list)
    """The operands of searches in lists, which are cheap only while these are small."""

    def add(self, other: Cost) -> None:
        self.searched += other.searched
        for key, copies in other.peak.items():
            self.peak[key] = self.peak.get(key, 0) + copies


def cost_of(steps: Iterable[Mapping[str, Node]]) -> Cost | None:
    """Return the cost of some expressions, or None if they are not known to be linear.

    Each step has expressions by the names of their results, which later steps may use.
    """
    cost = Cost()
    columns: dict[str, Size] = {}
    try:
        for step in steps:
            sizes = {}
            for name, tree in step.items():
                own = Cost()
                size = sizes[name.lower()] = _size(tree, columns, own, 0)
                if tree.op != "name":  # A column that only gets another name is not copied.
                    _note_value(size, own)
                cost.add(own)
            columns |= sizes
    except _NotLinearError:
        return None
    return cost


def is_column(key: str) -> bool:
    """Whether a key of a `Size` stands for something that differs from row to row."""
    return key != CONSTANT and not key.startswith("$")


def _note_value(size: Size, cost: Cost) -> None:
    for key, copies in _checked(size).items():
        cost.peak[key] = max(cost.peak.get(key, 0), copies)


def _require(is_linear: object) -> None:
    if not is_linear:
        raise _NotLinearError


def _checked(size: Size) -> Size:
    _require(all(copies <= _COPIES_MAX for copies in size.values()))
    return size


def _is_small(size: Size) -> bool:
    return size.keys() <= {CONSTANT}


def _size(node: Node, columns: Mapping[str, Size], cost: Cost, calls_around: int) -> Size:
    """Return the size of a node's value, and add to `cost` the values that are built for it."""
    match node.op:
        case "literal":
            return _bytes(len(node.value)) if isinstance(node.value, str) else {}
        case "name":
            return columns.get(node.value.lower(), {node.value.lower(): 1})
        case "variable":
            return {"$" + node.value: 1}
    is_call = node.op == "call"
    _require(calls_around + is_call <= _NESTED_CALLS_MAX)
    sizes = [_size(arg, columns, cost, calls_around + is_call) for arg in node.args]
    if _is_within_variable(node):
        (key,) = sizes[0]
        return {key + STEP + (node.value if node.op == "field" else ANY_MEMBER): 1}
    size = _size_of_result(node, sizes, cost)
    _note_value(size, cost)
    return size


def _is_within_variable(node: Node) -> bool:
    if node.op in ("field", "index"):
        return _is_within_variable(node.args[0])
    return node.op == "variable"


def _size_of_result(node: Node, sizes: Sequence[Size], cost: Cost) -> Size:
    name = node.value if node.op == "call" else node.op
    if (name, len(sizes)) in _ZONE_OPERAND:
        _require(_is_small(sizes[_ZONE_OPERAND[name, len(sizes)]]))
    if name in ("cast", "try_cast"):
        _require(not node.value.startswith("TIMESTAMPTZ["))  # DuckDB would look up each zone.
    if name in _FIND_AN_ITEM:
        if not any(map(_is_small, sizes)):
            cost.searched += sizes
        return {}
    if name in _GIVE_LITTLE:
        return {}
    if name in _GIVE_A_PART:
        return {key: max(each.get(key, 0) for each in sizes) for size in sizes for key in size}
    if name in _COPIES:
        return _total(sizes, _COPIES[name])
    if name in _COPIES_BY_PATTERN:
        if node.args[1:]:
            _require(_is_plain_pattern(name, _text(node.args[1])))
        return _total(sizes[:1], _COPIES_BY_PATTERN[name])
    return _size_by_literals(name, node.args, sizes)


def _size_by_literals(name: str, args: Sequence[Node], sizes: Sequence[Size]) -> Size:
    """Return the size of a call whose literal arguments say how much it gives."""
    match name, args:
        case "range" | "generate_series", _:
            return _total([_bytes(8 * sum(abs(_integer(arg)) for arg in args))])
        case "repeat", [_, count]:
            return _total(sizes[:1], max(_integer(count), 0))
        case "lpad" | "rpad", [_, width, _]:
            return _total([_bytes(max(_integer(width), 0))])
        case "replace", [_, old, new]:
            return _total(sizes[:1], max(1, len(_text(new)) / max(1, len(_text(old)))))
        case "regexp_replace", [_, pattern, new]:  # With no options, it replaces one match.
            _require(_is_plain_pattern(name, _text(pattern)))
            return _total(sizes, 1 + _text(new).count("\\"))
        case "array_to_string", [_, separator]:
            return _total(sizes[:1], 1 + len(_text(separator)))
        case "concat_ws", [_, *items]:
            return _total([*sizes[1:], *[sizes[0]] * len(items)])
        case "format" | "printf", [template, *_]:
            # A width may be large, or be taken from an argument. A numbered field may be repeated.
            _require(
                not re.search(r"[%{][^a-zA-Z}]*(\d{3}|[*{])|\{[^}]*(\d{3}|\{)", _text(template))
            )
            return _total(sizes, max(1, len(re.findall(r"\{\w|\d\$", _text(template)))))
    raise _NotLinearError


def _is_plain_pattern(name: str, pattern: str) -> bool:
    """Whether a search for a pattern takes one pass over the text, at a modest cost."""
    if name in ("like", "ilike"):
        return pattern.rstrip("%").count("%") <= 1  # Each further one may backtrack.
    if name.endswith("strptime"):
        return "%Z" not in pattern  # See `_ZONE_OPERAND`.
    if name.startswith("regexp"):
        return math.prod(int(count) or 1 for count in re.findall(r"(\d+),?\}", pattern)) <= 1000
    return not (name.startswith("json") and re.search(r"\.\.|\*\*", pattern))


def _text(node: Node) -> str:
    value: Any = node.value
    _require(node.op == "literal" and isinstance(value, str) and len(value) <= _PATTERN_CHARS_MAX)
    return str(value)


def _integer(node: Node) -> int:
    _require(node.op == "literal" and isinstance(node.value, int))
    return int(node.value)


def _bytes(count: int) -> Size:
    return {CONSTANT: count / UNIT_BYTES}


def _total(sizes: Iterable[Size], copies: float = 1) -> Size:
    total: dict[str, float] = {}
    for size in sizes:
        for key, own in size.items():
            total[key] = total.get(key, 0) + own * copies
    return _checked(total)
