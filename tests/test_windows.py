"""Windows and alerts are exact, however events are ordered, batched and interrupted."""

import asyncio
import itertools
import statistics
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.language import UsageError
from support.world import EPOCH, World, activity, assert_accounted_for, document


def at(seconds):
    return (
        (datetime(2026, 3, 1, tzinfo=UTC) + timedelta(seconds=seconds))
        .isoformat()
        .replace("+00:00", "Z")
    )


def window(attributes, **aggregates):
    inside = "".join(
        f'<aggregate name="{name}">{text}</aggregate>' for name, text in aggregates.items()
    )
    return f"<window {attributes}>{inside}</window>"


def pipeline(stages):
    return document(f'<pipeline from="in" to="out">{stages}</pipeline>')


def rows_of(events):
    return [{"t": at(second), "k": key, "v": value} for second, key, value in events]


events = st.lists(
    st.tuples(
        st.integers(-20, 70),
        st.sampled_from(["a", "b", None]),
        st.none() | st.integers(-3, 9) | st.just(0.5),
    ),
    min_size=1,
    max_size=30,
)
sizes, crashes = st.integers(40, 600), st.lists(st.integers(1, 12), max_size=3)


def spread(values):
    return statistics.variance(values) if len(values) > 1 else None


MERGEABLE = {
    "n": ("count(*)", len),
    "total": ("sum(v)", lambda vs: sum(vs) if vs else None),
    "mean": ("avg(v)", lambda vs: statistics.mean(vs) if vs else None),
    "span": ("max(v) - min(v)", lambda vs: max(vs) - min(vs) if vs else None),
    "var": ("var_samp(v)", spread),
    "high": ("count(*) filter (where v > 2)", lambda vs: sum(v > 2 for v in vs)),
}
OTHERS = {
    "middle": ("median(v)", lambda vs: statistics.median(vs) if vs else None),
    "kinds": ("count(distinct v)", lambda vs: len(set(vs))),
    "opening": ("first(v) filter (where v is not null)", lambda vs: vs[0] if vs else None),
}


@pytest.mark.long
@settings(max_examples=60)
@given(
    events,
    sizes,
    crashes,
    st.sampled_from([None, 0, 15]),
    st.sampled_from([MERGEABLE, MERGEABLE | OTHERS]),
)
def test_the_last_revisions_equal_a_plain_computation(
    tmp_path, set_batch_bytes, events, size, crashes, lateness, aggregates
):
    groups, late, clock = defaultdict(list), defaultdict(list), -1000
    for second, key, value in events:
        start = second // 10 * 10
        groups[at(start), key].append(value)
        late[at(start), key].append(lateness is not None and start + 10 + lateness <= clock)
        clock = max(clock, second)

    set_batch_bytes(size)
    world = World(tmp_path)
    world.feed("in", rows_of(events))
    attributes = 'time="t" size="10s" by="k"' + f' lateness="{lateness}s"' * (lateness is not None)
    run = world.run_crashing(
        pipeline(window(attributes, **{name: text for name, (text, _) in aggregates.items()})),
        crashes,
    )
    assert run["error"] is None
    assert_accounted_for(run)
    rows = world.rows("out")
    assert [row["window_start"] for row in rows] == sorted(start for start, _ in groups)
    for row in rows:
        group = row["window_start"], row["k"]
        values = [value for value in groups[group] if value is not None]
        expected = {
            name: compute(groups[group] if name == "n" else values)
            for name, (_, compute) in aggregates.items()
        }
        assert {name: row[name] for name in aggregates} == pytest.approx(expected)
        assert row["revision"] == sum(late[group]) - all(late[group])


