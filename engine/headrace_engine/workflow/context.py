"""The context in which an activity executes, and the one path from there to a service.

A `Context` is passed down through the document. It says which run the work belongs to, in which
branch of the state tree its position is stored, and which variables it sees. A block never changes
its own context: it derives another for its children.

Every call to a service, from an activity or a stage, goes through `Context.call`. That first waits
until the journal is durable, so a service never sees an effect of state that a crash could undo.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any

import xxhash
from msgspec import Struct, field
from msgspec.structs import replace

from headrace_broker.broker import Route
from headrace_broker.calls import Request
from headrace_broker.faults import FailedError, Fault, outcome_after
from headrace_dscl.elements.activities import Activity, Pipeline
from headrace_dscl.elements.parameters import Parameter
from headrace_dscl.expressions.evaluate import Lookup
from headrace_dscl.network import Network
from headrace_engine.crashes.guard import CrashGuard
from headrace_engine.storage.journal import canonical
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Scope
from headrace_engine.workflow.history import CallReport
from headrace_engine.workflow.ports import AlertSink, QueryService, Supervisor
from headrace_engine.workflow.risks import Risks
from headrace_engine.workflow.rulebook import Rulebook
from headrace_engine.workflow.run import Run
from headrace_engine.workflow.variables import Variables

CALL_TIMEOUT_S = 30.0
_SLEEP_MAX_S = 3600.0
"""Timers stand still while a machine sleeps, so a long wait looks at the wall clock this often."""


class Attempt(Struct, frozen=True):
    """Which attempt at a call this is, and how the broker should choose its endpoint."""

    number: int = 1
    avoid: tuple[str, ...] = ()
    """The endpoints at which earlier attempts have failed."""
    prefer: str | None = None
    """The endpoint to try first, for a retry at the same endpoint."""
    waits_for_endpoint: bool = True
    """Whether to wait for an endpoint if none is live. With a fallback at hand, it does not."""
    is_retry: bool = False
    ruled_out: tuple[str, ...] = ()
    """The endpoints that a stage's `<migrate>` has excluded."""


FIRST = Attempt()


class Frame(Struct, frozen=True):
    """What the enclosing activities impose on the work inside them."""

    invariants: tuple[tuple[Activity, Context], ...] = ()
    """The enclosing activities that have an invariant, each with its own context."""
    sagas: tuple[str, ...] = ()
    """The keys of the enclosing activities that may compensate, outermost first."""
    key_suffix: str = ""
    """Goes into idempotency keys, so that work done again after its compensation has new keys."""
    ruled_out: tuple[str, ...] = ()
    """The endpoints that a `<migrate>` of an enclosing activity has excluded."""
    repeats: bool = False
    """The work may make calls without end, so the history keeps only the latest."""
    is_undoing: bool = False
    """The work is part of a compensation."""
    is_resumed: bool = False
    """The work stood here when its last process ended abruptly, so a call may be a repeat."""


class Environment(Struct, frozen=True, kw_only=True):
    """What all runs of one scheduler share, apart from the engine."""

    supervisor: Supervisor
    rulebook: Rulebook
    risks: Risks
    inheritance: StateTree
    """The offsets and state layouts that pipelines with `start="last-run"` hand on."""
    state_locks: set[str] = field(default_factory=set)
    """The owners of keyed state that a running pipeline holds."""
    alerts: Callable[[], AlertSink]
    """Returns the alert manager, which is made on first use, as it imports Arrow."""
    warehouse: Callable[[], QueryService]
    """Returns the warehouse, likewise."""
    run_pipeline: Callable[[Pipeline, Context], Awaitable[None]]
    """Executes a `<pipeline>`, which is the job of the floor above."""
    crash_guard: CrashGuard | None = None
    """A server has one, as it starts the same work again after a crash."""


