"""What the operator declares in headrace.toml: REST, SOAP and commands, and the secrets beside them."""

import base64
import json
import sys
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import quote

import pytest

from support import soap_server
from support.server import Server
from support.shell import Endpoint, is_gone, wait_until
from support.world import document, read_lines

KEY = "sk-live/4242+Zq"
REST = """
[services.crm]
url = "{url}/v2"
headers.X-API-Key = {{ env = "KEY" }}
operations.customer = "GET /customers/{{id}}?expand={{expand}}&v=1"
operations.rename = "PUT /customers/{{id}}"
operations.get = "GET /{{what}}"
operations.echo = "GET /echo/{{status}}"
operations.work = "POST /jobs"
"""


def invoke(service, operation, more="", **parameters):
    given = "".join(
        f'<parameter name="{name}" expr="{expr}"/>' for name, expr in parameters.items()
    )
    return f'<invoke service="{service}" operation="{operation}" {more}>{given}<result variable="x"/></invoke>'


def result(shell, composition):
    return shell.run(shell.write("d.xml", document(composition, "x")))["variables"]["x"]


def error(shell, composition):
    return shell.run(shell.write("d.xml", document(composition, "x")), status=1)["error"]


@pytest.fixture
def rest(shell):
    shell.env["KEY"] = KEY
    shell.write("headrace.toml", REST.format(url=(rest := shell.rest_server()).url))
    return rest


def test_parameters_fill_the_path_the_query_and_the_body_as_text(shell, rest):
    seen = result(
        shell, invoke("crm", "customer", id="'a/../b?c#'", expand="['x&amp;y', 'z']", page=2, v=9)
    )
    assert seen["path"] == "/v2/customers/a%2F..%2Fb%3Fc%23?expand=x%26y&expand=z&v=1&page=2"
    assert result(shell, invoke("crm", "customer", id=7))["path"] == "/v2/customers/7?v=1"
    seen = result(shell, invoke("crm", "rename", id=7, name="'Åsa'"))
    assert (seen["method"], json.loads(seen["body"])) == ("PUT", {"name": "Åsa"})
    for value in "'..'", "''", "null":
        assert error(shell, invoke("crm", "customer", id=value))["kind"] == "rejected"
    assert rest.count == 3


def test_a_rows_other_columns_stay_out_of_the_url(shell, rest):
    shell.write("in.jsonl", '{"id": 1, "card": "4111"}\n')
    shell.write(
        "d.xml",
        document(
            '<pipeline from="in"><invoke service="crm" operation="customer" each="row"/></pipeline>'
        ),
    )
    shell.run("d.xml", "--input", "in=in.jsonl")
    assert [call["path"] for call in rest.calls] == ["/v2/customers/1?v=1"]


def test_long_work_is_polled_with_the_key_and_only_on_its_own_host(shell, rest):
    assert result(shell, invoke("crm", "work"))["path"] == "/v2/results/1"
    assert "points away" in error(shell, invoke("crm", "get", what="'elsewhere'"))["message"]


@pytest.mark.parametrize(
    ("what", "said"), [("page", "not JSON"), ("endless", "over 64 MiB"), ("deep", "not JSON")]
)
def test_a_reply_that_cannot_be_used_is_an_exception_of_its_activity(shell, rest, what, said):
    found = error(shell, invoke("crm", "get", 'activityID="ask"', what=f"'{what}'"))
    assert (found["kind"], found["activity"]) == ("error", "ask")
    assert said in found["message"]


def test_a_reply_of_the_wrong_shape_is_an_exception_of_its_activity(shell, rest):
    text = document(invoke("crm", "customer", id=1), "x:int=0")
    assert (
        "is not of type int" in shell.run(shell.write("d.xml", text), status=1)["error"]["message"]
    )
    shell.write("in.jsonl", '{"id": 1}\n')
    shell.write(
        "d.xml", document('<pipeline from="in"><invoke service="crm" operation="work"/></pipeline>')
    )
    shell.run("d.xml", "--input=in=in.jsonl", "--dead-letters=dead.jsonl", status=3)
    assert "not an array of rows" in read_lines(shell.folder / "dead.jsonl")[0]["reason"]


def test_a_key_that_is_echoed_is_in_no_log_store_or_reply(shell, rest):
    server, said = Server(shell).start(), b""
    calls = (
        invoke("crm", "echo", status=200),
        invoke("crm", "echo", status=500),
        invoke("crm", "get", what="'page'"),
    )
    for call in calls:
        run = server.ok("POST", "/v1/runs?wait=30s", document(call, "x"))
        assert "[secret]" in json.dumps(run)
        for path in "", "/attempts", "/document?physical=true":
            said += server("GET", f"/v1/runs/{run['id']}{path}").body
    physical = server(
        "GET", f"/v1/runs/{server.submit(document(calls[0], 'x'))}/document?physical=true"
    ).body
    assert server.ok("POST", "/v1/runs?wait=30s", physical)["state"] == "finished"
    said += server("GET", "/v1/services").body + server.log.read_bytes()
    said += b"".join(file.read_bytes() for file in (shell.folder / "headrace-data").iterdir())
    for trace in (
        "sk-live",
        "4242+",
        quote("/4242", safe=""),
        base64.b64encode(f"k:{KEY}".encode()).decode()[4:16],
    ):
        assert trace.encode() not in said


