"""Hosts and HTTP services over TLS, and credentials in what hosts and pools say."""

import json
import subprocess
import sys

import pytest
import trustme

from support.scripted import reply
from support.server import TOKEN, Server
from support.shell import wait_until
from support.world import document, read_lines

KIT = """
import os, sys
import headrace, pyarrow as pa

service = headrace.Service("kit")

@service.operation
def hello():
    return "hello"

@service.operation
def leak():
    said = " ".join(os.environ.get(n, "") for n in ("DB_PASSWORD", "HEADRACE_TOKEN", "HEADRACE_HOST_TOKEN", "MINE"))
    raise RuntimeError(f"cannot log in with {said}")

@service.operation
def echo(rows: pa.Table):
    print("it is", os.environ["MINE"], flush=True)
    print("it is", os.environ["MINE"], end="", file=sys.stderr, flush=True)
    return rows.append_column("seen", pa.array([os.environ["MINE"]] * len(rows)))
"""


def invoke(service, operation, timeout="20s"):
    call = f'<invoke service="{service}" operation="{operation}" timeout="{timeout}"><result variable="x"/></invoke>'
    return document(call, "x")


@pytest.fixture
def authority(shell):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(shell.folder / "ca.pem")
    shell.env["SSL_CERT_FILE"] = str(shell.folder / "ca.pem")
    return authority


def test_a_service_is_called_over_tls_only_with_a_good_certificate(shell, scripted, authority):
    good = scripted(reply(200, b"7"), certificate=authority.issue_cert("127.0.0.1"))
    bad = {
        "mismatch": scripted(reply(), certificate=authority.issue_cert("other.invalid")),
        "issuer": scripted(reply(), certificate=trustme.CA().issue_cert("127.0.0.1")),
    }
    urls = {"good": good.url} | {name: server.url for name, server in bad.items()}
    shell.write("headrace.toml", "".join(f'services.{n}.url = "{u}"\n' for n, u in urls.items()))
    server = Server(shell).start()
    assert server.ok("POST", "/v1/runs?wait=30s", invoke("good", "o"))["variables"] == {"x": 7}
    spare = "<exceptionHandler><alternative>good</alternative></exceptionHandler></invoke>"
    for name, service in bad.items():
        run = server.ok("POST", "/v1/runs?wait=30s", invoke(name, "o").replace("</invoke>", spare))
        first = server.ok("GET", f"/v1/runs/{run['id']}/attempts")["attempts"][0]
        assert "its certificate is refused" in first["message"]
        assert name in first["message"].partition("refused")[2]
        assert service.seen == []


def test_hosts_serve_over_tls_and_keep_credentials_out_of_logs(shell, authority):
    chain = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    chain.write_to_path(shell.folder / "host.pem")
    shell.write("kit.py", KIT)
    server = Server(shell).start()
    shell.env |= {"DB_PASSWORD": "pw-of-the-db", "HEADRACE_HOST_TOKEN": "token-of-the-host"}
    log = shell.folder / "hosts.log"
    with log.open("a") as file:
        hosts = [
            shell.start("host", "kit:service", "--tls-cert=host.pem", *more, stderr=file)
            for more in (["--name=socket"], ["--name=plain", "--plain"])
        ]
    wait_until(lambda: len(server.ok("GET", "/v1/services")["endpoints"]) == 2)
    said = ""
    for endpoint in server.ok("GET", "/v1/services")["endpoints"]:
        assert endpoint["url"].startswith("https://")
        run = server.ok("POST", "/v1/runs?wait=30s", invoke(endpoint["service"], "hello"))
        assert run["variables"] == {"x": "hello"}
        run = server.ok("POST", "/v1/runs?wait=30s", invoke(endpoint["service"], "leak"))
        said += run["error"]["message"]
    for host in hosts:
        host.terminate()
    assert [host.wait(30) for host in hosts] == [0, 0]
    said += log.read_text()
    assert said.count("cannot log in with [secret] [secret] [secret]") == 4
    assert not any(secret in said for secret in ("pw-of-the-db", "token-of-the-host", TOKEN))


def test_a_host_says_why_it_does_not_trust_its_server(shell, scripted, authority):
    server = scripted(reply(), certificate=trustme.CA().issue_cert("127.0.0.1"))
    shell.env["HEADRACE_URL"] = server.url
    shell.write("kit.py", "def hello(): pass")
    host = shell.start("host", "kit:hello", stdout=subprocess.DEVNULL)
    assert "its certificate is refused" in json.loads(host.stderr.readline())["reason"]
    assert server.seen == []


def test_a_pools_secret_is_in_no_log_error_or_row(shell):
    shell.write("kit.py", KIT)
    shell.write("in.jsonl", '{"i": 1}\n')
    command = json.dumps([sys.executable, "-m", "headrace", "host", "kit:service"])
    shell.write(
        "headrace.toml", f'[services.s]\nenv.MINE.text = "sk-42-pool"\npool.command = {command}'
    )
    text = document(
        """<pipeline from="in" to="out"><invoke service="s" operation="echo"/></pipeline>
        <invoke service="s" operation="leak"/>"""
    )
    files = "--input=in=in.jsonl", "--output=out=o.jsonl"
    _, log = shell.start("run", shell.write("d.xml", text), *files).communicate(timeout=120)
    assert read_lines(shell.folder / "o.jsonl") == [{"i": 1, "seen": "[secret]"}]
    assert log.count("it is [secret]") == 2
    assert "cannot log in" in log
    assert "sk-42-pool" not in log
