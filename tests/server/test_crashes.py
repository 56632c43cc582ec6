"""At least fifty times `kill -9`, under publishers, pipelines and workflows."""

import http.client
import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.shell import EXAMPLES
from support.world import assert_accounted_for, document

WATCH = document("""<pipeline from="in" to="out">
  <emit to="copy"/>
  <window time="t" size="1m" by="who" lateness="0s"><aggregate name="n">count(*)</aggregate></window>
</pipeline>""")
COUNT = (
    (EXAMPLES / "count.xml")
    .read_text()
    .replace(
        "</loop>",
        '</loop><wait signal="go"/><wait signal="go" timeout="1ms"><exceptionHandler><skip/></exceptionHandler></wait>',
    )
)


@pytest.mark.long
def test_every_acknowledged_event_and_command_is_there_once(server, shell):
    server.register("math", endpoint := shell.endpoint())
    watch, over = server.submit(WATCH), threading.Event()
    acknowledged = Counter()

    def insist(request, *arguments, **options):
        while True:
            try:
                return request(*arguments, **options)
            except OSError, http.client.HTTPException:
                time.sleep(0.02)

    def publisher(who):
        for number in itertools.takewhile(lambda _: not over.wait(0.005), itertools.count()):
            event = {
                "who": who,
                "number": number,
                "t": f"2026-03-01T{number // 3600:02}:{number // 60 % 60:02}:{number % 60:02}Z",
            }
            insist(server.publish, "in", [event], Idempotency_Key=f"{who} {number}")
            acknowledged[who] += 1
            yield who, number

    def submitter():
        for number in itertools.takewhile(lambda _: not over.wait(0.05), itertools.count()):
            run = insist(server.ok, "POST", "/v1/runs", COUNT, Idempotency_Key=str(number))["id"]
            insist(server.ok, "POST", f"/v1/runs/{run}/signals/go", Idempotency_Key="once")
            acknowledged["runs"] += 1
            yield run

    rng = random.Random(1)
    with ThreadPoolExecutor() as pool:
        clients = [
            pool.submit(list, work) for work in (publisher("a"), publisher("b"), submitter())
        ]
        try:
            for kills in range(200):
                # A busy machine gets less done between two kills, so it needs more of them.
                if kills >= 50 and acknowledged["a"] > 100 and acknowledged["runs"] > 20:
                    break
                time.sleep(rng.uniform(0.02, 0.3))
                server.restart()
        finally:
            over.set()
        a, b, runs = (client.result() for client in clients)

    server.ok("POST", "/v1/streams/in/end")
    assert_accounted_for(server.run(watch, "30s"))
    for stream in "in", "copy":
        assert sorted((event["who"], event["number"]) for event in server.events(stream)) == a + b
    last = {(row["who"], int(row["window_start"][14:16])): row["n"] for row in server.events("out")}
    assert last == Counter((who, number // 60) for who, number in a + b)
    assert len(a) > 100 < len(runs) * 5

    assert [
        run["id"] for run in server.ok("GET", "/v1/runs?name=count&limit=1000")["runs"]
    ] == runs[::-1]
    for run in map(lambda name: server.run(name, "30s"), runs):  # noqa: C417
        assert (run["state"], run["variables"]["total"], run["activities"][-1]["skips"]) == (
            "finished",
            45,
            1,
        )
    assert len({call["key"] for call in endpoint.calls}) == 10 * len(runs)