def test_only_secrets_are_hidden_wherever_they_are_declared(shell, rest):
    more = """headers.X-Author = "alice-smith"
        headers.X-Partition-Key = "tenant-42"
        headers.X-Token = { text = "public-42", secret = false }
        operations.find = "GET /find?api_key=hunter2-hunter2"
    """
    shell.write("headrace.toml", REST.format(url=rest.url) + more)
    seen = result(shell, invoke("crm", "find", q="'alice-smith.tenant-42.public-42'"))
    assert seen["path"] == "/v2/find?api_key=[secret]&q=alice-smith.tenant-42.public-42"


def test_an_instance_is_called_with_the_credentials_of_the_service_that_made_it(shell):
    url = (endpoint := shell.endpoint()).url
    shell.write(
        "headrace.toml",
        "".join(f'[services.{n}]\nurl = "{url}"\nheaders.X-Who = "{n}"\n' for n in "ab"),
    )
    make = '<createService service="b" instance-name="c"><parameter name="start" expr="1"/></createService>'
    result(
        shell, invoke("a", "add", a=1, b=1) + make + '<querySDE instance-name="c" sdName="value"/>'
    )
    assert [call["who"] for call in endpoint.calls] == ["a", "b", "b", "b"]


def test_a_document_cannot_send_the_key_anywhere_but_to_the_named_operations(shell, rest):
    server = Server(shell).start()
    for url in f"{rest.url}/v2/admin", f"{rest.url}/v2/%2e%2e/admin":
        reply = server(
            "POST",
            "/v1/runs?wait=30s",
            document(f'<invoke instance-gsh="{url}" operation="work"/>'),
        )
        assert reply.status == 400 or reply.json["error"]["kind"] == "rejected"
    assert server("POST", "/v1/runs", document(invoke("crm", "customer"), "x")).status == 400
    assert rest.count == 0


@pytest.fixture
def soap(shell):
    shell.env["KEY"] = KEY
    log = shell.folder / "soap.log"
    return Endpoint(shell.spawn(sys.executable, "-P", soap_server.__file__, log), log)


