"""`<mine>`: its algorithms, and that a row's answer depends on the rows before it alone."""

import math
import random

import pytest

from headrace_dscl.errors import DocumentError
from support.world import World, assert_accounted_for, compiled, document, read_lines

EVERY = """
    <mine of="x" by="k"/> <mine using="scale" of="x" by="k" as="z"/>
    <mine using="forecast" of="x" time="t" by="k" as="next"/>
    <mine using="cluster" of="x y" as="group"/> <mine using="classify" of="x y" target="k" as="guess"/>
"""


def mined(world, stages, rows, crashes=()):
    world.feed("in", rows)
    run = world.run_crashing(document(f'<pipeline from="in" to="out">{stages}</pipeline>'), crashes)
    assert run["error"] is None
    assert_accounted_for(run)
    return world.rows("out")


def readings(count, keys="a"):
    chance = random.Random(1)
    return [
        {
            "k": chance.choice(keys),
            "t": 1_800_000_000 + 300 * i,
            "x": 10 * math.sin(i * math.tau / 288) + chance.gauss(0, 1),
            "y": chance.random(),
        }
        for i in range(count)
    ]


@pytest.mark.parametrize(("count", "keys", "size"), [(400, "ab", 200), (4600, "a", 9000)])
def test_answers_do_not_depend_on_batches_crashes_or_later_rows(
    tmp_path, set_batch_bytes, monkeypatch, count, keys, size
):
    rows = readings(count + 100, keys)
    whole = mined(World(tmp_path), EVERY, rows)
    set_batch_bytes(size)
    monkeypatch.setattr("headrace_services.mining.machine._CACHE_BYTES", 0)
    assert mined(World(tmp_path), EVERY, rows[:count], [9, 14, 3]) == whole[:count]
    assert len({row["score"] for row in whole}) > 5


@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-9, 0), (1e6, -3e12)])
def test_anomalies_stand_out_in_any_unit(world, unit, origin):
    rows = readings(2000)
    rows[1000]["x"] += 15
    for row in rows[1500:]:
        row["x"] += 30
    rows = [row | {"x": row["x"] * unit + origin} for row in rows]
    scores = [row["score"] for row in mined(world, '<mine of="x"/>', rows)]
    assert all(0 <= score <= 1 for score in scores)
    assert scores[1000] > 0.7
    assert scores[1500] > 0.7
    assert sum(score >= 0.5 for score in scores[500:]) <= 5


def test_a_constant_is_no_anomaly_and_its_first_change_is(world):
    rows = mined(world, '<mine of="x"/>', [{"x": 0.1}] * 300 + [{"x": None}, {"x": 0.2}])
    assert [row["score"] for row in rows[:-1]] == [0] * 300 + [None]
    assert rows[-1]["score"] > 0.99


def test_scale_forecast_cluster_and_classify_learn_what_is_there(tmp_path):
    rows = mined(World(tmp_path), '<mine using="scale" of="x"/>', [{"x": x} for x in "1359"])
    assert [row["score"] for row in rows] == [None, None, pytest.approx(3 / 2**0.5), 3]

    daily = [{"t": 1_800_000_000 + 3600 * i, "x": 50 + 30 * (i % 24 == 7)} for i in range(24 * 60)]
    rows = mined(World(tmp_path), '<mine using="forecast" of="x" time="t"/>', daily)
    assert max(abs(row["score"] - row["x"]) for row in rows[-24:]) < 1

    chance = random.Random(2)
    blobs = [
        (k, chance.gauss(x, 0.05), chance.gauss(y, 50))
        for k, x, y in [("a", 0, 0)] * 20 + [("a", 0, 0), ("b", 1, 0), ("c", 0, 1000)] * 100
    ]
    rows = mined(
        World(tmp_path),
        EVERY.splitlines()[3],
        [dict(zip("kxy", row, strict=True)) for row in blobs],
    )[-150:]
    assert (
        len({(row["k"], row["group"]) for row in rows}) == len({row["group"] for row in rows}) == 3
    )
    assert all(row["guess"] == row["k"] for row in rows)


def test_text_that_is_no_number_is_a_dead_letter(world):
    assert len(mined(world, '<mine of="x"/>', [{"x": "1"}, {"x": "high"}])) == 1
    assert "high" in world.rows("dead_letters")[0]["reason"]


@pytest.mark.parametrize(
    ("attributes", "said"),
    [
        ('using="anomly" of="x"', "did you mean 'anomaly'"),
        ('of="x y"', "one column"),
        ('using="classify" of="x"', "needs a target"),
    ],
)
def test_check_says_what_is_wrong(attributes, said):
    with pytest.raises(DocumentError, match=said):
        compiled(document(f'<pipeline from="in"><mine {attributes}/></pipeline>'))


def test_the_algorithm_in_the_docs_works_from_a_package_of_its_own(shell):
    shell.install_example(
        "docs/how-to/write-a-model.md", "headrace.models", "record = records:Record"
    )
    shell.write("in.csv", "x\n1\n3\n2\n4\n")
    shell.write(
        "d.xml", document('<pipeline from="in" to="out"><mine using="record" of="x"/></pipeline>')
    )
    shell.run("d.xml", "--input=in=in.csv", "--output=out=out.jsonl")
    assert [row["score"] for row in read_lines(shell.folder / "out.jsonl")] == [
        True,
        True,
        False,
        True,
    ]


def test_a_forecast_beats_the_last_value_on_a_smooth_cycle(world):
    values = [10 + 5 * math.sin(i * math.pi / 12) for i in range(240)]
    rows = mined(world, '<mine using="forecast" of="x"/>', [{"x": x} for x in values])
    assert (
        sum(abs(row["score"] - row["x"]) for row in rows[120:])
        < sum(abs(values[i] - values[i - 1]) for i in range(120, 240)) / 2
    )
