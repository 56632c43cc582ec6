"""What HTTP, SOAP and commands can answer, proxies, and secrets in replies, against real servers."""

import base64
import json

import msgspec
import pytest
from yarl import URL

from headrace_broker.broker import Broker, Route
from headrace_broker.calls import Request
from headrace_broker.config import ServiceConfig
from headrace_broker.faults import FailedError, outcome_after
from headrace_broker.provision import Provision
from headrace_broker.proxies import proxy_for
from headrace_dscl.errors import InvalidError
from support.scripted import HANG_UP, reply
from support.world import document, read_lines


class Impatient:
    priority_and_id = 0, "run"


async def call(config, folder=None, operation="o", earlier="", timeout_s=20):
    """The result of one call of a service that is declared so, or its fault."""
    broker = Broker()
    declared = msgspec.convert(config, ServiceConfig)
    Provision(broker.registry, "s", declared, folder, ()).start(float, probing=False)
    request = Request("invoke", operation, {}, "the-key", "0" * 32, earlier=earlier)
    try:
        return await broker.call(Route("s", patient=False), request, timeout_s, Impatient())
    except FailedError as error:
        return error.fault
    finally:
        await broker.registry.close()


def ending(fault):
    return fault.kind, outcome_after("", fault)


@pytest.mark.parametrize(
    ("media_type", "body", "result"),
    [
        ("text/plain", b"OK", "OK"),
        ("text/html; charset=windows-1252", b"\x80 5", "€ 5"),
        ("text/plain", b'{"a": 1}', {"a": 1}),
        ("application/json", b'\xef\xbb\xbf{"a": 1}', {"a": 1}),
        ("application/json; charset=ISO-8859-1", b'"Z\xfcrich"', "Zürich"),
        ("application/json; charset=utf-16", '"Zürich"'.encode("utf-16"), "Zürich"),
    ],
)
async def test_a_reply_is_read_in_its_charset(scripted, media_type, body, result):
    assert await call({"url": scripted(reply(200, body, media_type)).url}) == result


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (reply(200, b'{"a": '), ("error", "applied")),
        (reply(200, b'"Z\xfcrich"'), ("error", "applied")),
        (reply(200, b"1", "text/plain; charset=runes"), ("error", "applied")),
        (reply(303, Location="/result"), ("error", "applied")),
        (HANG_UP, ("unavailable", "unknown")),
        (reply(502), ("unavailable", "unknown")),
        (reply(504), ("unavailable", "unknown")),
        (reply(503), ("unavailable", "")),
        (reply(408), ("unavailable", "")),
        (reply(409), ("rejected", "")),
        (reply(500, b"x", "text/plain; charset=runes"), ("error", "")),
    ],
)
async def test_a_failure_says_whether_the_call_may_have_been_applied(scripted, answer, expected):
    server = scripted(answer)
    assert (ending(await call({"url": server.url})), len(server.seen)) == (expected, 1)


async def test_a_409_to_a_repeated_key_is_waited_out_within_the_timeout(scripted):
    server = scripted(reply(409), reply(409), reply(200, b"7"))
    assert await call({"url": server.url}, earlier="unknown") == 7
    assert {seen.headers["Idempotency-Key"] for seen in server.seen} == {"the-key"}
    fault = await call({"url": scripted(reply(409)).url}, earlier="unknown", timeout_s=0.3)
    assert ending(fault) == ("timeout", "unknown")


ACCEPTED = reply(202, Location="/job")


@pytest.mark.parametrize(
    ("poll", "last_path"),
    [
        (reply(502, Location="/maintenance"), "/job"),
        (reply(503), "/job"),
        (HANG_UP, "/job"),
        (reply(302, Location="/result"), "/result"),
        (reply(307, Location="/result"), "/result"),
    ],
)
async def test_polling_goes_on_through_an_outage_and_a_redirect(scripted, poll, last_path):
    server = scripted(ACCEPTED, poll, reply(200, b"7"))
    assert await call({"url": server.url}) == 7
    assert (server.methods, server.seen[-1].path) == (["POST", "GET", "GET"], last_path)


