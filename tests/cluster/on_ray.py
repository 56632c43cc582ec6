"""What test_ray.py runs inside its own network."""

import json
import os
import signal
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from ray.cluster_utils import Cluster

from support.brokers import Postgres
from support.server import Server
from support.shell import Shell, is_gone, wait_until
from support.world import document

assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "this network has a way out"


def scenario(shell, postgres, machines):
    server = Server(shell)

    def nodes(state=None):
        result = shell("cluster", "status", "--json")
        assert result.stdout.startswith("{"), result
        return [
            node for node in json.loads(result.stdout)["nodes"] if state in (None, node["state"])
        ]

    def is_whole():
        return sorted(node["state"] for node in nodes()) == [
            "standing by",
            "standing by",
            "working",
        ]

    def at(node):
        server.port = urlsplit(node["url"]).port
        return server

    refused = shell("cluster", "up", "--store", postgres.url + "-not", "--data", "data")
    assert (refused.returncode, "does not exist" in refused.stderr) == (2, True), refused
    started = shell("cluster", "up", "--store", postgres.url, "--data", "data")
    assert started.stdout.count("standing by") == 2, started
    assert len({node["machine"] for node in nodes()}) == 3
    at(nodes("standing by")[0]).submit(
        document('<pipeline from="in" to="out"><filter where="n > 0"/></pipeline>')
    )
    server.publish("in", [{"n": 1}])

    (first,) = nodes("working")
    machines.remove_node(
        next(m for m in machines.worker_nodes if m.node_id.startswith(first["machine"])),
        allow_graceful=False,
    )
    wait_until(lambda: is_gone(first["pid"]))
    wait_until(is_whole, 90)
    at(first).publish("in", [{"n": 2}])

    (second,) = nodes("working")
    os.kill(second["pid"], signal.SIGKILL)
    wait_until(is_whole)
    assert at(second).events("out", 2) == [{"n": 1}, {"n": 2}]

    last = nodes()
    assert shell("cluster", "down").stdout == "Ended: node-1, node-2, node-3\n"
    assert (nodes(), all(is_gone(node["pid"]) for node in last)) == ([], True)


if __name__ == "__main__":
    quick = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 1000,
        "health_check_failure_threshold": 3,
    }
    small = {"object_store_memory": 80 * 2**20, "node_ip_address": "127.0.0.1"}
    machines = Cluster(
        True,
        head_node_args={
            "num_cpus": 0,
            "include_dashboard": False,
            "_system_config": quick,
            **small,
        },
    )
    try:
        for _ in range(3):
            machines.add_node(num_cpus=2, **small)
        os.environ["RAY_ADDRESS"] = machines.address
        with closing(Shell(Path.home())) as shell, closing(Postgres()) as postgres:
            scenario(shell, postgres, machines)
    finally:
        machines.shutdown()
    print("done")
