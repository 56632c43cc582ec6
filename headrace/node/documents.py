"""Applying a document: making the server match it, with one run at a time or with a schedule.

| The document | What happens | `action` |
| --- | --- | --- |
| Is as before, and so is the catalog | Nothing | `unchanged` |
| Is as before, but the catalog is not | Its declarations are restored | `changed` |
| Has a schedule | The schedule is set; see `schedules.py` | `scheduled` |
| Has an unfinished run | That run is changed, once its calls have finished | `changed` |
| Has none | A run is started | `started` |

A dry run takes the same path and writes nothing. Where the real command would raise an error, it
answers `refused`.
"""

import asyncio
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from msgspec import Struct

from headrace.node import apply_notes
from headrace.node.applied import Applied, AppliedDocuments
from headrace.node.catalog_updates import CatalogUpdate, CatalogUpdates
from headrace.node.duplicates import DuplicateGuard
from headrace.node.errors import RequestError
from headrace.node.schedules import next_due
from headrace.node.validation import DocumentValidator, conformed
from headrace.runtime import Runtime
from headrace.schemas.documents import ApplyResult, Document, DocumentSummary
from headrace_dscl.errors import DocumentError
from headrace_dscl.network import Network, fingerprint
from headrace_dscl.values import format_time
from headrace_engine.runtime import change
from headrace_engine.runtime.pipeline_runs import value_digests
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.runtime.succession import Succession
from headrace_engine.storage import RunFilter, RunRecord
from headrace_engine.storage.keys import RunKey
from headrace_engine.tasks import Scope
from headrace_engine.workflow.lifecycle import ACTIVE, ENDED, UNFINISHED, ConflictError, State
from headrace_engine.workflow.run import Run

_CHANGE_S = 2.0
"""A run that is parked for a change goes on by itself after this, should the change not come."""
BATCH_WAIT_S = 20.0
"""For how long a change waits for a partly committed batch that is in its way."""
_RECHECK_S = 0.5


class _Application(Struct, kw_only=True):
    """One `apply` command, and what has been worked out about it so far."""

    network: Network
    reset: Collection[str]
    shorten: Collection[str]
    force: bool
    dry_run: bool
    update: CatalogUpdate
    record: Applied
    """What will be stored."""
    previous: Applied | None
    previous_network: Network | None
    result: ApplyResult
    is_refused: bool = False

    @contextmanager
    def noting_refusal(self) -> Iterator[None]:
        """In a dry run, turn a `ConflictError` into a note."""
        try:
            yield
        except ConflictError as error:
            if not self.dry_run:
                raise
            self.is_refused = True
            self.result["notes"].append(str(error))


