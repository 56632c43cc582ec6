"""One Headrace with its data directory: what a server serves, and what a program embeds."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from msgspec import Struct

from headrace.config import Config
from headrace.language import VOCABULARY
from headrace.node.alerts import Alerts
from headrace.node.catalog import Catalog
from headrace.node.documents import Documents
from headrace.node.endpoints import Endpoints
from headrace.node.errors import RequestError, validate_name
from headrace.node.event_bus import EventBus
from headrace.node.health import HealthMonitor
from headrace.node.receipts import Keep, Receipts
from headrace.node.retention import Retention
from headrace.node.streams import Streams
from headrace.node.why import Why
from headrace.runtime import Runtime
from headrace.text import Typed
from headrace_broker.rewriting import physical
from headrace_broker.signatures import mismatches
from headrace_dscl.errors import DocumentError, InvalidError, Problem, suggest
from headrace_dscl.network import Network
from headrace_dscl.values import conform, format_time, from_setting
from headrace_engine.runtime.change import change
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.stages import ALERTS, BUILT_IN
from headrace_engine.storage import RunFilter
from headrace_engine.tasks import Scope
from headrace_engine.workflow.history import HISTORY_ATTEMPTS, AttemptEvent, attempt_event
from headrace_engine.workflow.lifecycle import ENDED, ConflictError, Event, State
from headrace_engine.workflow.run import Run
from headrace_engine.workflow.view import RunView, shown_state, view
from headrace_services.connectors import manager

_TICK_S = 0.5
_SWEEP_S = 60.0
_CHANGEABLE = (State.INITIALISED, State.STOPPED, State.FAILED)


class Settings(Struct, frozen=True):
    config: Path | None = None
    retain_runs_s: float = 30 * 86_400
    reserve_bytes: int = 256 * 2**20


class Node:
    """A server without its HTTP: a runtime, and all that operators can do to it. See `embed`."""

    def __init__(
        self,
        runtime: Runtime,
        directory: Path,
        settings: Settings,
        named: Config,
        *,
        news: EventBus,
        receipts: Receipts,
        endpoints: Endpoints,
        streams: Streams,
        catalog: Catalog,
        documents: Documents,
        retention: Retention,
        alerts: Alerts,
        why: Why,
        watch: HealthMonitor,
    ) -> None:
        self.engine = runtime.engine
        self.runs = runtime.scheduler
        self.warehouse = runtime.warehouse
        self.directory = directory
        self.config = named
        self.news = news
        self.receipts = receipts
        self.endpoints = endpoints
        self.streams = streams
        self.catalog = catalog
        self.documents = documents
        self.retention = retention
        self.alerts = alerts
        self.why = why
        self.watch = watch
        self.trying = asyncio.Lock()
        self.closing = Scope()
        """Halts when the node begins to drain, which ends whatever follows a stream."""
        self._settings = settings
        self._validated: object = None

    def compile(self, document: str | bytes, name: str) -> Network:
        source = document.encode() if isinstance(document, str) else document
        return self._validate(self.engine.compile(source, name), name)

    async def check(self, draft: bytes, name: str) -> Network:
        """The same, off the event loop, and not kept."""
        return self._validate(await self.engine.work(Network, draft, name, VOCABULARY), name)

    def _validate(self, network: Network, name: str) -> Network:
        if (
            self._validated == (version := (network, self.engine.broker.registry.version))
            and not network.streams
        ):
            return network
        validate_name("document", network.name)
        problems = [
            Problem(step.line, error.message, error.hint)
            for step, error in mismatches(network, self.engine.broker.registry.offers)
        ]
        problems += manager.problems(
            network,
            list(manager.bindings_of(network)),
            self.streams.ties.connectors,
            self.streams.ties.apart_from(network.name),
        )
        hint = "register it as an endpoint, or add it to allow in headrace.toml"
        problems += [
            Problem(line, "the operator has not allowed this URL", hint)
            for line, url in network.urls
            if not self.endpoints.allows(url)
        ]
        problems += self.config.unknown_channels(network)
        for step in network.steps.values():
            for stream in {*step.streams_written()} & {*BUILT_IN} - {ALERTS}:
                problems.append(
                    Problem(
                        step.line, f"the stream {stream!r} is Headrace's own", "write to another"
                    )
                )
        if problems:
            raise DocumentError(name, problems)
        self._validated = version
        return network

    def compile_for(self, run: Run, document: str | bytes) -> Network:
        """Another version of a run's document."""
        family, workflow = run.network.family, run.network.workflow
        if (network := self.compile(document, family)).name != family:
            raise RequestError(f"the document is named {network.name!r}, and the run's {family!r}")
        if workflow and workflow not in network.workflows:
            raise RequestError(f"the document has no workflow {workflow!r}")
        return network.rooted(workflow) if workflow else network

    async def submit(
        self,
        document: str | bytes,
        values: Mapping[str, Any] | None = None,
        *,
        start: bool = True,
        key: str | None = None,
        name: str = "document",
        wait_s: float = 0,
    ) -> RunView:
        """Make a run, and answer as `run` does. `name` serves if the document has none."""
        network = self.compile(document, name)
        given, made = conformed(network, values or {}), []

        async def create(keep: Keep) -> str:
            self.catalog.declare(network)
            made.append(run := self.runs.create(network, given, start))
            keep(run.id)
            return run.id

        run_id = await self.receipts.once("run", key, network.source + repr(given).encode(), create)
        if wait_s or not made:
            return await self.run(run_id, wait_s)
        seen = view(made[0])
        await self.engine.journal.durable()
        return seen

    async def apply(
        self,
        name: str,
        document: str | bytes,
        values: Mapping[str, Any] | None = None,
        *,
        reset: Collection[str] = (),
        dry_run: bool = False,
    ) -> dict[str, Any]:
        network = self.compile(document, name)
        if network.name != name:
            raise RequestError(f"the document is named {network.name!r}, not {name!r}")
        wanted = list(manager.bindings_of(network))
        tie_notes = self.streams.ties.preview(name, wanted)
        answer = await self.documents.apply(
            network, conformed(network, values or {}), reset, dry_run
        )
        if answer["action"] == "unchanged" and not self.streams.ties.has_declared(name, wanted):
            answer["action"] = "changed"
            tie_notes.append("its streams are tied again as it declares")
            if not dry_run:
                self.streams.ties.declare(name, wanted)
                await self.engine.journal.durable()
        answer["notes"] += tie_notes
        known = {
            name
            for name, r in self.engine.broker.registry.balancers.items()
            if r.members or r.is_growing
        }
        answer["notes"] += [
            f"the service {service!r} has no endpoint, so calls will wait; {suggest(service, known, 'register one')}"
            for service in sorted({*network.services} - known)
        ]
        return answer

    async def run(self, name: str, wait_s: float = 0) -> RunView:
        """A run by its id or its document's name, once it is at rest or `wait_s` has passed."""
        run_id = await self.runs.find(name)
        if wait_s and (rested := await self.runs.until_at_rest(run_id, wait_s)):
            seen = view(rested)
            if rested.state is not State.FINISHED:  # It may have moved again since.
                await self.engine.journal.durable()
            return seen
        async with self.runs.hold(run_id) as run:
            return view(run)

    async def command(self, name: str, event: Event) -> RunView:
        """Start, stop, resume or cancel a run."""
        async with self.runs.hold(name) as run:
            if event == "cancel":
                await self.runs.cancel(run)
            elif event == "stop":
                run.stop()
            else:
                self.runs.launch(run, event)
            return view(run)

    async def signal(
        self, name: str, signal: str, value: Any = None, *, key: str | None = None
    ) -> str:
        """Send a signal, and give the run's id."""
        return await self._tell(self.runs.signal, "signal", name, signal, value, key)

    async def raise_exception(
        self, name: str, exception: str, value: Any = None, *, key: str | None = None
    ) -> str:
        return await self._tell(self.runs.raise_exception, "exception", name, exception, value, key)

    async def _tell(
        self,
        act: Callable[[Run, str, Any], None],
        kind: str,
        run_name: str,
        name: str,
        value: Any,
        key: str | None,
    ) -> str:
        async def send(keep: Keep) -> str:
            async with self.runs.hold(run_name) as run:
                act(run, validate_name(kind, name), value)
                keep(run.id)
                return run.id

        return str(
            await self.receipts.once(f"{kind} {run_name} {name}", key, repr(value).encode(), send)
        )

    async def change(
        self,
        name: str,
        document: str | bytes | None,
        values: Mapping[str, Any],
        reset: Collection[str] = (),
    ) -> RunView:
        async with self.runs.hold(name) as run:
            network = self.compile_for(run, document) if document else run.network
            if run.state not in _CHANGEABLE:
                raise ConflictError(
                    f"cannot change a run that is {shown_state(run)}"
                    + "; stop it first" * (run.state not in ENDED)
                )
            change(self.runs.environment, run, network, conformed(network, values), reset)
            self.catalog.declare(network)
            return view(run)

    async def source(self, name: str, is_physical: bool = False) -> bytes:
        async with self.runs.hold(name) as run:
            network, now = run.network, asyncio.get_running_loop().time()
        return (
            physical(network, self.engine.broker.registry, now) if is_physical else network.source
        )

    async def history(
        self, name: str, activity: str | None = None, limit: int = HISTORY_ATTEMPTS
    ) -> list[AttemptEvent]:
        run_id = await self.runs.find(name)
        await self.engine.journal.durable()
        records = [
            r for r in await self.engine.store.attempts(run_id) if activity in (None, r.activity)
        ]
        return [attempt_event(record) for record in records[-limit:]]

    async def listing(
        self,
        name: str | None,
        state: str | None,
        before: str | None,
        limit: int,
        parent: str | None = None,
    ) -> dict[str, Any]:
        """A page of runs, newest first. `next` is the `before` of the following page."""
        # A run that waits in memory is stored as running.
        states = (
            ()
            if state is None
            else (State.RUNNING, State.WAITING)
            if state == State.WAITING
            else (state,)
        )
        records = await self.engine.store.runs(
            RunFilter(None, name, states, before, parent=parent and await self.runs.find(parent)),
            limit,
        )
        runs = [
            {
                "id": r.id,
                "name": r.name,
                "state": shown,
                "started": format_time(r.started),
                "ended": r.ended and format_time(r.ended),
                "parent": r.parent,
            }
            for r in records
            if state
            in (
                None,
                shown := shown_state(self.runs.live[r.id]) if r.id in self.runs.live else r.state,
            )
        ]
        return {"runs": runs, "next": records[-1].id if len(records) == limit else None}

    async def command_all(
        self, event: Event, name: str | None, states: tuple[str, ...]
    ) -> list[str]:
        """Gives the runs that took it."""

        async def give(run_id: str) -> None:
            with suppress(ConflictError, UnknownError):
                taken.append((await self.command(run_id, event))["id"])

        taken: list[str] = []
        before = None
        while records := await self.engine.store.runs(
            RunFilter(name=name, states=states, before=before), 200
        ):
            await asyncio.gather(*(give(record.id) for record in records))
            before = records[-1].id
        return taken

    async def drain(self) -> None:
        self.closing.halt()
        await self.runs.drain()

    async def keep_house(self) -> NoReturn:
        swept = -_SWEEP_S
        while True:
            if not self.closing.halted:
                await self.documents.take_turns()
                await self.retention.run_loop()
            if abs((now := self.engine.expiry_clock()) - swept) >= min(
                _SWEEP_S, self._settings.retain_runs_s
            ):
                swept = now
                await self.receipts.expire()
                old = RunFilter(states=ENDED, ended_before=now - self._settings.retain_runs_s)
                while records := await self.engine.store.runs(old, 500):
                    self.engine.journal.changes.dropped += [record.id for record in records]
                    self.engine.journal.changes.cleared += [record.id for record in records]
                    self.alerts.orphan({record.id for record in records})
                    await self.engine.journal.durable()
            await asyncio.sleep(_TICK_S)


def conformed(network: Network, values: Mapping[str, Any]) -> dict[str, Any]:
    declared, found = network.document.declared, {}
    for name, value in values.items():
        if name not in declared:
            raise RequestError(
                f"the document has no variable {name!r}; {suggest(name, declared, 'declare it first')}"
            )
        try:
            found[name] = (
                from_setting(str(value), declared[name].type)
                if isinstance(value, Typed)
                else conform(value, declared[name].type)
            )
        except InvalidError as error:
            raise RequestError(f"cannot set {name!r}: {error.message}") from None
    return found
