"""Segments, cubes and the stages that ask, on a node in this process that compacts at every chance."""

import asyncio
import json
import random
import sqlite3
import time
from contextlib import closing

import duckdb
import pyarrow as pa
import pytest

import headrace
from headrace_engine.log import compaction, segment_files
from headrace_engine.questions import Question
from headrace_engine.storage.sqlite import SqliteStore
from support.shell import EXAMPLES
from support.world import (
    CrashError,
    World,
    assert_keys_name_bodies,
    document,
    open_node,
    read_lines,
)

MEASURES = {
    "merging": [
        "count(*)",
        "sum(v)",
        "avg(v)",
        "max(v) - min(v)",
        "count(v) filter (where v > 2)",
        "min(city)",
    ],
    "whole": ["count(distinct v)", "median(v)", "sum(v)"],
}
LEVELS = {"country": "country", "city": "city"} | {
    unit: f"date_trunc('{unit}', ts::timestamptz)" for unit in ("year", "month", "day", "hour")
}
CUBES = "".join(
    f'<cube name="{name}" from="s"><dimension levels="country city"/><dimension time="ts" timezone="Asia/Kolkata"/>'
    + "".join(f'<measure name="m{n}">{text}</measure>' for n, text in enumerate(texts))
    + "</cube>"
    for name, texts in MEASURES.items()
)


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(compaction, "TAIL_ROWS", 12)
    monkeypatch.setattr(compaction, "FAN_IN", 4)
    monkeypatch.setattr(segment_files, "GROUP_ROWS", 10)
    monkeypatch.setattr("headrace_engine.log.cache._APPENDED_BYTES", 0)


async def send(node, stream, events):
    receipt = await node.streams.publish(stream, "\n".join(map(json.dumps, events)).encode())
    assert receipt["accepted"] == len(events)


async def ask(node, *args, **more):
    return json.loads(
        b"".join([part async for part in node.warehouse.answer(Question(*args, **more), "json")])
    )["rows"]


async def read(node, stream, at_least=0):
    async with asyncio.timeout(20):
        while True:
            events = [
                json.loads(line)
                async for part in node.streams.read(stream)
                for line in part.splitlines()
            ]
            if len(events) >= at_least:
                return events
            await asyncio.sleep(0.02)


def canonical(value):
    """A null member is the same as none."""
    if isinstance(value, dict):
        value = {name: member for name, member in value.items() if member is not None}
    return json.dumps(value)


async def crash_in_compaction(folder, monkeypatch):
    """The files are written, and the commit that would make them count is not."""

    async def commit(self, changes):
        if changes.trimmed:
            raise CrashError
        await real(self, changes)

    real = SqliteStore.commit
    with monkeypatch.context() as patch, pytest.raises(CrashError):
        patch.setattr(SqliteStore, "commit", commit)
        patch.setattr(compaction, "TAIL_ROWS", 1)
        async with headrace.embed(folder):
            await asyncio.sleep(20)


@pytest.mark.parametrize("seed", range(2))
async def test_random_cube_queries_equal_plain_sql(tmp_path, monkeypatch, seed):
    chance, sent, db = random.Random(seed), [], duckdb.connect()
    db.execute("SET TimeZone = 'Asia/Kolkata'")

    def event(step):
        ts = f"202{chance.choice('56')}-{chance.choice(['01-01', '12-31'])}T{chance.randrange(17, 20)}:{chance.randrange(60):02}:00Z"
        made = {"ts": ts, "country": chance.choice("AB"), "city": chance.choice(["x", "y", None])}
        return made | ({"v": chance.randrange(6) + 0.5 * (step > 9)} if step > 1 else {})

    async def compare(node):
        name, by = chance.choice([*MEASURES]), chance.sample([*LEVELS], chance.randrange(4))
        where = chance.choice(
            ["true", "country = 'A'", "city is null or city = 'x'", "v > 1", "country = 'Z'"]
        )
        schema = pa.schema({"ts": "string", "country": "string", "city": "string", "v": "float64"})
        db.register("s", pa.Table.from_pylist(sent, schema))
        keys = [
            f"strftime({LEVELS[level]} at time zone 'UTC', '%Y-%m-%dT%H:%M:%SZ')"
            if "(" in LEVELS[level]
            else level
            for level in by
        ]
        order = " order by " + ", ".join(keys) if by else ""
        wanted = db.sql(
            f"select {', '.join(keys + MEASURES[name])} from s where {where} group by all{order}"
        ).fetchall()
        assert await ask(node, cube=name, by=tuple(by), where=where) == [
            pytest.approx(list(row)) for row in wanted
        ]

    for life in range(2):
        async with headrace.embed(tmp_path) as node:
            await node.submit(document("", more=f"<streams>{CUBES}</streams>"))
            for step in range(life * 20, life * 20 + 20):
                sent.extend(events := [event(step) for _ in range(chance.randrange(1, 15))])
                await send(node, "s", events)
                for _ in range(3 * (step > 1)):
                    await compare(node)
            sent.append(event(99))
            await send(node, "s", sent[-1:])
        await crash_in_compaction(tmp_path, monkeypatch)
    async with headrace.embed(tmp_path) as node:
        await node.engine.compactor.compact_if_due("s")
        await asyncio.sleep(1)
        stored = await read(node, "s")
    assert [{"v": None} | e for e in stored] == [{"v": None} | e for e in sent]
    files = list(tmp_path.glob("segments/s/*"))
    offsets = duckdb.sql(
        f"select _headrace_offset from read_parquet({[str(f) for f in files]}) order by 1"
    ).fetchall()
    assert offsets == [(n,) for n in range(len(offsets))]
    assert len(files) < 12 and len(offsets) > len(sent) - 12


