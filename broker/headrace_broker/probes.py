"""Active probes: a GET of an endpoint's health URL, or else a connection to its port."""

import asyncio
from collections.abc import Callable

from headrace_broker.backoff import jittered
from headrace_broker.endpoint_state import EndpointState
from headrace_broker.transports.http import HttpEndpoint

_INTERVAL_S = 2.0
_FAILING_INTERVAL_S = 0.5
_QUICK_PROBES = 20
"""After this many failures in a row, an endpoint is probed at the usual interval again."""
_JITTER = 0.8, 1.2
_FAILURES_TO_DOWN = 2
"""This many failures in a row take an endpoint down. One is enough if it has never passed."""


async def watch(state: EndpointState, health: str | None, changed: Callable[[bool], None]) -> None:
    """Probe an endpoint until cancelled. Call `changed(is_up)` when it goes down or comes back."""
    assert isinstance(state.endpoint, HttpEndpoint)
    failures = _FAILURES_TO_DOWN - 1
    was_up = True
    while True:
        error = await state.endpoint.site.probe(health)
        failures = failures + 1 if error else 0
        is_up = not error
        if is_up or failures >= _FAILURES_TO_DOWN:
            state.health_error = error if health else ""
            state.unreachable = "" if health else error
            if is_up != was_up:
                was_up = is_up
                if is_up:
                    state.readmit()
                changed(is_up)
        interval_s = _FAILING_INTERVAL_S if 0 < failures < _QUICK_PROBES else _INTERVAL_S
        await asyncio.sleep(jittered(interval_s, _JITTER))
