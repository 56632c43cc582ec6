"""Unrolls a description into one circuit that stands for all its trajectories.

This is symbolic execution, as in bounded model checking. Each time that an action is allowed, the
circuit gets a free choice. A fluent's value is then not true or false, but a condition on the choices
so far. A parameter's value is a list of alternatives, each with its condition. An outside algorithm
that reads a parameter with several alternatives is called once for each. When no action can occur
any more, `best` has the solver make the choices.

Each step touches only what may have changed, so a deep graph costs no more than a wide one.
"""

import graphlib
import heapq
import inspect
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from headrace_services.diagnosis.ale import INVALID, Check, Description, Guard, Law
from headrace_services.diagnosis.circuit import FALSE, TRUE, Circuit, OutOfTimeError

_Alternatives = list[tuple[Any, int]]
"""The values that something may have, each with the condition under which it has that value."""
_UNSET: _Alternatives = [(None, TRUE)]
_Applied = tuple[Law, int]
"""A law, and the condition under which it applies."""


class Trajectory(NamedTuple):
    """One way in which the described system may have run."""

    actions: dict[str, int]
    """The actions that occur, each with the first step at which it does."""
    fluents: set[str]
    """The fluents that are true in the last state."""
    parameters: dict[str, Any]
    """The parameters' values in the last state."""


class _Uncertain(BaseException):
    """An algorithm has read a parameter that differs between trajectories.

    This is no `Exception`, so that the algorithm's own `except` does not catch it.
    """


class _Parameters(dict[str, Any]):
    """What an outside algorithm is given. It raises `_Uncertain` unless a value is certain or fixed."""

    def __init__(self, fixed: Mapping[str, Any], possible: Mapping[str, _Alternatives]) -> None:
        super().__init__(fixed)
        self._possible = possible

    def __missing__(self, name: str) -> Any:
        alternatives = self._possible.get(name, _UNSET)
        if len(alternatives) > 1:
            raise _Uncertain(name)
        value, _ = alternatives[0]
        return value

    def get(self, name: str, default: Any = None) -> Any:
        return default if self[name] is None else self[name]


def _fluent(literal: str) -> str:
    return literal.removeprefix("-")


