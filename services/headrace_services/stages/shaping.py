"""The stateless stages, each of which is a fragment of row-wise SQL."""

from typing import Annotated

from headrace_dscl.declare import NAME, NAMES, ROW, Attribute, Text
from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import column
from headrace_engine.stages import Fragment, SqlStage


class Filter(SqlStage, kw_only=True, tag="filter"):
    """Keeps the rows where a condition is true."""

    where: Annotated[Expression, Attribute(ROW, "The condition.")]

    def fragment(self) -> Fragment:
        return Fragment(where=self.where)


class Select(SqlStage, kw_only=True, tag="select"):
    """Keeps some columns."""

    columns: Annotated[tuple[str, ...], Attribute(NAMES, "The columns, in the order wanted.")]

    def fragment(self) -> Fragment:
        paths = {name: Expression(name, column(name)) for name in self.columns if "." in name}
        return Fragment(columns=paths, keep=self.columns)


class Derive(SqlStage, kw_only=True, tag="derive"):
    """Adds or replaces a column."""

    name: Annotated[str, Attribute(NAME, "The column.")]
    value: Annotated[Expression, Text(ROW, "Its value.")]

    def label(self) -> str:
        return f"derive-{self.name}"

    def fragment(self) -> Fragment:
        return Fragment(columns={self.name: self.value})
