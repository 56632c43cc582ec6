"""A new document, or new values, under a run that is not running. State carries over by id."""

from collections.abc import Iterator, Mapping
from typing import Any

from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Loop, Pipeline
from headrace_dscl.elements.common import Step
from headrace_dscl.network import Network, fingerprint
from headrace_engine.control.position import AT, DONE, INSIDE, SNAPSHOT
from headrace_engine.run import Run


class ChangeError(Exception):
    """The change would lose state, or take one step's state for another's."""


def change(run: Run, network: Network, values: Mapping[str, Any]) -> None:
    if conflicts := list(dict.fromkeys(_conflicts(run, network))):
        raise ChangeError("; ".join(conflicts))
    run.network = network
    run.assign(values)
    for place in run.place.walk():
        place.drop(SNAPSHOT)
    run.save()


def _conflicts(run: Run, new: Network) -> Iterator[str]:
    for place in run.place.walk():
        for key in [*place.values, *place.children]:
            mark, colon, name = key.partition(":")
            if (old := run.network.steps.get(name)) is None or mark + colon not in (
                DONE,
                AT,
                INSIDE,
            ):
                continue
            if _has_moved(old, run.network, new):
                yield f'{name!r} would take the state of a neighbour that says much the same (give it activityID="{name}")'
            if mark + colon == DONE or DONE + name in place.values:
                continue
            if isinstance(old, Loop) and not isinstance(new.steps.get(name), Loop):
                yield f"the loop {name!r} is under way, and would start again (keep its activityID)"
            for step in within(old, Step) if isinstance(old, Pipeline) else ():
                now = new.steps.get(step.id)
                kept = now and type(now) is type(step) and now.state_layout() == step.state_layout()
                if (
                    step.keeps_state
                    and not kept
                    and (rows := run.tally(step.id).rows)
                    and rows.entered
                ):
                    yield f"the <{step.xml_name()}> {step.id!r} would lose its state"


def _has_moved(step: Step, old: Network, new: Network) -> bool:
    """Steps with the same label are told apart by their order, which a change can upset."""
    label = step.id.partition("#")[0]

    def peers(network: Network) -> list[Step]:
        return [peer for name, peer in network.steps.items() if name.partition("#")[0] == label]

    if any(step.steps()) or not (f"{label}#2" in old.steps or f"{label}#2" in new.steps):
        return False
    before, after = (
        [fingerprint(peer, ("id", "handlers", "timeout")) for peer in peers(n)] for n in (old, new)
    )
    place = peers(old).index(step)
    return after[place : place + 1] != [before[place]] and (
        len(after) != len(before) or before[place] in after
    )
