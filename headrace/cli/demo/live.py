"""The demo as a server: readings keep coming, a boiler overheats now and then, and an order is stuck."""

import asyncio
import itertools
import math
import random
import tempfile
import time
import webbrowser
from contextlib import ExitStack
from pathlib import Path

import msgspec

import headrace
from headrace.api.serve import ListenAddress, serve
from headrace.cli.demo.show import HOT_SENSOR, SENSORS, start_endpoints
from headrace.node.endpoints import Registration
from headrace.node.node import Node, Settings
from headrace_dscl.values import format_time

_HERE = Path(__file__).parent
_HEAT_PERIOD_S = 120
_OUTAGE_AFTER_S = 45
_TICK_S = 0.5


def show(port: int) -> int:
    """Serve the demo until a signal, and return the exit status."""
    with ExitStack() as stack:
        processes, urls = start_endpoints(stack)

        async def drive(node: Node, link: str) -> None:
            print(f"The console: {link}\nPress Ctrl-C to end.", flush=True)
            await _set_up(node, urls)
            asyncio.get_running_loop().call_later(_OUTAGE_AFTER_S, processes[0].kill)
            await asyncio.gather(_publish_readings(node), asyncio.to_thread(webbrowser.open, link))

        data = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        return serve(data, ListenAddress("127.0.0.1", port), Settings(), drive)


async def _set_up(node: Node, urls: list[str]) -> None:
    """Provide the services, apply the plant's document, and submit two orders, of which one fails."""
    shop = headrace.Service("shop")

    @shop.operation
    def find_address(customer: str) -> str | None:
        return {"c-17": "12 Mill Lane"}.get(customer)

    @shop.operation
    def ship(address: str | None) -> str:
        if address is None:
            raise headrace.Rejected("a parcel needs an address")
        return "shipped"

    node.engine.broker.provide("shop", shop)
    for number, url in enumerate(urls, 1):
        node.endpoints.register("units", f"units-{number}", Registration(url))
    # Short windows give the console something to show at once.
    plant = (_HERE / "plant.xml").read_text()
    plant = plant.replace('"1m"', '"5s"').replace('lateness="5s"', 'lateness="1s"')
    await node.apply("demo", plant)
    for customer in "c-17", "c-99":
        await node.submit((_HERE / "order.xml").read_text(), {"customer": customer})


async def _publish_readings(node: Node) -> None:
    """Publish the last two minutes' readings at once, and then go on in real time."""
    rng = random.Random(1)
    began = time.time()
    for tick in itertools.count():
        now = began - _HEAT_PERIOD_S + tick * _TICK_S
        await asyncio.sleep(max(0, now - time.time()))
        heat = 50 * max(0, math.cos(2 * math.pi * (now - began) / _HEAT_PERIOD_S))
        readings = [
            {
                "ts": format_time(now),
                "site": ("north", "south", "quay")[sensor % 3],
                "sensor": f"boiler-{sensor}",
                "fahrenheit": round(rng.gauss(150 + (heat if sensor == HOT_SENSOR else 0), 4), 1),
                "status": "ok" if rng.random() > 0.01 else "fault",
            }
            for sensor in range(SENSORS)
        ]
        body = msgspec.json.Encoder().encode_lines(readings)
        if tick % 1000 == 7:
            body += b'{"ts": "20'  # A torn line, which becomes a dead letter.
        await node.streams.publish("readings", body)
