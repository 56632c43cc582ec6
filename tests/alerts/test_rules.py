"""When alerts fire and resolve, and what `<start>` starts."""

import asyncio
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace_broker.faults import failed
from headrace_dscl.errors import DocumentError
from support.shell import EXAMPLES
from support.world import World, compiled, document, live, read_lines

START = "2026-03-01T00:00Z"


def at(minute):
    return datetime.fromtimestamp(1_772_323_200 + 60 * minute, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def pipeline(stages, more=""):
    return document(f'<pipeline from="in">{stages}</pipeline>', more=more)


def transitions(alerts):
    return [(*alert["key"].values(), alert["state"], alert["time"]) for alert in alerts]


def assert_paired(alerts):
    firing = {}
    for alert in alerts:
        if alert["state"] == "firing":
            assert alert["id"] not in firing
            firing[alert["id"]] = alert["key"]
        else:
            assert firing[alert["id"]] == alert["key"]
            firing[alert["id"]] = None


series = st.lists(
    st.tuples(st.sampled_from("abc"), st.integers(0, 3), st.none() | st.integers(0, 9)),
    min_size=1,
    max_size=40,
)
cutting = {
    "size": st.sampled_from([90, 400, 10**6]),
    "crashes": st.lists(st.integers(1, 9), max_size=2),
}


def fed(tmp_path, steps):
    world, minute, rows = World(tmp_path), 0, []
    for key, step, value in steps:
        rows.append((key, minute := minute + step, value))
    world.feed("in", [{"k": key, "t": at(minute), "v": value} for key, minute, value in rows])
    return world, rows


@settings(max_examples=25)
@given(steps=series, **cutting)
def test_for_and_clear_whatever_the_batches_and_crashes(
    tmp_path, set_batch_bytes, steps, size, crashes
):
    world, rows = fed(tmp_path, steps)
    since, firing, expected = {}, set(), []
    for key, minute, value in (row for row in rows if row[2] is not None):
        if value <= 3:
            since.pop(key, None)
        if key not in firing and value > 3 and minute - since.setdefault(key, minute) >= 2:
            firing.add(key)
            expected.append((key, "firing", at(minute)))
        elif key in firing and value < 2:
            firing.remove(key)
            expected.append((key, "resolved", at(minute)))
    set_batch_bytes(size)
    rule = '<alert name="a" when="v > 3" clear="v &lt; 2" for="2m" time="t" by="k"/>'
    world.run_crashing(pipeline(rule), crashes)
    assert transitions(world.rows("alerts")) == expected
    assert_paired(world.rows("alerts"))


@settings(max_examples=25)
@given(steps=series, **cutting)
def test_absent_whatever_the_batches_and_crashes(tmp_path, set_batch_bytes, steps, size, crashes):
    world, rows = fed(tmp_path, steps)
    last, expected = {}, []
    for key, minute, _ in rows:
        for silent in [
            other for other in last if last[other] is not None and minute - last[other] > 4
        ]:
            expected.append((silent, "firing", at(last[silent] + 4)))
            last[silent] = None
        expected += [(key, "resolved", at(minute))] * (last.get(key, 0) is None)
        last[key] = minute
    set_batch_bytes(size)
    world.run_crashing(pipeline('<alert name="a" absent="4m" time="t" by="k"/>'), crashes)
    assert sorted(transitions(world.rows("alerts"))) == sorted(expected)
    assert_paired(world.rows("alerts"))


def test_one_time_from_the_future_makes_no_key_silent(world):
    world.feed(
        "in", [{"k": "a", "t": at(0)}, {"k": "b", "t": "2099-01-01"}, {"k": "a", "t": at(1)}]
    )
    world.run(pipeline('<alert name="a" absent="4m" time="t" by="k"/>'))
    assert world.rows("alerts") == []


def test_one_error_in_a_rule_does_not_switch_it_off(world):
    world.feed("in", [{"v": "1"}, {"v": "many"}, {"v": "9"}])
    world.run(pipeline('<alert name="a" when="v > 3"/>'))
    assert [len(world.rows(name)) for name in ("alerts", "dead_letters")] == [1, 1]


def test_a_number_is_a_condition_as_in_sql(world):
    world.feed("in", [{"v": 2}, {"v": 0}])
    world.run(pipeline('<alert name="a" when="v"/>'))
    assert [alert["state"] for alert in world.rows("alerts")] == ["firing", "resolved"]


def test_a_retracted_row_resolves_its_alert(world, set_batch_bytes):
    set_batch_bytes(1)
    world.feed("in", [{"t": at(minute)} for minute in (0, 5, 0)])
    world.run(
        pipeline("""<window time="t" size="1m" lateness="0s"><aggregate name="n">count(*)</aggregate></window>
          <filter where="n = 1 and minute(window_start) = 0"/><alert name="lone" when="true"/>""")
    )
    assert [alert["state"] for alert in world.rows("alerts")] == ["firing", "resolved"]


async def alerts_of(node):
    return [
        json.loads(line) async for part in node.streams.read("alerts") for line in part.splitlines()
    ]


def test_a_quiet_stream_fires_for_its_keys_and_a_stopped_server_does_not(tmp_path):
    text = pipeline('<alert name="a" absent="10m" by="k" message="{k} of {site} is silent"/>')

    async def first(node):
        await node.submit(text)
        await node.streams.publish("in", b'{"k": "a", "site": "north"}\n{"k": "b"}\n')
        await asyncio.sleep(125)

    async def second(node):
        for _ in range(3):
            await node.streams.publish("in", b'{"k": "b"}\n')
            await asyncio.sleep(200)
        await node.streams.publish("in", b'{"k": "a", "site": "north"}\n')
        await asyncio.sleep(1)
        return await alerts_of(node)

    live(tmp_path, START, first)
    alerts = live(tmp_path, "2026-03-01T05:00Z", second)
    assert [(a["message"], a["state"], a["time"][11:16]) for a in alerts] == [
        ("a of north is silent", "firing", "05:08"),
        ("a of north is silent", "resolved", "05:10"),
    ]


@pytest.mark.parametrize(
    ("stages", "said"),
    [
        ('<alert name="a"/>', "exactly one of when, absent"),
        ('<alert name="a" absent="1m" for="1m"/>', "go with when"),
        ('<alert name="a" when="x" inhibits="b"/>', "no alert is named 'b'"),
        (
            '<alert name="a" when="x" inhibits="b"/><alert name="b" when="x" inhibits="a"/>',
            "each other",
        ),
        (
            '<start workflow="w"><parameter name="y" expr="x"/></start>',
            "no variable of 'w' is named 'y'",
        ),
        ('<start workflow="v"/>', "no workflow is named 'v'"),
    ],
)
def test_what_check_refuses(stages, said):
    with pytest.raises(DocumentError, match=said):
        compiled(pipeline(stages, '<workflow name="w"><composition/></workflow>'))


STARTING = pipeline(
    '<start workflow="w" key="k"><parameter name="n" expr="v"/></start>',
    """<workflow name="w"><variables><variable name="n"><value type="int">0</value></variable></variables>
       <composition><invoke service="s" operation="op"><parameter variable="n"/></invoke></composition></workflow>""",
)


@pytest.mark.parametrize("crash", range(1, 12))
def test_each_key_starts_one_run_whenever_it_crashes(world, set_batch_bytes, crash):
    set_batch_bytes(40)
    world.serve("s", lambda call: None)
    world.feed(
        "in", [{"k": k, "v": v} for k, v in zip([1, 2, 1, None, 3, 3, 2], "1234x67", strict=True)]
    )
    world.run_crashing(STARTING, [crash])
    assert sorted({call.key: call.body["n"] for call in world.calls}.values()) == [1, 2, 6]
    assert len(world.rows("dead_letters")) == 2
    assert world.job.is_complete


def test_a_started_run_that_fails_is_the_jobs_failure_and_is_resumed(world):
    def answer(call):
        if len(world.calls) == 1:
            raise failed("error", "not now")

    world.serve("s", answer)
    world.feed("in", [{"k": 1, "v": 1}])
    world.run(STARTING)
    assert not world.job.is_complete
    world.run(STARTING)
    assert (world.job.is_complete, len(world.calls)) == (True, 2)


def test_the_plant_example_from_a_file(shell):
    temps = {"a": [95] * 7 + [85, 70] + [70] * 11, "b": [50] + [None] * 14 + [50] * 5}
    rows = [
        f"{sensor}{minute},{at(minute)},{sensor},{values[minute]}\n"
        for minute in range(20)
        for sensor, values in temps.items()
        if values[minute]
    ]
    shell.write("r.csv", "id,ts,sensor,temp\n" + "".join(rows[::-1] + rows[:3]))
    command = (
        *(EXAMPLES / "plant.xml", "--input=readings=r.csv", "--arrival=readings=ts", "--data=d"),
        *("--output=alerts=a.jsonl", "--mock=tickets.open=1", "--mock=tickets.close=1"),
    )
    assert shell.run(*command, '--signal=decision="ok"')["children"] == {"finished": 2}
    assert transitions(read_lines(shell.folder / "a.jsonl")) == [
        ("a", "firing", at(5)),
        ("a", "resolved", at(8)),
        ("b", "firing", at(10)),
        ("b", "resolved", at(15)),
    ]


def test_the_sales_example_from_a_file(shell):
    rows = (f"{at(n)},NO,Oslo,5,{n < 30}\n" for n in range(200))
    shell.write("o.csv", "ts,country,city,amount,refunded\n" + "".join(rows))
    shell.run(
        EXAMPLES / "sales.xml",
        "--input=orders=o.csv",
        "--arrival=orders=ts",
        "--output=alerts=a.jsonl",
    )
    alerts = read_lines(shell.folder / "a.jsonl")
    assert [(a["state"], a["row"]["orders"], a["time"]) for a in alerts] == [
        ("firing", 100, at(99)),
        ("resolved", 150, at(149)),
    ]
