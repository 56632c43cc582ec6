"""The server as HTTP specifies it: HEAD, 405, problem codes and content codings.

Also, no message or log line contains a credential.
"""

import asyncio
import gzip
import http.client
import json
import re
import socket
import zlib
from contextlib import closing

import aiohttp
import pyarrow as pa
import pytest

import headrace
from headrace.api import problems
from headrace_engine.workflow.lifecycle import ConflictError
from support.server import TOKEN, Server
from support.shell import Shell, wait_until

LINES = b"".join(b'{"n": %d}\n' % n for n in range(3))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("http"))
    yield Server(shell).start()
    shell.close()


def answer(server, method, path, body=None, **options):
    with closing(server.connect(method, path, body, **options)) as connection:
        return connection.getresponse()


def methods_by_path(server):
    paths = server.ok("GET", "/v1/openapi.json")["paths"]
    return {re.sub("{.*?}", "x", path): {*map(str.upper, paths[path])} for path in paths}


def test_head_answers_as_get_does_with_the_same_token_and_no_body(server):
    paths = [path for path, methods in methods_by_path(server).items() if "GET" in methods]
    paths += ["/", "/v1/streams/x/events?follow=true", "/v1/dead-letters?run=unknown"]
    publisher = server.ok("POST", "/v1/tokens", {"scopes": ["publish"]})["token"]
    statuses = set()
    # A body after any HEAD, or one that did not end, would spoil the next answer on this connection.
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        for path in paths:
            for token in TOKEN, publisher, "wrong":
                connection.request("HEAD", path, headers={"Authorization": f"Bearer {token}"})
                head = connection.getresponse()
                head.read()
                got = answer(server, "GET", path, token=token)
                assert head.status == got.status, path
                assert head.headers["Content-Type"] == got.headers["Content-Type"], path
                statuses.add(head.status)
    assert statuses == {200, 401, 403, 404}
    assert server("HEAD", "/healthz", token=None).status == 200


def test_a_wrong_method_gets_405_with_allow_but_only_with_a_token(server):
    for path, methods in (methods_by_path(server) | {"/": {"GET"}}).items():
        allowed = methods | {"HEAD"} if "GET" in methods else methods
        for method in {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"} - allowed:
            refusal = answer(server, method, path)
            assert refusal.status == 405, (method, path)
            assert {*refusal.headers["Allow"].split(", ")} == allowed
            assert refusal.headers["Content-Type"] == "application/problem+json"
            stranger = answer(server, method, path, token=None)
            if path in ("/", "/healthz"):
                assert stranger.status == 405
            else:
                assert (stranger.status, stranger.headers["Allow"]) == (401, None)
    for path in "/elsewhere", "/v1/%0A":
        assert [server("GET", path, token=token).status for token in (TOKEN, None)] == [404, 401]


def test_each_kind_of_refusal_has_its_own_code(server):
    reader = server.ok("POST", "/v1/tokens", {"scopes": ["read"]})["token"]
    finished = server.submit("<dscl><composition/></dscl>", "wait=20s")
    server.publish("codes", [{"n": 1}], Idempotency_Key="once")
    refusals = {
        "idempotency_key_reused": server(
            "POST",
            "/v1/streams/codes/events",
            {"n": 2},
            Content_Type="application/json",
            Idempotency_Key="once",
        ),
        "invalid_request": server("GET", "/v1/runs?limit=many"),
        "invalid_value": server("GET", f"/v1/runs/{finished}?wait=soon"),
        "invalid_document": server("POST", "/v1/runs", "<dscl><invok/></dscl>"),
        "unauthorised": server("GET", "/v1/runs", token="wrong"),
        "forbidden": server("GET", "/v1/tokens", token=reader),
        "not_found": server("GET", "/v1/runs/unknown"),
        "no_such_route": server("GET", "/v1/elsewhere"),
        "method_not_allowed": server("PATCH", "/v1/runs"),
        "conflict": server("POST", f"/v1/runs/{finished}/start"),
        "unsupported_media_type": server(
            "POST", "/v1/streams/codes/events", LINES, Content_Type="image/png"
        ),
        "unsupported_encoding": publish(server, "codes", LINES, "compress"),
    }
    assert [reply.json["code"] for reply in refusals.values()] == list(refusals)


async def test_the_clients_error_has_the_code_of_the_refusal(server):
    async with headrace.Client(server.url, TOKEN) as client:
        with pytest.raises(headrace.ApiError) as raised:
            await client.run("unknown")
    assert (raised.value.status, raised.value.code) == (404, "not_found")


def test_an_exception_with_a_code_keeps_the_status_of_its_base_class():
    class BusyError(ConflictError):
        code = "busy"

    response = problems.from_error(BusyError("try later"))
    assert (response.status, json.loads(response.body)["code"]) == (409, "busy")


def publish(server, stream, body, coding):
    return server(
        "POST",
        f"/v1/streams/{stream}/events",
        body,
        Content_Type="application/x-ndjson",
        Content_Encoding=coding,
    )


PACKED = {
    "identity": LINES,
    "gzip": gzip.compress(LINES),
    "x-gzip": gzip.compress(LINES),
    "X-GZIP": gzip.compress(LINES[:5]) + gzip.compress(LINES[5:]),
    "deflate": zlib.compress(LINES),
    "br": pa.compress(LINES, "brotli", asbytes=True),
    "zstd": pa.compress(LINES, "zstd", asbytes=True),
    "zstd, gzip": gzip.compress(pa.compress(LINES, "zstd", asbytes=True)),
}


@pytest.mark.parametrize("coding", PACKED)
def test_a_body_is_unpacked_whole_or_not_stored(server, coding):
    stream = f"packed-{[*PACKED].index(coding)}"
    if coding != "identity":
        cut = publish(server, stream, PACKED[coding][:-3], coding)
        assert (cut.status, "is not sound" in cut.json["detail"]) == (400, True)
    assert publish(server, stream, PACKED[coding], coding).json == {"accepted": 3, "rejected": 0}
    assert server.events(stream) == [{"n": 0}, {"n": 1}, {"n": 2}]


def test_json_bodies_and_documents_are_unpacked_too(server):
    grant = gzip.compress(json.dumps({"scopes": ["read"]}).encode())
    assert server.ok("POST", "/v1/tokens", grant, Content_Encoding="x-gzip")["scopes"] == ["read"]
    text = gzip.compress(b'<dscl name="packed"><composition/></dscl>')
    assert server.ok("POST", "/v1/check", text, Content_Encoding="x-gzip")["name"] == "packed"


def test_an_unknown_coding_and_a_body_that_unpacks_too_large_are_refused(server):
    refusal = publish(server, "refused", LINES, "compress")
    assert (refusal.status, "'compress' is unknown" in refusal.json["detail"]) == (415, True)
    told = answer(server, "POST", "/v1/check", LINES, Content_Encoding="compress").headers
    assert told["Accept-Encoding"] == "gzip, x-gzip, deflate, br, zstd"
    assert publish(server, "refused", LINES, "gzip, gzip, gzip").status == 415
    assert publish(server, "refused", gzip.compress(b"\n" * 2**20) * 65, "gzip").status == 413
    assert server.events("refused") == server("GET", "/v1/dead-letters?stream=refused").lines == []


@pytest.mark.parametrize("ending", [b"\r", b"\0", b"x" * 9000], ids=["CR", "NUL", "too long"])
def test_a_malformed_request_is_logged_without_its_token(server, ending):
    """A token that is read from a file with Windows line breaks ends in a CR."""
    before = server.log.read_text().count("malformed request")
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(
            b"GET /v1/runs HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer %b%b\r\n\r\n"
            % (TOKEN.encode(), ending)
        )
        assert b" 400 " in connection.recv(100)
    assert TOKEN not in server.log.read_text()
    wait_until(lambda: server.log.read_text().count("malformed request") > before)
    assert all(json.loads(line) for line in server.log.read_text().splitlines())


def test_a_token_that_is_given_for_its_id_is_not_repeated(server):
    token = server.ok("POST", "/v1/tokens", {"scopes": ["read"]})["token"]
    result = server.shell("token", "revoke", token)
    assert (result.returncode, "no token has that id" in result.stderr) == (1, True)
    assert token not in result.stderr


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HEADRACE_URL", "http://me:hunter2@127.0.0.1:{}"),
        ("HEADRACE_URL", "http://127.0.0.1:{}/#sign-in=hunter2"),
        ("HEADRACE_URL", "postgresql://127.0.0.1:{}/db?password=hunter2"),
        ("HEADRACE_TOKEN", "hunter2\n"),
    ],
)
def test_a_command_names_the_variable_that_is_wrong_and_not_its_value(server, shell, name, value):
    shell.env |= {"HEADRACE_URL": server.url, name: value.format(server.port)}
    result = shell("streams")
    assert (result.returncode, name in result.stderr) == (2, True)
    assert "hunter2" not in result.stderr


