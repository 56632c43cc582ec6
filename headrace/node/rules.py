"""Showing an operator the case that a run has put to its ripple-down rules, and adding a rule.

A new rule goes under the rule that now decides the case. It is accepted only if it changes the
conclusion for this case, and for none of the cornerstones, which are the cases that earlier rules
were made for. So a new rule cannot break an old decision. The case then becomes the cornerstone of
the new rule. `headrace_engine.workflow.rulebook` stores the rules and decides by them.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from headrace.language import VOCABULARY
from headrace.node.errors import RequestError
from headrace.node.node import Node
from headrace.schemas.rules import AddedRule, Difference, RuleCase
from headrace_broker.faults import FailedError
from headrace_dscl import markup
from headrace_dscl.elements.activities import Activity
from headrace_dscl.expressions import Expression
from headrace_dscl.network import Network
from headrace_dscl.values import format_time, show
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.storage import RunFilter
from headrace_engine.workflow.lifecycle import ConflictError, State
from headrace_engine.workflow.rulebook import (
    Case,
    LearnedRule,
    RuleAddress,
    Rulebook,
    conclude,
    rules_at,
    source_with_rule,
)
from headrace_engine.workflow.run import Run


class NewRule(Struct, forbid_unknown_fields=True):
    """A rule to add: its condition, and what to do when the condition holds."""

    test: str
    then: Annotated[str, Meta(description="Activities, or in a handler terms, as XML.")]


async def describe(node: Node, name: str, activity: str | None) -> RuleCase:
    """Return a run's case, and how it differs from the cornerstone of the nearest rule."""
    async with node.runs.hold(name) as run:
        rulebook = node.runs.repository.rulebook
        document = run.network.document_name
        network = rulebook.amended(run.network)
        case = await _find_case(run, network, activity)
        # If no rule covers the case, the nearest rule is the last one that was tried.
        rules = rules_at(network, case.address) or ()
        nearest = case.address.path or tuple(rule.test.text for rule in rules[-1:])
        cornerstone = rulebook.cornerstone(document, replace(case.address, path=nearest))
        described: RuleCase = {
            "run": run.id,
            "activity": case.address.activity,
            "time": format_time(case.time),
            "case": case.values,
            "conclusion": list(case.address.path),
            "compared_with": list(nearest),
            "cornerstone": None,
            "differences": [],
            "added": [
                {"id": rule.id, "activity": rule.under.activity, "xml": rule.xml}
                for rule in rulebook.learned(document)
            ],
        }
        if cornerstone:
            described["cornerstone"] = {"run": cornerstone.run, "case": cornerstone.values}
            described["differences"] = _differences(case, cornerstone)
        return described


def _differences(case: Case, cornerstone: Case) -> list[Difference]:
    return [
        {"name": name, "case": case.values.get(name), "cornerstone": cornerstone.values.get(name)}
        for name in cornerstone.values | case.values
        if cornerstone.values.get(name) != case.values.get(name)
    ]


async def add(node: Node, name: str, activity: str | None, new: NewRule) -> AddedRule:
    """Add a rule for a run's case, and let the runs that wait for a rule go on."""
    async with node.runs.hold(name) as run:
        rulebook = node.runs.repository.rulebook
        document = run.network.document_name
        earlier_rules = rulebook.learned(document)
        before = rulebook.amended(run.network)
        case = await _find_case(run, before, activity)
        rule = _build_rule(new, case.address)
        source = source_with_rule(node.engine.compile(before.source, document), rule)
        if not source:
            raise ConflictError(
                "a rule with that test is there already, and is not true for this case"
            )
        after = node.compile(source, document)
        path = await _conclusion(run, after, case)
        if path == case.address.path:
            raise ConflictError(f"{rule.test} is not true for this case")

        # A cornerstone that is this very case moves to the new rule. Any other must be unaffected.
        same_case = None
        for cornerstone in rulebook.cornerstones(document):
            if replace(cornerstone.address, path=()) != replace(case.address, path=()):
                continue  # It belongs to another tree of rules.
            if cornerstone.values == case.values:
                same_case = cornerstone
            else:
                await _refuse_if_changed(run, before, after, cornerstone, case)
        if rulebook.learned(document) != earlier_rules:
            raise ConflictError("another rule has been added meanwhile; look at the case again")

        if same_case:
            rulebook.drop(document, same_case.address)
        rulebook.keep(document, replace(case, address=replace(case.address, path=path)))
        rulebook.set_learned(document, [*earlier_rules, rule])
        added: AddedRule = {"id": rule.id, "run": run.id, "xml": rule.xml}
        if run.state is State.FAILED and not case.address.path:
            try:
                await node.commands.launch(run, "resume")
            except ConflictError as refusal:
                added["note"] = f"the run has not been resumed: {refusal}"
        elif run.state is State.WAITING:
            node.runs.launch(run, "wake")
    await _wake_runs_without_rule(node, after)
    return added


