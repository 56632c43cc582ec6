"""Hybrid ALE, the action language of Bomanson and Brik, as a Python API.

A description says how a system changes in discrete steps. A state consists of *fluents*, which are
true or false, and *parameters*, which may have any value. A *literal* is a fluent's name, which says
that it is true, or that name after a minus sign. At each step some *actions* occur, and their
effects make the next state. A *trajectory* is one possible sequence of states and actions.

The language is hybrid in that a statement may call an outside algorithm, which here is a Python
function of the parameters. `Description` has a method for each of the eight kinds of statement, and
only records them. `trajectories.py` gives them their meaning.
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
    """Return literals as a tuple. A single string is one literal, not a list of letters."""
    return (given,) if isinstance(given, str) else tuple(given)


class Guard(NamedTuple):
    """The condition of a statement: all these literals hold, and the check, if any, passes."""

    literals: tuple[str, ...]
    check: Check | None


class Law(NamedTuple):
    """An action's effect, or a state constraint: the literal is made true if the guard holds."""

    literal: str
    guard: Guard
    ensures: Check | None
    """A check that the resulting state must pass, or else the trajectory is ruled out."""
    update: Update | None = None


class Description:
    """A set of statements about a system.

    Fluents and parameters keep their values from step to step, unless they have a default. A fluent
    with no default begins false.
    """

    def __init__(self) -> None:
        self.default_fluents: dict[str, bool] = {}
        self.default_parameters: dict[str, Any] = {}
        self.effects: dict[str, list[Law]] = defaultdict(list)
        self.constraints: list[Law] = []
        self.exclusions: list[tuple[tuple[str, ...], Guard]] = []
        self.conditions: dict[str, list[tuple[str, Guard]]] = defaultdict(list)

    def default_fluent(self, literal: str) -> None:
        """Make a literal hold in each state in which nothing says otherwise."""
        self.default_fluents[literal.removeprefix("-")] = not literal.startswith("-")

    def default_parameter(self, name: str, value: Any) -> None:
        """Give a parameter this value in each state in which no update sets it."""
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
        """Say that an action makes a literal true in the next state, if `when` and `check` hold."""
        self.effects[action].append(Law(literal, Guard(literals(when), check), ensures, update))

    def holds(
        self,
        literal: str,
        when: Iterable[str] = (),
        check: Check | None = None,
        *,
        ensures: Check | None = None,
    ) -> None:
        """Add a state constraint: the literal is true in each state where `when` and `check` hold.

        No fluent may depend on itself through state constraints.
        """
        self.constraints.append(Law(literal, Guard(literals(when), check), ensures))

    def impossible(
        self, actions: Iterable[str], when: Iterable[str] = (), check: Check | None = None
    ) -> None:
        """Forbid any two of these actions to occur at once, or a single action to occur at all."""
        self.exclusions.append((tuple(actions), Guard(literals(when), check)))

    def allow(self, action: str, when: Iterable[str] = (), check: Check | None = None) -> None:
        """Say that an action may occur, or not, when the condition holds."""
        self.conditions[action].append(("allow", Guard(literals(when), check)))

    def trigger(self, action: str, when: Iterable[str] = (), check: Check | None = None) -> None:
        """Say that an action does occur when the condition holds, unless it is inhibited."""
        self.conditions[action].append(("trigger", Guard(literals(when), check)))

    def inhibit(self, action: str, when: Iterable[str] = (), check: Check | None = None) -> None:
        """Say that an action does not occur when the condition holds."""
        self.conditions[action].append(("inhibit", Guard(literals(when), check)))
