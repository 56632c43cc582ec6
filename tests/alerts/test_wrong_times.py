"""Rows that are out of order or from the future change no alert about the present."""

import asyncio
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace_dscl.values import format_time
from support.alerting import SystemClock, events_of, publish
from support.world import World, document

FAR = 73 * 365 * 1440
"""In minutes."""
HOUR_S, DAY_S = 3600, 86_400
RULES = """
  <alert name="first" when="v + w > 100" time="t" by="k"/>
  <alert name="hot" when="v > 3" clear="v &lt; 2" for="2m" time="t" by="k"/>
  <alert name="silent" absent="4m" time="t" by="k"/>"""


def at(minute):
    return format_time(1_772_323_200 + 60 * minute)


def pipeline(stages, more=""):
    return document(f'<pipeline from="in" to="out" {more}>{stages}</pipeline>')


def transitions(alerts, name):
    return sorted((a["key"]["k"], a["time"], a["state"]) for a in alerts if a["name"] == name)


def in_order(rows):
    newest = {}
    for key, minute, value in rows:
        if newest.get(key, minute) <= minute < FAR / 2:
            newest[key] = minute
            yield key, minute, value


def hot(rows):
    since, firing = {}, set()
    for key, minute, value in in_order(rows):
        if value <= 3:
            since.pop(key, None)
        if key not in firing and value > 3 and minute - since.setdefault(key, minute) >= 2:
            firing.add(key)
            yield key, at(minute), "firing"
        elif key in firing and value < 2:
            firing.remove(key)
            yield key, at(minute), "resolved"


def silent(rows):
    heard, firing, clock = {}, set(), -FAR
    for key, minute, _ in in_order(rows):
        if minute < clock - 4:
            continue
        clock = max(clock, minute)
        for other in [other for other in heard if clock - heard[other] > 4]:
            firing.add(other)
            yield other, at(heard.pop(other) + 4), "firing"
        if key in firing:
            firing.remove(key)
            yield key, at(clock), "resolved"
        heard[key] = clock


@settings(max_examples=20)
@given(
    steps=st.lists(
        st.tuples(
            st.sampled_from("abc"),
            st.integers(0, 3),
            st.sampled_from([0] * 6 + [-1, -3, -6, -20_000, FAR]),
            st.sampled_from([0, 3, 9, 9]),
            st.sampled_from([False] * 9 + [True]),
        ),
        min_size=8,
        max_size=40,
    ),
    size=st.sampled_from([90, 400, 10**6]),
    crashes=st.lists(st.integers(1, 9), max_size=2),
)
def test_stray_times_whatever_the_batches_and_crashes(
    tmp_path, set_batch_bytes, steps, size, crashes
):
    """A row on which the first rule fails is a dead letter, and the later rules do not see it."""
    world, minute, records, rows = World(tmp_path), 0, [], []
    for key, step, stray, value, is_bad in steps:
        minute += step
        records.append({"k": key, "t": at(minute + stray), "v": value, "w": "x" if is_bad else "0"})
        if not is_bad:
            rows.append((key, minute + stray, value))
    world.feed("in", records)
    set_batch_bytes(size)
    world.run_crashing(pipeline(RULES), crashes)
    assert transitions(world.rows("alerts"), "hot") == sorted(hot(rows))
    assert transitions(world.rows("alerts"), "silent") == sorted(silent(rows))
    assert [(row["k"], row["t"], row["v"]) for row in world.rows("out")] == [
        (key, at(minute), value) for key, minute, value in rows
    ]


