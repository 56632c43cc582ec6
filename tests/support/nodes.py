"""Several nodes on one PostgreSQL, and work for them."""

import http.client
import itertools
import json
import sys
import threading
import time
from contextlib import closing, suppress

from support.server import Server
from support.shell import ROOT, wait_until

CHAIN = """<dscl name="chain"><variables><variable name="n"><value type="int">0</value></variable></variables><composition>
<loop while="n &lt; 5"><invoke service="math" operation="add"><parameter name="a" variable="n"/>
<parameter name="b" expr="1"/><result variable="n"/></invoke></loop></composition></dscl>"""
BATCH = 500


def leader(postgres, nodes):
    def holder():
        (url,) = postgres.query(
            "SELECT CASE WHEN until > now() THEN holder END FROM headrace.owner"
        )[0]
        return next((node for node in nodes if node.url == url), None)

    wait_until(holder)
    return holder()


def answers(node):
    with suppress(OSError, http.client.HTTPException):
        return node("GET", "/healthz").status < 300


class Load(threading.Thread):
    """Publishes and submits, repeating a request at the next node until it is acknowledged."""

    def __init__(self, nodes):
        super().__init__(daemon=True)
        self.nodes, self.done, self.is_over = itertools.cycle(nodes), 0, False
        self.node = nodes[-1]

    def insist(self, path, body, **headers):
        while True:
            with suppress(OSError, http.client.HTTPException):
                connection = self.node.connect(
                    "POST", path, body, Idempotency_Key=f"{self.done}", **headers
                )
                with closing(connection):
                    connection.sock.settimeout(1)
                    if connection.getresponse().status < 300:
                        return
            self.node = next(self.nodes)
            time.sleep(0.05)

    def run(self):
        while not self.is_over:
            events = "".join(json.dumps({"n": self.done * BATCH + n}) + "\n" for n in range(BATCH))
            self.insist("/v1/streams/in/events", events, Content_Type="application/x-ndjson")
            self.insist("/v1/runs", CHAIN)
            self.done += 1

    def goes_on(self, count=20):
        goal = self.done + count
        wait_until(lambda: self.done >= goal, 60)


def three_nodes(shell, postgres):
    """Each reaches the database by a wire of its own.

    With segments on S3 each has its own data directory too, as it would on its own machine.
    """
    nodes, wires = [Server(shell, f"node-{n}") for n in range(3)], {}
    for number, node in enumerate(nodes):
        wires[node] = shell.spawn(
            sys.executable, "-P", ROOT / "tests/support/wire.py", postgres.port
        )
        node.store = postgres.url.replace(
            f":{postgres.port}/", f":{int(wires[node].stdout.readline())}/"
        )
        node.options = ["--store", node.store]
        if "HEADRACE_SEGMENTS" in shell.env:
            node.options += ["--data", f"data-{number}"]
        node.start(*node.options)
    for node in nodes:
        wait_until(lambda node=node: answers(node))
    return nodes, wires