class Documents:
    """Applies, lists and forgets documents."""

    def __init__(
        self,
        runtime: Runtime,
        applied: AppliedDocuments,
        validator: DocumentValidator,
        updates: CatalogUpdates,
        duplicates: DuplicateGuard,
    ) -> None:
        self._engine = runtime.engine
        self._scheduler = runtime.scheduler
        self._catalog = runtime.catalog
        self._connectors = runtime.connectors
        self._applied = applied
        self._validator = validator
        self._updates = updates
        self._duplicates = duplicates

    async def apply(
        self,
        name: str,
        document: str | bytes,
        values: Mapping[str, Any] | None = None,
        *,
        reset: Collection[str] = (),
        shorten: Collection[str] = (),
        force: bool = False,
        dry_run: bool = False,
    ) -> ApplyResult:
        """Make this the document of that name: start it, schedule it, or change its run.

        `reset` names the activities whose state may be discarded, and `shorten` the streams whose
        retention may be shortened. `force` allows what would double a pipeline's output.
        """
        network = self._validator.compile(document, name)
        if network.name != name:
            raise RequestError(f"the document is named {network.name!r}, not {name!r}")
        record = Applied(network.source, conformed(network, values or {}))
        async with self._applied.lock(name):
            previous = self._applied.get(name)
            application = _Application(
                network=network,
                reset=reset,
                shorten=shorten,
                force=force,
                dry_run=dry_run,
                update=self._updates.plan(network),
                record=record,
                previous=previous,
                previous_network=self._engine.compile(previous.source, name) if previous else None,
                result=_empty_result(name, dry_run),
            )
            await self._carry_out(application)
        return application.result

    def remove(self, name: str) -> None:
        """Forget a document and its schedule.

        Its runs go on, and a run that is stopped is resumed if the document comes back. A
        document that was only submitted is forgotten if streams keep events for its next run.
        """
        if self._applied.get(name) or not self._catalog.entry(name).inherited_inputs:
            self.find(name)
            self._applied.forget(name)
        self._catalog.expect_no_runs(name)

    def find(self, name: str) -> Document:
        applied = self._applied.get(name)
        if applied is None:
            raise UnknownError(f"no document named {name!r} has been applied")
        source = applied.source.decode(errors="replace")
        return {"name": name, "source": source, "values": applied.values}

    def listing(self) -> list[DocumentSummary]:
        return [
            {"name": name, "run": applied.run, "next_turn": _time(applied.due)}
            for name, applied in sorted(self._applied.all().items())
        ]

    async def _carry_out(self, application: _Application) -> None:
        network = application.network
        record = application.record
        result = application.result
        await self._duplicates.prepare(network)
        latest = await self._run_to_change(application)
        if latest:
            record.run = latest.id
        elif application.previous:
            record.run = application.previous.run

        connector_notes = self._connectors.preview(
            network.name, application.update.declared.bindings
        )
        result["shortened"] = self._updates.shortened(application.update)
        retention_notes = apply_notes.retention_notes(self._catalog, application.update)
        with application.noting_refusal():
            self._check_update(application)

        if self._is_as_before(application, latest):
            self._restore_declarations(application)
        elif network.document.schedule:
            self._schedule(application, has_unfinished_run=latest is not None)
        elif not (latest and await self._change_run(application, latest.id)):
            self._start(application, is_new=not (application.previous or latest))
        await self._engine.journal.durable()

        result["run"] = None if network.document.schedule else record.run
        result["next_turn"] = _time(record.due)
        result["notes"] += await apply_notes.run_notes(
            self._engine.store, network.document, record.run, result["action"]
        )
        result["notes"] += [*connector_notes, *retention_notes]
        result["notes"] += apply_notes.service_notes(self._engine.broker, network)
        if application.is_refused:
            result["action"] = "refused"

    async def _run_to_change(self, application: _Application) -> RunRecord | None:
        """Return the document's own unfinished run, or else the newest of that name.

        So a run that was submitted is taken over, and not doubled. An own run that is at rest
        gives way to a newer run with the same values, such as its rerun.
        """
        store = self._engine.store
        previous = application.previous
        wanted = RunFilter(name=application.network.name, states=UNFINISHED)
        newest = next(iter(await store.runs(wanted, 1)), None)
        if not (newest and previous and previous.run) or previous.run == newest.id:
            return newest
        own = next(iter(await store.runs(wanted._replace(id=previous.run), 1)), None)
        if own is None:
            return newest
        if own.state not in ACTIVE and await self._given(own) == await self._given(newest):
            return newest
        return own

    async def _given(self, run: RunRecord) -> dict[str, Any]:
        return (await self._engine.load_tree(run.id)).get(RunKey.GIVEN, dict) or {}

    def _check_update(self, application: _Application) -> None:
        """Check the document against the catalog, which any `await` may have seen changed."""
        self._validator.validate(application.network, application.update.entry)
        self._updates.check(application.update, application.shorten)

    def _is_as_before(self, application: _Application, latest: RunRecord | None) -> bool:
        previous = application.previous
        before = application.previous_network
        document = application.network.document
        if not (previous and before) or application.reset:
            return False
        if previous.values != application.record.values:
            return False
        if fingerprint(before.document) != fingerprint(document):
            return False
        if latest is None or document.schedule:
            return True
        # The run may have been changed by hand since.
        amended = self._scheduler.repository.rulebook.amended(before)
        return latest.document in (before.digest, amended.digest)

    def _restore_declarations(self, application: _Application) -> None:
        application.record.due = application.previous.due if application.previous else None
        differences = self._updates.differences(application.update)
        if not differences:
            return
        application.result["action"] = "changed"
        application.result["notes"].append(f"it declares again its {', '.join(differences)}")
        if not application.dry_run:
            self._updates.commit(application.update)

    def _schedule(self, application: _Application, has_unfinished_run: bool) -> None:
        document = application.network.document
        record = application.record
        previous = application.previous
        before = application.previous_network
        record.due = next_due(document, self._engine.now())
        if previous and before:
            old = before.document
            if (old.schedule, old.timezone) == (document.schedule, document.timezone):
                record.due = previous.due
                record.owed = previous.owed
                record.due_before = previous.due_before
        known = before.steps if before else {}
        added = [step.id for step in application.network.activities if step.id not in known]
        application.result["action"] = "scheduled"
        application.result["added"] = added
        application.result["removed"] = sorted(
            step.id
            for step in (before.activities if before else ())
            if step.id not in application.network.steps
        )
        succession = self._check_succession(application, has_unfinished_run)
        if not application.dry_run:
            succession.reset(application.reset)
            self._store_for_later_runs(application)

    def _check_succession(
        self, application: _Application, has_unfinished_run: bool = False
    ) -> Succession:
        """Check that later runs can go on from the state of earlier ones. This writes nothing."""
        before = self._catalog.entry(application.update.entry)
        environment = self._scheduler.environment
        succession = Succession(self._engine, environment, before, application.network)
        application.result["lost"] = sorted(succession.lost())
        with application.noting_refusal():
            succession.check(application.reset, application.force)
            if has_unfinished_run and succession.discards_state(application.reset):
                raise ConflictError(
                    f"the run {application.record.run} may be using that state; "
                    "let it finish or cancel it, and then reset"
                )
        return succession

    def _start(self, application: _Application, is_new: bool) -> None:
        network = application.network
        record = application.record
        result = application.result
        if is_new:
            self._refuse_renamed(network, record.values)
        with application.noting_refusal():
            if not application.force:
                self._duplicates.check(network, record.values)
                self._refuse_reset_after_end(application)
        result["action"] = "started"
        result["added"] = [step.id for step in network.activities]
        outputs = {pipeline.to for pipeline in network.pipelines if pipeline.start == "oldest"}
        for name in sorted(outputs & self._engine.heads.values.keys()):
            note = f"it reads from the oldest event, and adds to what {name!r} has already"
            result["notes"].append(note)
        record.run = None
        if not application.dry_run:
            # Time has passed since the first check if a run has ended while it was to be changed.
            self._check_update(application)
        succession = self._check_succession(application)
        if not application.dry_run:
            succession.reset(application.reset)
            record.run = self._scheduler.create(network, record.values, start=True).id
            self._store_for_later_runs(application)

    def _refuse_renamed(self, network: Network, values: dict[str, Any]) -> None:
        """A document whose file has been renamed would write all its rows again."""
        if network.document.name or not network.pipelines:
            return
        content = fingerprint(network.document, ("name",))
        for name, other in self._applied.all().items():
            if other.values != values:
                continue
            with suppress(DocumentError):
                other_document = self._engine.compile(other.source, name).document
                if fingerprint(other_document, ("name",)) == content:
                    raise ConflictError(
                        f"{network.name!r} is {name!r} under another name, and would read its "
                        f'streams again. If it was renamed, add name="{name}"; to run both, add '
                        f'name="{network.name}"'
                    )

    def _refuse_reset_after_end(self, application: _Application) -> None:
        """Where the last run has ended, a reset starts another, which reads its streams again."""
        if not application.previous:
            return
        for pipeline in application.network.pipelines:
            is_reset = pipeline.id in application.reset and pipeline.start == "oldest"
            if is_reset and self._engine.log[pipeline.source].head.end_offset:
                raise change.RereadError(pipeline)

    async def _change_run(self, application: _Application, run_id: str) -> bool:
        """Change a run, or return False if it ends first.

        A live run is parked for the change, not stopped, so that it goes on after a crash.
        """
        with suppress(change.PartlyCommittedError):
            return await self._park_and_change(application, run_id)
        if not await self._change_after_batch(application, run_id):
            # Starting a run instead would repeat the output, which the caller cannot have expected.
            raise ConflictError(
                f"the run {run_id} has ended while the change waited for its batch; "
                "apply again to start a new run"
            )
        return True

    async def _change_after_batch(self, application: _Application, run_id: str) -> bool:
        """Let a partly committed batch finish under the document that it began with, and then change."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + BATCH_WAIT_S
        while loop.time() < deadline and await self._await_batch(application, run_id):
            with suppress(change.PartlyCommittedError):
                return await self._park_and_change(application, run_id)
        return await self._park_and_change(application, run_id)

    async def _await_batch(self, application: _Application, run_id: str) -> bool:
        """Wait a while for the batch that is in a change's way. Return False if its run is at rest."""
        await self._scheduler.wake(run_id)  # It may have been parked for the change.
        run = self._scheduler.live.get(run_id)
        if run is None or run.state not in ACTIVE:
            return False
        is_refused = partial(
            change.unfinished_batch_refusal, run, application.network, application.reset
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(_RECHECK_S):
                await run.progressed.wait_for(lambda: not is_refused(), Scope())
        return True

    async def _park_and_change(self, application: _Application, run_id: str) -> bool:
        while True:
            async with self._scheduler.hold(run_id) as run:
                if run.state in ENDED:
                    return False
                self._check_change(application, run)
                if application.dry_run:
                    return True
                if run.id not in self._scheduler.live:
                    self._commit_change(application, run)
                    return True
                run.park(self._engine.now() + _CHANGE_S)
            # The run is not held meanwhile, so it can be seen and cancelled while its calls finish.
            await self._scheduler.settled(run)

    def _check_change(self, application: _Application, run: Run) -> None:
        environment = self._scheduler.environment
        network = application.network
        result = application.result
        comparison = change.compare(environment, run, network)
        result["action"] = "changed"
        result["kept"] = comparison.kept
        result["added"] = comparison.added
        result["removed"] = comparison.removed
        result["lost"] = comparison.lost
        if not application.dry_run:
            change.validate(environment, run, network, application.reset)
            self._check_update(application)
        elif {*comparison.lost} - {*application.reset}:
            application.is_refused = True
        elif run.state not in ACTIVE:
            with application.noting_refusal():
                change.validate(environment, run, network, application.reset)
        if application.force:
            return
        with application.noting_refusal():
            change.refuse_rereading(environment, run, network, application.reset)
            given = run.tree.get(RunKey.GIVEN, dict) or {}
            values = given | _changed_values(application)
            has_same_values = value_digests(network, values) == value_digests(network, given)
            # A run that is going has been checked, or forced, with the values that it has.
            if self._goes_on(run) and not (run.state in ACTIVE and has_same_values):
                self._duplicates.check(network, values, run.id)

    def _commit_change(self, application: _Application, run: Run) -> None:
        goes_on = self._goes_on(run)
        values = _changed_values(application)
        change.change(
            self._scheduler.environment, run, application.network, values, application.reset
        )
        self._store(application)
        if goes_on:
            self._scheduler.continue_run(run)

    def _goes_on(self, run: Run) -> bool:
        """Whether a run continues after a change. One that an operator has stopped does not."""
        if run.state is State.STOPPED:
            return self._applied.was_forgotten(run.network.name)
        return run.state is not State.STOPPING

    def _store(self, application: _Application) -> None:
        self._applied.put(application.network.name, application.record)
        self._updates.commit(application.update)

    def _store_for_later_runs(self, application: _Application) -> None:
        self._store(application)
        if before := application.previous_network:
            change.supersede(self._engine, self._scheduler.environment, before, application.network)


def _changed_values(application: _Application) -> dict[str, Any]:
    """Return the values that differ from the last apply's. One that is left out has its default."""
    earlier = application.previous.values if application.previous else {}
    declared = application.network.document.declared
    values = {name: declared[name].value for name in earlier.keys() & declared.keys()}
    values |= application.record.values
    return {
        name: value
        for name, value in values.items()
        if name not in earlier or earlier[name] != value
    }


def _empty_result(name: str, dry_run: bool) -> ApplyResult:
    return {
        "document": name,
        "dry_run": dry_run,
        "action": "unchanged",
        "added": [],
        "kept": [],
        "removed": [],
        "lost": [],
        "shortened": [],
        "run": None,
        "next_turn": None,
        "notes": [],
    }


def _time(seconds: float | None) -> str | None:
    return format_time(seconds) if seconds else None
