"""Hybrid ALE, the action language of Bomanson and Brik: its eight kinds of statement.

A literal is a fluent's name, or that after a minus. An outside algorithm is a function of the parameters.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

INVALID = "FALSE"
"""The fluent that no trajectory may make true."""
Check = Callable[[Mapping[str, Any]], object]
"""A domain algorithm. It is given the parameters, with `time`, and must depend on nothing that changes.
It may be asked about a state that no trajectory reaches."""
Update = Callable[[Mapping[str, Any]], Mapping[str, Any]]
"""An action algorithm. It gives the parameters that it sets."""


def literals(given: Iterable[str]) -> tuple[str, ...]:
    """One by itself is not a list of its letters."""
    return (given,) if isinstance(given, str) else tuple(given)


class Guard(NamedTuple):
    literals: tuple[str, ...]
    check: Check | None


class Law(NamedTuple):
    literal: str
    guard: Guard
    ensures: Check | None
    update: Update | None = None


class Description:
    """Fluents and parameters keep their values unless they have a default. Fluents begin false."""

    def __init__(self) -> None:
        self.default_fluents: dict[str, bool] = {}
        self.default_parameters: dict[str, Any] = {}
        self.effects: dict[str, list[Law]] = defaultdict(list)
        self.constraints: list[Law] = []
        self.exclusions: list[tuple[tuple[str, ...], Guard]] = []
        self.conditions: dict[str, list[tuple[str, Guard]]] = defaultdict(list)

    def default_fluent(self, literal: str) -> None:
        """It holds in each state in which nothing says otherwise."""
        self.default_fluents[literal.removeprefix("-")] = not literal.startswith("-")

    def default_parameter(self, name: str, value: Any) -> None:
        self.default_parameters[name] = value

    def causes(
        self,
        action: str,
        literal: str,
        when: Iterable[str] = (),
        check: Check | None = None,
        *,
        update: Update | None = None,
        ensures: Check | None = None,
    ) -> None:
        self.effects[action].append(Law(literal, Guard(literals(when), check), ensures, update))

    def holds(
        self,
        literal: str,
        when: Iterable[str] = (),
        check: Check | None = None,
        *,
        ensures: Check | None = None,
    ) -> None:
        """A state constraint. No fluent may depend on itself by these."""
        self.constraints.append(Law(literal, Guard(literals(when), check), ensures))

    def impossible(
        self, actions: Iterable[str], when: Iterable[str] = (), check: Check | None = None
    ) -> None:
        """No two of them occur at once. Of one alone: it does not occur."""
        self.exclusions.append((tuple(actions), Guard(literals(when), check)))

    def allow(self, action: str, when: Iterable[str] = (), check: Check | None = None) -> None:
        self.conditions[action].append(("allow", Guard(literals(when), check)))

    def trigger(self, action: str, when: Iterable[str] = (), check: Check | None = None) -> None:
        self.conditions[action].append(("trigger", Guard(literals(when), check)))

    def inhibit(self, action: str, when: Iterable[str] = (), check: Check | None = None) -> None:
        self.conditions[action].append(("inhibit", Guard(literals(when), check)))
