"""The table of mergeable aggregates, which windows and cubes share.

An aggregate is mergeable if its value over some rows can be computed from a few partial results
for each subset of those rows: an average, for example, from a count and a sum. Windows and cubes
then keep the partials in place of the rows. For any other aggregate they must read the rows.

All SQL here is a template for `str.format`. `{x}` and `{y}` are the aggregate's arguments, and a
partial's name stands for its value. Windows store those names, so they must not change.

Values of mixed kinds are compared by `ordering.order_key`.
"""

from collections.abc import Mapping

from msgspec import Struct

from headrace_dscl.expressions import functions

NUMERAL = r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?"
"""Matches a number as JSON writes it."""


def takes_only_numbers(function: str, index: int) -> bool:
    """Return whether a function is an aggregate whose argument takes numbers but not text."""
    if not functions.is_aggregate(function):
        return False
    kinds = {
        signature.takes[index]
        for signature in functions.signatures(function)
        if index < len(signature.takes)
    }
    return "double" in kinds and not kinds & {"text", "any"}


class Partial(Struct, frozen=True):
    """One partial result: how it is computed from rows, and how several of it merge into one."""

    name: str
    from_rows: str
    merge: str
    function: str | None = None
    """If `from_rows` is only an aggregate function applied to `{x}`: the name of that function."""
    if_empty: str | None = None
    """Its value over no rows, unless that is NULL."""


class MergeableAggregate(Struct, frozen=True):
    """An aggregate function, as its partials and the SQL that computes its value from them."""

    partials: tuple[Partial, ...]
    value: str

    @property
    def picks_row(self) -> bool:
        """Whether it returns `{x}` of the row with the least or greatest `{y}`, as `arg_min` does."""
        return any(partial.name in ("vlo", "vhi") for partial in self.partials)


_COUNT = Partial("n", "count({x})", "sum({n})", function="count", if_empty="0")
_SUM = Partial("s", "sum({x})", "sum({s})", function="sum")
_MIN = Partial("lo", "min({x})", "min({lo})", function="min")
_MAX = Partial("hi", "max({x})", "max({hi})", function="max")

_Y_IF_X_IS_KNOWN = "if({x} IS NULL, NULL, {y})"


def _arg_min(function: str, y: str) -> MergeableAggregate:
    picked = Partial("vlo", function + "({x}, {y})", "arg_min_null({vlo}, {lo})")
    return MergeableAggregate((picked, Partial("lo", f"min({y})", _MIN.merge)), "{vlo}")


def _arg_max(function: str, y: str) -> MergeableAggregate:
    picked = Partial("vhi", function + "({x}, {y})", "arg_max_null({vhi}, {hi})")
    return MergeableAggregate((picked, Partial("hi", f"max({y})", _MAX.merge)), "{vhi}")


_BY_SYNONYMS = {
    ("count",): MergeableAggregate((_COUNT,), "{n}"),
    ("sum",): MergeableAggregate((_SUM,), "{s}"),
    ("min",): MergeableAggregate((_MIN,), "{lo}"),
    ("max",): MergeableAggregate((_MAX,), "{hi}"),
    ("avg", "mean"): MergeableAggregate((_COUNT, _SUM), "{s} / {n}"),
    ("arg_min", "argmin", "min_by"): _arg_min("arg_min", _Y_IF_X_IS_KNOWN),
    ("arg_max", "argmax", "max_by"): _arg_max("arg_max", _Y_IF_X_IS_KNOWN),
    ("arg_min_null",): _arg_min("arg_min_null", "{y}"),
    ("arg_max_null",): _arg_max("arg_max_null", "{y}"),
}
MERGEABLE: Mapping[str, MergeableAggregate] = {
    name: aggregate for names, aggregate in _BY_SYNONYMS.items() for name in names
}
"""The mergeable aggregates, by the name of the SQL function."""
