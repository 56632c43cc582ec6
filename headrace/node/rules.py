"""Showing an operator a case, and adding a rule for it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from headrace.language import VOCABULARY
from headrace.node.errors import RequestError
from headrace.node.node import Node
from headrace_broker.faults import FailedError
from headrace_dscl import markup
from headrace_dscl.elements.activities import Activity
from headrace_dscl.expressions import Expression
from headrace_dscl.network import Network
from headrace_dscl.values import format_time, show
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.storage import RunFilter
from headrace_engine.workflow.lifecycle import ConflictError, State
from headrace_engine.workflow.rulebook import Case, Learned, Rulebook, Spot, conclude, grafted, tree
from headrace_engine.workflow.run import Run


class NewRule(Struct, forbid_unknown_fields=True):
    test: str
    then: Annotated[str, Meta(description="Activities, or in a handler terms, as XML.")]


async def describe(node: Node, name: str, activity: str | None) -> dict[str, Any]:
    async with node.runs.hold(name) as run:
        rulebook, family = node.runs.repository.rulebook, run.network.family
        network = rulebook.amended(run.network)
        case = await _case(run, network, activity)
        rules = tree(network, case.spot) or ()
        near = case.spot.path or tuple(rule.test.text for rule in rules[-1:])
        stone = rulebook.cornerstone(family, replace(case.spot, path=near))
        there = stone.values if stone else {}
        return {
            "run": run.id,
            "activity": case.spot.activity,
            "time": format_time(case.time),
            "case": case.values,
            "conclusion": case.spot.path,
            "compared_with": near,
            "cornerstone": stone and {"run": stone.run, "case": stone.values},
            "differences": [
                {"name": key, "case": case.values.get(key), "cornerstone": there.get(key)}
                for key in {**there, **case.values}
                if stone and there.get(key) != case.values.get(key)
            ],
            "added": [
                {"id": r.id, "activity": r.under.activity, "xml": r.xml}
                for r in rulebook.learned(family)
            ],
        }


async def add(node: Node, name: str, activity: str | None, new: NewRule) -> dict[str, Any]:
    async with node.runs.hold(name) as run:
        rulebook, family = node.runs.repository.rulebook, run.network.family
        earlier, old = rulebook.learned(family), rulebook.amended(run.network)
        case = await _case(run, old, activity)
        rule = _learned(new, case.spot)
        if not (source := grafted(node.engine.compile(old.source, family), rule)):
            raise ConflictError(
                "a rule with that test is there already, and is not true for this case"
            )
        network = node.compile(source, family)
        if (path := await _path(run, network, case)) == case.spot.path:
            raise ConflictError(f"{rule.test} is not true for this case")
        same = None
        for stone in rulebook.cornerstones(family):
            if replace(stone.spot, path=()) != replace(case.spot, path=()):
                continue
            if stone.values == case.values:
                same = stone
            elif await _path(run, network, stone) != await _path(run, old, stone):
                unlike = [key for key in case.values if stone.values.get(key) != case.values[key]]
                raise ConflictError(
                    f"it would also change the answer for the cornerstone of {' / '.join(stone.spot.path)}, "
                    f"from run {stone.run}; tell the two apart by "
                    + ", ".join(f"{key} (there {show(stone.values.get(key))})" for key in unlike)
                )
        if rulebook.learned(family) != earlier:
            raise ConflictError("another rule has been added meanwhile; look at the case again")
        if same:
            rulebook.drop(family, same.spot)
        rulebook.keep(family, replace(case, spot=replace(case.spot, path=path)))
        rulebook.teach(family, [*earlier, rule])
        if run.state is State.FAILED and not case.spot.path:
            node.runs.launch(run, "resume")
        elif run.state is State.WAITING:
            node.runs.launch(run, "wake")
    await _wake_others(node, network)
    return {"id": rule.id, "run": run.id, "xml": rule.xml}


def forget(node: Node, document: str, rule_id: str) -> None:
    rulebook = node.runs.repository.rulebook
    if not (gone := [rule for rule in rulebook.learned(document) if rule.id == rule_id]):
        raise UnknownError(f"no rule with the id {rule_id!r} has been added to {document!r}")
    rulebook.drop(document, replace(gone[0].under, path=(*gone[0].under.path, gone[0].test)))
    rulebook.teach(document, [rule for rule in rulebook.learned(document) if rule not in gone])


async def _case(run: Run, network: Network, activity: str | None) -> Case:
    """The newest that no rule has covered, or else the newest; as the rules now decide it."""
    cases = [
        case
        for case in Rulebook.cases(run)
        if activity in (None, case.spot.activity) and tree(network, case.spot) is not None
    ]
    if not cases:
        raise UnknownError(
            f"the run {run.id} has not come to any rules" + f" at {activity!r}" * bool(activity)
        )
    case = min(cases, key=lambda case: bool(case.spot.path))
    return replace(case, spot=replace(case.spot, path=await _path(run, network, case)))


async def _path(run: Run, network: Network, case: Case) -> tuple[str, ...]:
    def lookup(name: str) -> Any:
        if name == "$run":
            return run.variables.get("run") | {"id": case.run}
        return case.values.get(name, case.values.get(name.removeprefix("$")))

    rules = tree(network, case.spot) or ()
    try:
        path = await conclude(rules, lambda test: run.variables.holds(test, lookup))
    except FailedError as error:
        raise RequestError(f"for the case of run {case.run}: {error.fault.message}") from None
    return tuple(rule.test.text for rule in path)


def _learned(new: NewRule, under: Spot) -> Learned:
    name, test = os.urandom(3).hex(), Expression(new.test)
    root = markup.parse(f"<rule>{new.then}</rule>".encode(errors="replace"), "then")
    if root.text.strip():
        raise RequestError('then takes XML, such as <call workflow="…"/>')
    root.attributes = [("test", test.source)]
    # Derived ids would renumber the activities that say the same, under runs that are there.
    for number, tag in enumerate([] if under.first else _activities(root.children), 1):
        if "activityid" not in (key.lower() for key, _ in tag.attributes):
            tag.attributes.append(("activityID", f"rule-{name}-{number}"))
    return Learned(name, under, test.text, markup.render(root).decode())


def _activities(tags: Sequence[markup.Tag]) -> list[markup.Tag]:
    found = []
    for tag in (tag for tag in tags if tag.name.lower() not in ("exceptionhandler", "value")):
        found += [tag] * (tag.name.lower() in VOCABULARY(Activity))
        found += [] if tag.name.lower() == "pipeline" else _activities(tag.children)
    return found


async def _wake_others(node: Node, network: Network) -> None:
    for run in node.runs.live.values():
        run.signalled.notify_all()
    for name in network.names:
        for record in await node.engine.store.runs(
            RunFilter(name=name, states=(State.WAITING,)), -1
        ):
            with suppress(ConflictError, UnknownError):
                async with node.runs.hold(record.id) as run:
                    if run.state is State.WAITING and any(
                        not c.spot.path for c in node.runs.repository.rulebook.cases(run)
                    ):
                        node.runs.launch(run, "wake")
