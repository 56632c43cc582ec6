"""Times and zones in whole runs: at ingest in each format, in windows, and on a server."""

import io
import json
from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.server import Server
from support.world import document

NOON = "2026-07-01 12:00:00"
NOON_IN_LONDON = "2026-07-01T11:00:00Z"
NAIVE = pa.table({"t": pa.array([NOON]).cast(pa.timestamp("ns"))})


def counting(attributes, streams=""):
    window = f'<window time="t" {attributes}><aggregate name="n">count(*)</aggregate></window>'
    return document(
        f'<pipeline from="in" to="out">{window}</pipeline>', more=f"<streams>{streams}</streams>"
    )


def parquet(table):
    file = io.BytesIO()
    pq.write_table(table, file)
    return file.getvalue()


def arrow(table):
    file = io.BytesIO()
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


@pytest.mark.parametrize("fields", ["", '<field name="t" type="dateTime"/>'])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.jsonl", [{"t": NOON}]),
        ("in.jsonl", [{"t": f"{NOON} BST"}]),
        ("in.csv", f"t,v\n{NOON},1\n"),
        ("in.csv", "t,v\nWed Jul  1 12:00:00 BST 2026,1\n"),
        ("in.parquet", parquet(NAIVE)),
        ("in.parquet", parquet(pa.table({"t": [NOON]}))),
    ],
    ids=range(6),
)
def test_a_stream_gives_its_zone_to_each_format(world, name, content, fields):
    world.feed("in", content, name)
    world.run(
        counting('size="1m"', f'<stream name="in" timezone="Europe/London">{fields}</stream>')
    )
    assert [row["window_start"] for row in world.rows("out")] == [NOON_IN_LONDON]


@pytest.mark.parametrize(
    "streams", ["", '<stream name="in"><field name="t" type="dateTime"/></stream>']
)
@pytest.mark.parametrize("name", ["in.jsonl", "in.csv"])
def test_each_dead_letter_names_why_its_time_is_refused(world, name, streams):
    values = [*[NOON] * 9, *[f"{NOON} BST"] * 7, 202603010810]
    lines = [{"t": value} for value in values]
    if name == "in.csv":
        lines = ["t,v", *(f"{value},1" for value in values)]
    world.feed("in", lines, name)
    world.run(counting('size="1m"', streams))
    assert [row["n"] for row in world.rows("out")] == [9]
    letters = [json.dumps(letter) for letter in world.rows("dead_letters")]
    assert sum("Britain or Bangladesh" in letter for letter in letters) == 7
    assert sum("%Y%m%d%H%M" in letter for letter in letters) == 1


@pytest.mark.parametrize(
    ("zone", "size", "start"),
    [
        ("Europe/Oslo", "1d", "2100-03-26"),
        ("Europe/Oslo", "1d", "2040-10-26"),
        ("Europe/Oslo", "45m", "2026-10-24"),
        ("America/Caracas", "1h", "2010-06-01"),
        ("Australia/Lord_Howe", "1h", "2026-04-04"),
        ("Australia/Lord_Howe", "1h", "2026-10-03"),
    ],
)
def test_windows_follow_the_clocks_of_their_year_and_hold_their_events(world, zone, size, start):
    first = datetime.fromisoformat(start).replace(tzinfo=UTC)
    times = [first + timedelta(minutes=15 * step) for step in range(400)]
    world.feed("in", [{"t": time.isoformat()} for time in times])
    world.run(counting(f'size="{size}" timezone="{zone}"'))
    rows = world.rows("out")
    assert sum(row["n"] for row in rows) == len(times)
    clocks = Counter()
    for row in rows:
        begins, ends = (datetime.fromisoformat(row[f"window_{side}"]) for side in ("start", "end"))
        assert row["n"] == sum(begins <= time < ends for time in times)
        local = begins.astimezone(ZoneInfo(zone))
        clocks[(local.hour * 60 + local.minute) % {"1d": 1440, "1h": 60, "45m": 45}[size]] += 1
    # Only where clocks change by half an hour does a window start off the hour.
    assert clocks.total() - clocks[0] <= (zone == "Australia/Lord_Howe")


def test_a_server_keeps_the_zone_and_a_new_one_leaves_stored_events_alone(shell):
    def declare(zone):
        streams = f"""
            <stream name="in" timezone="{zone}"/>
            <cube name="c" from="in"><dimension time="t"/><measure name="n">count(*)</measure></cube>"""
        copy = '<pipeline from="in" to="out"><derive name="u">t::timestamp</derive></pipeline>'
        text = document(copy, more=f"<streams>{streams}</streams>")
        shell.write("d.xml", text.replace("<dscl>", '<dscl name="d">'))
        applied = shell("apply", "d.xml")
        assert applied.returncode == 0, applied.stderr

    def query(sql):
        return server.ok("POST", "/v1/query", {"sql": sql})["rows"]

    server = Server(shell).start()
    declare("Europe/London")
    server.restart()
    server.publish("in", [{"t": NOON}])
    path = "/v1/streams/in/events"
    server.ok("POST", path, f"t,v\n{NOON},1\n", Content_Type="text/csv")
    server.ok("POST", path, arrow(NAIVE), Content_Type="application/vnd.apache.arrow.stream")
    declare("Asia/Tokyo")
    server.publish("in", [{"t": "2026-07-01 20:00:00"}, {"t": "2026-07-01 03:00:00 PST"}])

    assert [event["u"] for event in server.events("out", 5)] == [NOON_IN_LONDON] * 5
    assert query('select t::timestamp, count(*) from "in" group by all') == [[NOON_IN_LONDON, 5]]
    cells = shell("cube", "c", "hour", "--format", "jsonl").stdout
    assert json.loads(cells) == {"hour": NOON_IN_LONDON, "n": 5}
    refused = server("POST", "/v1/query", {"sql": f"select '{NOON} BST'::timestamptz"})
    assert "Britain or Bangladesh" in refused.json["detail"]


def test_a_connector_and_a_lookup_table_take_their_zones(shell):
    shell.write("shifts.csv", "starts,crew\n2026-07-01 20:00,late\n")
    shell.write("app.jsonl", json.dumps({"t": NOON}) + "\n")
    shell.write(
        "headrace.toml",
        f'[tables.shifts]\nurl = "shifts.csv"\n[connectors.log]\nurl = "file://{shell.folder}/app.jsonl"',
    )
    streams = """<streams>
        <stream name="in" source="log" timezone="Europe/London"/>
        <stream name="shifts" timezone="Asia/Tokyo"/></streams>"""
    lookup = '<lookup from="shifts" on="t=starts" as="shift"/>'
    server = Server(shell).start()
    server.submit(document(f'<pipeline from="in" to="out">{lookup}</pipeline>', more=streams))
    (event,) = server.events("out", 1)
    assert (event["t"], event["shift"]["crew"]) == (NOON_IN_LONDON, "late")