@pytest.mark.parametrize("size", [200, 1500])
def test_an_old_row_is_known_as_old_however_many_batches_ago_its_key_was_seen(
    world, set_batch_bytes, size
):
    """Frequent keys are found among the recent times, and rare ones among the compacted."""
    rng = random.Random(size)
    rows = [
        (
            f"k{int(rng.expovariate(0.1))}",
            minute - rng.choice([0, 0, 2, 40, 400]),
            rng.choice([0, 9]),
        )
        for minute in range(size // 2)
    ]
    world.feed("in", [{"k": key, "t": at(minute), "v": value} for key, minute, value in rows])
    set_batch_bytes(size)
    rule = '<alert name="hot" when="v > 3" clear="v &lt; 2" for="2m" time="t" by="k"/>'
    world.run_crashing(pipeline(rule), [5, 9])
    assert transitions(world.rows("alerts"), "hot") == sorted(hot(rows))


def test_an_old_hot_row_fires_nothing_and_a_file_by_key_is_in_order(world, set_batch_bytes):
    set_batch_bytes(1)
    rows = [("a", 10, 0), ("a", 5, 9), ("b", 0, 9), ("b", 1, 0)]
    world.feed("in", [{"k": key, "t": at(minute), "v": value} for key, minute, value in rows])
    world.run(pipeline('<alert name="hot" when="v > 3" time="t" by="k"/>'))
    assert transitions(world.rows("alerts"), "hot") == [
        ("b", at(0), "firing"),
        ("b", at(1), "resolved"),
    ]


@pytest.mark.parametrize(
    ("ahead_s", "values", "expected"),
    [
        pytest.param([0, 3 * HOUR_S, 0], [0, 0, 9], ["firing"], id="one row a little ahead"),
        pytest.param([0, 9 * DAY_S, 0], [9, 0, 9], ["firing"], id="one row far ahead"),
        pytest.param(
            [2 * HOUR_S, -9 * DAY_S, 2 * HOUR_S, 2 * HOUR_S],
            [9, 0, 9, 0],
            ["firing", "resolved"],
            id="another time zone",
        ),
        pytest.param([30 * DAY_S] * 2, [9, 0], ["firing", "resolved"], id="a slow system clock"),
    ],
)
def test_rows_ahead_of_the_system_clock_mute_nothing(tmp_path, ahead_s, values, expected):
    clock = SystemClock(tmp_path)

    async def scenario(node):
        await node.submit(pipeline('<alert name="hot" when="v > 3" time="t"/>'))
        for lead_s, value in zip(ahead_s, values, strict=True):
            await publish(node, {"t": format_time(clock.true() + lead_s), "v": value})
        return await events_of(node)

    assert [alert["state"] for alert in clock.run(scenario)] == expected


def test_old_rows_do_not_keep_a_silent_stream_alive(tmp_path):
    clock = SystemClock(tmp_path)

    async def scenario(node):
        await node.submit(pipeline('<alert name="silent" absent="1m" time="t" by="k"/>'))
        await publish(node, {"t": format_time(clock.true()), "k": "a"})
        for key in "abababab":
            await publish(node, {"t": format_time(clock.true() - DAY_S), "k": key}, then_s=20)
        return await events_of(node)

    assert [(a["key"]["k"], a["state"]) for a in clock.run(scenario)] == [("a", "firing")]


@pytest.mark.parametrize("shape", ['size="1d"', 'gap="3h"'])
def test_after_a_row_of_2099_nightly_runs_see_whole_windows(tmp_path, set_batch_bytes, shape):
    set_batch_bytes(1)
    clock = SystemClock(tmp_path, "2026-04-01T00:00Z")
    text = pipeline(
        f"""<window time="t" {shape}><aggregate name="total">sum(v)</aggregate></window>
        <alert name="low" when="total &lt; 10"/>""",
        'start="last-run" until="caught-up"',
    )

    async def scenario(node):
        for day, values in enumerate([[6, 6], [6, 6], [1, 1], [6, 6]]):
            for minute, value in enumerate(values):
                await publish(node, {"t": at(day * 1440 + minute), "v": value})
            if day == 0:
                await publish(node, {"t": at(FAR), "v": 1})
            await node.submit(text)
            await asyncio.sleep(1)
        return await events_of(node)

    assert [(a["state"], a["row"]["total"]) for a in clock.run(scenario)] == [
        ("firing", 2),
        ("resolved", 12),
    ]