async def test_events_of_every_kind_come_back_from_segments_as_they_were(tmp_path):
    kinds = [
        1,
        2.5,
        "x",
        None,
        {"a": [1, None]},
        {"a": None, "b": {}},
        [],
        [1, "a"],
        True,
        2**63 - 1,
    ]

    async with headrace.embed(tmp_path) as node:
        # A compaction in the middle of the writes could leave a tail that is too short to be due.
        async with node.engine.compactor.paused():
            for stream in "a/../B", "spans":
                for step in range(30):
                    node.engine.log.append_records(
                        stream, [{"v": kinds[step % 10], "V": 1, "_headrace_offset": "mine"}] * 2
                    )
            spans = "<derive name=\"v\">timestamp '2026-01-02' - timestamp '2026-01-01'</derive>"
            run = await node.submit(
                document(f'<pipeline from="spans" to="odd" until="caught-up">{spans}</pipeline>'),
                wait_s=20,
            )
        assert run["state"] == "finished"
        for stream in "odd", "a/../B":
            before = await read(node, stream)
            assert await ask(node, f'select count(*), min(_headrace_offset) from "{stream}"') == [
                [60, "mine"]
            ]
            assert node.engine.log.segments.end(stream) == 60
            assert await read(node, stream) == before
        found = await ask(node, 'select distinct v from "a/../B"')
        assert sorted(canonical(v) for (v,) in found) == sorted(map(canonical, kinds))


async def test_a_query_and_a_later_reader_count_the_last_revision_of_each_window(tmp_path):
    window = (
        '<window time="t" gap="20s" lateness="0s"><aggregate name="n">count(*)</aggregate></window>'
    )
    total = '<window size="1000d"><aggregate name="n">sum(n)</aggregate></window>'

    async with headrace.embed(tmp_path) as node:
        await node.submit(document(f'<pipeline from="in" to="out">{window}</pipeline>'))
        await send(node, "in", [{"t": 1_700_000_000 + t} for t in (0, 30, 1000)])
        for late in range(14):
            await read(node, "out", 2 + late)
            await send(node, "in", [{"t": 1_700_000_000 + 15 * (late == 13)}])
        await read(node, "out", 17)
        assert await ask(node, "select n from out") == [[16]]
        assert node.engine.log.segments.end("out")
        await node.submit(
            document(f'<pipeline from="out" to="all" until="caught-up">{total}</pipeline>'),
            wait_s=20,
        )
        assert await ask(node, 'select n from "all"') == [[16]]


@pytest.mark.virtual_time
async def test_stages_answer_at_most_once_in_a_while_and_analyse_gives_only_what_changed(tmp_path):
    cube = '<streams><cube name="c" from="s"><dimension levels="k"/><measure name="n">count(*)</measure></cube></streams>'
    stages = """<parallel><pipeline from="s" to="cells"><analyse cube="c" by="k" where="k != $no" every="0s"/></pipeline>
        <pipeline from="s" to="counts"><query every="2s">select count(*) as n from s</query></pipeline></parallel>"""

    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        await node.submit(document(stages, "no:string=z", cube))
        await send(node, "s", [{"k": k} for k in "abz"])
        await read(node, "counts", 1)
        for step in range(3):
            await read(node, "cells", 2 + step)
            await send(node, "s", [{"k": "a"}])
        assert [(c["k"], c["n"]) for c in await read(node, "cells", 5)] == [
            ("a", 1),
            ("b", 1),
            ("a", 2),
            ("a", 3),
            ("a", 4),
        ]
        assert await ask(node, "from cells order by k") == [["a", 4], ["b", 1]]
        assert await read(node, "counts", 2) == [{"n": 3}, {"n": 6}]


