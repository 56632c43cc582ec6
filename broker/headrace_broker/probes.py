"""Active probes: a GET of an endpoint's health URL, or else a connection to its port."""

import asyncio
import random
from collections.abc import Callable

from headrace_broker.endpoint_state import EndpointState
from headrace_broker.transports.http import HttpEndpoint

EVERY_S, AGAIN_S = 2.0, 0.5
FAILURES = 2
"""So many in a row take an endpoint down, unless it has never passed."""


async def watch(member: EndpointState, health: str | None, changed: Callable[[bool], None]) -> None:
    assert isinstance(member.endpoint, HttpEndpoint)
    failures, is_up = FAILURES - 1, True
    while True:
        trouble = await member.endpoint.site.probe(health)
        failures = failures + 1 if trouble else 0
        if failures >= FAILURES or not trouble:
            member.sick, member.unreachable = (trouble, "") if health else ("", trouble)
            if is_up == bool(trouble):
                if is_up := not trouble:
                    member.readmit()
                changed(is_up)
        await asyncio.sleep((AGAIN_S if 0 < failures < 20 else EVERY_S) * random.uniform(0.8, 1.2))
