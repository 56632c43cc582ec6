"""The inputs and the results of a call."""

from collections.abc import Iterator
from typing import Annotated

from headrace_dscl.declare import CONTROL, NAME, READS, STRING, WRITES, Attribute, Children, Element
from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import Expression


class Parameter(Element, kw_only=True, tag="parameter"):
    """One input, evaluated for each attempt."""

    one_of = ("variable", "value", "expr")
    name: Annotated[
        str, Attribute(NAME, "The parameter's name. The variable's name, if left out.")
    ] = ""
    variable: Annotated[str, Attribute(READS, "Pass this variable.")] = ""
    value: Annotated[str | None, Attribute(STRING, "Pass this text.")] = None
    expr: Annotated[Expression | None, Attribute(CONTROL, "Pass this expression's value.")] = None

    @property
    def key(self) -> str:
        """The name under which the parameter is passed."""
        return self.name or self.variable

    def problems(self) -> Iterator[InvalidError]:
        if not self.key and (self.expr or self.value is not None):
            yield InvalidError("<parameter> needs a name", 'add name="…"')


class Result(Element, kw_only=True, tag="result"):
    """Stores the result in a variable."""

    variable: Annotated[str, Attribute(WRITES, "The variable that gets it.")]
    source: Annotated[
        str,
        Attribute(NAME, "The variable of a workflow to copy. The same name, if left out.", "from"),
    ] = ""


Parameters = Annotated[tuple[Parameter, ...], Children(Parameter)]
Results = Annotated[tuple[Result, ...], Children(Result)]
