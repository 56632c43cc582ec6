"""Lets a rerun reuse the results of an earlier run, and reports where a run's values came from.

Each successful call is recorded with a signature: a hash of the activity, its target and its
inputs. `reusable` collects those results from the earlier run, and `give` stores them in the new
run. Before the new run makes a call, `take` looks for a result with the same signature.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import xxhash
from msgspec import Struct, field

from headrace_dscl.elements.activities import Invoke
from headrace_dscl.elements.common import Step
from headrace_dscl.values import format_time
from headrace_engine.storage import AttemptRecord
from headrace_engine.storage.keys import RunKey
from headrace_engine.workflow.context import Context
from headrace_engine.workflow.run import Run


class ReusableResult(Struct):
    """The result of a call in an earlier run."""

    iteration: str = field(name="turn")
    result: Any
    endpoint: str | None


def signature(activity: Invoke, inputs: bytes) -> str:
    """Return a hash that two calls share if they ask the same of the same service."""
    asked = f"{activity.id}\n{activity.service}\n{activity.operation}\n{activity.port_type}\n{activity.labels}"
    return xxhash.xxh3_128_hexdigest(asked.encode() + inputs)


def withdraw(activity: str, iteration: tuple[int, ...], run: Run) -> None:
    """Bar the reuse of an activity's results so far, because its work is being compensated."""
    run.tree.child(RunKey.WITHDRAWN).set(
        f"{'.'.join(map(str, iteration))} {activity}", run.engine.now()
    )


def reusable(
    old: Run, records: Sequence[AttemptRecord], again: Collection[str]
) -> dict[str, list[ReusableResult]]:
    """Return the results of an earlier run that a rerun may reuse, by signature.

    `again` names the activities to call in any case, together with all activities inside them.
    """
    withdrawn_at = _withdrawal_times(old)
    forced = {part for name in again for part in _steps_within(name, old)}
    found: dict[str, dict[str, ReusableResult]] = defaultdict(dict)
    for record in records:
        if not (record.signature and record.result) or record.activity in forced:
            continue
        numbers = record.turn.split(".")
        enclosing = (".".join(numbers[:depth]) for depth in range(len(numbers) + 1))
        if any(
            record.started <= withdrawn_at.get((record.activity, each), 0) for each in enclosing
        ):
            continue
        result = ReusableResult(record.turn, msgspec.json.decode(record.result), record.endpoint)
        found[record.signature][record.turn] = result
    return {name: list(by_iteration.values()) for name, by_iteration in found.items()}


def _withdrawal_times(run: Run) -> dict[tuple[str, str], float]:
    """Return when results were last withdrawn, by activity and iteration."""
    withdrawn = run.tree.child(RunKey.WITHDRAWN)
    times: dict[tuple[str, str], float] = defaultdict(float)
    for key in list(withdrawn.values):
        iteration, _, name = key.partition(" ")
        for part in _steps_within(name, run):
            times[part, iteration] = max(times[part, iteration], withdrawn.get(key, float) or 0)
    return times


def _steps_within(name: str, run: Run) -> set[str]:
    """Return the ids of a step and of all steps inside it."""
    step = run.network.steps.get(name)
    if step is None:
        return set()
    return {part.id for part in run.network.reach(step, False) if isinstance(part, Step)}


def give(results: dict[str, list[ReusableResult]], run: Run) -> None:
    """Store an earlier run's results in a new run."""
    for name, kept in results.items():
        for one in kept:
            run.tree.child(RunKey.REUSABLE).child(name).set(one.iteration, one)


def take(signature: str, context: Context) -> ReusableResult | None:
    """Remove and return a reusable result with this signature, if there is one.

    That of the same iteration is preferred. In a loop over a list, whose items may have shifted,
    that of any iteration will do.
    """
    kept = context.run.tree.children.get(RunKey.REUSABLE)
    candidates = kept.children.get(signature) if kept else None
    if candidates is None:
        return None
    iteration = ".".join(map(str, context.iteration))
    if iteration not in candidates.values and not context.frame.repeats:
        iteration = next(iter(candidates.values), iteration)
    found = candidates.get(iteration, ReusableResult)
    candidates.drop(iteration)
    return found


def provenance(run: Run, records: Sequence[AttemptRecord]) -> dict[str, dict[str, Any]]:
    """Return for each variable which activity has set it, from which inputs, and at which endpoint."""
    last_calls = {record.activity: record for record in records if not record.fault}
    found = {}
    for name, value in run.variables.all().items():
        origin = run.variables.provenance(name)
        inputs = origin.inputs if origin else None
        call = last_calls.get(origin.activity) if origin and inputs is None else None
        if call:
            inputs = msgspec.json.decode(call.inputs or b"{}")
        found[name] = {
            "value": value,
            "activity": origin.activity if origin else None,
            "inputs": inputs,
            "service": call.service if call else None,
            "endpoint": call.endpoint if call else None,
            "time": format_time(call.started) if call else None,
            "reused": bool(call and call.duration_s is None),
        }
    return found