@pytest.mark.long
@settings(max_examples=60)
@given(events, sizes, crashes, st.booleans())
def test_a_revision_replaces_its_row_in_later_stages_and_streams(
    tmp_path, set_batch_bytes, events, size, crashes, across
):
    counts = defaultdict(int)
    for second, key, _ in events:
        counts[second // 10 * 10, key] += 1
    expected = defaultdict(int)
    for (start, _), n in counts.items():
        if n != 2:
            expected[at(start // 30 * 30), n % 2] += n

    set_batch_bytes(size)
    world = World(tmp_path)
    world.feed("in", rows_of(events))
    first = (
        window('time="t" size="10s" by="k" lateness="0s"', n="count(*)")
        + """<filter where="n != 2"/>
        <condition><when test="n % 2 = 1"><derive name="odd">1</derive><emit to="odd"/></when>
        <otherwise><derive name="odd">0</derive></otherwise></condition>"""
    )
    second = window('time="window_start" size="30s" by="odd" lateness="0s"', total="sum(n)")
    two = f'<parallel><pipeline from="in" to="mid">{first}</pipeline><pipeline from="mid" to="out">{second}</pipeline></parallel>'
    run = world.run_crashing(document(two) if across else pipeline(first + second), crashes)
    assert run["error"] is None
    assert_accounted_for(run)
    assert sorted(
        (row["window_start"], row["odd"], row["total"]) for row in world.rows("out")
    ) == sorted((*group, n) for group, n in expected.items())
    assert sorted(row["n"] for row in world.rows("odd")) == sorted(
        n for n in counts.values() if n % 2
    )


def test_a_late_event_is_emitted_again_with_a_higher_revision(world, set_batch_bytes):
    set_batch_bytes(60)
    world.serve("s", lambda call: call.body["rows"])
    world.feed("in", rows_of([(1, "a", 1), (30, "a", 1), (31, "a", 1), (2, "a", 1)]))
    world.run(
        pipeline(
            window('time="t" size="10s" lateness="5s"', n="count(*)")
            + '<invoke service="s" operation="o"/>'
        )
    )
    seen = [
        (row["window_start"], row["n"], row["revision"])
        for call in world.calls
        for row in call.body["rows"]
    ]
    assert seen == [(at(0), 1, 0), (at(0), 2, 1), (at(30), 2, 0)]
    assert [(row["n"], row["revision"]) for row in world.rows("out")] == [(2, 1), (2, 0)]


def test_a_time_from_2099_makes_nothing_late_and_a_bad_time_is_a_dead_letter(world):
    world.feed(
        "in",
        [
            {"t": at(1)},
            {"t": "2099-01-01"},
            {"t": at(2)},
            {"t": "noon"},
            {"t": None},
            {"t": "01/02/03"},
        ],
    )
    world.run(pipeline(window('time="t" size="10s" lateness="0s"', n="count(*)")))
    assert [(row["n"], row["revision"]) for row in world.rows("out")] == [(2, 0), (1, 0)]
    assert len(world.rows("dead_letters")) == 3


def test_integers_stay_exact_in_keys_and_sums(world):
    big = 2**63 - 1
    world.feed("in", rows_of([(1, big, big), (2, big, big), (3, big - 1, 2**53 + 1)]))
    world.run(pipeline(window('time="t" size="1m" by="k"', total="sum(v)")))
    assert [(row["k"], row["total"]) for row in world.rows("out")] == [
        (big - 1, 2**53 + 1),
        (big, 2 * big),
    ]


def interrupted(world, set_batch_bytes, stages):
    """Run until the row with v = 99 is held up, and stop."""

    async def gate(call):
        if call.at < 10 and call.body["v"] == 99:
            await asyncio.sleep(1000)

    async def stop(job):
        await asyncio.sleep(0.5)
        job.run.stop()

    set_batch_bytes(60)
    world.serve("s", gate)
    text = pipeline('<invoke service="s" operation="o" each="row" timeout="1s"/>' + stages)
    assert world.run(text, beside=stop)["state"] == "stopped"
    world.elapsed += 3600
    return text


def test_a_change_keeps_state_where_it_can_and_is_refused_where_not(world, set_batch_bytes):
    world.feed(
        "in", rows_of([(1, "a", 5), (15, "a", 5), (16, "a", 5), (17, "a", 99), (25, "a", 1)])
    )
    text = interrupted(
        world,
        set_batch_bytes,
        window('time="t" size="10s" lateness="0s"', n="count(*)")
        + '<alert name="busy" when="n > 0"/>',
    )
    with pytest.raises(UsageError, match="would lose its state"):
        world.run(text.replace("10s", "20s"))
    world.run(text.replace("n > 0", "n > 1"))
    assert [row["n"] for row in world.rows("out")] == [1, 3, 1]
    assert [(alert["state"], alert["row"]["window_start"]) for alert in world.rows("alerts")] == [
        ("firing", at(0)),
        ("resolved", at(20)),
    ]


def test_an_event_later_than_retain_is_a_dead_letter(world, set_batch_bytes, monkeypatch):
    set_batch_bytes(60)
    hours = itertools.count(EPOCH, 3600)
    monkeypatch.setattr(world, "now", lambda: next(hours))
    world.feed("in", rows_of([(1, "a", 1), (15, "a", 1), (16, "a", 1), (17, "a", 1), (2, "a", 1)]))
    run = world.run(
        pipeline(
            window('activityID="w" time="t" size="10s" lateness="0s" retain="1h"', n="count(*)")
        )
    )
    assert [row["n"] for row in world.rows("out")] == [1, 3]
    assert activity(run, "w")["rows"]["dead_lettered"] == 1
    assert "closed more than 1h ago" in world.rows("dead_letters")[0]["reason"]


@settings(max_examples=40)
@given(events, sizes, crashes)
def test_alerts_fire_and_resolve_by_key_exactly_once(
    tmp_path, set_batch_bytes, events, size, crashes
):
    expected, firing, newest = [], set(), {}
    for second, key, value in events:
        if second < newest.get(key, second):
            continue
        newest[key] = second
        if value is not None and (value > 4) != (key in firing):
            firing ^= {key}
            expected.append(({"k": key}, "firing" if key in firing else "resolved", at(second)))

    set_batch_bytes(size)
    world = World(tmp_path)
    world.feed("in", rows_of(events))
    world.run_crashing(pipeline('<alert name="high" when="v > 4" by="k" time="t"/>'), crashes)
    alerts = world.rows("alerts")
    assert [(alert["key"], alert["state"], alert["time"]) for alert in alerts] == expected
    assert world.rows("out") == rows_of(events)
    ids = {}
    for alert in alerts:
        assert (alert["id"] in ids) == (alert["state"] == "resolved")
        assert ids.setdefault(alert["id"], alert["key"]) == alert["key"]


def test_a_revision_of_an_older_window_changes_no_alert(world, set_batch_bytes):
    set_batch_bytes(60)
    world.feed(
        "in",
        rows_of(
            [(1, "a", 1), (11, "a", 1), (21, "a", 1), (22, "a", 1), (2, "a", 50), (23, "a", 1)]
        ),
    )
    world.run(
        pipeline(
            window('time="t" size="10s" lateness="0s"', top="max(v)")
            + '<alert name="high" when="top > 9"/>'
        )
    )
    assert ([row["top"] for row in world.rows("out")], world.rows("alerts")) == ([50, 1, 1], [])


@pytest.mark.parametrize("aggregate", ["sum(n)", "list_sum(list(n))"])
def test_a_stream_may_mix_rows_that_can_be_revised_with_others(world, set_batch_bytes, aggregate):
    set_batch_bytes(60)
    world.feed("in", rows_of([(0, "a", 1), (70, "a", 1), (71, "a", 1), (2, "a", 1)]))
    world.feed("more", [{"window_start": at(5), "n": 10}])
    first = window('time="t" size="1m" lateness="0s"', n="count(*)")
    second = window('time="window_start" size="1h"', n=aggregate)
    world.run(
        document(f"""<pipeline from="more" to="mid"/><pipeline from="in" to="mid">{first}</pipeline>
        <pipeline from="mid" to="out">{second}</pipeline>""")
    )
    assert [row["n"] for row in world.rows("out")] == [14]


@pytest.mark.parametrize(
    ("size", "zone", "day", "lengths"),
    [
        ("1d", "Europe/Oslo", "2026-03-28T23:00Z", [23, 24, 1]),
        ("1d", "Europe/Oslo", "2026-10-24T22:00Z", [25, 23]),
        ("12h", "America/New_York", "2026-11-01T04:00Z", [13, 12, 12, 11]),
        ("1h", "Europe/Oslo", "2026-10-24T22:00Z", [1] * 48),
        ("1h", "Asia/Kolkata", "2026-10-24T18:30Z", [1] * 48),
    ],
)
def test_windows_follow_the_clocks_of_their_zone(world, set_batch_bytes, size, zone, day, lengths):
    set_batch_bytes(200)
    hours = [datetime.fromisoformat(day) + timedelta(hours=n) for n in range(48)]
    world.feed("in", [{"t": hour.isoformat()} for hour in hours])
    world.run(
        pipeline(window(f'time="t" size="{size}" timezone="{zone}" lateness="0s"', n="count(*)"))
    )
    rows = world.rows("out")
    assert [(row["n"], row["revision"]) for row in rows] == [(length, 0) for length in lengths]
    assert [datetime.fromisoformat(row["window_start"]) for row in rows] == [
        hours[sum(lengths[:n])] for n in range(len(rows))
    ]
    assert [row["window_end"] for row in rows[:-1]] == [row["window_start"] for row in rows[1:]]


def test_first_and_last_go_by_time_however_it_is_spelt(world):
    times = ["2026-03-01T00:00:01.5Z", "2026-03-01T01:00:00+01:00", "2026-03-01T00:00:01Z"]
    world.feed("in", [{"t": time, "v": index} for index, time in enumerate(times)])
    world.run(pipeline(window('time="t" size="1m"', a="first(v order by t)", z="arg_max(v, t)")))
    assert [(row["a"], row["z"]) for row in world.rows("out")] == [(1, 0)]


def test_keys_and_extremes_are_the_same_whatever_other_rows_make_of_their_types(
    world, set_batch_bytes
):
    set_batch_bytes(60)
    rows = [({"a": 1}, 2**53 + 1), ({"a": 2, "b": 0.5}, 0.5), ({"a": 1}, 95.5), ({"a": 1.0}, 100)]
    world.feed("in", rows_of((1, key, value) for key, value in rows))
    world.run(
        pipeline(window('time="t" size="1m" by="k"', n="count(*)", low="min(v)", high="max(v)"))
    )
    assert [(row["n"], row["low"], row["high"] > 1e15) for row in world.rows("out")] == [
        (3, 95.5, True),
        (1, 0.5, False),
    ]


def test_rows_that_a_stateful_stage_skips_keep_their_order(world):
    world.feed(
        "in", [{"t": t, "k": k} for k, t in enumerate(["never", at(1), "0001-01-01", at(2)])]
    )
    world.run(
        pipeline(
            '<dedupe by="k" within="1h" time="t"><exceptionHandler><skip/></exceptionHandler></dedupe>'
        )
    )
    assert [row["k"] for row in world.rows("out")] == [0, 1, 2, 3]
