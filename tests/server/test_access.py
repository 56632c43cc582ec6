"""Tokens, TLS, the allow-list, limits, and bad requests."""

import re
import ssl
import sys
import urllib.request
from contextlib import closing

import trustme

from support.server import TOKEN
from support.world import document

CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance,unsupported_method"
)
SCOPES = ["read", "publish", "register", "signal", "operate"]


def test_every_route_refuses_a_missing_token_and_a_wrong_scope(server):
    tokens = {
        scope: server.ok("POST", "/v1/tokens", {"scopes": [scope]})["token"] for scope in SCOPES
    }
    paths = server.ok("GET", "/v1/openapi.json")["paths"]
    routes = [
        (method.upper(), re.sub("{.*?}", "x", path), about["security"])
        for path in paths
        for method, about in paths[path].items()
    ]
    assert len(routes) > 30
    assert [path for _, path, security in routes if not security] == ["/healthz"]
    for method, path, security in [*routes[1:], ("GET", "/elsewhere", None)]:
        for token in None, "wrong":
            reply = server(method, path, token=token)
            assert (reply.status, reply.media_type) == (401, "application/problem+json")
        needed = security[0]["token"][0] if security else None
        for scope in SCOPES if needed else ():
            if scope != needed and not (scope == "operate" and needed in ("read", "signal")):
                assert server(method, path, token=tokens[scope]).status == 403, (
                    method,
                    path,
                    scope,
                )


def test_a_token_is_stored_hashed_and_can_be_revoked(server, shell):
    made = server.ok("POST", "/v1/tokens", {"scopes": ["read"], "name": "grafana"})
    assert server.restart()("GET", "/metrics", token=made["token"]).status == 200
    data = shell.folder / "headrace-data"
    for path in data, *data.iterdir():
        assert path.stat().st_mode & 0o077 == 0
        assert path.is_dir() or not re.search(
            f"{made['token']}|{TOKEN}".encode(), path.read_bytes()
        )
    server.ok("DELETE", f"/v1/tokens/{made['id']}")
    assert server("GET", "/metrics", token=made["token"]).status == 401


def test_tls(server, shell):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(shell.folder / "cert.pem")
    issued.private_key_pem.write_to_path(shell.folder / "key.pem")
    server.restart("--tls-cert", "cert.pem", "--tls-key", "key.pem")
    with urllib.request.urlopen(
        f"https://127.0.0.1:{server.port}/healthz", context=context
    ) as response:
        assert response.status == 200


def test_a_document_calls_only_urls_that_the_operator_has_named(server, shell):
    endpoint = shell.endpoint()
    literal = document(f'<invoke instance-gsh="{endpoint.url}" operation="add"/>')
    indirect = document(
        '<invoke instance-ref="u" operation="sleep"><parameter name="seconds" expr="0"/></invoke>',
        "u",
    )

    def error(url):
        return (server.ok("POST", f"/v1/runs?wait=10s&set=u={url}", indirect)["error"] or {}).get(
            "kind"
        )

    assert (server("POST", "/v1/runs", literal).status, error(endpoint.url)) == (400, "denied")
    shell.write("headrace.toml", f'allow = ["{endpoint.url}/api"]')
    server.restart()
    assert [error(endpoint.url + path) for path in ("", "/apiary", "/api/../x")] == ["denied"] * 3
    assert endpoint.count == 0
    assert error(endpoint.url + "/api/v1") == "rejected"
    server.register("s", endpoint)
    assert error(endpoint.url) is None


def test_bad_requests_get_problems_that_name_the_cause(server):
    for path, body, said in [
        ("/v1/runs", document("<invok/>"), "did you mean 'invoke'"),
        ("/v1/runs?wait=soon", document(""), "not a duration"),
        ("/v1/runs?strat=false", document(""), "strat"),
        ("/v1/runs?set=n=x", document("", "n:int=1"), "not of type int"),
        ("/v1/runs", '<dscl schedule="often"><composition/></dscl>', "no schedule"),
        ("/v1/tokens", {"scopes": ["all"]}, "scopes"),
    ]:
        reply = server("POST", path, body)
        assert (reply.status, reply.media_type) == (400, "application/problem+json")
        assert said in reply.json["detail"]
    assert server.ok("GET", "/v1/runs")["runs"] == []
    with closing(server.connect("POST", "/v1/runs", Content_Length=str(2**30))) as connection:
        assert connection.getresponse().status == 413


def test_schemathesis_finds_no_server_error_and_no_answer_outside_the_description(server, shell):
    (shell.folder / "api.json").write_bytes(server("GET", "/v1/openapi.json").body)
    options = f"--checks {CHECKS} --max-examples 15 --seed 1 --phases coverage,fuzzing --exclude-path /v1/events"
    # Following a stream has no end, so it is ended here.
    shell.write("schemathesis.toml", '[parameters]\n"query.follow" = "false"\n')
    command = [
        sys.executable,
        "-m",
        "schemathesis.cli",
        "run",
        "api.json",
        "--url",
        server.url,
        "-H",
        f"Authorization: Bearer {TOKEN}",
    ]
    process = shell.spawn(
        *command,
        *options.split(),
        "--request-timeout",
        "5",
        "--suppress-health-check",
        "filter_too_much",
    )
    printed, errors = process.communicate(timeout=240)
    assert (process.returncode, "passed" in printed) == (0, True), printed[-4000:] + errors
    assert "request failed" not in server.log.read_text()
