"""Conditions as a logic program for clingo, and its answer sets in order of cost. What is certain never reaches it."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping

import clingo

TRUE, FALSE = 1, -1
"""A condition is an atom's number, or that negated."""


class OutOfTimeError(TimeoutError):
    """The solver's own limit has passed."""


class Circuit:
    def __init__(self) -> None:
        self._parts: dict[int, frozenset[int]] = {}
        self._gates: dict[frozenset[int], int] = {}
        self._choices: list[int] = []
        self._forbidden: list[int] = []

    def _atom(self) -> int:
        return len(self._gates) + len(self._choices) + 2

    def choice(self) -> int:
        self._choices.append(atom := self._atom())
        return atom

    def all(self, *conditions: int) -> int:
        if FALSE in conditions:
            return FALSE
        if len(parts := frozenset(conditions) - {TRUE}) < 2:
            return next(iter(parts), TRUE)
        # Seeing that what has happened cannot happen again is what lets a story end.
        known = parts.union(*(self._parts.get(part, ()) for part in parts))
        if any(-part in known or self._parts.get(-part, {0}) <= known for part in known):
            return FALSE
        if parts not in self._gates:
            self._gates[parts] = atom = self._atom()
            self._parts[atom] = parts
        return self._gates[parts]

    def any(self, conditions: Iterable[int]) -> int:
        return -self.all(*(-condition for condition in conditions))

    def forbid(self, condition: int) -> None:
        if condition != FALSE:
            self._forbidden.append(condition)

    def cheapest(
        self, costs: Mapping[int, list[int]], minimal: bool, deadline: float
    ) -> Iterator[Callable[[int], bool]]:
        """A model for each set of those conditions that can be the true ones: fewest first, and then by cost.

        Each holds only until the next is asked for. Raises `OutOfTimeError`.
        """
        control = clingo.Control(
            ["0", "--opt-mode=optN", "--opt-strategy=usc", "--project", "--warn=none"]
        )
        with control.backend() as backend:
            for _ in range(self._atom() - 1):
                backend.add_atom()
            backend.add_rule([TRUE])
            backend.add_rule(self._choices, choice=True)
            for atom, parts in self._parts.items():
                backend.add_rule([atom], list(parts))
            for condition in self._forbidden:
                backend.add_rule([], [condition])
            atoms = {condition: backend.add_atom() for condition in costs}
            for condition, atom in atoms.items():
                backend.add_rule([atom], [condition])
            backend.add_project([TRUE, *atoms.values()])
            backend.add_minimize(
                1, [(TRUE, 1), *((atoms[c], len(each)) for c, each in costs.items())]
            )
            backend.add_minimize(
                0, [(TRUE, 1), *((atoms[c], sum(each)) for c, each in costs.items())]
            )
        while True:
            seen = []
            with control.solve(yield_=True, async_=True) as handle:
                while True:
                    handle.resume()
                    if not handle.wait(max(deadline - time.monotonic(), 0)):
                        raise OutOfTimeError
                    if (model := handle.model()) is None:
                        break
                    if model.optimality_proven:
                        seen.append([a if model.is_true(a) else -a for a in atoms.values()])
                        yield model.is_true
            if not seen:
                return
            with control.backend() as backend:
                for literals in seen:
                    backend.add_rule(
                        [], [TRUE, *(one for one in literals if one > 0 or not minimal)]
                    )
