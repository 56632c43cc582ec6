"""The OpenAPI document, held to what a real server answers."""

import re

import jsonschema
import schemathesis

from support.shell import EXAMPLES, wait_until
from support.world import document

PLANT = """<dscl name="plant"><streams>
  <stream name="in"><field name="temp" type="double"/></stream>
  <stream name="out" sink="archive"/>
  <cube name="heat" from="in"><dimension levels="site"/><measure name="n">count(*)</measure></cube>
</streams><composition><pipeline from="in" to="out">
  <alert name="hot" when="temp > 50" by="site" to="hook"/><derive name="n">site * 2</derive>
</pipeline></composition></dscl>"""
FLOW = document(
    """<checkpoint/><invoke service="math" operation="add"><parameter name="a" expr="1"/>
    <parameter name="b" expr="2"/><result variable="sum"/></invoke><wait signal="go"/>
    <invoke service="math" operation="status"><parameter name="code" expr="500"/>
    <exceptionHandler><retry>1</retry></exceptionHandler></invoke>""",
    "sum",
)


class Api:
    """Calls operations by their ids, as a generated client would, and checks each answer."""

    def __init__(self, server):
        self.server = server
        self.description = server.ok("GET", "/v1/openapi.json")
        self.operations = {
            operation["operationId"]: (method.upper(), path, operation)
            for path, methods in self.description["paths"].items()
            for method, operation in methods.items()
        }
        self.succeeded = set()

    def __call__(self, name, *parts, query="", body=None, status=None, **options):
        method, path, operation = self.operations[name]
        path = re.sub("{.*?}", "{}", path).format(*parts)
        reply = self.server(method, f"{path}?{query}", body, **options)
        if status:
            assert reply.status == status, reply.body
            described = self.description["components"]["responses"]["Problem"]
        else:
            assert str(reply.status) in operation["responses"], reply.body
            described = operation["responses"][str(reply.status)]
            self.succeeded.add(name)
        if "content" not in described:
            assert reply.body == b""
            return None
        content = described["content"][reply.media_type]
        if "x-itemSchema" in content:
            assert reply.lines
            self.check(reply.lines, {"items": content["x-itemSchema"]})
        elif reply.media_type.endswith(("/json", "+json")):
            self.check(reply.json, content["schema"])
            return reply.json
        return reply.body

    def check(self, value, schema):
        jsonschema.Draft202012Validator(
            schema | {"components": self.description["components"]}
        ).validate(value)