def test_under_run_a_query_waits_for_its_files_and_a_crash_keeps_its_answer(
    tmp_path, set_batch_bytes
):
    set_batch_bytes(200)
    text = document(
        """<query>select count(*) as n from other<result variable="found"/></query>
        <pipeline from="in" to="out"><query>select sum(a) as total, random() as r from "in"</query>
        <invoke service="s" operation="echo"/></pipeline>""",
        "found",
    )
    world = World(tmp_path)
    world.feed("in", [{"a": 1}] * 200)
    world.feed("other", [{"a": 1}] * 300)

    def answer(call):
        if len(world.calls) == 1:
            world.job.engine.store.commits_left = 0
        return call.body["rows"]

    world.serve("s", answer)
    with pytest.raises(CrashError):
        world.run(text)
    assert world.run(text)["variables"]["found"] == [{"n": 300}]
    assert [row["total"] for row in world.rows("out")] == [200]
    assert len(world.calls) == 2
    assert_keys_name_bodies(world.calls)


async def test_retain_forgets_old_events_but_none_that_a_run_has_yet_to_read(tmp_path):
    clock = [1_800_000_000.0]
    kept = '<streams><stream name="s" retain="1h"/><cube name="c" from="s"><measure name="n">count(*)</measure></cube></streams>'

    async def hours_pass():
        for _ in range(3):
            clock[0] += 3601
            await asyncio.sleep(0.7)

    # Time passes, as the monotonic clock moves too. Else the system clock would have been set.
    asyncio.get_running_loop().time = lambda: time.monotonic() + clock[0] - 1_800_000_000
    async with headrace.embed(tmp_path, now=lambda: clock[0]) as node:
        run = await node.submit(document('<pipeline from="s" to="out"/>', more=kept))
        await send(node, "s", [{"n": n} for n in range(20)])
        await read(node, "out", 20)
        await node.command(run["id"], "stop")
        assert (await node.run(run["id"], 20))["state"] == "stopped"
        assert await ask(node, cube="c") == [[20]]
        await send(node, "s", [{"n": 20}])
        await hours_pass()
        assert await read(node, "s") == [{"n": 20}]
        assert await ask(node, "from s") == [[20]]
        assert await ask(node, cube="c") == [[1]]
        await node.command(run["id"], "resume")
        assert len(await read(node, "out", 21)) == 21
        await hours_pass()
        assert not list(tmp_path.glob("segments/s/*"))
        assert await ask(node, cube="c") == [[0]]
        assert await ask(node, "select sum(n) from s") == [[None]]
    async with headrace.embed(tmp_path, now=lambda: clock[0]) as node:
        await send(node, "s", [{"n": 21}])
        await node.submit(document('<pipeline from="s" to="new"/>', more=kept))
        assert await read(node, "new", 1) == [{"n": 21}]


def test_a_table_in_sqlite_serves_queries_and_lookups(shell):
    with closing(sqlite3.connect(shell.folder / "shop.db")) as db:
        db.executescript(
            "create table price(item, cost); insert into price values ('a', 2), ('b', 'free')"
        )
    shell.write("headrace.toml", '[tables.prices]\nurl = "shop.db"\ntable = "price"')
    shell.write("in.csv", "item\na\nb\n")
    stages = '<lookup from="prices" on="item" as="p"/><emit to="looked"/><query>from sold join prices using (item) order by 1</query>'
    shell.write("d.xml", document(f'<pipeline from="sold" to="out">{stages}</pipeline>'))
    shell.run(
        "d.xml", "--input=sold=in.csv", "--output=out=out.jsonl", "--output=looked=looked.jsonl"
    )
    assert [row["cost"] for row in read_lines(shell.folder / "out.jsonl")] == [2, "free"]
    assert [row["p"]["cost"] for row in read_lines(shell.folder / "looked.jsonl")] == [2, "free"]


