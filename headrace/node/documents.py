"""Documents that have been applied: each has one run at a time, or a schedule."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct

from headrace_dscl.elements.document import Document, turn_after
from headrace_dscl.errors import DocumentError
from headrace_dscl.network import Network, fingerprint
from headrace_dscl.values import format_time
from headrace_engine.engine import Engine
from headrace_engine.runtime.change import change, compare, succeed, validate
from headrace_engine.runtime.scheduler import Scheduler, UnknownError
from headrace_engine.storage import RunFilter
from headrace_engine.storage.keys import ServerKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.workflow.lifecycle import ENDED, ConflictError, Event, State

_ON_TIME_S = 60.0
"""A turn that is noticed later than this was missed."""
_OWED_MAX = 1000
_REPEAT_S = 3 * 3600.0
"""When the system clock is set back by less than this, the turn just taken is not taken again."""
_CHANGE_S = 2.0
"""A run that is parked for a change goes on by itself after this, should the change not come."""
_WAY_ON: dict[State, Event] = {
    State.WAITING: "wake",
    State.RUNNING: "wake",
    State.FAILED: "resume",
    State.INITIALISED: "start",
}
_GOING = (State.RUNNING, State.WAITING, State.STOPPING, State.STOPPED)


class Applied(Struct):
    source: bytes
    values: dict[str, Any]
    run: str | None = None
    due: float | None = None
    owed: int = 0
    """Turns that wait for the last run to end."""
    due_before: float | None = None
    """What was due when the system clock was last set back."""


class Documents:
    def __init__(
        self, engine: Engine, runs: Scheduler, tree: StateTree, declare: Callable[[Network], None]
    ) -> None:
        self._engine, self._runs, self._tree = engine, runs, tree
        self._declare, self._forgotten = declare, tree.child(ServerKey.FORGOTTEN_DOCUMENTS)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._looked = float("inf")
        """When it last looked for turns to take."""

    async def apply(
        self, network: Network, values: dict[str, Any], reset: Collection[str], dry_run: bool
    ) -> dict[str, Any]:
        name = network.name
        async with self._locks.setdefault(name, asyncio.Lock()):
            before, applied = self._tree.get(name, Applied), Applied(network.source, values)
            was = self._engine.compile(before.source, name) if before else None
            old, had = (was.document, was.steps) if was else (None, {})
            same = bool(
                before
                and old
                and before.values == values
                and fingerprint(old) == fingerprint(network.document)
                and not reset
            )
            # A run of this name that was submitted is taken over, so that there are never two.
            unfinished = RunFilter(
                name=name, states=tuple(state for state in State if state not in ENDED)
            )
            latest = await self._engine.store.runs(unfinished, 1)
            applied.run = latest[0].id if latest else before.run if before else None
            if same and was and latest and not network.document.schedule:
                # The run may have been changed by hand since.
                same = latest[0].document in (
                    was.digest,
                    self._runs.repository.rulebook.amended(was).digest,
                )
            added = [step.id for step in network.activities]
            answer: dict[str, Any] = {
                "document": name,
                "dry_run": dry_run,
                "kept": [],
                "removed": [],
                "lost": [],
            }
            answer["added"] = [step for step in added if not (same or step in had)]
            filled = {p.to for p in network.pipelines if p.start == "oldest"} & {
                *self._engine.heads.values
            }
            if same:
                answer["action"] = "unchanged"
            elif network.document.schedule:
                answer["action"], applied.due = (
                    "scheduled",
                    _turn_after(network.document, self._engine.now()),
                )
                if (
                    before
                    and old
                    and (old.schedule, old.timezone)
                    == (network.document.schedule, network.document.timezone)
                ):
                    applied.due, applied.owed = before.due, before.owed
                    applied.due_before = before.due_before
            elif latest and (
                changes := await self._change(applied, network, before, reset, dry_run)
            ):
                answer |= changes | {
                    "action": "refused" if {*changes["lost"]} - {*reset} else "changed"
                }
            else:
                if not (before or latest):
                    self._refuse_double(network, values)
                answer["action"], answer["added"] = "started", added
                applied.run = None if dry_run else self._runs.create(network, values, start=True).id
            if not (same or dry_run):
                self._keep(network, applied)
                if was and answer["action"] != "changed":
                    succeed(self._engine, self._runs.environment, was, network)
            await self._engine.journal.durable()
            due = before.due if same and before else applied.due
            return answer | {
                "run": None if network.document.schedule else applied.run,
                "next_turn": due and format_time(due),
                "notes": await self._notes(network, applied.run, answer["action"], filled),
            }

    def _refuse_double(self, network: Network, values: dict[str, Any]) -> None:
        """A file that has been renamed would write all its rows again."""
        said = fingerprint(network.document, ("name",))
        for name in self._tree.values if network.pipelines and not network.document.name else ():
            if (other := self._tree.get(name, Applied)) and other.values == values:
                with suppress(DocumentError):
                    if (
                        fingerprint(self._engine.compile(other.source, name).document, ("name",))
                        == said
                    ):
                        raise ConflictError(
                            f"{network.name!r} is {name!r} under another name, and would read its streams again. "
                            f'If it was renamed, add name="{name}"; to run both, add name="{network.name}"'
                        )

    async def _notes(
        self, network: Network, run_id: str | None, action: str, filled: set[str]
    ) -> list[str]:
        """What may not be as its author expects."""
        if action == "started" and filled:
            return [
                f"it reads from the oldest event, and adds to what {name!r} has already"
                for name in sorted(filled)
            ]
        for run in await self._engine.store.runs(RunFilter(id=run_id or ""), 1):
            if network.document.schedule:
                if (
                    action == "scheduled"
                    and run.state in _GOING
                    and network.document.overlap != "allow"
                ):
                    return [f"no turn is taken until the run {run.id} has ended"]
            elif run.state in (State.STOPPED, State.CANCELLED) or (
                action == "unchanged" and run.state not in _GOING
            ):
                return [f"its run is {run.state}"]
        return []

    async def _change(
        self,
        applied: Applied,
        network: Network,
        before: Applied | None,
        reset: Collection[str],
        dry_run: bool,
    ) -> dict[str, list[str]] | None:
        """Change the run that is there, unless it ends first. Parking, not stopping, survives a crash."""
        assert applied.run
        is_back = network.name in self._forgotten.values
        earlier, declared = before.values if before else {}, network.document.declared
        values = {
            key: declared[key].value for key in earlier.keys() & declared.keys()
        } | applied.values
        values = {key: value for key, value in values.items() if earlier.get(key, ...) != value}
        while True:
            async with self._runs.hold(applied.run) as run:
                if run.state in ENDED:
                    return None
                changes = compare(self._runs.environment, run, network)
                if dry_run:
                    return changes
                if run.id not in self._runs.live:
                    change(self._runs.environment, run, network, values, reset)
                    self._keep(network, applied)
                    if is_back and run.state is State.STOPPED:
                        self._runs.launch(run, "resume")
                    elif event := _WAY_ON.get(run.state):
                        self._runs.launch(run, event)
                    return changes
                validate(self._runs.environment, run, network, reset)
                run.park(self._engine.now() + _CHANGE_S)
            # Not while holding it: it can be looked at and cancelled while its calls finish.
            await self._runs.settled(run)

    def _keep(self, network: Network, applied: Applied) -> None:
        self._tree.set(network.name, applied)
        self._forgotten.drop(network.name)
        self._declare(network)

    def remove(self, name: str) -> None:
        """Forget a document and its schedule. Its runs go on, and one that is stopped is resumed if it comes back."""
        self.find(name)
        self._tree.drop(name)
        self._forgotten.set(name, True)

    def find(self, name: str) -> dict[str, Any]:
        if not (applied := self._tree.get(name, Applied)):
            raise UnknownError(f"no document named {name!r} has been applied")
        return {
            "name": name,
            "source": applied.source.decode(errors="replace"),
            "values": applied.values,
        }

    def listing(self) -> list[dict[str, Any]]:
        found = {
            name: applied
            for name in sorted(self._tree.values)
            if (applied := self._tree.get(name, Applied))
        }
        return [
            {"name": name, "run": a.run, "next_turn": a.due and format_time(a.due)}
            for name, a in found.items()
        ]

    async def take_turns(self) -> None:
        now = self._engine.now()
        if now < self._looked:
            self._set_back(now)
        self._looked = now
        for name in list(self._tree.values):
            applied = self._tree.get(name, Applied)
            if applied and applied.due and (applied.owed or applied.due <= self._engine.now()):
                async with self._locks.setdefault(name, asyncio.Lock()):
                    busy = await self._engine.store.runs(RunFilter(name=name, states=_GOING), 1)
                    if self._tree.get(name, Applied) is applied:
                        with suppress(DocumentError):  # Its turns wait until it compiles again.
                            self._take_turn(
                                self._engine.compile(applied.source, name), applied, bool(busy)
                            )
                        await self._engine.journal.durable()

    def _set_back(self, now: float) -> None:
        """The system clock may have been set back: bring forward the turns that it has put off."""
        for name in list(self._tree.values):
            applied = self._tree.get(name, Applied)
            if not (applied and applied.due and applied.due > now):
                continue
            with suppress(DocumentError):
                document = self._engine.compile(applied.source, name).document
                turn = _turn_after(document, now)
                if turn is None or turn >= applied.due:
                    continue
                if turn - now < _REPEAT_S and _turn_after(document, turn) == applied.due:
                    continue
                applied.due_before = applied.due
                applied.due = turn
                self._tree.set(name, applied)

    def _take_turn(self, network: Network, applied: Applied, busy: bool) -> None:
        """The new run and the schedule's next turn commit together, so a turn is taken once."""
        document, now, turns = network.document, self._engine.now(), []
        due = applied.due
        if _was_only_slow(document, applied, now):
            applied.due = applied.due_before
        while applied.due and applied.due <= now:
            turns.append(applied.due)
            applied.due = _turn_after(document, applied.due if len(turns) < _OWED_MAX else now)
        on_time = bool(turns) and now - turns[-1] <= _ON_TIME_S
        count = {"all": len(turns), "once": min(len(turns), 1), "skip": int(on_time)}[
            document.missed
        ]
        owed = (
            applied.owed
            if busy and document.overlap == "skip"
            else min(applied.owed + count, _OWED_MAX)
        )
        starting = owed if document.overlap == "allow" else 0 if busy else min(owed, 1)
        for _ in range(starting):
            applied.run = self._runs.create(network, applied.values, start=True).id
        applied.owed = owed - starting
        if starting or applied.due != due:
            self._tree.set(network.name, applied)


def _was_only_slow(document: Document, applied: Applied, now: float) -> bool:
    """Whether the system clock has leapt to where it was set back from. No turn was missed then."""
    if not (applied.due and applied.due_before and applied.due < applied.due_before):
        return False
    has_leapt = now - applied.due > _ON_TIME_S
    return has_leapt and (_turn_after(document, now) or now) >= applied.due_before


def _turn_after(document: Document, moment: float) -> float | None:
    return turn_after(document.schedule, document.timezone, moment)
