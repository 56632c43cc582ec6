"""A rerun: the results of an earlier run, for the calls that ask the same. Also where a value came from."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import xxhash
from msgspec import Struct

from headrace_dscl.elements.activities import Invoke
from headrace_dscl.elements.common import Step
from headrace_dscl.values import format_time
from headrace_engine.storage import AttemptRecord
from headrace_engine.storage.keys import RunKey
from headrace_engine.workflow.context import Context
from headrace_engine.workflow.run import Run


class ReusableResult(Struct):
    turn: str
    result: Any
    endpoint: str | None


def signature(activity: Invoke, inputs: bytes) -> str:
    asked = f"{activity.id}\n{activity.service}\n{activity.operation}\n{activity.port_type}\n{activity.labels}"
    return xxhash.xxh3_128_hexdigest(asked.encode() + inputs)


def withdraw(activity: str, turn: tuple[int, ...], run: Run) -> None:
    """What it has done so far is being undone, so those results are no more."""
    run.tree.child(RunKey.WITHDRAWN).set(f"{'.'.join(map(str, turn))} {activity}", run.engine.now())


def reusable(
    old: Run, records: Sequence[AttemptRecord], again: Collection[str]
) -> dict[str, list[ReusableResult]]:
    """By signature. `again` are the ids of activities to call in any case, with all inside them."""
    steps, withdrawn = old.network.steps, old.tree.child(RunKey.WITHDRAWN)

    def inside(name: str) -> set[str]:
        parts = old.network.reach(steps[name], False) if name in steps else ()
        return {part.id for part in parts if isinstance(part, Step)}

    undone: dict[tuple[str, str], float] = defaultdict(float)
    for key in list(withdrawn.values):
        turn, _, name = key.partition(" ")
        for part in inside(name):
            undone[part, turn] = max(undone[part, turn], withdrawn.get(key, float) or 0)
    forced = {part for name in again for part in inside(name)}
    found: dict[str, dict[str, ReusableResult]] = defaultdict(dict)
    for record in records:
        turns = record.turn.split(".")
        around = (".".join(turns[:depth]) for depth in range(len(turns) + 1))
        is_undone = any(record.started <= undone.get((record.activity, turn), 0) for turn in around)
        if record.signature and record.result and not (is_undone or record.activity in forced):
            result = msgspec.json.decode(record.result)
            found[record.signature][record.turn] = ReusableResult(
                record.turn, result, record.endpoint
            )
    return {name: list(by_turn.values()) for name, by_turn in found.items()}


def give(results: dict[str, list[ReusableResult]], run: Run) -> None:
    for name, kept in results.items():
        for one in kept:
            run.tree.child(RunKey.REUSABLE).child(name).set(one.turn, one)


def take(name: str, context: Context) -> ReusableResult | None:
    """That of the same turn; or in a list, which may have shifted, of any."""
    kept = context.run.tree.children.get(RunKey.REUSABLE)
    if not (same := kept and kept.children.get(name)):
        return None
    if (turn := ".".join(map(str, context.turn))) not in same.values and not context.frame.repeats:
        turn = next(iter(same.values), turn)
    found = same.get(turn, ReusableResult)
    same.drop(turn)
    return found


def provenance(run: Run, records: Sequence[AttemptRecord]) -> dict[str, dict[str, Any]]:
    """For each variable: the activity that has given it its value, from what, and where."""
    last, found = {record.activity: record for record in records if not record.fault}, {}
    for name, value in run.variables.all().items():
        maker = run.variables.maker(name)
        call = last.get(maker.activity) if maker and maker.inputs is None else None
        found[name] = {
            "value": value,
            "activity": maker and maker.activity,
            "inputs": msgspec.json.decode(call.inputs or b"{}") if call else maker and maker.inputs,
            "service": call and call.service,
            "endpoint": call and call.endpoint,
            "time": call and format_time(call.started),
            "reused": bool(call and call.duration_s is None),
        }
    return found
