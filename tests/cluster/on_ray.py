"""The scenario that test_ray.py runs inside a network namespace of its own."""

import json
import os
import signal
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from ray.cluster_utils import Cluster

from support import examples
from support.brokers import Minio, Postgres
from support.receiver import Receiver
from support.server import Server
from support.shell import Shell, is_gone, wait_until
from support.world import document

assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "this network has a way out"


POOL = f"""
[services.where]
env = {{ GIVEN = "by the operator" }}
pool.command = [{json.dumps(sys.executable)}, "-m", "headrace", "host", "where:where"]
pool.policy = "idle"
pool.ray = {{ cpus = 0.5, gpus = 1 }}
"""
WHERE = """import os, headrace
where = headrace.Service("where")
@where.operation
def ask() -> list:
    return [os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], os.environ["GIVEN"]]
"""


def scenario(shell, postgres, minio, receiver, machines):
    shell.write("headrace.toml", examples.CONFIG + POOL)
    shell.write("where.py", WHERE)
    server = Server(shell).start("--data", "alone")
    alone = examples.results(server, receiver, 1)
    server.process.kill()

    def nodes(state=None):
        result = shell("cluster", "status", "--json")
        assert result.stdout.startswith("{"), result
        return [
            node for node in json.loads(result.stdout)["nodes"] if state in (None, node["state"])
        ]

    def all_are_up():
        return sorted(node["state"] for node in nodes()) == ["helping", "helping", "leading"]

    def at(node):
        server.port = urlsplit(node["url"]).port
        shell.env["HEADRACE_URL"] = node["url"]
        return server

    def pooled():
        text = document(
            '<invoke service="where" operation="ask"><result variable="r"/></invoke>', "r"
        )
        run = server.ok("POST", "/v1/runs?wait=50s", text)
        assert run["variables"]["r"], run
        return run["variables"]["r"]

    refused = shell("cluster", "up", "--store", postgres.url + "-not", "--data", "data")
    assert (refused.returncode, "does not exist" in refused.stderr) == (2, True), refused
    started = shell(
        "cluster",
        "up",
        "--store",
        postgres.url,
        "--data",
        "data",
        "--segments",
        minio.bucket,
        "--config",
        "headrace.toml",
    )
    assert started.stdout.count("helping") == 2, started
    assert len({node["machine"] for node in nodes()}) == 3
    wait_until(lambda: len(at(nodes("helping")[0]).ok("GET", "/v1/nodes")["helpers"]) == 2)
    together = examples.results(server, receiver, 8)
    assert [
        (name, together[name], alone[name]) for name in alone if together[name] != alone[name]
    ] == []
    assert all(alone.values()) and minio.segments()
    assert {alert[0] for alert in alone["alerts"]} == {"hot", "refunds", "running-cold"}

    endpoint, *told = pooled()
    assert told == ["0", "by the operator"]
    server.submit(document('<pipeline from="in" to="out"><filter where="n > 0"/></pipeline>'))
    server.publish("in", [{"n": 1}])

    (first,) = nodes("leading")
    machines.remove_node(
        next(m for m in machines.worker_nodes if m.node_id.startswith(first["machine"])),
        allow_graceful=False,
    )
    wait_until(lambda: is_gone(first["pid"]) and is_gone(endpoint))
    wait_until(all_are_up, 90)
    at(first).publish("in", [{"n": 2}])

    (second,) = nodes("leading")
    os.kill(second["pid"], signal.SIGKILL)
    wait_until(all_are_up)
    assert at(second).events("out", 2) == [{"n": 1}, {"n": 2}]

    last = [*nodes(), {"pid": pooled()[0]}]
    assert shell("cluster", "down").stdout == "Ended: node-1, node-2, node-3\n"
    assert nodes() == []
    wait_until(lambda: all(is_gone(process["pid"]) for process in last))


if __name__ == "__main__":
    os.environ |= Minio.env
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
            machines.add_node(num_cpus=2, num_gpus=1, **small)
        os.environ["RAY_ADDRESS"] = machines.address
        with (
            closing(Shell(Path.home())) as shell,
            closing(Postgres()) as postgres,
            closing(Minio()) as minio,
            closing(Receiver()) as receiver,
        ):
            scenario(shell, postgres, minio, receiver, machines)
    finally:
        machines.shutdown()
    print("done")
