"""Pipelines that share a scan and its results give what each would give alone."""

import random
from collections import defaultdict
from datetime import datetime

import pyarrow as pa
import pytest

from headrace_engine.log.cache import Batch
from headrace_engine.log.shared_scan import SharedScan
from headrace_engine.rows import taking
from support.world import World, assert_accounted_for, document

START_S = 1_772_323_200
AGGREGATES = {
    "sum(v)": sum,
    "max(v)": max,
    "min(v)": min,
    "sum(v + 1)": lambda values: sum(values) + len(values),
    "count(distinct v)": lambda values: len(set(values)),
}
BASE = {"size": 60, "slide": 60, "by": "k", "lateness": 0, "value": "sum(v)", "least": 0}
VARIANTS = [
    *[{}] * 8,
    {"size": 120, "slide": 120},
    {"size": 120},
    {"by": "j"},
    {"lateness": 30},
    {"least": 5},
    *({"value": text} for text in list(AGGREGATES)[1:]),
]


def window_pipeline(number, *, size, slide, by, lateness, value, least):
    return f"""<pipeline activityID="p{number}" from="in" to="out{number}">
      <filter where="v >= {least}"/>
      <window time="t" size="{size}s" slide="{slide}s" by="{by}" lateness="{lateness}s">
        <aggregate name="value">{value}</aggregate></window></pipeline>"""


def expected_windows(rows, *, size, slide, by, lateness, value, least):
    values, late, watermark = defaultdict(list), defaultdict(list), 0
    for row in rows:
        if row["v"] < least:
            continue
        for start in range(row["t"] // slide * slide, row["t"] - size, -slide):
            values[start, row[by]].append(row["v"])
            late[start, row[by]].append(start + size + lateness <= watermark)
        watermark = max(watermark, row["t"])
    return {
        window: (AGGREGATES[value](found), sum(late[window]) - all(late[window]))
        for window, found in values.items()
    }


def test_windows_that_differ_in_one_respect_share_no_wrong_result(
    tmp_path, set_batch_bytes, monkeypatch
):
    monkeypatch.setattr("headrace_engine.streaming.input_cursor._BULK_ROWS", 20)
    chance = random.Random(1)
    rows = [
        {
            "t": START_S + n - chance.randrange(40),
            "k": chance.choice("ab"),
            "j": chance.choice("ab"),
            "v": chance.randrange(10),
        }
        for n in range(300)
    ]
    set_batch_bytes(3000)
    world = World(tmp_path)
    world.feed("in", rows)
    windows = [BASE | variant for variant in VARIANTS]
    pipelines = "".join(window_pipeline(n, **window) for n, window in enumerate(windows))
    run = world.run_crashing(document(f"<parallel>{pipelines}</parallel>"), [8])
    assert_accounted_for(run)
    for number, window in enumerate(windows):
        found = {}
        for row in world.rows(f"out{number}"):
            start = datetime.fromisoformat(row["window_start"]).timestamp()
            found[start, row[window["by"]]] = row["value"], row["revision"]
        assert found == expected_windows(rows, **window)


@pytest.mark.parametrize(
    ("keys", "counts"),
    [
        (["a", None, "", "a"], [1500, 1500, 3000]),
        (["a", "2026-03-01T08:00:00Z", "2026-03-01T09:00:00+01:00", "b"], [1500, 1500, 3000]),
    ],
)
def test_a_large_batch_has_the_keys_of_a_small_one(tmp_path, keys, counts):
    world = World(tmp_path)
    world.feed("in", [{"t": START_S, "k": key, "j": 7} for key in keys * 1500])
    window = '<window time="t" size="1m" by="k j"><aggregate name="n">count(*)</aggregate></window>'
    world.run(document(f'<pipeline from="in" to="out">{window}</pipeline>'))
    rows = world.rows("out")
    assert sorted(row["n"] for row in rows) == counts
    assert {row["k"] for row in rows} <= set(keys)


def expected_transitions(rows, held_s, clear_below):
    since, firing = {}, set()
    for row in rows:
        key, value = row["k"], row["v"]
        if value is None:
            continue
        if key in firing:
            if value < clear_below:
                firing.remove(key)
                yield row["t"], "resolved"
        elif value < 90:
            since.pop(key, None)
        elif row["t"] - since.setdefault(key, row["t"]) >= held_s:
            firing.add(key)
            del since[key]
            yield row["t"], "firing"


@pytest.mark.parametrize(("held_s", "clear_below"), [(0, 90), (0, 10), (20, 50)])
def test_a_rule_follows_an_active_key_for_as_many_rows_as_it_takes(
    tmp_path, set_batch_bytes, held_s, clear_below
):
    chance = random.Random(2)
    rows = [
        {
            "t": START_S + n,
            "k": chance.randrange(12),
            "v": chance.choice([None, chance.randrange(100)]),
        }
        for n in range(3000)
    ]
    set_batch_bytes(20_000)
    world = World(tmp_path)
    world.feed("in", rows)
    held = f'for="{held_s}s"' if held_s else ""
    rule = f'<alert name="a" when="v >= 90" clear="{clear_below} > v" {held} by="k" time="t"/>'
    world.run(document(f'<pipeline from="in">{rule}</pipeline>'))
    found = [(alert["row"]["t"], alert["state"]) for alert in world.rows("alerts")]
    assert found
    assert found == list(expected_transitions(rows, held_s, clear_below))


@pytest.mark.parametrize("indices", [[], [0], [29_999, 5, 10_000, 9_999, 5]])
def test_taking_from_chunks_keeps_the_order_asked_for(indices):
    whole = pa.table({"n": pa.arange(0, 30_000)})
    chunked = pa.Table.from_batches(whole.to_batches(10_000))
    assert taking.take(chunked, pa.array(indices, pa.int64()))["n"].to_pylist() == indices


def test_a_scan_holds_batches_for_its_slowest_reader_within_a_bound():
    scan = SharedScan()
    events = pa.table({"n": pa.arange(0, 2**17)})
    with scan.reading("quick", 0, weight=50), scan.reading("stalled", 0, weight=50):
        for number in range(500):
            scan.add(Batch(number * len(events), events, None))
            scan.advance("quick", (number + 1) * len(events))
        assert 1 < len(scan.batches) < 100
        assert scan.scale_at(0) == 1
        assert scan.scale_at(scan.batches[0].start) > 1
        scan.advance("stalled", 499 * len(events))
        assert len(scan.batches) == 1
    assert not scan.batches
