"""The variables in sight of an activity, and expressions over them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from headrace_broker.faults import failed
from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.evaluate import BeyondError, Lookup
from headrace_dscl.values import Value, conform, format_time, show
from headrace_engine.place import Place

if TYPE_CHECKING:
    from headrace_engine.run import Run


class Variables:
    """Only what has been written is stored, so a changed document can change the rest."""

    __slots__ = ("_outer", "_place", "_run", "declared")

    def __init__(
        self,
        run: "Run",
        place: Place,
        declared: Mapping[str, Value],
        outer: "Variables | None" = None,
    ) -> None:
        self._run, self._place, self.declared, self._outer = run, place, declared, outer

    def __contains__(self, name: str) -> bool:
        return name in self.declared or (self._outer is not None and name in self._outer)

    def get(self, name: str) -> Any:
        """By its name, with or without the `$`."""
        name = name.removeprefix("$")
        if name in self.declared:
            key = "$" + name
            return (
                self._place.get(key, object)
                if key in self._place.values
                else self.declared[name].value
            )
        if self._outer:
            return self._outer.get(name)
        return (
            {"id": self._run.id, "started": format_time(self._run.started)}
            if name == "run"
            else None
        )

    def set(self, name: str, value: Any) -> None:
        if name not in self.declared:
            assert self._outer, "checking a document finds unknown variables"
            return self._outer.set(name, value)
        try:
            return self._place.set("$" + name, conform(value, self.declared[name].type))
        except InvalidError as error:
            raise failed("rejected", f"cannot set {name!r}: {error.message}", error.hint) from None

    def reset(self) -> None:
        for name in self.declared:
            self._place.drop("$" + name)

    def initial(self) -> dict[str, Any]:
        outer = self._outer.initial() if self._outer else {}
        return outer | {name: declared.value for name, declared in self.declared.items()}

    def written(self) -> dict[str, Any]:
        outer = self._outer.written() if self._outer else {}
        own = {name: self.get(name) for name in self.declared if "$" + name in self._place.values}
        return {name: value for name, value in outer.items() if name not in self.declared} | own

    def all(self) -> dict[str, Any]:
        return self.initial() | self.written()

    async def evaluate(self, expression: Expression, lookup: Lookup | None = None) -> Any:
        lookup = lookup or self.get
        try:
            return expression.evaluate(lookup)
        except BeyondError:
            from headrace_engine.rows.projection import evaluate

            names = [
                *expression.named("name"),
                *("$" + name for name in expression.named("variable")),
            ]
            self._run.busy += 1
            try:
                return await self._run.engine.work(
                    evaluate, expression, {name: lookup(name) for name in names}
                )
            finally:
                self._run.busy -= 1

    async def holds(self, test: Expression) -> bool:
        value = await self.evaluate(test)
        try:
            return (value if type(value) is bool else conform(value, "boolean")) is True
        except InvalidError:
            raise failed(
                "rejected",
                f"{test.text} is {show(value)}, not true or false",
                "compare it with something",
            ) from None
