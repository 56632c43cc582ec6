"""Where in a run some work is, and the one way from there to a service."""

import asyncio
from typing import TYPE_CHECKING, Any

import msgspec
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from headrace_broker.broker import Route
from headrace_broker.calls import Request
from headrace_broker.faults import FailedError, Fault, outcome_after
from headrace_dscl.elements.activities import Activity
from headrace_dscl.elements.parameters import Parameter
from headrace_dscl.expressions.evaluate import Lookup
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Scope
from headrace_engine.workflow.variables import Variables

if TYPE_CHECKING:
    from headrace_engine.workflow.run import Run

CALL_TIMEOUT_S = 30.0
_NAP_MAX_S = 3600.0
"""Timers stand still while a machine sleeps, so a long wait looks at the wall clock this often."""
canonical = msgspec.json.Encoder(order="sorted").encode


class Attempt(Struct, frozen=True):
    number: int = 1
    avoid: tuple[str, ...] = ()
    prefer: str | None = None
    patient: bool = True
    """Whether to wait for an endpoint where none is live."""
    is_retry: bool = False
    ruled_out: tuple[str, ...] = ()


FIRST = Attempt()


class Frame(Struct, frozen=True):
    """What the activities around some work mean for it."""

    watchers: "tuple[tuple[Activity, Context], ...]" = ()
    """Those that require something always."""
    sagas: tuple[str, ...] = ()
    """The keys of those that may compensate, outermost first."""
    salt: str = ""
    """Tells calls from those that have been compensated."""
    ruled_out: tuple[str, ...] = ()
    repeats: bool = False
    """There may be no end of its calls, so only the last are kept."""
    is_undoing: bool = False
    is_resumed: bool = False
    """The work stood here when its last process ended abruptly, so a call may be a repeat."""


class Context(Struct):
    run: "Run"
    scope: Scope
    tree: StateTree
    variables: Variables
    instances: tuple[StateTree, ...]
    """Where instances are looked up by name, innermost last."""
    turn: tuple[int, ...] = ()
    frame: Frame = Frame()

    def framed(self, **changes: Any) -> "Context":
        return replace(self, frame=replace(self.frame, **changes))

    def moved_on(self) -> "Context":
        """For work that follows what this process has done, and so cannot have begun before."""
        return self.framed(is_resumed=False) if self.frame.is_resumed else self

    def key(self, *what: object) -> str:
        """A name for something here that is the same after a retry or a crash."""
        text = canonical((self.run.id, self.tree.path + self.frame.salt, what))
        return xxhash.xxh3_128_hexdigest(text)

    def locate(self, fault: Fault, activity: str, attempt: Attempt) -> Fault:
        """Say where a fault arose, unless it arose further in."""
        return (
            fault
            if fault.activity
            else replace(fault, activity=activity, turn=self.turn, attempt=attempt.number)
        )

    async def sleep_until(self, moment: float, activity: str) -> None:
        while (left_s := moment - self.run.engine.now()) > 0:
            with self.run.waiting("timer", activity), self.run.alarm(moment):
                await self.scope.sleep(min(max(left_s, 0.001), _NAP_MAX_S))

    async def parameters(
        self, declared: tuple[Parameter, ...], lookup: Lookup | None = None
    ) -> dict[str, Any]:
        values = {}
        for parameter in declared:
            if parameter.expr:
                values[parameter.key] = await self.variables.evaluate(parameter.expr, lookup)
            else:
                values[parameter.key] = (
                    self.variables.get(parameter.variable)
                    if parameter.variable
                    else parameter.value
                )
        return values

    @property
    def standing(self) -> tuple[int, str]:
        return self.run.network.document.priority, self.run.id

    async def wait(self, service: str, reason: str, future: asyncio.Future[Any]) -> None:
        """The broker keeps a call waiting by this."""
        self.run.busy -= 1
        try:
            with self.run.waiting("service", service, reason):
                await self.scope.wait(future)
            self.scope.check()
        finally:
            self.run.busy += 1

    async def call(
        self,
        activity: str,
        route: Route,
        request: Request,
        timeout_s: float | None,
        attempt: Attempt,
        inputs: bytes | None = None,
        signature: str | None = None,
    ) -> Any:
        """Call a service, once all that has led to this call is durable.

        `inputs` go in its record, and with a `signature` so does the result, for a rerun.
        """
        run, engine = self.run, self.run.engine

        route.avoid, route.prefer, route.patient = attempt.avoid, attempt.prefer, attempt.patient
        route.is_retry, request.attempt = attempt.is_retry, attempt.number
        route.ruled_out = attempt.ruled_out + self.frame.ruled_out
        run.busy += 1
        try:
            await engine.journal.durable()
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
                    run.record(activity, self, attempt, route, started, fault, inputs)
                    if engine.risks:
                        engine.risks.learn(route, request, engine.now() - started, True)
                raise FailedError(fault) from None
        finally:
            run.busy -= 1
        run.record(activity, self, attempt, route, started, None, inputs, signature, result)
        if engine.risks:
            engine.risks.learn(route, request, engine.now() - started, False)
        return result