@pytest.mark.parametrize(
    ("flag", "status", "said"),
    [("true", 200, ">false<"), ("False", 500, "Client.SchemaValidationError")],
)
def test_the_soap_server_validates_requests_against_its_schema(soap, flag, status, said):
    message = f"""<s:Envelope xmlns:s="{soap_server.ENVELOPE}"><s:Body>
        <negate xmlns="urn:billing"><flag>{flag}</flag></negate></s:Body></s:Envelope>"""
    headers = {"X-API-Key": KEY, "Content-Type": "text/xml", "SOAPAction": '"negate"'}
    with closing(HTTPConnection(soap.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/", message, headers)
        response = connection.getresponse()
        assert response.status == status
        assert said in response.read().decode()


def test_a_soap_service_is_called_from_its_wsdl(shell, soap):
    shell.write(
        "headrace.toml",
        f'[services.billing]\nwsdl = "{soap.url}/?wsdl"\nheaders.X-API-Key.env = "KEY"',
    )
    lines = "[{item: 'a &lt;b>', price: 1.25}, {item: 'c', price: 2}]"
    bill = invoke(
        "billing", "bill", 'portType="Invoices"', customer="'Åsa'", lines=lines, due="'2026-03-01'"
    )
    assert result(shell, bill) == {
        "customer": "Åsa",
        "total": 3.25,
        "due": "2026-03-01",
        "items": {"string": ["a <b>", "c"]},
    }
    assert soap.calls[-1]["key"]
    exact = invoke("billing", "bill", lines="[{price: '12345678901234567.89'}, {price: 1e-7}]")
    assert result(shell, exact)["total"] == "12345678901234567.8900001"
    assert result(shell, invoke("billing", "negate", flag="'False'")) is True
    for call, kind, said in [
        (invoke("billing", "bill"), "rejected", "nothing to bill"),
        (invoke("billing", "bill", custom=1), "rejected", "customer?"),
        (invoke("billing", "bill", lines="[{cost: 1}]"), "rejected", "cost"),
        (invoke("billing", "bill", lines="[{price: 'much'}]"), "rejected", "not a number"),
        (invoke("billing", "crash"), "error", "down for [secret]"),
        (invoke("billing", "crash", 'portType="Nope"'), "rejected", "no portType 'Nope'"),
        (invoke("billing", "crash", 'portType="Invoices"'), "rejected", "no operation of Invoices"),
    ]:
        found = error(shell, call)
        assert (found["kind"], said in found["message"]) == (kind, True), found
    shell.env["KEY"] = "the-wrong-one"
    assert error(shell, bill)["kind"] == "denied"
    soap.process.kill()
    assert (
        "cannot get the WSDL" in error(shell, invoke("billing", "crash", 'timeout="1s"'))["message"]
    )


COMMANDS = f"""
[services.tool]
env.MINE = {{ env = "KEY" }}
operations.say = ["printf", "%s|%s\\\\n", "{{text}}", "--n={{n}}"]
operations.env = ["env"]
operations.fail = ["sh", "-c", "echo out; echo bad $MINE >&2; exit 3"]
operations.hang = ["sh", "-c", "sleep 600 & echo $! > child; wait"]
operations.leave = ["sh", "-c", "sleep 600 & echo ${{HEADRACE_ATTEMPT}}"]
operations.flood = ["yes"]
operations.missing = ["./nowhere"]
operations.given = {{ command = ["cat"], output = "json" }}
operations.rows = ["{sys.executable}", "-c", "import json, sys; print(json.dumps(json.load(sys.stdin)['rows'] * 2))"]
"""


@pytest.fixture
def tool(shell):
    shell.env |= {"KEY": KEY, "HEADRACE_TOKEN": "the-admin-token"}
    shell.write("headrace.toml", COMMANDS)
    return shell


def test_a_command_gets_its_parameters_as_arguments_and_as_input(tool):
    assert (
        result(tool, invoke("tool", "say", text="'$(touch x); `y` *'", n="'-1'"))
        == "$(touch x); `y` *|--n=-1"
    )
    assert "for an option" in error(tool, invoke("tool", "say", text="'--help'", n=1))["message"]
    assert result(tool, invoke("tool", "leave")) == "1"
    assert result(tool, invoke("tool", "given", a="[1]")) == {"a": [1]}
    seen = dict(
        line.partition("=")[::2] for line in result(tool, invoke("tool", "env")).splitlines()
    )
    assert (seen["MINE"], seen["HEADRACE_ATTEMPT"], {"KEY", "HEADRACE_TOKEN"} & {*seen}) == (
        "[secret]",
        "1",
        set(),
    )
    tool.write("in.jsonl", '{"v": 1}\n')
    tool.write(
        "d.xml",
        document(
            '<pipeline from="in" to="out"><invoke service="tool" operation="rows"/></pipeline>'
        ),
    )
    tool.run("d.xml", "--input=in=in.jsonl", "--output=out=out.jsonl")
    assert read_lines(tool.folder / "out.jsonl") == [{"v": 1}] * 2


@pytest.mark.parametrize(
    ("operation", "said"),
    [
        ("fail", "exit status 3: bad [secret]"),
        ("flood", "over 64 MiB"),
        ("missing", "cannot run ./nowhere"),
    ],
)
def test_a_command_that_fails_is_an_error(tool, operation, said):
    found = error(tool, invoke("tool", operation))
    assert (found["kind"], said in found["message"]) == ("error", True), found


@pytest.mark.parametrize("ending", ["timeout", "crash"])
def test_a_commands_whole_group_ends_at_its_timeout_and_with_headrace(tool, ending):
    server, file = Server(tool).start(), tool.folder / "child"
    run = server.submit(
        document(invoke("tool", "hang", 'timeout="1s"' * (ending == "timeout")), "x")
    )
    wait_until(lambda: file.exists() and file.read_text())
    if ending == "crash":
        assert server.run(run, "100ms")["state"] == "running"  # By now it has the child's id.
        server.process.kill()
    else:
        assert server.run(run, "30s")["error"]["kind"] == "timeout"
    wait_until(lambda: is_gone(int(file.read_text())))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('urll = "http://a"', "unknown field `urll`"),
        ('url = "localhost:80"', "not a URL"),
        ('url = "http://a"\nheaders.K = { env = "UNSET" }', "UNSET is not set"),
        ('url = "http://a"\nheaders.K = "a\\nb"', "cannot be sent"),
        ('url = "http://a"\noperations.o = "/path"', "not a method and a path"),
        ('operations.o = ["{program}"]', "must start with a program"),
        ('operations.o = "GET /"', "needs a url"),
        ('wsdl = "missing.wsdl"', "no file missing.wsdl"),
        ('pool = { command = ["x"], policy = "slot" }', "go together"),
        ('pool = { command = ["x"], idle = "soon" }', "not a duration"),
    ],
)
def test_a_wrong_declaration_is_refused_with_its_cause(shell, text, said):
    shell.write("headrace.toml", f"[services.s]\n{text}")
    outcome = shell("run", shell.write("d.xml", document(invoke("s", "o"), "x")))
    assert (outcome.returncode, "services.s: " in outcome.stderr, said in outcome.stderr) == (
        2,
        True,
        True,
    ), outcome.stderr
