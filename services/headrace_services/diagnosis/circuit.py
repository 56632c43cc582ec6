"""A Boolean circuit over free choices, and a search for its cheapest solutions with clingo.

A *condition* is an integer: the number of an atom, or its negative for the atom's negation, as in
DIMACS. An atom is the constant `TRUE`, a free choice, or an AND gate. Constants are folded and equal
gates are shared while the circuit is built, so what is certain never reaches the solver.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping

import clingo

TRUE = 1
FALSE = -TRUE


class OutOfTimeError(TimeoutError):
    """The time limit of a diagnosis has passed."""


class Circuit:
    """Builds conditions out of others, and finds the choices that satisfy the constraints."""

    def __init__(self) -> None:
        self._inputs: dict[int, frozenset[int]] = {}
        """The inputs of each gate, by its atom."""
        self._gates: dict[frozenset[int], int] = {}
        """The atom of each gate, by its inputs."""
        self._choices: list[int] = []
        self._forbidden: list[int] = []

    def _next_atom(self) -> int:
        return TRUE + len(self._gates) + len(self._choices) + 1

    def choice(self) -> int:
        """Return a new condition that the solver may make true or false."""
        atom = self._next_atom()
        self._choices.append(atom)
        return atom

    def all(self, *conditions: int) -> int:
        """Return the conjunction of these conditions."""
        if FALSE in conditions:
            return FALSE
        inputs = frozenset(conditions) - {TRUE}
        if len(inputs) < 2:
            return next(iter(inputs), TRUE)
        if self._is_contradiction(inputs):
            return FALSE
        if inputs not in self._gates:
            atom = self._next_atom()
            self._gates[inputs] = atom
            self._inputs[atom] = inputs
        return self._gates[inputs]

    def _is_contradiction(self, conditions: frozenset[int]) -> bool:
        """Return whether the conditions plainly exclude each other, looking one gate deep.

        This is what shows that an action cannot occur again, and so lets a trajectory end.
        """
        implied = conditions.union(*(self._inputs.get(each, ()) for each in conditions))
        for condition in implied:
            opposite = -condition
            if opposite in implied:
                return True
            if opposite in self._inputs and self._inputs[opposite] <= implied:
                return True
        return False

    def any(self, conditions: Iterable[int]) -> int:
        """Return the disjunction of these conditions."""
        return -self.all(*(-condition for condition in conditions))

    def forbid(self, condition: int) -> None:
        """Rule out every solution in which a condition is true."""
        if condition != FALSE:
            self._forbidden.append(condition)

    def cheapest(
        self, costs: Mapping[int, list[int]], minimal: bool, deadline: float
    ) -> Iterator[Callable[[int], bool]]:
        """Yield a solution for each subset of the conditions in `costs` that can be the true ones.

        Solutions come in order of how many costs they incur, and then of their sum. With `minimal`,
        no superset of an earlier subset comes. A solution is a function that says whether a condition
        is true, and is valid only until the next is asked for. Raises `OutOfTimeError`.
        """
        control = clingo.Control(
            ["0", "--opt-mode=optN", "--opt-strategy=usc", "--project", "--warn=none"]
        )
        with control.backend() as backend:
            self._add_rules(backend)
            atoms = _add_objective(backend, costs)
        # Each round yields all optimal solutions, and then rules them out to get the next best.
        while True:
            subsets = []
            with control.solve(yield_=True, async_=True) as handle:
                while (model := _next_model(handle, deadline)) is not None:
                    if model.optimality_proven:
                        subsets.append([atom if model.is_true(atom) else -atom for atom in atoms])
                        yield model.is_true
            if not subsets:
                return
            with control.backend() as backend:
                for literals in subsets:
                    ruled_out = [literal for literal in literals if literal > 0 or not minimal]
                    backend.add_rule([], [TRUE, *ruled_out])

    def _add_rules(self, backend: clingo.Backend) -> None:
        """Write the circuit as a logic program whose atoms have the same numbers."""
        for _ in range(self._next_atom() - 1):
            backend.add_atom()
        backend.add_rule([TRUE])
        backend.add_rule(self._choices, choice=True)
        for atom, inputs in self._inputs.items():
            backend.add_rule([atom], list(inputs))
        for condition in self._forbidden:
            backend.add_rule([], [condition])


def _add_objective(backend: clingo.Backend, costs: Mapping[int, list[int]]) -> list[int]:
    """Minimise the number of costs and then their sum. Return a new atom for each condition."""
    atoms = []
    # `TRUE` is in each list, so that none is empty.
    counts = [(TRUE, 1)]
    sums = [(TRUE, 1)]
    for condition, its_costs in costs.items():
        atom = backend.add_atom()
        backend.add_rule([atom], [condition])
        atoms.append(atom)
        counts.append((atom, len(its_costs)))
        sums.append((atom, sum(its_costs)))
    backend.add_project([TRUE, *atoms])
    backend.add_minimize(1, counts)
    backend.add_minimize(0, sums)
    return atoms


def _next_model(handle: clingo.SolveHandle, deadline: float) -> clingo.Model | None:
    handle.resume()
    if not handle.wait(max(deadline - time.monotonic(), 0)):
        raise OutOfTimeError
    return handle.model()