def test_a_node_refuses_a_url_of_its_own_that_has_a_password(server, shell):
    shell.env["HEADRACE_TOKEN"] = TOKEN
    store = f"postgresql://me:hunter2@127.0.0.1:{server.port}/db"
    url = f"http://me:hunter2@127.0.0.1:{server.port}"
    result = shell("serve", "--port", 0, "--store", store, "--url", url)
    assert (result.returncode, "--url must be like" in result.stderr) == (2, True)
    assert "hunter2" not in result.stderr


async def test_the_clients_error_for_an_answer_that_is_not_http_has_no_token():
    async def babble(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"SSH-2.0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(babble, "127.0.0.1") as other:
        url = f"http://127.0.0.1:{other.sockets[0].getsockname()[1]}"
        async with headrace.Client(url, "hunter2") as client:
            with pytest.raises(aiohttp.ClientError) as raised:
                await client.run("any")
    assert "hunter2" not in repr(raised.value)


def test_the_overview_and_the_metrics_show_a_pipelines_lag(server):
    pipeline = '<pipeline activityID="copy" from="lagging" to="copied"/>'
    run = server.submit(f'<dscl name="lag"><composition>{pipeline}</composition></dscl>')
    server.publish("lagging", [{"n": 1}, {"n": 2}])
    server.events("copied", 2)
    assert server.ok("GET", "/v1/overview")["pipelines"] == [
        {"run": run, "document": "lag", "id": "copy", "stream": "lagging", "read": 2, "lag": 0}
    ]

    server.ok("POST", f"/v1/runs/{run}/stop?wait=20s")
    server.publish("lagging", [{"n": 3}, {"n": 4}, {"n": 5}])
    assert server.ok("GET", "/v1/overview")["pipelines"] == []
    gauge = 'headrace_consumer_lag{document="lag",kind="pipeline",name="copy",stream="lagging"} 3.0'
    assert gauge in server("GET", "/metrics").body.decode().splitlines()
