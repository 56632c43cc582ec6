"""Decimals keep their digits in alerts and in replayed dead letters."""

import json
from decimal import Decimal

from support.shell import wait_until
from support.world import document

DECLARED = '<streams><stream name="in"><field name="a" type="decimal"/></stream></streams>'
LONG = ["12345678901234567.88", "12345678901234567.89"]


def exactly(text):
    return json.loads(text, parse_float=Decimal)


def test_decimals_that_are_one_double_fire_two_alerts(server):
    rule = '<pipeline from="in"><alert name="r" when="a > 0" by="a"/></pipeline>'
    server.submit(document(rule, more=DECLARED))
    server.publish("in", [{"a": text} for text in LONG])

    def firing():
        alerts = exactly(server("GET", "/v1/alerts").body)["alerts"]
        return sorted(str(alert["key"]["a"]) for alert in alerts)

    wait_until(lambda: len(firing()) == 2)
    assert firing() == LONG
    server.restart()
    assert firing() == LONG


def test_a_replayed_row_has_its_decimals(server):
    def text(guard):
        stages = f'<filter where="{guard}"/><derive name="b">(a * 3)::varchar</derive>'
        return document(f'<pipeline from="in" to="out">{stages}</pipeline>', more=DECLARED)

    server.ok("PUT", "/v1/documents/d", text("s::int > 0"))
    server.publish("in", [{"a": "0.1", "s": "x"}, {"a": LONG[1], "s": "x"}])
    server.events("dead_letters", 2)
    server.ok("PUT", "/v1/documents/d", text("s is not null"))
    assert server.ok("POST", "/v1/dead-letters/replay") == {"replayed": 2}
    assert [row["b"] for row in server.events("out", 2)] == ["0.3", "37037036703703703.67"]
