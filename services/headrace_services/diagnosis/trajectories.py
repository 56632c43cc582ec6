"""All the trajectories of a description at once, as conditions on the choices that it allows.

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

_Values = list[tuple[Any, int]]
"""What something may be, each with the condition under which it is."""


class Trajectory(NamedTuple):
    actions: dict[str, int]
    """Those that occur, each with the first step at which it does."""
    fluents: set[str]
    """Those that are true in the end."""
    parameters: dict[str, Any]


class _Uncertain(BaseException):
    """An algorithm has asked for a parameter that differs between trajectories."""


class _Parameters(dict[str, Any]):
    def __init__(self, known: Mapping[str, Any], possible: Mapping[str, _Values]) -> None:
        super().__init__(known)
        self._possible = possible

    def __missing__(self, name: str) -> Any:
        if len(values := self._possible.get(name, [(None, TRUE)])) > 1:
            raise _Uncertain(name)
        return values[0][0]

    def get(self, name: str, default: Any = None) -> Any:
        return default if self[name] is None else self[name]


def _fluent(literal: str) -> str:
    return literal.removeprefix("-")


class Trajectories:
    def __init__(
        self, description: Description, steps: int | None = None, limit_s: float = 30.0
    ) -> None:
        """They end when nothing more can occur, or after `steps`: one for each action, if left out.

        This and `best` raise `OutOfTimeError` once `limit_s` has passed.
        """
        self._said, self._circuit, self._deadline = (
            description,
            Circuit(),
            time.monotonic() + limit_s,
        )
        self._fluents = {name: TRUE for name, value in description.default_fluents.items() if value}
        self._parameters = {name: [(v, TRUE)] for name, v in description.default_parameters.items()}
        self._occurrences: dict[str, list[tuple[int, int]]] = defaultdict(list)
        self._laws: dict[str, list[Law]] = defaultdict(list)
        self._followers: dict[str, list[str]] = defaultdict(list)
        self._watchers: dict[str, list[str]] = defaultdict(list)
        self._rank, self._time = self._index(), 0
        self._restless = set(self._laws)
        """The fluents that must be worked out again in the next state, whatever occurs."""
        self._settle({})
        self._candidates = dict.fromkeys(description.conditions)
        while self._time < (steps or len(description.conditions) + 1) and self._step():
            if time.monotonic() > self._deadline:
                raise OutOfTimeError

    def _index(self) -> dict[str, int]:
        for law in self._said.constraints:
            self._laws[_fluent(law.literal)].append(law)
            for literal in law.guard.literals:
                self._followers[_fluent(literal)].append(_fluent(law.literal))
        for action, conditions in self._said.conditions.items():
            for literal in (each for _, guard in conditions for each in guard.literals):
                self._watchers[_fluent(literal)].append(action)
        try:
            order = list(graphlib.TopologicalSorter(self._followers).static_order())
        except graphlib.CycleError as error:
            raise ValueError(
                f"these fluents depend on each other: {', '.join(error.args[1])}"
            ) from None
        return {name: -place for place, name in enumerate(order)}

    def _outcomes(
        self, algorithm: Callable[[Mapping[str, Any]], Any], given: int, **known: Any
    ) -> _Values:
        if given == FALSE:
            return []
        if inspect.iscoroutinefunction(algorithm):
            raise TypeError("an outside algorithm is a plain function, not async")
        try:
            return [(algorithm(_Parameters({"time": self._time} | known, self._parameters)), given)]
        except _Uncertain as asked:
            return [
                outcome
                for value, condition in self._parameters[asked.args[0]]
                for outcome in self._outcomes(
                    algorithm, self._circuit.all(given, condition), **known | {asked.args[0]: value}
                )
            ]

    def _passes(self, check: Check | None, given: int) -> int:
        return (
            self._circuit.any(c for ok, c in self._outcomes(check, given) if ok) if check else given
        )

    def _literals(self, guard: Guard) -> int:
        get = self._fluents.get
        return self._circuit.all(
            *[-get(n[1:], FALSE) if n[0] == "-" else get(n, FALSE) for n in guard.literals]
        )

    def _holds(self, guard: Guard, given: int = TRUE) -> int:
        return self._passes(guard.check, self._circuit.all(given, self._literals(guard)))

    def _step(self) -> bool:
        circuit, occurring = self._circuit, self._occurring()
        for actions, guard in self._said.exclusions:
            present = [occurring[action] for action in actions if action in occurring]
            for clash in itertools.combinations(present, min(len(actions), 2)):
                circuit.forbid(self._holds(guard, circuit.all(*clash)))
        effects = [
            (law, condition)
            for action, occurs in occurring.items()
            for law in self._said.effects.get(action, ())
            if (condition := self._holds(law.guard, occurs)) != FALSE
        ]
        updates = [
            o for law, given in effects if law.update for o in self._outcomes(law.update, given)
        ]
        self._parameters |= {name: [(v, TRUE)] for name, v in self._said.default_parameters.items()}
        for values, condition in updates:
            for name, value in values.items():
                kept = [
                    (v, circuit.all(c, -condition))
                    for v, c in self._parameters.get(name, [(None, TRUE)])
                ]
                self._parameters[name] = [
                    *(pair for pair in kept if pair[1] != FALSE),
                    (value, condition),
                ]
        self._time += 1
        caused: dict[str, list[tuple[Law, int]]] = defaultdict(list)
        for law, condition in effects:
            caused[_fluent(law.literal)].append((law, condition))
        for fluent in self._settle(caused):
            self._candidates |= dict.fromkeys(self._watchers.get(fluent, ()))
        return bool(occurring)

    def _occurring(self) -> dict[str, int]:
        circuit, found, candidates = self._circuit, {}, self._candidates
        self._candidates = {}
        for action in candidates:
            ways: dict[str, list[int]] = {"allow": [], "trigger": [], "inhibit": []}
            for way, guard in self._said.conditions[action]:
                if (given := self._literals(guard)) != FALSE:
                    self._candidates[action] = None
                    ways[way].append(self._passes(guard.check, given))
            if action not in self._candidates:
                continue
            allowed, triggered, inhibited = map(circuit.any, ways.values())
            chosen = circuit.all(allowed, circuit.choice()) if allowed != FALSE else FALSE
            if (occurs := circuit.all(-inhibited, circuit.any([triggered, chosen]))) != FALSE:
                found[action] = occurs
                self._occurrences[action].append((self._time, occurs))
        return found

    def _settle(self, caused: Mapping[str, list[tuple[Law, int]]]) -> list[str]:
        """Work out the next state, and give the fluents that have changed."""
        circuit, defaults, changed = self._circuit, self._said.default_fluents, []
        seen, self._restless = {*caused, *self._restless}, set()
        heapq.heapify(todo := [(self._rank.get(name, 0), name) for name in seen])
        while todo:
            _, name = heapq.heappop(todo)
            reasons = list(caused.get(name, ()))
            for law in self._laws.get(name, ()):
                if (given := self._literals(law.guard)) != FALSE:
                    reasons.append((law, self._passes(law.guard.check, given)))
                    self._restless |= {name} if law.guard.check or law.ensures else set()
            for law, condition in (pair for pair in reasons if pair[0].ensures):
                circuit.forbid(circuit.all(condition, -self._passes(law.ensures, condition)))
            made = circuit.any(c for law, c in reasons if law.literal == name)
            unmade = circuit.any(c for law, c in reasons if law.literal != name)
            circuit.forbid(made if name == INVALID else circuit.all(made, unmade))
            old = self._fluents.get(name, FALSE)
            usual = (FALSE, TRUE)[defaults[name]] if name in defaults else old
            self._fluents[name] = new = circuit.any([made, circuit.all(usual, -unmade)])
            self._restless |= {name} if name in defaults and new != usual else set()
            if new != old:
                changed.append(name)
                for follower in self._followers.get(name, ()):
                    if follower not in seen:
                        seen.add(follower)
                        heapq.heappush(todo, (self._rank[follower], follower))
        return changed

    def best(
        self, costs: Mapping[str, int], minimal: bool = False, fluents: Iterable[str] | None = None
    ) -> Iterator[Trajectory]:
        """One for each set of those actions that can occur: the smallest first, and then the cheapest.

        With `minimal`, none whose set holds an earlier one's. It tells of those `fluents`, or of all.
        """
        weights: dict[int, list[int]] = defaultdict(list)
        for action in (action for action in costs if action in self._occurrences):
            weights[self._circuit.any(c for _, c in self._occurrences[action])].append(
                costs[action]
            )
        told = [
            (name, self._fluents.get(name, FALSE))
            for name in (self._fluents if fluents is None else fluents)
        ]
        for is_true in self._circuit.cheapest(weights, minimal, self._deadline):

            def holds(condition: int) -> bool:
                return condition == TRUE or (condition != FALSE and is_true(condition))  # noqa: B023

            steps = self._occurrences.items()
            yield Trajectory(
                {
                    action: step
                    for action, pairs in steps
                    for step, c in reversed(pairs)
                    if holds(c)
                },
                {name for name, condition in told if holds(condition)},
                {
                    name: v
                    for name, values in self._parameters.items()
                    for v, c in values
                    if holds(c)
                },
            )
