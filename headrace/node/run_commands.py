"""The commands that make, move and change runs.

A command changes nothing until it has passed its checks, so a refusal leaves nothing behind. The
commands on one run take turns, as each holds that run. What runs share, such as the catalog, has
no lock: a command checks it after its last wait, and then writes with no `await` in between.
"""

import asyncio
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from headrace.node.catalog_updates import DEFAULT_NAME, CatalogUpdates
from headrace.node.connector_use import refuse_ending_connectors
from headrace.node.duplicates import DuplicateGuard
from headrace.node.errors import RequestError, validate_name
from headrace.node.receipts import Receipts, SaveResponse
from headrace.node.run_queries import RunQueries
from headrace.node.validation import DocumentValidator, conformed
from headrace.runtime import Runtime
from headrace_broker.memory.transfers import admit
from headrace_dscl.errors import suggest
from headrace_dscl.network import Network
from headrace_engine.runtime.change import change, refuse_rereading
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.runtime.succession import Succession, refuse_unfinishable_batch
from headrace_engine.storage import RunFilter
from headrace_engine.storage.keys import RunKey
from headrace_engine.workflow import checkpoints, reuse
from headrace_engine.workflow.lifecycle import (
    AT_REST,
    ENDED,
    TRANSITIONS,
    ConflictError,
    Event,
    State,
)
from headrace_engine.workflow.run import Run
from headrace_engine.workflow.view import RunView, shown_state, view

_CHANGEABLE = (State.INITIALISED, State.STOPPED, State.FAILED)
_COMMANDS_AT_ONCE = 200