class Context(Struct):
    """The point in a run at which an activity executes. A block derives one for its children."""

    run: Run
    environment: Environment
    scope: Scope
    tree: StateTree
    """The branch of the innermost iteration or workflow, or else the run's root."""
    variables: Variables
    instances: tuple[StateTree, ...]
    """The branches in which service instances are looked up by name, innermost last."""
    iteration: tuple[int, ...] = ()
    """The iteration of each enclosing loop, from 1, outermost first. Users see it as `turn`."""
    frame: Frame = Frame()

    @property
    def network(self) -> Network:
        return self.run.network

    def waiting(self, kind: str, name: str, reason: str = "") -> AbstractContextManager[None]:
        """Show the run as waiting for something while the block lasts."""
        return self.run.tracker.waiting(kind, name, reason)

    def framed(self, **changes: Any) -> Context:
        """Return a copy with these fields of its frame changed."""
        return replace(self, frame=replace(self.frame, **changes))

    def moved_on(self) -> Context:
        """Return the context for work that follows work of this process, and so is no repeat."""
        return self.framed(is_resumed=False) if self.frame.is_resumed else self

    def key(self, *what: object) -> str:
        """Return an idempotency key for `what` at this position. A retry or a crash keeps it."""
        text = canonical((self.run.id, self.tree.path + self.frame.key_suffix, what))
        return xxhash.xxh3_128_hexdigest(text)

    def locate(self, fault: Fault, activity: str, attempt: Attempt) -> Fault:
        """Return the fault with its activity, iteration and attempt, unless it has them already."""
        if fault.activity:
            return fault
        return replace(fault, activity=activity, turn=self.iteration, attempt=attempt.number)

    async def sleep_until(self, moment: float, activity: str) -> None:
        """Sleep until a time of the engine's clock. The run may be parked meanwhile."""
        while (left_s := moment - self.run.engine.now()) > 0:
            with self.run.tracker.waiting("timer", activity), self.run.tracker.alarm(moment):
                await self.scope.sleep(min(max(left_s, 0.001), _SLEEP_MAX_S))

    async def parameters(
        self, declared: tuple[Parameter, ...], lookup: Lookup | None = None
    ) -> dict[str, Any]:
        """Evaluate the parameters of a call."""
        values = {}
        for parameter in declared:
            if parameter.expr:
                values[parameter.key] = await self.variables.evaluate(parameter.expr, lookup)
            elif parameter.variable:
                values[parameter.key] = self.variables.get(parameter.variable)
            else:
                values[parameter.key] = parameter.value
        return values

    @property
    def priority_and_id(self) -> tuple[int, str]:
        """The run's priority and id, which decide its position in the broker's queues."""
        return self.run.network.document.priority, self.run.id

    async def wait(self, service: str, reason: str, future: asyncio.Future[Any]) -> None:
        """Wait on the broker's behalf, as for an endpoint. Halting the scope ends the wait."""
        self.run.tracker.busy -= 1
        try:
            with self.run.tracker.waiting("service", service, reason):
                await self.scope.wait(future)
            self.scope.check()
        finally:
            self.run.tracker.busy += 1

    async def call(
        self,
        activity: str,
        route: Route,
        request: Request,
        timeout_s: float | None,
        attempt: Attempt,
        inputs: bytes | None = None,
        signature: str | None = None,
        *,
        is_key_durable: bool = False,
    ) -> Any:
        """Call a service, once all that has led to this call is durable.

        The attempt's record keeps `inputs`. With a `signature` it also keeps the result, which a
        rerun may reuse. `is_key_durable` says that a crash now would only repeat this call under
        the same key, so that it need not wait for the disk.
        """
        run = self.run
        engine = run.engine
        risks = self.environment.risks
        request.attempt = attempt.number
        route.avoid = attempt.avoid
        route.prefer = attempt.prefer
        route.patient = attempt.waits_for_endpoint
        route.is_retry = attempt.is_retry
        route.ruled_out = attempt.ruled_out + self.frame.ruled_out
        run.tracker.busy += 1
        try:
            if is_key_durable:
                await asyncio.sleep(0)  # A function that never waits must not hold the event loop.
            else:
                await engine.journal.durable(self.scope.flow.queue)
            self.scope.check()
            started = engine.now()
            try:
                result = await engine.broker.call(route, request, timeout_s or CALL_TIMEOUT_S, self)
            except FailedError as error:
                outcome = outcome_after(request.earlier, error.fault)
                fault = replace(error.fault, outcome=outcome, key=request.key)
                fault = self.locate(fault, activity, attempt)
                route.endpoint = fault.endpoint
                if fault.kind != "constraint":
                    self.record(activity, attempt, route, started, fault, inputs)
                    if risks.is_used:
                        risks.learn(route, request, engine.now() - started, has_failed=True)
                raise FailedError(fault) from None
        finally:
            run.tracker.busy -= 1
        self.record(activity, attempt, route, started, None, inputs, signature, result)
        if risks.is_used:
            risks.learn(route, request, engine.now() - started, has_failed=False)
        return result

    def record(
        self,
        activity: str,
        attempt: Attempt,
        route: Route,
        started: float | None,
        fault: Fault | None,
        inputs: bytes | None,
        signature: str | None = None,
        result: Any = None,
    ) -> None:
        """Add an attempt at this point to the run's history. A reused result has no `started`."""
        report = CallReport(
            activity,
            self.iteration,
            attempt.number,
            attempt.avoid,
            self.frame.repeats,
            route,
            started,
            fault,
            inputs,
            signature,
            result,
        )
        self.run.history.record(report)