@pytest.mark.parametrize(
    ("status", "outcome"), [(404, "unknown"), (401, "unknown"), (500, "unknown"), (422, "")]
)
async def test_only_a_refusal_shows_that_an_accepted_job_has_failed(scripted, status, outcome):
    assert ending(await call({"url": scripted(ACCEPTED, reply(status)).url}))[1] == outcome


def test_batches_go_once_to_services_that_only_acknowledge_them(shell, scripted):
    text, empty = scripted(reply(200, b"OK", "text/plain")), scripted(reply(204))
    shell.write(
        "headrace.toml",
        f"""services.a.url = "{text.url}"\nservices.b.url = "{empty.url}"
        services.c.operations.o = ["sh", "-c", "echo ran >> runs; echo done"]""",
    )
    rows = [{"i": i, "o": {"x": [i]}} for i in range(3)]
    shell.write("in.json", json.dumps(rows))
    stages = "".join(f'<invoke service="{name}" operation="o"/>' for name in "abc")
    shell.write("d.xml", document(f'<pipeline from="in" to="out">{stages}</pipeline>'))
    shell.run("d.xml", "--input=in=in.json", "--output=out=out.jsonl")
    assert read_lines(shell.folder / "out.jsonl") == rows
    assert (text.methods, empty.methods) == (["POST"], ["POST"])
    assert (shell.folder / "runs").read_text() == "ran\n"


@pytest.mark.parametrize(
    ("line", "outcome"), [("exit 1", ""), ("kill -9 $$", "unknown"), ("echo no", "applied")]
)
async def test_a_command_says_whether_it_may_have_been_applied(tmp_path, line, outcome):
    config = {"operations": {"o": {"command": ["sh", "-c", line], "output": "json"}}}
    assert ending(await call(config, tmp_path)) == ("error", outcome)


WSDL = """<definitions xmlns="http://schemas.xmlsoap.org/wsdl/" targetNamespace="urn:t" xmlns:t="urn:t"
    xmlns:s="http://schemas.xmlsoap.org/wsdl/soap/" xmlns:x="http://www.w3.org/2001/XMLSchema">
  <types><x:schema targetNamespace="urn:t">
    <x:element name="in"><x:complexType><x:sequence/></x:complexType></x:element>
    <x:element name="out" type="x:string"/></x:schema></types>
  <message name="in"><part name="p" element="t:in"/></message>
  <message name="out"><part name="p" element="t:out"/></message>
  <portType name="P">
    <operation name="tell"><input message="t:in"/></operation>
    <operation name="ask"><input message="t:in"/><output message="t:out"/></operation></portType>
  <binding name="B" type="t:P"><s:binding style="document" transport="http://schemas.xmlsoap.org/soap/http"/>
    <operation name="tell"><input><s:body use="literal"/></input></operation>
    <operation name="ask"><input><s:body use="literal"/></input><output><s:body use="literal"/></output></operation>
  </binding>
  <service name="S"><port name="p" binding="t:B"><s:address location="{url}"/></port></service>
</definitions>"""
ENVELOPE = """<e:Envelope xmlns:e="http://schemas.xmlsoap.org/soap/envelope/">
    <e:Body><out xmlns="urn:t">Zürich</out></e:Body></e:Envelope>"""
DECLARED = '<?xml version="1.0" encoding="ISO-8859-1"?>' + ENVELOPE


async def soap_call(server, folder, operation):
    (folder / "s.wsdl").write_text(WSDL.format(url=server.url))
    return await call({"wsdl": "s.wsdl"}, folder, operation)


@pytest.mark.parametrize(
    ("operation", "answer", "result"),
    [
        ("tell", reply(200), None),
        ("tell", reply(204), None),
        ("ask", reply(200, ENVELOPE.encode("latin-1"), "text/xml; charset=ISO-8859-1"), "Zürich"),
        ("ask", reply(200, DECLARED.encode("latin-1"), "text/xml"), "Zürich"),
        ("ask", reply(200, DECLARED.encode(), "text/xml; charset=utf-8"), "Zürich"),
    ],
)
async def test_soap_takes_one_way_replies_and_charsets(
    scripted, tmp_path, operation, answer, result
):
    assert await soap_call(scripted(answer), tmp_path, operation) == result