async def test_a_cube_goes_by_its_own_clocks_and_names_what_it_misses(tmp_path):
    cubes = "".join(
        f"""<cube name="{name}" from="s"><dimension time="ts" timezone="Europe/Oslo"/>
        <measure name="n">sum({column})</measure></cube>"""
        for name, column in [("c", "n"), ("C", "m")]
    )
    declared = (
        f'<streams><stream name="s"><field name="k" type="string"/></stream>{cubes}</streams>'
    )

    async with headrace.embed(tmp_path) as node:
        await node.submit(document("", more=declared))
    async with headrace.embed(tmp_path) as node:
        assert await ask(node, "select k from s") == []
        await send(node, "s", [{"ts": f"2026-09-30T{hour}:30:00Z", "n": hour} for hour in (21, 22)])
        for where in "day = '2026-10-01'", "month >= '2026-10' and year = 2026":
            assert await ask(node, cube="c", where=where) == [[22]]
            assert await ask(node, cube="C", where=where) == [[None]]
        (answer,) = [
            part async for part in node.warehouse.answer(Question(cube="C", pivot="month"), "json")
        ]
        assert json.loads(answer) == {
            "columns": ["2026-09 n", "2026-10 n"],
            "absent_columns": ["m"],
            "rows": [[None, None]],
        }


async def test_a_cell_that_is_no_more_is_retracted(tmp_path):
    declared = """<streams><view name="v">select max(n) as top from s</view>
        <cube name="c" from="v"><dimension levels="top"/><measure name="n">count(*)</measure></cube></streams>"""

    async with headrace.embed(tmp_path) as node:
        await node.submit(
            document(
                '<pipeline from="s" to="out"><analyse cube="c" by="top" every="0s"/></pipeline>',
                more=declared,
            )
        )
        for n, count in (1, 1), (2, 3):
            await send(node, "s", [{"n": n}])
            await read(node, "out", count)
        assert await ask(node, "from out") == [[2, 1]]


async def test_a_damaged_segment_or_a_stray_file_harms_nothing_else(tmp_path):
    async with headrace.embed(tmp_path) as node:
        for step in range(6):
            for stream in "bad", "good":
                await send(node, stream, [{"n": 1}] * 12)
                await node.engine.compactor.compact_if_due(stream)
            if not step:
                next(tmp_path.glob("segments/bad/*")).write_bytes(b"PAR1")
                (tmp_path / "segments/good/notes.txt").touch()
        assert await ask(node, "select sum(n) from good") == [[72]]
        assert node.engine.log.segments.end("good") == 72
        assert (tmp_path / "segments/good/notes.txt").exists()


async def test_revised_rows_are_mined_alike_live_and_from_segments(tmp_path):
    window = (
        '<window time="t" size="10s" lateness="0s"><aggregate name="v">sum(v)</aggregate></window>'
    )
    mining = '<pipeline from="sums" to="{}"><mine using="forecast" of="v"/></pipeline>'

    async with headrace.embed(tmp_path) as node:
        await node.submit(document(f'<pipeline from="in" to="sums">{window}</pipeline>'))
        await node.submit(document(mining.format("live")))
        for count, t in enumerate([*range(0, 80, 10), 5, *range(80, 140, 10)]):
            await send(node, "in", [{"t": 1_700_000_000 + t, "v": t * t % 7}])
            live = await read(node, "live", count)
        await node.engine.compactor.compact_if_due("sums")
        assert node.engine.log.segments.end("sums") >= 12
        await node.submit(document(mining.format("later")))
        assert await read(node, "later", len(live)) == live
        assert any(row["revision"] for row in live)


async def test_many_cells_stay_right_as_their_partials_are_merged(tmp_path):
    cube = """<streams><cube name="c" from="s"><dimension levels="k"/>
        <measure name="mean">avg(v)</measure><measure name="n">count(*)</measure></cube></streams>"""

    async with headrace.embed(tmp_path) as node:
        await node.submit(document("", more=cube))
        for step in range(6):
            await send(node, "s", [{"k": k, "v": k + 2 * step} for k in range(1100)])
            assert await ask(node, cube="c", by=("k",)) == [
                [k, k + step, step + 1] for k in range(1100)
            ]


def test_the_sales_example_runs_from_a_file(shell):
    shell.write(
        "orders.csv",
        "ts,country,city,amount,refunded\n" + "2026-03-01 10:00,NO,Oslo,5,true\n" * 100,
    )
    text = (EXAMPLES / "sales.xml").read_text()
    shell.run(EXAMPLES / "sales.xml", "--input=orders=orders.csv", "--output=alerts=alerts.jsonl")
    assert [alert["row"]["revenue"] for alert in read_lines(shell.folder / "alerts.jsonl")] == [500]
    misspelt = shell.write("d.xml", text.replace('"sales" from="orders"', '"sales" from="ordrs"'))
    assert (
        "nothing provides the stream 'ordrs'"
        in shell("run", misspelt, "--input=orders=orders.csv").stderr
    )
