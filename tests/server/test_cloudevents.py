"""CloudEvents in each mode of the HTTP binding."""

import base64
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from support.server import Server
from support.shell import Shell

STRUCTURED = "application/cloudevents+json; charset=UTF-8"
BATCHED = "application/cloudevents-batch+json"
CORE = {"id": "e1", "source": "/plant", "type": "reading"}
ENVELOPE = {"specversion": "1.0", **CORE}
COLUMNS = {f"ce_{name}": value for name, value in CORE.items()}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("cloudevents"))
    yield Server(shell).start()
    shell.close()


@pytest.fixture
def stream():
    return f"s{next(_numbers)}"


def post(server, stream, body, content_type, **attributes):
    headers = {f"ce-{name}": value for name, value in attributes.items()}
    if content_type:
        headers["Content-Type"] = content_type
    return server("POST", f"/v1/streams/{stream}/events", body, **headers)


@pytest.mark.parametrize(
    ("content_type", "content", "data", "columns"),
    [
        ("application/json", b'{\r\n"n": 9007199254740993}', {"n": 2**53 + 1}, {"n": 2**53 + 1}),
        ("Application/vnd.plant+JSON; v=2", b' {"n": 1}', {"n": 1}, {"n": 1}),
        ("text/json", b"[1.5, 2]", [1.5, 2], {"data": [1.5, 2]}),
        ("application/json", b'"{\\"n\\": 1}"', '{"n": 1}', {"data": '{"n": 1}'}),
        ("text/plain", "på\nto".encode(), "på\nto", {"data": "på\nto"}),
        ("text/plain", b'{"n": 1}', '{"n": 1}', {"data": '{"n": 1}'}),
        ('text/plain; charset="ISO-8859-1"', b"p\xe5", "på", {"data": "på"}),
        ("application/xml", b"<a/>", "<a/>", {"data": "<a/>"}),
        ("application/x-sparrow", b"\xef\xbb\xbf\xff", None, {"data_base64": "77u//w=="}),
        ("application/json", b"", None, {"data": None}),
    ],
)
def test_an_event_gives_the_same_row_in_every_mode(
    server, stream, content_type, content, data, columns
):
    more = {"subject": 'Euro € "😀" 100%41', "dataschema": "urn:a", "hops": 5, "urgent": True}
    as_headers = {name: quote(str(value)) for name, value in more.items()} | {"urgent": "true"}
    event = ENVELOPE | more | {"datacontenttype": content_type, "unset": None}
    encoded = event | {"data_base64": base64.b64encode(content).decode()}
    plain = encoded if data is None else event | {"data": data}
    replies = [
        post(server, stream, content, content_type, **ENVELOPE, **as_headers),
        post(server, stream, json.dumps(plain, indent=1), STRUCTURED),
        post(server, stream, [plain, encoded], BATCHED),
    ]
    assert [reply.json.get("accepted") for reply in replies] == [1, 1, 2]
    row = columns | COLUMNS | {"ce_subject": more["subject"], "ce_dataschema": "urn:a"}
    row |= {"ce_hops": "5", "ce_urgent": "true"}
    if "json" not in content_type.lower():
        row["ce_datacontenttype"] = content_type
    assert server.events(stream) == [row] * 4


def test_a_plain_event_has_just_the_documented_columns(server, stream):
    more = {"subject": "pump", "time": "2026-03-01T08:00:00Z"}
    post(server, stream, ENVELOPE | more | {"data": {"n": 1}}, STRUCTURED)
    post(server, stream, {"n": 1}, "application/json", **ENVELOPE, **more)
    post(server, stream, {"n": 1}, None, **ENVELOPE, **more)
    row = {"n": 1, **COLUMNS, "ce_subject": "pump", "ce_time": more["time"]}
    assert server.events(stream) == [row] * 3


def test_bytes_of_no_content_type_are_kept(server, stream):
    post(server, stream, b"\xff\x00", None, **ENVELOPE)
    post(server, stream, ENVELOPE | {"data_base64": "/wA="}, STRUCTURED)
    assert server.events(stream) == [{"data_base64": "/wA=", **COLUMNS}] * 2


def test_a_structured_event_may_repeat_its_attributes_as_headers(server, stream):
    post(server, stream, ENVELOPE | {"data": {"n": 1}}, STRUCTURED, **ENVELOPE)
    assert server.events(stream) == [{"n": 1, **COLUMNS}]


def test_a_header_is_unquoted_and_then_percent_decoded_once(server, stream):
    post(server, stream, b"", None, **ENVELOPE, Subject=r'"a \"b\" %e2%82%ac %2541"')
    assert server.events(stream)[0]["ce_subject"] == 'a "b" € %41'


@pytest.mark.parametrize(
    ("content_type", "body"),
    [("text/csv", "n,s\n1,a\n2,b\n"), ("application/x-ndjson", '{"n":1,"s":"a"}\n{"n":2,"s":"b"}')],
)
def test_each_record_of_a_table_gets_the_attributes_of_its_own_event(
    server, stream, content_type, body
):
    def send(number):
        return post(server, stream, body, content_type, **ENVELOPE | {"id": f"e{number}"}).json

    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(send, range(8))] == [{"accepted": 2, "rejected": 0}] * 8
    assert sorted(server.events(stream), key=lambda row: row["ce_id"]) == [
        {"n": n, "s": s, **COLUMNS, "ce_id": f"e{number}"}
        for number in range(8)
        for n, s in [(1, "a"), (2, "b")]
    ]


def test_an_empty_batch_is_no_error(server, stream):
    assert post(server, stream, [], BATCHED).json == {"accepted": 0, "rejected": 0}


@pytest.mark.parametrize(
    ("body", "content_type", "headers", "status", "message"),
    [
        ("{}", "application/json", ENVELOPE | {"subject": "%C0%A0"}, 400, "ce-subject is not"),
        ("word", "application/json", ENVELOPE, 400, "does not fit its Content-Type"),
        (b"\xff", "text/plain", ENVELOPE, 400, "utf-8"),
        ("a", "text/plain; charset=runes", ENVELOPE, 400, "runes"),
        (ENVELOPE | {"data": 1, "data_base64": "AA=="}, STRUCTURED, {}, 400, "both"),
        ([ENVELOPE, ENVELOPE | {"data_base64": "?"}], BATCHED, {}, 400, "event 2"),
        ([ENVELOPE, 1], BATCHED, {}, 400, "event 2"),
        ("", STRUCTURED, {}, 400, "not a CloudEvent"),
        ("a", "application/cloudevents+avro", ENVELOPE, 415, "cloudevents+json"),
        ("a", "text/plain", {}, 415, "Content-Type"),
    ],
)
def test_a_malformed_event_is_refused_and_nothing_is_stored(
    server, stream, body, content_type, headers, status, message
):
    reply = post(server, stream, body, content_type, **headers)
    assert (reply.status, message in reply.json["detail"]) == (status, True), reply.body
    assert server.events(stream) == []
