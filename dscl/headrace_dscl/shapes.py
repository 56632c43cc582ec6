"""Shapes: the types of values as expressions see them, and how they are inferred from JSON.

Streams have no fixed schema, so a column's shape is inferred from its values. `widen` combines two
shapes into one that holds the values of both without loss. Where no column type can do that, as for
a number and a text, the result is `JSON`. Only that leaf is JSON: the lists and structs around it
keep their shapes.
"""

from collections.abc import Collection, Iterable
from decimal import Decimal
from itertools import chain
from typing import Any, Literal

from msgspec import Struct

from headrace_dscl import decimals

Kind = Literal[
    "null", "boolean", "integer", "double", "decimal", "text", "time", "date", "interval",
    "list", "struct", "json", "other",
]  # fmt: skip

STRUCT_FIELDS_MAX = 256
"""An object with more keys than this is a map, not a record: it is held as JSON."""
NESTING_MAX = 16
LIST_NESTING_MAX = 8
"""What lies deeper is held as JSON. The cost of binding SQL doubles with each lambda in a lambda."""
EXACT_IN_DOUBLE = 2**53
INTEGER_MIN = -(2**63)
INTEGER_MAX = 2**63 - 1


class Shape(Struct, frozen=True, omit_defaults=True):
    """The type of a value. A list has an `item` shape, and a struct has `fields`."""

    kind: Kind
    item: Shape | None = None
    fields: tuple[tuple[str, Shape], ...] = ()
    wide: bool = False
    """Whether this is an integer that a double might round, or a decimal with extra places."""

    @property
    def holds_json(self) -> bool:
        """Whether this shape is JSON, or has JSON at any depth."""
        return self.holds("json")

    def holds(self, kind: Kind) -> bool:
        """Return whether this shape is of a kind, or has that kind at any depth."""
        inner = [self.item] if self.item else [shape for _, shape in self.fields]
        return self.kind == kind or any(shape.holds(kind) for shape in inner)


NULL = Shape("null")
BOOLEAN = Shape("boolean")
INTEGER = Shape("integer")
DOUBLE = Shape("double")
DECIMAL = Shape("decimal")
TEXT = Shape("text")
TIME = Shape("time")
DATE = Shape("date")
INTERVAL = Shape("interval")
JSON = Shape("json")
JSON_OBJECT = Shape("struct")
"""In an expression: an object that is held as JSON, because no struct can hold it."""
OTHER = Shape("other")
WIDE_INTEGER = Shape("integer", wide=True)
_NUMBERS: tuple[Kind, ...] = "integer", "double", "decimal"
_SCALARS: dict[type, Shape] = {type(None): NULL, bool: BOOLEAN, float: DOUBLE, str: TEXT}


def shape_of(value: Any, depth: int = 0, lists: int = 0) -> Shape:
    """Return the narrowest shape that holds a JSON value without changing it.

    It lies within `depth` lists and objects, of which `lists` are lists.
    """
    if shape := _SCALARS.get(type(value)):
        return shape
    if type(value) is int:
        if abs(value) <= EXACT_IN_DOUBLE:
            return INTEGER
        return WIDE_INTEGER if INTEGER_MIN <= value <= INTEGER_MAX else JSON
    if type(value) is Decimal:
        return JSON if decimals.fitted(value) is None else DECIMAL
    if depth >= NESTING_MAX:
        return JSON
    if type(value) is list:
        return _list(value, depth, lists)
    return _struct({name: shape_of(inner, depth + 1, lists) for name, inner in value.items()})


def shape_of_all(values: Iterable[Any], depth: int = 0, lists: int = 0) -> Shape:
    """Return the narrowest shape that holds all the values. For speed, it goes column by column."""
    given = list(values)
    found = NULL
    for kind in set(map(type, given)):
        shape = _SCALARS.get(kind)
        if shape is None:
            shape = _shape_of_alike([value for value in given if type(value) is kind], depth, lists)
        found = widen(found, shape)
    return found


def _shape_of_alike(values: list[Any], depth: int, lists: int) -> Shape:
    """Return the shape of values that are all integers, all decimals, all lists or all objects."""
    if type(values[0]) is int:
        return widen(shape_of(min(values)), shape_of(max(values)))
    if type(values[0]) is Decimal:
        return JSON if JSON in map(shape_of, values) else DECIMAL
    if depth >= NESTING_MAX:
        return JSON
    if type(values[0]) is list:
        return _list(chain.from_iterable(values), depth, lists)
    names = dict.fromkeys(chain.from_iterable(values))
    if len(names) > STRUCT_FIELDS_MAX or not all(values):
        return JSON
    return _struct(
        {n: shape_of_all([value.get(n) for value in values], depth + 1, lists) for n in names}
    )


def _list(items: Iterable[Any], depth: int, lists: int) -> Shape:
    if lists >= LIST_NESTING_MAX:
        return JSON
    return Shape("list", shape_of_all(items, depth + 1, lists + 1))


def widest_number(kinds: Collection[Kind]) -> Kind | None:
    """Return the kind in which numbers of all these kinds are held, or None if some are no numbers.

    Not every number fits it: a double rounds a wide integer, and a decimal has only so many digits.
    """
    if not all(kind in _NUMBERS for kind in kinds):
        return None
    return max(kinds, key=_NUMBERS.index)


def widen(a: Shape, b: Shape) -> Shape:
    """Return the narrowest shape that holds the values of both shapes. JSON holds anything.

    This sees no values, so it gives JSON wherever one might not fit. `rows/uniting.py` looks first.
    """
    if a == b or b.kind == "null":
        return a
    if number := widest_number((a.kind, b.kind)):
        return _widened_number(number, a, b)
    match a.kind, b.kind:
        case "null", _:
            return b
        case "list", "list":
            return Shape("list", widen(a.item or NULL, b.item or NULL))
        case "struct", "struct":
            fields = dict(a.fields)
            for name, shape in b.fields:
                fields[name] = widen(fields.get(name, NULL), shape)
            return _struct(fields)
    return JSON


def _widened_number(kind: Kind, a: Shape, b: Shape) -> Shape:
    if kind == "integer":
        return WIDE_INTEGER
    if kind == "double":
        return JSON if a.wide or b.wide else DOUBLE
    return DECIMAL if "integer" in (a.kind, b.kind) else JSON


def can_be_struct(names: Collection[str]) -> bool:
    """Whether DuckDB can hold an object with these keys as a struct."""
    # DuckDB tells a struct's fields apart by their names alone, ignoring letter case.
    distinct = {name.lower() for name in names if name.isprintable() and name}
    return 0 < len(names) == len(distinct) <= STRUCT_FIELDS_MAX


def _struct(fields: dict[str, Shape]) -> Shape:
    return Shape("struct", fields=tuple(fields.items())) if can_be_struct(fields) else JSON