class Trajectories:
    """All the trajectories of a description.

    They end when no more actions can occur, or after `steps`, which by default is one more than
    the number of actions. The constructor and `best` raise `OutOfTimeError` after `limit_s`.
    """

    def __init__(
        self, description: Description, steps: int | None = None, limit_s: float = 30.0
    ) -> None:
        self._description = description
        self._circuit = Circuit()
        self._deadline = time.monotonic() + limit_s

        self._constraints: dict[str, list[Law]] = defaultdict(list)
        """For each fluent: the state constraints that make it true or false."""
        self._dependent_fluents: dict[str, list[str]] = defaultdict(list)
        """For each fluent: the fluents whose state constraints read it."""
        self._dependent_actions: dict[str, list[str]] = defaultdict(list)
        """For each fluent: the actions whose conditions read it."""
        self._build_indexes()
        self._rank = self._rank_fluents()

        self._time = 0
        self._fluents = {name: TRUE for name, value in description.default_fluents.items() if value}
        """For each fluent: the condition under which it is true in the present state."""
        self._parameters: dict[str, _Alternatives] = {}
        self._reset_default_parameters()
        self._occurrences: dict[str, list[tuple[int, int]]] = defaultdict(list)
        """For each action: the steps at which it may occur, each with the condition for that."""
        self._dirty = set(self._constraints)
        """The fluents that must be worked out again in the next state, whatever occurs."""
        self._candidates = dict.fromkeys(description.conditions)
        """The actions that may be able to occur at the next step, as an ordered set."""

        self._update_fluents({})
        steps = steps or len(description.conditions) + 1
        while self._time < steps and self._step():
            if time.monotonic() > self._deadline:
                raise OutOfTimeError

    def _build_indexes(self) -> None:
        for law in self._description.constraints:
            self._constraints[_fluent(law.literal)].append(law)
            for literal in law.guard.literals:
                self._dependent_fluents[_fluent(literal)].append(_fluent(law.literal))
        for action, conditions in self._description.conditions.items():
            for _, guard in conditions:
                for literal in guard.literals:
                    self._dependent_actions[_fluent(literal)].append(action)

    def _rank_fluents(self) -> dict[str, int]:
        """Number the fluents so that each comes after those that its state constraints read."""
        try:
            dependents_first = list(
                graphlib.TopologicalSorter(self._dependent_fluents).static_order()
            )
        except graphlib.CycleError as error:
            cycle = ", ".join(error.args[1])
            raise ValueError(f"these fluents depend on each other: {cycle}") from None
        return {name: -index for index, name in enumerate(dependents_first)}

    def _reset_default_parameters(self) -> None:
        for name, value in self._description.default_parameters.items():
            self._parameters[name] = [(value, TRUE)]

    def _call(
        self, algorithm: Callable[[Mapping[str, Any]], Any], given: int, fixed: dict[str, Any]
    ) -> _Alternatives:
        """Return what an algorithm may return under a condition, with some parameters fixed.

        If it reads an uncertain parameter, it is called again with each of that one's values fixed.
        """
        if given == FALSE:
            return []
        if inspect.iscoroutinefunction(algorithm):
            raise TypeError("an outside algorithm is a plain function, not async")
        try:
            return [(algorithm(_Parameters({"time": self._time} | fixed, self._parameters)), given)]
        except _Uncertain as uncertain:
            (name,) = uncertain.args
        results = []
        for value, condition in self._parameters[name]:
            both = self._circuit.all(given, condition)
            results += self._call(algorithm, both, fixed | {name: value})
        return results

    def _passes(self, check: Check | None, given: int) -> int:
        """Return the condition under which `given` holds and the check passes."""
        if not check:
            return given
        results = self._call(check, given, {})
        return self._circuit.any(condition for passes, condition in results if passes)

    def _literals_hold(self, guard: Guard) -> int:
        """Return the condition under which a guard's literals hold in the present state."""
        conditions = []
        for literal in guard.literals:
            if literal.startswith("-"):
                conditions.append(-self._fluents.get(literal[1:], FALSE))
            else:
                conditions.append(self._fluents.get(literal, FALSE))
        return self._circuit.all(*conditions)

    def _holds(self, guard: Guard, given: int) -> int:
        """Return the condition under which `given` and the whole guard hold."""
        return self._passes(guard.check, self._circuit.all(given, self._literals_hold(guard)))

    def _step(self) -> bool:
        """Advance to the next state, and return whether any action could occur."""
        occurring = self._choose_actions()
        for actions, guard in self._description.exclusions:
            present = [occurring[action] for action in actions if action in occurring]
            for clash in itertools.combinations(present, min(len(actions), 2)):
                self._circuit.forbid(self._holds(guard, self._circuit.all(*clash)))

        effects = []
        for action, occurs in occurring.items():
            for law in self._description.effects.get(action, ()):
                condition = self._holds(law.guard, occurs)
                if condition != FALSE:
                    effects.append((law, condition))
        self._update_parameters(effects)
        self._time += 1

        effects_by_fluent: dict[str, list[_Applied]] = defaultdict(list)
        for law, condition in effects:
            effects_by_fluent[_fluent(law.literal)].append((law, condition))
        for fluent in self._update_fluents(effects_by_fluent):
            self._candidates |= dict.fromkeys(self._dependent_actions.get(fluent, ()))
        return bool(occurring)

    def _choose_actions(self) -> dict[str, int]:
        """Return the actions that may occur at this step, each with the condition under which it does."""
        circuit = self._circuit
        candidates = self._candidates
        self._candidates = {}
        occurring = {}
        for action in candidates:
            conditions: dict[str, list[int]] = {"allow": [], "trigger": [], "inhibit": []}
            for statement, guard in self._description.conditions[action]:
                given = self._literals_hold(guard)
                if given != FALSE:
                    self._candidates[action] = None
                    conditions[statement].append(self._passes(guard.check, given))
            if action not in self._candidates:
                continue  # It cannot occur until a fluent that it reads has changed.
            allowed, triggered, inhibited = map(circuit.any, conditions.values())
            chosen = FALSE if allowed == FALSE else circuit.all(allowed, circuit.choice())
            occurs = circuit.all(-inhibited, circuit.any([triggered, chosen]))
            if occurs != FALSE:
                occurring[action] = occurs
                self._occurrences[action].append((self._time, occurs))
        return occurring

    def _update_parameters(self, effects: list[_Applied]) -> None:
        """Apply the effects' updates, all of which see the parameters as they were before."""
        updates = []
        for law, condition in effects:
            if law.update:
                updates += self._call(law.update, condition, {})
        self._reset_default_parameters()
        for values, condition in updates:
            for name, value in values.items():
                alternatives = []
                for old_value, old_condition in self._parameters.get(name, _UNSET):
                    is_kept = self._circuit.all(old_condition, -condition)
                    if is_kept != FALSE:
                        alternatives.append((old_value, is_kept))
                self._parameters[name] = [*alternatives, (value, condition)]

    def _update_fluents(self, effects: Mapping[str, list[_Applied]]) -> list[str]:
        """Work out the fluents of the new state, in order of rank. Return those that have changed."""
        queued = {*effects, *self._dirty}
        self._dirty = set()
        queue = [(self._rank.get(name, 0), name) for name in queued]
        heapq.heapify(queue)
        changed = []
        while queue:
            _, name = heapq.heappop(queue)
            old = self._fluents.get(name, FALSE)
            self._fluents[name] = self._next_value(name, effects.get(name, ()))
            if self._fluents[name] == old:
                continue
            changed.append(name)
            for dependent in self._dependent_fluents.get(name, ()):
                if dependent not in queued:
                    queued.add(dependent)
                    heapq.heappush(queue, (self._rank[dependent], dependent))
        return changed

    def _next_value(self, name: str, effects: Iterable[_Applied]) -> int:
        """Return the condition under which a fluent is true in the new state.

        This also rules out the trajectories in which the fluent's laws contradict each other.
        """
        circuit = self._circuit
        applied = list(effects)
        for law in self._constraints.get(name, ()):
            given = self._literals_hold(law.guard)
            if given == FALSE:
                continue
            applied.append((law, self._passes(law.guard.check, given)))
            if law.guard.check or law.ensures:  # These may read parameters, or the time.
                self._dirty.add(name)
        for law, condition in applied:
            if law.ensures:
                circuit.forbid(circuit.all(condition, -self._passes(law.ensures, condition)))

        made_true = circuit.any(condition for law, condition in applied if law.literal == name)
        made_false = circuit.any(condition for law, condition in applied if law.literal != name)
        circuit.forbid(made_true if name == INVALID else circuit.all(made_true, made_false))
        defaults = self._description.default_fluents
        otherwise = self._fluents.get(name, FALSE)
        if name in defaults:
            otherwise = TRUE if defaults[name] else FALSE
        value = circuit.any([made_true, circuit.all(otherwise, -made_false)])
        if name in defaults and value != otherwise:  # It may fall back at the next step.
            self._dirty.add(name)
        return value

    def best(
        self, costs: Mapping[str, int], minimal: bool = False, fluents: Iterable[str] | None = None
    ) -> Iterator[Trajectory]:
        """Yield a trajectory for each set of the actions in `costs` that can occur.

        The smallest sets come first, and among those the cheapest. With `minimal`, no set contains an
        earlier one. If `fluents` is given, a trajectory reports only on those.
        """
        costs_by_condition: dict[int, list[int]] = defaultdict(list)
        for action, cost in costs.items():
            if action in self._occurrences:
                ever = self._circuit.any(condition for _, condition in self._occurrences[action])
                costs_by_condition[ever].append(cost)
        reported = list(self._fluents if fluents is None else fluents)
        for is_true in self._circuit.cheapest(costs_by_condition, minimal, self._deadline):
            yield self._read_solution(is_true, reported)

    def _read_solution(self, is_true: Callable[[int], bool], fluents: list[str]) -> Trajectory:
        def holds(condition: int) -> bool:
            return condition == TRUE or (condition != FALSE and is_true(condition))

        actions = {}
        for action, occurrences in self._occurrences.items():
            for step, condition in occurrences:
                if holds(condition):
                    actions[action] = step
                    break
        parameters = {
            name: value
            for name, alternatives in self._parameters.items()
            for value, condition in alternatives
            if holds(condition)
        }
        true_fluents = {name for name in fluents if holds(self._fluents.get(name, FALSE))}
        return Trajectory(actions, true_fluents, parameters)
