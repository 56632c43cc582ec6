"""Ripple-down rules: deciding by them, the cases that they were made for, and those added since.

A rule that an operator has added is kept beside the document's name, and is written into whichever
version of the document a run has. So it outlasts applying the file again.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct

from headrace_dscl import markup
from headrace_dscl.elements.activities import Rule, Rules
from headrace_dscl.elements.handlers import RuleTerm
from headrace_dscl.errors import DocumentError
from headrace_dscl.expressions import Expression
from headrace_dscl.network import Network, digest
from headrace_engine.engine import Engine
from headrace_engine.storage.journal import canonical
from headrace_engine.storage.keys import ServerKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.workflow.handlers import leading_rules
from headrace_engine.workflow.run import Run
from headrace_engine.workflow.variables import Variables

AnyRule = Rule | RuleTerm
_ITEMS_MAX = 1000
"""A longer value is left out of a case."""


class Spot(Struct, frozen=True):
    """A rule, or with no path a whole tree."""

    activity: str
    first: str
    """In a handler: the test of the tree's first rule."""
    path: tuple[str, ...]
    """The tests that lead there."""


class Case(Struct):
    spot: Spot
    values: dict[str, Any]
    run: str
    time: float


class Learned(Struct):
    id: str
    under: Spot
    test: str
    xml: str


async def conclude(
    rules: Sequence[AnyRule], holds: Callable[[Expression], Awaitable[bool]]
) -> list[AnyRule]:
    """The true rules on the way down. The last is the conclusion."""
    for rule in rules:
        if await holds(rule.test):
            return [rule, *await conclude(rule.rules, holds)]
    return []


def tree(network: Network, spot: Spot) -> Sequence[AnyRule] | None:
    step = network.steps.get(spot.activity)
    if not spot.first:
        return step.rules if isinstance(step, Rules) else None
    for part in (inner for handler in getattr(step, "handlers", ()) for inner in handler.walk()):
        for place, term in enumerate(terms := getattr(part, "terms", ())):
            if isinstance(term, RuleTerm) and term.test.text == spot.first:
                return leading_rules(terms[place:])
    return None


def grafted(network: Network, rule: Learned) -> bytes | None:
    """The document with the rule, unless it has that already or has no place for it."""
    if (rules := tree(network, rule.under)) is None:
        return None
    parent: Any = network.steps[rule.under.activity]
    for test in rule.under.path:
        if not (parent := next((one for one in rules if one.test.text == test), None)):
            return None
        rules = parent.rules
    if any(one.test.text == rule.test for one in rules):
        return None
    xml = rule.xml.encode()
    at, edit = (rules[-1], markup.Edit(beside=xml)) if rules else (parent, markup.Edit(inside=xml))
    return markup.edited(network.source, {at.order: edit})


class Rulebook:
    def __init__(self, engine: Engine, tree: StateTree) -> None:
        self._engine, self._tree = engine, tree
        self._amended: WeakKeyDictionary[Network, Network | None] = WeakKeyDictionary()

    async def decide(
        self,
        activity: str,
        first: str,
        rules: Sequence[AnyRule],
        run: Run,
        variables: Variables,
        known: Mapping[str, Any] | None = None,
    ) -> AnyRule | None:
        """The case is kept with the run. The first that a rule decides is its cornerstone."""
        given = dict(known or {})

        def lookup(name: str) -> Any:
            return given[name] if name in given else variables.get(name)

        path = await conclude(rules, lambda test: variables.holds(test, lookup))
        values = {
            name: value
            for name, value in (variables.all() | given).items()
            if not (isinstance(value, str | list | dict) and len(value) > _ITEMS_MAX)
        }
        spot = Spot(activity, first, tuple(rule.test.text for rule in path))
        case = Case(spot, values, run.id, run.engine.now())
        run.tree.child(ServerKey.RULE_CASES).set(_key(Spot(activity, first, ())), case)
        if path and not self.cornerstone(run.network.family, spot):
            self.keep(run.network.family, case)
        return path[-1] if path else None

    @staticmethod
    def cases(run: Run) -> list[Case]:
        """The last of each tree, newest first."""
        return sorted(_all(run.tree.child(ServerKey.RULE_CASES)), key=lambda case: -case.time)

    def cornerstone(self, document: str, spot: Spot) -> Case | None:
        return self._tree.child(document).child(ServerKey.RULE_CASES).get(_key(spot), Case)

    def cornerstones(self, document: str) -> list[Case]:
        return _all(self._tree.child(document).child(ServerKey.RULE_CASES))

    def keep(self, document: str, case: Case) -> None:
        self._tree.child(document).child(ServerKey.RULE_CASES).set(_key(case.spot), case)

    def drop(self, document: str, spot: Spot) -> None:
        self._tree.child(document).child(ServerKey.RULE_CASES).drop(_key(spot))

    def learned(self, document: str) -> list[Learned]:
        tree = self._tree.children.get(document)
        return (tree and tree.get(ServerKey.LEARNED_RULES, list[Learned])) or []

    def teach(self, document: str, rules: list[Learned]) -> None:
        self._tree.child(document).set(ServerKey.LEARNED_RULES, rules)
        self._amended.clear()

    def amended(self, network: Network) -> Network:
        """With the rules that have been added. It is the same one if it lacks none that fits."""
        if not (learned := self.learned(network.family)):
            return network
        if network not in self._amended:
            whole = self._engine.compile(network.source, network.family)
            for rule in learned:
                with suppress(DocumentError):  # The document has lost something that it names.
                    if source := grafted(whole, rule):
                        whole = self._engine.compile(source, network.family)
            found = whole.rooted(network.workflow) if network.workflow else whole
            self._amended[network] = None if found.digest == network.digest else found
        return self._amended[network] or network


def _key(spot: Spot) -> str:
    return digest(canonical(spot))


def _all(tree: StateTree) -> list[Case]:
    return [case for key in list(tree.values) if (case := tree.get(key, Case))]
