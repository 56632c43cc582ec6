"""Changing headers and declared encodings in what is published to a real server."""

from support.world import document

CONTENT = "i,é\n1,2\nThe second export\né,i,s\n4,3,ü\n6,five,€\n"
ROWS = [{"i": 1, "é": 2}, {"é": 4, "i": 3, "s": "ü"}]


def declare(server, attributes="", fields=""):
    stream = f'<stream name="in" {attributes}>{fields}</stream>'
    server.submit(document("", more=f"<streams>{stream}</streams>"))


def post(server, body, media_type="text/csv"):
    return server("POST", "/v1/streams/in/events", body, Content_Type=media_type)


def events(server):
    return [{name: v for name, v in row.items() if v is not None} for row in server.events("in")]


def test_a_body_and_a_file_are_read_and_replayed_under_each_header(server, shell):
    declare(server, 'encoding="cp1252"', '<field name="i" type="int"/>')
    assert post(server, CONTENT.encode("cp1252")).json == {"accepted": 2, "rejected": 1}
    path = shell.folder / "in.csv"
    path.write_bytes(CONTENT.encode("cp1252"))
    assert shell("publish", "in", path).returncode == 0
    post(server, '{"s": "é"}'.encode(), "application/json; charset=UTF-8")
    assert "0x81" in post(server, b"i\n\x81\n").json["detail"]

    declare(server, fields='<field name="i" type="string"/>')
    server.ok("POST", "/v1/dead-letters/replay")
    assert events(server) == [*ROWS, *ROWS, {"s": "é"}, *[{"é": 6, "i": "five", "s": "€"}] * 2]


def test_a_record_that_was_not_utf_8_is_replayed_once_its_encoding_is_declared(server):
    assert post(server, "i,s\n1,é\n".encode("cp1252")).json == {"accepted": 0, "rejected": 1}
    declare(server, 'encoding="cp1252"')
    server.ok("POST", "/v1/dead-letters/replay")
    assert events(server) == [{"i": 1, "s": "é"}]