async def _refuse_if_changed(
    run: Run, before: Network, after: Network, cornerstone: Case, case: Case
) -> None:
    """Raise `ConflictError` if the two networks decide the cornerstone differently."""
    if await _conclusion(run, after, cornerstone) == await _conclusion(run, before, cornerstone):
        return
    differences = [
        f"{name} (there {show(cornerstone.values.get(name))})"
        for name, value in case.values.items()
        if cornerstone.values.get(name) != value
    ]
    raise ConflictError(
        "it would also change the answer for the cornerstone of "
        f"{' / '.join(cornerstone.address.path)}, from run {cornerstone.run}; "
        f"tell the two apart by {', '.join(differences)}"
    )


def forget(node: Node, document: str, rule_id: str) -> None:
    """Remove a rule that was added to a document, and its cornerstone."""
    rulebook = node.runs.repository.rulebook
    rules = rulebook.learned(document)
    rule = next((rule for rule in rules if rule.id == rule_id), None)
    if not rule:
        raise UnknownError(f"no rule with the id {rule_id!r} has been added to {document!r}")
    rulebook.drop(document, replace(rule.under, path=(*rule.under.path, rule.test)))
    rulebook.set_learned(document, [other for other in rules if other.id != rule_id])


async def _find_case(run: Run, network: Network, activity: str | None) -> Case:
    """Return the run's newest case that no rule covered, or else its newest case.

    The path of the case that is returned is the one that the network's rules now give.
    """
    cases = [
        case
        for case in Rulebook.cases(run)
        if activity in (None, case.address.activity) and rules_at(network, case.address) is not None
    ]
    if not cases:
        where = f" at {activity!r}" if activity else ""
        raise UnknownError(f"the run {run.id} has not come to any rules{where}")
    case = next((case for case in cases if not case.address.path), cases[0])
    return replace(case, address=replace(case.address, path=await _conclusion(run, network, case)))


async def _conclusion(run: Run, network: Network, case: Case) -> tuple[str, ...]:
    """Decide a case by the network's rules, and return the tests that hold on the way down."""

    def lookup(name: str) -> Any:
        if name == "$run":
            return run.variables.get("run") | {"id": case.run}
        return case.values.get(name, case.values.get(name.removeprefix("$")))

    rules = rules_at(network, case.address) or ()
    try:
        path = await conclude(rules, lambda test: run.variables.holds(test, lookup))
    except FailedError as error:
        raise RequestError(f"for the case of run {case.run}: {error.fault.message}") from None
    return tuple(rule.test.text for rule in path)


def _build_rule(new: NewRule, under: RuleAddress) -> LearnedRule:
    rule_id = os.urandom(3).hex()
    test = Expression(new.test)
    root = markup.parse(f"<rule>{new.then}</rule>".encode(errors="replace"), "then")
    if root.text.strip():
        raise RequestError('then takes XML, such as <call workflow="…"/>')
    root.attributes = [("test", test.source)]
    is_in_handler = bool(under.first)
    if not is_in_handler:
        # An activity with no id gets one derived from its content, and a number if another has the
        # same content. So a new one could renumber the activities that existing runs are in.
        for number, tag in enumerate(_activities(root.children), 1):
            if not any(key.lower() == "activityid" for key, _ in tag.attributes):
                tag.attributes.append(("activityID", f"rule-{rule_id}-{number}"))
    return LearnedRule(rule_id, under, test.text, markup.render(root).decode())


def _activities(tags: Sequence[markup.Tag]) -> list[markup.Tag]:
    """Return the activities among these tags and under them, outside handlers, values and pipelines."""
    activities = []
    for tag in tags:
        name = tag.name.lower()
        if name in ("exceptionhandler", "value"):
            continue
        if name in VOCABULARY(Activity):
            activities.append(tag)
        if name != "pipeline":
            activities += _activities(tag.children)
    return activities


async def _wake_runs_without_rule(node: Node, network: Network) -> None:
    """Have each run that waits for a rule look again, whether it is in memory or parked."""
    for run in node.runs.live.values():
        run.signalled.notify_all()
    for name in network.names:
        waiting = await node.engine.store.runs(RunFilter(name=name, states=(State.WAITING,)), -1)
        for record in waiting:
            with suppress(ConflictError, UnknownError):
                async with node.runs.hold(record.id) as run:
                    lacks_rule = any(not case.address.path for case in Rulebook.cases(run))
                    if run.state is State.WAITING and lacks_rule:
                        node.runs.launch(run, "wake")