async def test_a_soap_reply_that_cannot_be_read_was_applied(scripted, tmp_path):
    assert ending(await soap_call(scripted(reply(200, b"OK")), tmp_path, "ask")) == (
        "error",
        "applied",
    )


async def test_calls_go_through_the_proxy_with_nothing_from_netrc(scripted, monkeypatch, tmp_path):
    proxy = scripted(reply(200, b"7"), reply(403))
    (tmp_path / "netrc").write_text("default login me password from-netrc")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in "HTTP_PROXY", "HTTPS_PROXY":
        monkeypatch.setenv(name, proxy.url.replace("//", "//me:for-the-proxy@"))
    assert await call({"url": "http://service.invalid"}) == 7
    (seen,) = proxy.seen
    assert (seen.path, "Authorization" in seen.headers) == ("http://service.invalid/o", False)
    assert base64.b64decode(seen.headers["Proxy-Authorization"].split()[1]) == b"me:for-the-proxy"
    fault = await call({"url": "https://service.invalid"})
    assert (ending(fault), proxy.methods[-1]) == (("unavailable", ""), "CONNECT")
    assert "CONNECT with 403" in fault.message
    assert "for-the-proxy" not in fault.message
    assert await call({"url": scripted(reply(200, b"8")).url}) == 8


@pytest.mark.usefixtures("scripted")
def test_no_proxy_and_loopback_are_direct(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", ".in.invalid, port.invalid:81, 192.0.2.0/25")
    direct = ["a.in.invalid", "port.invalid:81", "192.0.2.7", "localhost:1", "127.0.0.2", "[::1]"]
    proxied = ["min.invalid", "port.invalid", "192.0.2.200"]
    assert [host for host in direct + proxied if proxy_for(URL(f"http://{host}"))] == proxied
    assert proxy_for(URL("https://min.invalid")) is None
    monkeypatch.setenv("HTTP_PROXY", "socks5://proxy.invalid")
    with pytest.raises(InvalidError, match="HTTP_PROXY is not"):
        proxy_for(URL("http://min.invalid"))


async def through(scripted, password, value, status=200):
    server = scripted(reply(status, json.dumps(value).encode()))
    url = server.url.replace("//", f"//ada:{password}@")
    return await call({"url": url, "headers": {"X-Tenant": {"text": password}}})


@pytest.mark.parametrize(
    ("password", "value"),
    [
        ("guest", {"role": "guest", "guest": ["guest", "guest"], "note": "a guest came"}),
        ("guest", {"key": "guest", "bypass": "guest", "url": "/rooms?for=guest"}),
        ("password", {"password": None, "hint": "reset your password"}),
        ("12345", {"zip": "12345", "count": 12345, "share": 0.12345}),
        ("true", {"ok": True}),
        ("admin123", {"user": "admin1234"}),
    ],
)
async def test_data_that_resembles_a_secret_stays_as_it_is(scripted, password, value):
    assert await through(scripted, password, value) == value


@pytest.mark.parametrize(
    ("password", "echo"),
    [
        ("guest", {"password": "guest"}),
        ("guest", {"dbPassword": "guest"}),
        ("guest", {"headers": {"x-tenant": ["guest"]}}),
        ("guest", {"env": {"HTTP_X_TENANT": "guest"}}),
        ("guest", [["X-Tenant", "guest"]]),
        ("guest", [{"name": "X-Tenant", "value": "guest"}]),
        ("guest", {"raw": "X-Tenant: guest\r\n", "url": "http://ada:guest@a/?token=guest"}),
        ("guest", {"body": '{"password": "guest"}', "seen": "Bearer guest"}),
        ("guest", {"seen": "Basic " + base64.b64encode(b"ada:guest").decode()}),
        ("12345", {"password": 12345}),
        ("hunter2", {"seen": "it was hunter2"}),
    ],
)
async def test_an_echo_of_a_secret_is_hidden(scripted, password, echo):
    seen = json.dumps(await through(scripted, password, echo))
    assert ("[secret]" in seen, password in seen) == (True, False), seen


async def test_a_failure_loses_every_mention_of_a_secret(scripted):
    assert (
        await through(scripted, "guest", "guest is wrong", 401)
    ).message == '"[secret] is wrong"'
