"""The elements that declare views and cubes."""

from collections.abc import Iterator
from typing import Annotated

from headrace_dscl.declare import GROUP, NAME, NAMES, SQL, ZONE, Attribute, Children, Element, Text
from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import literal

UNITS = ("year", "month", "day", "hour")


class View(Element, kw_only=True, tag="view"):
    """A named SELECT, for queries, cubes and lookups."""

    name: Annotated[str, Attribute(NAME, "Its name.")]
    sql: Annotated[str, Text(SQL, "One SELECT over streams, tables and other views.")]


class Dimension(Element, kw_only=True, tag="dimension"):
    """Levels to group a cube's cells by."""

    one_of = ("levels", "time")
    levels: Annotated[
        tuple[str, ...], Attribute(NAMES, "Columns or paths, the coarsest first.")
    ] = ()
    time: Annotated[
        str,
        Attribute(
            NAME, "A column or path of times. It gives the levels year, month, day and hour."
        ),
    ] = ""
    timezone: Annotated[str, Attribute(ZONE, "The time zone in which the levels are computed.")] = (
        "UTC"
    )
    prefix: Annotated[
        str, Attribute(NAME, "For a second time dimension: the prefix of the names of its levels.")
    ] = ""

    @property
    def names(self) -> tuple[str, ...]:
        """The names of this dimension's levels, coarsest first."""
        return self.levels or tuple(self.prefix + unit for unit in UNITS)

    def problems(self) -> Iterator[InvalidError]:
        if self.levels and (self.prefix or self.timezone != "UTC"):
            yield InvalidError("only a time has a timezone and a prefix", "leave them out")


class Measure(Element, kw_only=True, tag="measure"):
    """One value of each of a cube's cells."""

    name: Annotated[str, Attribute(NAME, "Its name.")]
    value: Annotated[Expression, Text(GROUP, "An expression over exact aggregates.")]

    def problems(self) -> Iterator[InvalidError]:
        tree = self.value.tree
        outside = tree.rewrite(lambda node: literal(None) if node.op == "aggregate" else None)
        for name in Expression("", outside).named("name"):
            yield InvalidError(f"{name!r} has many values in a cell", f"use one, as in max({name})")
        if outside == tree and not self.value.names:
            yield InvalidError("a measure needs an aggregate", "write it like sum(amount)")
        if any(node.is_nested_aggregate() for node in tree.walk()):
            yield InvalidError("an aggregate is inside another", "put the inner one in a <view>")
        for name in self.value.named("variable"):
            yield InvalidError(
                f"a cube is shared by all runs, so it has no ${name}", "write its value"
            )


class Cube(Element, kw_only=True, tag="cube"):
    """Exact measures over all of a stream, for any choice of levels."""

    name: Annotated[str, Attribute(NAME, "Its name.")]
    source: Annotated[str, Attribute(NAME, "A stream, a view or a table.", "from")]
    dimensions: Annotated[tuple[Dimension, ...], Children(Dimension)] = ()
    measures: Annotated[tuple[Measure, ...], Children(Measure)]

    @property
    def levels(self) -> list[str]:
        return [name for dimension in self.dimensions for name in dimension.names]

    def problems(self) -> Iterator[InvalidError]:
        names = [*self.levels, *(measure.name for measure in self.measures)]
        repeated = [name for name in names if name and names.count(name) > 1]
        if repeated:
            hint = 'rename one; a second time needs a prefix, as in prefix="sent_"'
            yield InvalidError(f"the cube has two levels or measures named {repeated[0]!r}", hint)