def test_the_document_is_valid_and_names_each_operation_and_header(server):
    api = Api(server)
    schemathesis.openapi.from_dict(api.description).validate()
    assert len(api.operations) == sum(map(len, api.description["paths"].values()))

    def taking(header):
        return {
            name
            for name, (_, _, operation) in api.operations.items()
            for parameter in operation["parameters"]
            if (parameter["in"], parameter["name"]) == ("header", header)
        }

    repeatable = {"submit_run", "signal_run", "raise_exception", "publish_events"}
    assert taking("Idempotency-Key") == repeatable
    assert taking("Last-Event-ID") == {"follow_server_events"}
    assert taking("ce-specversion") == {"publish_events"}
    for name, (_, _, operation) in api.operations.items():
        answer, _ = operation["responses"].values()
        schema = answer.get("content", {}).get("application/json", {}).get("schema")
        if schema is not None and name != "get_openapi":
            shape = api.description["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
            assert shape["properties"]
            assert shape.get("additionalProperties", True), name


def test_every_operation_answers_as_it_is_described(server, shell, receiver):
    receiver.answer = lambda post: 503
    shell.write(
        "headrace.toml",
        f'[channels.hook]\nurl = "{receiver.url}"\n[connectors.archive]\nurl = "out.jsonl"',
    )
    api = Api(server.restart())
    endpoint = {"url": shell.endpoint().url, "labels": {"zone": 1}}
    api("register_endpoint", "math", "one", body=endpoint)
    for tour in use_runs, use_rules, use_streams, use_alerts, use_services, use_the_server:
        tour(api)
    # Server-sent events have no end, and no schema beyond their media type.
    assert api.operations.keys() - api.succeeded == {"follow_server_events"}


def use_runs(api):
    assert api("check_document", body=FLOW)["graph"]
    assert api("check_document", body=document("<invok/>"))["problems"]
    assert api("submit_run", body=document("<invok/>"), status=400)["problems"]
    api("get_run", "unknown", status=404)
    run = api("submit_run", body=FLOW, query="start=false")["id"]
    api("start_run", run)
    wait_until(lambda: (api("get_run", run)["waiting_for"] or {}).get("kind") == "signal")
    api("stop_run", run, query="wait=20s")
    api("resume_run", run)
    api("signal_run", run, "go")
    assert api("get_run", run, query="wait=20s")["error"]["later"]
    assert api("list_attempts", run)["handling"]
    assert api("diagnose_run", run)["diagnoses"]
    assert api("get_provenance", run)["variables"]["sum"]["inputs"]
    api("get_run_graph", run)
    api("get_run_document", run)
    again = api("rerun", run)["id"]
    api("raise_exception", again, "flood")
    api("get_run", again, query="wait=20s")
    api("roll_back_run", run)
    api("change_run_document", run, query="set=sum=1")
    api("cancel_run", again)
    assert api("list_runs", query="limit=1")["next"]
    api("resume_runs", query="state=stopped")
    api("stop_runs", query="name=document")
    api("cancel_runs", query="state=stopped")


def use_rules(api):
    text = (EXAMPLES / "casualty.xml").read_text()
    cornerstone = api("submit_run", body=text, query="set=abdominal_pain=true")["id"]
    wait_until(lambda: api("get_run", cornerstone)["has_rules"])
    run = api("submit_run", body=text, query="set=rash=true")["id"]
    wait_until(lambda: api("get_run", run)["has_rules"])
    assert api("get_case", run)["differences"]
    rule = api("add_rule", run, body={"test": "rash", "then": '<wait signal="go"/>'})
    assert api("get_case", run)["added"]
    api("delete_rule", "casualty", rule["id"])


def use_streams(api):
    api("apply_document", "plant", body=PLANT)
    events = (
        b'{"site": "1", "temp": 90}\n{"site": "x", "temp": 90}\n{"site": "1", "temp": 9}\n\xff\n'
    )
    api("publish_events", "in", body=events, Content_Type="application/x-ndjson")
    api.server.events("dead_letters", 2)
    assert api("get_run", "plant")["activities"][1]["rows"]
    assert api("get_overview")["pipelines"]
    assert api("list_streams")["ties"]
    assert api("list_cubes")["cubes"]
    assert api("get_stream", "in")["fields"]
    assert api("get_stream_declaration", "in")["types"]
    api("read_events", "in")
    api("diagnose_stream", "in")
    for form in "json", "jsonl", "csv", "parquet":
        api("run_query", body={"sql": 'from "in"'}, query=f"format={form}")
    assert api("query_cube", "heat", body={"by": ["site"]})["rows"]
    api("list_dead_letters")
    api("replay_dead_letters")
    api("discard_dead_letters")
    api("untie_stream", "out")
    api("apply_document", "nightly", body='<dscl schedule="0 3 * * *"><composition/></dscl>')
    assert api("list_documents")["documents"][0]["next_turn"]
    api("get_document", "nightly")
    api("delete_document", "nightly")


def use_alerts(api):
    wait_until(lambda: api("list_alerts", query="state=resolved&name=hot")["alerts"])
    api("get_alert", api("list_alerts", query="state=resolved&name=hot")["alerts"][0]["id"])
    (firing,) = api("list_alerts", query="name=hot")["alerts"]
    api("acknowledge_alert", firing["id"], body={"by": "me"})
    assert api("get_alert", firing["id"])["acknowledged"]
    api("unacknowledge_alert", firing["id"])
    assert api("get_alert_series", firing["id"])["rows"]
    assert api("diagnose_alert", firing["id"])["diagnoses"]
    silence = api("create_silence", body={"match": {"name": "hot"}, "for": "1h"})
    assert api("list_silences")["silences"]
    assert api("get_alert", firing["id"])["silence"] == silence["id"]
    api("delete_silence", silence["id"])
    api("test_channel", "hook")
    assert api("list_channels")["channels"][0]["oldest"]
    assert api("list_notices", "hook")["notices"]
    api("discard_notices", "hook")
    assert api("try_document", body=PLANT.replace(' sink="archive"', ""))["alerts"]
    api("end_stream", "in")
    run = api(
        "submit_run",
        body=document('<pipeline from="in"><alert name="any" when="true"/></pipeline>'),
    )
    api("get_run", run["id"], query="wait=20s")
    wait_until(lambda: api("list_alerts", query="name=any")["alerts"])
    api("resolve_alert", "any")


def use_services(api):
    assert api("list_services")["endpoints"]
    api("drain_endpoint", "math", "one")
    api("undrain_endpoint", "math", "one")
    api("remove_endpoint", "math", "one")


def use_the_server(api):
    token = api("create_token", body={"scopes": ["read"]})
    assert api("list_tokens")["tokens"]
    api("list_tokens", token=token["token"], status=403)
    api("revoke_token", token["id"])
    code = api("create_link")["path"].partition("=")[2]
    session = api("sign_in", token=code)["token"]
    api("get_session", token=session)
    api("sign_out", token=session)
    api("get_session", token=session, status=401)
    for name in "get_health", "list_nodes", "get_metrics", "get_openapi", "backup":
        api(name)
