"""The variables that an activity can see, and the evaluation of expressions over them.

Scopes nest: an iteration of a list's loop or a compensation has its own variables, and sees those
around it. A workflow sees only its own. Each value is stored in the branch of the scope that
declares it, with its provenance. Expressions are evaluated in Python, and those beyond that
evaluator in DuckDB (`evaluation.py`).
"""

from collections.abc import Mapping
from typing import Any, Protocol

from msgspec import Struct

from headrace_broker.faults import FailedError, failed
from headrace_dscl import decimals
from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.evaluate import Lookup, NeedsDuckDbError, ResultTooLargeError
from headrace_dscl.values import Value, conform, conform_and_measure, format_time, json_size, show
from headrace_engine.engine import Engine
from headrace_engine.storage.keys import ScopeKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Scope
from headrace_engine.workflow.tracker import ActivityTracker
from headrace_engine.workflow.variable_sizes import LARGE_BYTES, VariableSizes

_BRIEF_ITEMS = 20
_BRIEF_CHARS = 500
_ROOM_POLL_S = 0.1


def brief(value: Any, depth: int = 3) -> Any:
    """Return the value, abridged to a bounded size if it is large."""
    if type(value) is str:
        return value if len(value) <= _BRIEF_CHARS else value[:_BRIEF_CHARS] + "…"
    if type(value) not in (list, dict):
        return value
    if len(value) > _BRIEF_ITEMS or (value and not depth):
        return f"… {len(value):,} {'items' if type(value) is list else 'fields'}"
    if type(value) is list:
        return [brief(item, depth - 1) for item in value]
    return {name: brief(item, depth - 1) for name, item in value.items()}


def _upgraded(value: Any, declared: Value) -> Any:
    """Return a stored value in its declared type. Release 0.1.0 stored a decimal as a double."""
    if type(value) is not float or declared.type != "decimal":
        return value
    exact = decimals.of(value)
    return value if exact is None else exact


def _refusal(name: str, error: InvalidError) -> FailedError:
    return failed("rejected", f"cannot set {name!r}: {error.message}", error.hint)


class Provenance(Struct, frozen=True, array_like=True):
    """The activity that has set a variable, and its inputs. Those of a call are in its attempt."""

    activity: str
    inputs: dict[str, Any] | None = None


def values_with_provenance(root: StateTree) -> dict[str, tuple[Any, Provenance | None]]:
    """Return the value and provenance of each variable set anywhere in a run. The innermost wins."""
    return {
        key[1:]: (tree.get(key, object), tree.get(ScopeKey.WRITTEN_BY + key[1:], Provenance))
        for tree in root.walk()
        for key in list(tree.values)
        if key.startswith(ScopeKey.VARIABLE)
    }


class _Run(Protocol):
    """What variables need of their run."""

    id: str
    started: float
    tree: StateTree
    engine: Engine
    scope: Scope
    tracker: ActivityTracker
    variable_sizes: VariableSizes


