"""The example documents on a server, and all that comes of them."""

import json
import random
from datetime import UTC, datetime

from support.shell import EXAMPLES, wait_until

CONFIG = f"""
[tables.customers]
url = {json.dumps(str(EXAMPLES / "payments/customers.csv"))}
"""
_HOSTED = ("math", "units", "counter", "risk")
_ANSWERING = ("venue", "ward", "tickets", "solver", "travel")
_CALLING = {
    "count": "", "instance": "", "concert": "set=sold=10000", "trip": "", "solver": "",
    "casualty": "set=wound=true",
}  # fmt: skip


def _time(seconds):
    return datetime.fromtimestamp(1_770_000_000 + seconds, UTC).isoformat()


def _reading(rng, n):
    return {
        "id": n - (n % 50 == 49), "ts": _time(n // 10 - rng.choice([0] * 99 + [90])), "timestamp": _time(n),
        "sensor": f"s{n % 7}", "status": "ok", "value": 40 + n // 4000 * 5,
        "temp": 95 if n % 7 == 3 and 9000 < n < 20_000 else rng.randrange(70),
    }  # fmt: skip


def _order(rng, n):
    country = rng.choice(["NO", "DE", "FR"])
    refunded = country == "FR" and n % 2 == 0
    return {"ts": _time(n * 4), "country": country, "city": f"{country}{n % 5}", "amount": n, "refunded": refunded}  # fmt: skip


def results(server, receiver, partitions):
    """`receiver` stands in for the services that examples/services.py lacks."""
    hosts = [server.shell.start("host", f"examples.services:{name}") for name in _HOSTED]
    for name in _ANSWERING:
        server.register(name, receiver)
    wait_until(
        lambda: len(server.ok("GET", "/v1/services")["endpoints"]) >= len(_HOSTED + _ANSWERING)
    )
    declared = "".join(
        f'<stream name="{name}" key="{key}" partitions="{partitions}"/>'
        for name, key in {"readings": "sensor", "orders": "city", "payments": "customer_id"}.items()
    )
    server.submit(f"<dscl><streams>{declared}</streams><composition/></dscl>")
    for name, query in _CALLING.items():
        server.submit((EXAMPLES / f"{name}.xml").read_text(), query)
    for name in "window", "machine", "plant", "sales", "payments/payments":
        server.submit((EXAMPLES / f"{name}.xml").read_text())

    rng = random.Random(1)
    for first in range(0, 40_000, 10_000):
        server.publish("readings", [_reading(rng, n) for n in range(first, first + 10_000)])
        server.publish("orders", [_order(rng, n) for n in range(first, first + 10_000)])
    for name in "refunds", "payments":
        text = (EXAMPLES / f"payments/{name}.csv").read_text()
        server.ok("POST", f"/v1/streams/{name}/events", text, Content_Type="text/csv")
    for name in "readings", "orders", "refunds", "payments":
        server.ok("POST", f"/v1/streams/{name}/end")

    runs = {
        name: server.run(name, "60s")
        for name in (*_CALLING, "window", "machine", "sales", "payments")
    }
    wait_until(lambda: server("GET", "/v1/runs/plant.ticket").status == 200)
    found = {name: (run["state"], run["variables"]) for name, run in runs.items()}
    for name, sql in {
        "minutes": "select sensor, window_start, n, round(avg_f, 6), max_f, revision from minutes",
        "hours": "select window_start, n, round(mean, 6) from hours",
        "scored": "from scored",
        "alerts": "select distinct name, key::text, state from alerts where name not like 'headrace.%'",
    }.items():
        found[name] = server.ok("POST", "/v1/query", {"sql": f"{sql} order by all"})["rows"]
    asked = {"by": ["country", "day"], "where": "city != 'NO1'"}
    found["cube"] = server.ok("POST", "/v1/cubes/sales/query", asked)["rows"]
    for host in hosts:
        host.terminate()
    return found
