"""Ripple-down rules: deciding by them, their cornerstone cases, and rules that operators add.

Rules form a tree, in a `<rules>` activity or in a handler. The first true rule at each level is
followed into its own rules, which are its exceptions, and the deepest true rule is the conclusion.
The first case that a rule decides is kept as its cornerstone, against which later rules are
checked.

A rule that an operator has added is stored under the document's name, and is written into whichever
version of the document a run has. So it survives applying the file again.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct, field

from headrace_dscl import markup
from headrace_dscl.elements.activities import Rule, Rules
from headrace_dscl.elements.handlers import Handler, Repeat, RuleTerm, Terms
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
"""A text, list or object with more items than this is left out of a case."""


class RuleAddress(Struct, frozen=True):
    """The address of a rule in a document, or with an empty path that of a whole tree of rules."""

    activity: str
    first: str
    """In a handler, the test of the tree's first rule, which tells its trees apart. Else empty."""
    path: tuple[str, ...]
    """The tests of the rules from the top of the tree down to this rule."""


class Case(Struct):
    """The variables for which a tree of rules was asked, and the rule that it concluded with."""

    address: RuleAddress = field(name="spot")
    values: dict[str, Any]
    run: str
    time: float


class LearnedRule(Struct):
    """A rule that an operator has added to a document, below the rule or tree `under`."""

    id: str
    under: RuleAddress
    test: str
    xml: str


async def conclude(
    rules: Sequence[AnyRule], holds: Callable[[Expression], Awaitable[bool]]
) -> list[AnyRule]:
    """Return the true rules from the top of a tree down. The last is the conclusion."""
    for rule in rules:
        if await holds(rule.test):
            return [rule, *await conclude(rule.rules, holds)]
    return []


def rules_at(network: Network, address: RuleAddress) -> Sequence[AnyRule] | None:
    """Return the top-level rules of the tree at this address, or None if the document has none."""
    step = network.steps.get(address.activity)
    if not address.first:
        return step.rules if isinstance(step, Rules) else None
    if step is None:
        return None
    for part in (inner for handler in step.handlers for inner in handler.walk()):
        if not isinstance(part, Handler | Terms | Repeat | RuleTerm):
            continue
        for index, term in enumerate(part.terms):
            if isinstance(term, RuleTerm) and term.test.text == address.first:
                return leading_rules(part.terms[index:])
    return None


def source_with_rule(network: Network, rule: LearnedRule) -> bytes | None:
    """Return the document's source with a rule added, or None if it has that or its parent is gone."""
    rules = rules_at(network, rule.under)
    if rules is None:
        return None
    parent: Any = network.steps[rule.under.activity]
    for test in rule.under.path:
        parent = next((one for one in rules if one.test.text == test), None)
        if parent is None:
            return None
        rules = parent.rules
    if any(one.test.text == rule.test for one in rules):
        return None
    xml = rule.xml.encode()
    if rules:
        return markup.edited(network.source, {rules[-1].order: markup.Edit(beside=xml)})
    return markup.edited(network.source, {parent.order: markup.Edit(inside=xml)})


class Rulebook:
    """Decides by rules, and stores each document's cornerstone cases and learned rules."""

    def __init__(self, engine: Engine, state: StateTree) -> None:
        self._engine = engine
        self._state = state
        self._amended: WeakKeyDictionary[Network, Network | None] = WeakKeyDictionary()
        """The results of `amended`, with None for a document that needs no change."""

    async def decide(
        self,
        activity: str,
        first: str,
        rules: Sequence[AnyRule],
        run: Run,
        variables: Variables,
        known: Mapping[str, Any] | None = None,
    ) -> AnyRule | None:
        """Return the rule that covers the present variables, or None, and store the case with the run.

        `first` is as in `RuleAddress`. `known` holds further names for the tests, such as `$error`.
        """
        given = dict(known or {})

        def lookup(name: str) -> Any:
            return given[name] if name in given else variables.get(name)

        path = await conclude(rules, lambda test: variables.holds(test, lookup))
        values = {
            name: value
            for name, value in (variables.all() | given).items()
            if not (isinstance(value, str | list | dict) and len(value) > _ITEMS_MAX)
        }
        address = RuleAddress(activity, first, tuple(rule.test.text for rule in path))
        case = Case(address, values, run.id, run.engine.now())
        run.tree.child(ServerKey.RULE_CASES).set(_key(RuleAddress(activity, first, ())), case)
        if path and not self.cornerstone(run.network.document_name, address):
            self.keep(run.network.document_name, case)
        return path[-1] if path else None

    @staticmethod
    def cases(run: Run) -> list[Case]:
        """Return a run's latest case of each tree, newest first."""
        return sorted(_cases_in(run.tree.child(ServerKey.RULE_CASES)), key=lambda case: -case.time)

    def cornerstone(self, document: str, address: RuleAddress) -> Case | None:
        return self._state.child(document).child(ServerKey.RULE_CASES).get(_key(address), Case)

    def cornerstones(self, document: str) -> list[Case]:
        return _cases_in(self._state.child(document).child(ServerKey.RULE_CASES))

    def keep(self, document: str, case: Case) -> None:
        """Make a case the cornerstone of its rule."""
        self._state.child(document).child(ServerKey.RULE_CASES).set(_key(case.address), case)

    def drop(self, document: str, address: RuleAddress) -> None:
        """Delete a rule's cornerstone."""
        self._state.child(document).child(ServerKey.RULE_CASES).drop(_key(address))

    def learned(self, document: str) -> list[LearnedRule]:
        branch = self._state.children.get(document)
        return (branch and branch.get(ServerKey.LEARNED_RULES, list[LearnedRule])) or []

    def set_learned(self, document: str, rules: list[LearnedRule]) -> None:
        """Replace a document's learned rules."""
        self._state.child(document).set(ServerKey.LEARNED_RULES, rules)
        self._amended.clear()

    def amended(self, network: Network) -> Network:
        """Return the document with its learned rules, or the same object if none is to be added."""
        if not (learned := self.learned(network.document_name)):
            return network
        if network not in self._amended:
            whole = self._engine.compile(network.source, network.document_name)
            for rule in learned:
                with suppress(
                    DocumentError
                ):  # The document has lost something that the rule names.
                    if source := source_with_rule(whole, rule):
                        whole = self._engine.compile(source, network.document_name)
            found = whole.rooted(network.workflow) if network.workflow else whole
            self._amended[network] = None if found.digest == network.digest else found
        return self._amended[network] or network


def _key(address: RuleAddress) -> str:
    return digest(canonical(address))


def _cases_in(branch: StateTree) -> list[Case]:
    return [case for key in list(branch.values) if (case := branch.get(key, Case))]