class Variables:
    """One scope of variables, linked to the scope around it.

    Only values that have been written are stored, so a changed document can change the initial
    values.
    """

    __slots__ = ("_call", "_outer", "_run", "_tree", "declared")

    def __init__(
        self,
        run: _Run,
        tree: StateTree,
        declared: Mapping[str, Value],
        outer: Variables | None = None,
        call: Mapping[str, Any] | None = None,
    ) -> None:
        """`call` is a compensation's `$call`. A variable of that name hides it."""
        self._call = call
        self._run = run
        self._tree = tree
        self._outer = outer
        self.declared = declared

    def __contains__(self, name: str) -> bool:
        return name in self.declared or (self._outer is not None and name in self._outer)

    def get(self, name: str) -> Any:
        """Return a variable's value, or None if it is unknown. The name may begin with `$`."""
        name = name.removeprefix("$")
        if name in self.declared:
            key = ScopeKey.VARIABLE + name
            if key in self._tree.values:
                return _upgraded(self._tree.get(key, object), self.declared[name])
            return self.declared[name].value
        if self._call and name == "call" and name not in self:
            return self._call
        if self._outer:
            return self._outer.get(name)
        if name == "run":
            return {"id": self._run.id, "started": format_time(self._run.started)}
        return None

    def built_in(self) -> dict[str, Any]:
        """Return `$run`, and in a compensation also `$call`."""
        return {name: value for name in ("run", "call") if (value := self.get(name)) is not None}

    def set(self, name: str, value: Any, provenance: Provenance | None = None) -> None:
        """Convert a value to the variable's type and store it, or raise `FailedError`."""
        scope = self._declaring(name)
        value, size_bytes = scope._conformed(name, value)
        scope._store(name, value, size_bytes, provenance)

    def _conformed(self, name: str, value: Any) -> tuple[Any, int]:
        may_repeat = self._run.variable_sizes.total_bytes >= LARGE_BYTES
        try:
            return conform_and_measure(value, self.declared[name].type, may_repeat=may_repeat)
        except InvalidError as error:
            raise _refusal(name, error) from None

    def _store(self, name: str, value: Any, size_bytes: int, provenance: Provenance | None) -> None:
        key = ScopeKey.VARIABLE + name
        try:
            self._run.variable_sizes.record(self._tree, key, size_bytes)
        except InvalidError as error:
            raise _refusal(name, error) from None
        self._tree.set(key, value)
        key = ScopeKey.WRITTEN_BY + name
        if self._tree.values.get(key) == provenance:
            return  # In a loop the provenance is mostly the same, and then costs no write.
        if provenance:
            self._tree.set(key, provenance)
        else:
            self._tree.drop(key)

    def collect(self, name: str, tree: StateTree, key: str) -> None:
        """Keep an iteration's variable in its loop's branch, where it still counts for the run."""
        sizes = self._run.variable_sizes
        value = self.get(name)
        sizes.record(self._tree, ScopeKey.VARIABLE + name, 0)
        try:
            sizes.record(tree, key, json_size(value) if type(value) in (str, list, dict) else 0)
        except InvalidError as error:
            raise _refusal(name, error) from None
        tree.set(key, value)

    def provenance(self, name: str) -> Provenance | None:
        if name in self.declared or not self._outer:
            return self._tree.get(ScopeKey.WRITTEN_BY + name, Provenance)
        return self._outer.provenance(name)

    def belongs_to_run(self, name: str) -> bool:
        """Return whether the variable is declared by the run, and so lasts as long as the run."""
        if name in self.declared:
            return self._tree is self._run.tree
        return bool(self._outer and self._outer.belongs_to_run(name))

    async def assign(
        self,
        name: str,
        expression: Expression,
        activity: str,
        lookup: Lookup | None = None,
        within: Scope | None = None,
    ) -> None:
        """Set a variable to an expression's value. A large value waits while other runs have many.

        A wait ends if the scope `within` halts, which by default is the run's.
        """
        run = self._run
        within = within or run.scope
        scope = self._declaring(name)
        if run.variable_sizes.is_ahead_of_disk:
            await run.variable_sizes.await_disk(run.engine.journal, run.tracker.flow.queue)
            within.check()
        value, size_bytes = scope._conformed(name, await self.evaluate(expression, lookup))
        if size_bytes >= LARGE_BYTES and not run.variable_sizes.may_grow(size_bytes):
            del value  # It is computed again, so that those who wait hold nothing.
            with run.tracker.waiting("memory", activity, "other runs have large variables"):
                while not run.variable_sizes.may_grow(size_bytes):
                    await within.sleep(_ROOM_POLL_S)
            with run.variable_sizes.expecting(size_bytes):
                value, size_bytes = scope._conformed(name, await self.evaluate(expression, lookup))
        scope._store(name, value, size_bytes, Provenance(activity, self.inputs_of(expression)))

    def _declaring(self, name: str) -> Variables:
        if name in self.declared:
            return self
        assert self._outer, "checking a document finds unknown variables"
        return self._outer._declaring(name)

    def inputs_of(self, expression: Expression) -> dict[str, Any]:
        """Return the abridged values of the variables that an expression uses."""
        return {name: brief(self.get(name)) for name in expression.names if name in self}

    def reset(self) -> None:
        """Give the variables of this scope their initial values again."""
        for name in self.declared:
            self._tree.drop(ScopeKey.VARIABLE + name)
            self._tree.drop(ScopeKey.WRITTEN_BY + name)

    def initial(self) -> dict[str, Any]:
        """Return the declared value of each visible variable."""
        outer = self._outer.initial() if self._outer else {}
        return outer | {name: declared.value for name, declared in self.declared.items()}

    def written(self) -> dict[str, Any]:
        """Return the visible variables that have been set."""
        outer = self._outer.written() if self._outer else {}
        own = {
            name: self.get(name)
            for name in self.declared
            if ScopeKey.VARIABLE + name in self._tree.values
        }
        return {name: value for name, value in outer.items() if name not in self.declared} | own

    def all(self) -> dict[str, Any]:
        return self.initial() | self.written()

    async def evaluate(self, expression: Expression, lookup: Lookup | None = None) -> Any:
        lookup = lookup or self.get
        try:
            return expression.evaluate(lookup)
        except ResultTooLargeError as error:
            raise failed("rejected", f"cannot compute {expression.text}: {error}") from None
        except NeedsDuckDbError:
            from headrace_engine.workflow.evaluation import evaluate

            names = [
                *expression.named("name"),
                *("$" + name for name in expression.named("variable")),
            ]
            self._run.tracker.busy += 1
            try:
                values = {name: lookup(name) for name in names}
                return await evaluate(self._run.engine, self._run.scope, expression, values)
            finally:
                self._run.tracker.busy -= 1

    async def holds(self, test: Expression, lookup: Lookup | None = None) -> bool:
        """Return whether a test is true. Null counts as false."""
        value = await self.evaluate(test, lookup)
        try:
            return (value if type(value) is bool else conform(value, "boolean")) is True
        except InvalidError:
            raise failed(
                "rejected",
                f"{test.text} is {show(value)}, not true or false",
                "compare it with something",
            ) from None