class RunCommands:
    """Commands runs. A run is named by its id, or by its document's name for the newest.

    `force` lets a command do what would double a pipeline's output, or end another run's source
    or sink. `shorten` names the streams whose retention a document may shorten.
    """

    def __init__(
        self,
        runtime: Runtime,
        validator: DocumentValidator,
        updates: CatalogUpdates,
        duplicates: DuplicateGuard,
        receipts: Receipts,
        queries: RunQueries,
    ) -> None:
        self._engine = runtime.engine
        self._scheduler = runtime.scheduler
        self._catalog = runtime.catalog
        self._validator = validator
        self._updates = updates
        self._duplicates = duplicates
        self._receipts = receipts
        self._queries = queries

    async def submit(
        self,
        document: str | bytes,
        values: Mapping[str, Any] | None = None,
        *,
        start: bool = True,
        key: str | None = None,
        name: str | None = None,
        wait_s: float = 0,
        shorten: Collection[str] = (),
        force: bool = False,
    ) -> RunView:
        """Make a run, and return it once it is at rest or `wait_s` has passed.

        `name` serves if the document has none. A repeat with the same `key` returns the same run.
        """
        network = self._validator.parse(document, DEFAULT_NAME if name is None else name)
        update = self._updates.plan(network, is_unnamed=not (name or network.document.name))
        self._validator.validate(network, update.entry)
        given = conformed(network, values or {})
        made: Run | None = None

        async def create(save_response: SaveResponse) -> str:
            nonlocal made
            await admit(self._engine.memory)
            if not force:
                await self._duplicates.prepare(network)
                await refuse_ending_connectors(self._engine, self._catalog, update)
                if start:
                    self._duplicates.check(network, given)
            if network.streams:  # Another document may have taken a connector meanwhile.
                self._validator.validate(network, update.entry)
            self._updates.check(update, shorten)
            if update.declared.inherited_inputs:
                before = self._catalog.entry(update.entry)
                environment = self._scheduler.environment
                Succession(self._engine, environment, before, network).check((), force)
            made = self._scheduler.create(network, given, start)
            self._updates.commit(update, made)
            save_response(made.id)
            return made.id

        run_id = await self._receipts.once(
            "run", key, network.source + repr(given).encode(), create
        )
        if wait_s or made is None:
            return await self._queries.run(run_id, wait_s)
        seen = view(made)
        await self._engine.journal.durable()
        return seen

    async def rerun(
        self,
        name: str,
        document: str | bytes | None = None,
        values: Mapping[str, Any] | None = None,
        *,
        again: Collection[str] = (),
        wait_s: float = 0,
        force: bool = False,
    ) -> RunView:
        """Make a new run that reuses each result of the old one whose inputs are unchanged.

        The activities in `again` are called in any case. A rerun never writes to the catalog.
        """
        await admit(self._engine.memory)
        async with self._scheduler.hold(name) as old:
            if old.state not in AT_REST:
                raise ConflictError(f"cannot rerun a run that is {shown_state(old)}; stop it first")
            if unknown := {*again} - old.network.steps.keys():
                hint = suggest(min(unknown), old.network.steps, "`headrace status` lists them")
                raise RequestError(f"the run has no activity {min(unknown)!r}; {hint}")
            whole = self._validator.parse_for(old, document or old.network.source)
            self._validator.validate(whole, self._updates.plan_for(old, whole).entry)
            network = _part_for(old, whole)
            declared = network.document.declared
            earlier = {key: value for key, value in _given(old).items() if key in declared}
            given = conformed(network, {**earlier, **(values or {})})
            await self._engine.journal.durable()
            results = reuse.reusable(old, await self._engine.store.attempts(old.id), again)
            if not (force or old.origin):
                await self._duplicates.prepare(network)
                self._duplicates.check(network, given)
            refuse_unfinishable_batch(self._scheduler.environment, network)
            self._updates.check_rerun(old, whole)
            run = self._scheduler.repository.create(network, given, old.origin)
            reuse.give(results, run)
            self._updates.note_rerun(old, whole, run)
            self._scheduler.launch(run, "start")
        return await self._queries.run(run.id, wait_s)

    async def command(self, name: str, event: Event, *, force: bool = False) -> RunView:
        """Start, stop, resume or cancel a run."""
        async with self._scheduler.hold(name) as run:
            if event == "cancel":
                await self._scheduler.cancel(run)
            elif event == "stop":
                run.stop()
            else:
                await self.launch(run, event, force=force)
            return view(run)

    async def launch(self, run: Run, event: Event, *, force: bool = False) -> None:
        """Start or resume a run that the caller holds, unless that would double some output."""
        is_exempt = force or run.origin or run.network.document.schedule
        if event in TRANSITIONS[run.state] and not is_exempt:
            await self._duplicates.prepare(run.network)
            self._duplicates.check(run.network, _given(run), run.id)
        self._scheduler.launch(run, event)

    async def command_all(
        self, event: Event, name: str | None, states: tuple[str, ...], *, force: bool = False
    ) -> list[str]:
        """Command all runs of a document that are in some states. Return those that obeyed."""
        obeyed: list[str] = []

        async def give(run_id: str) -> None:
            with suppress(ConflictError, UnknownError):
                await self.command(run_id, event, force=force)
                obeyed.append(run_id)

        wanted = RunFilter(name=name, states=states)
        while records := await self._engine.store.runs(wanted, _COMMANDS_AT_ONCE):
            await asyncio.gather(*(give(record.id) for record in records))
            wanted = wanted._replace(before=records[-1].id)
        return obeyed

    async def change(
        self,
        name: str,
        document: str | bytes | None,
        values: Mapping[str, Any],
        reset: Collection[str] = (),
        *,
        shorten: Collection[str] = (),
        force: bool = False,
    ) -> RunView:
        """Give a run that is not running a new document, new values, or both.

        `reset` names the activities whose state may be discarded. New values alone leave the
        catalog as it is, as the run's own document may long have been superseded.
        """
        async with self._scheduler.hold(name) as run:
            network = run.network
            update = None
            if document:
                whole = self._validator.parse_for(run, document)
                update = self._updates.plan_for(run, whole)
                self._validator.validate(whole, update.replacing or update.entry)
                network = _part_for(run, whole)
            if run.state not in _CHANGEABLE:
                advice = "" if run.state in ENDED else "; stop it first"
                raise ConflictError(f"cannot change a run that is {shown_state(run)}{advice}")
            given = conformed(network, values)
            if update:
                self._updates.check(update, shorten)
            if not force:
                refuse_rereading(self._scheduler.environment, run, network, reset)
            change(self._scheduler.environment, run, network, given, reset)
            if update:
                self._updates.commit(update, run)
            return view(run)

    async def roll_back(self, name: str, checkpoint: str) -> RunView:
        """Put a stopped or failed run back to a checkpoint."""
        async with self._scheduler.hold(name) as run:
            if run.state not in (State.STOPPED, State.FAILED):
                raise ConflictError(f"cannot roll back a run that is {shown_state(run)}")
            known = checkpoints.names(run)
            if checkpoint not in known:
                hint = suggest(checkpoint, known, f"it has {', '.join(known) or 'none'}")
                raise UnknownError(f"the run has no checkpoint {checkpoint!r}; {hint}")
            if not run.network.can_roll_back(checkpoint):
                raise ConflictError(
                    "that would go back over a pipeline, and what that has committed stays"
                )
            checkpoints.restore(checkpoint, run)
            return view(run)

    async def signal(
        self, name: str, signal: str, value: Any = None, *, key: str | None = None
    ) -> str:
        """Send a signal, and return the run's id."""
        return await self._deliver(self._scheduler.signal, "signal", name, signal, value, key)

    async def raise_exception(
        self, name: str, exception: str, value: Any = None, *, key: str | None = None
    ) -> str:
        """Raise an exception of the kind external in a run, and return the run's id."""
        deliver = self._scheduler.raise_exception
        return await self._deliver(deliver, "exception", name, exception, value, key)

    async def _deliver(
        self,
        deliver: Callable[[Run, str, Any], None],
        kind: str,
        run_name: str,
        name: str,
        value: Any,
        key: str | None,
    ) -> str:
        async def send(save_response: SaveResponse) -> str:
            async with self._scheduler.hold(run_name) as run:
                deliver(run, validate_name(kind, name), value)
                save_response(run.id)
                return run.id

        scope = f"{kind} {run_name} {name}"
        return str(await self._receipts.once(scope, key, repr(value).encode(), send))


def _given(run: Run) -> dict[str, Any]:
    return run.tree.get(RunKey.GIVEN, dict) or {}


def _part_for(run: Run, whole: Network) -> Network:
    """Return the part of a document that a run executes, which for a child is one workflow."""
    return whole.rooted(run.network.workflow) if run.network.workflow else whole
