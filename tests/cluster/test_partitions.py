"""A partitioned stream gives what a plain one does."""

import random
import sqlite3
from contextlib import closing

import pytest

from support.nodes import answers, leader, three_nodes
from support.shell import wait_until
from support.world import CrashError, World, activity, assert_accounted_for, document

# Each stage has another key than the one before, and depends on the order across that one's keys.
STAGES = """<dedupe by="id" within="1h"/><previous of="v" by="k" as="last"/>
    <window activityID="w" time="t" size="10s" by="k" {}><aggregate name="s">sum(v - last)</aggregate></window>
    <derive name="odd">s % 2</derive><previous of="s" by="odd" as="before"/>"""


def partitioned(partitions, stages, more=""):
    streams = f'<streams><stream name="in" partitions="{partitions}" key="id"/>{more}</streams>'
    return document(
        f'<pipeline activityID="p" from="in" to="out">{stages}</pipeline>', more=streams
    )


def events(first, stop, disorder_s=0):
    rng = random.Random(first)
    return [
        {"id": n - (n % 9 == 8), "k": rng.randrange(40), "v": rng.randrange(99), "t": 1_770_000_000 + n // 20 - rng.randint(0, disorder_s)}
        for n in range(first, stop)
    ]  # fmt: skip


@pytest.mark.parametrize(
    "stages",
    [
        STAGES.format(""),
        STAGES.format('lateness="3s"').partition("<derive")[0],
        '<derive name="j">[k]</derive>' + STAGES.format("").replace('10s" by="k"', '10s" by="j"'),
        '<mine using="scale" of="v" by="k"/><previous of="score" as="before"/>',
    ],
)
def test_rows_come_in_the_same_order_with_the_same_revisions(
    tmp_path, set_batch_bytes, monkeypatch, stages
):
    set_batch_bytes(20_000)

    def rows(partitions):
        world = World(tmp_path)
        world.feed("in", events(0, 3000, disorder_s=8))
        with pytest.raises(CrashError):
            world.run(partitioned(partitions, stages), crash_after=12)
        with closing(sqlite3.connect(world.folder / "data/headrace.db")) as db:
            counts = db.execute("SELECT value FROM cells WHERE key = 'partitions'").fetchall()
        assert {int(count) for (count,) in counts} == {partitions} - {1}
        assert_accounted_for(world.run_crashing(partitioned(partitions, stages), [5]))
        found = world.rows("out")
        # When a revision comes depends on the batches.
        return sorted(found, key=str) if "lateness" in stages else found

    plain = rows(1)
    assert len(plain) > 500
    # With these limits the final flush takes many steps, and a different number in each partition.
    monkeypatch.setattr("headrace_engine.streaming.state_backend.state_table.SHARD_BYTES", 2000)
    monkeypatch.setattr("headrace_services.stages.windows.fixed.FLUSH_BYTES", 2000)
    assert rows(5) == plain


def test_a_stage_keeps_the_partitions_that_its_state_has(server):
    for count, first in (3, 0), (1, 50), (8, 100):
        server.ok("PUT", "/v1/documents/d", partitioned(count, '<dedupe by="id"/>'))
        server.publish("in", [{"id": n} for n in range(first + 100)])
        assert server.events("out", first + 100) == [{"id": n} for n in range(first + 100)]
    assert len(activity(server.run("d"), "p/dedupe-id")["partitions"]) == 3


def test_partitions_go_on_as_standbys_go_and_come_and_one_takes_over(postgres, shell, world):
    cube = """<cube name="c" from="in"><dimension levels="k"/><dimension time="t"/><measure name="n">count(*)</measure>
        <measure name="big">sum(v + 9007199254740993) % 1000003</measure><measure name="mean">avg(v)</measure></cube>"""
    nodes, _ = three_nodes(shell, postgres)
    first = leader(postgres, nodes)
    killed, successor = (node for node in nodes if node is not first)
    count = 0
    run = killed.submit(partitioned(6, STAGES.format('lateness="0s" idle="1h"'), cube))

    def publish_and_check():
        nonlocal count
        first.publish("in", events(count, count + 2000))
        count += 2000
        wait_until(lambda: activity(first.run(run), "p")["read"] == count)
        sql = 'select k, count(*), sum(v + 9007199254740993) % 1000003, avg(v) from "in" where k > 3 group by k order by k'
        cells = first.ok("POST", "/v1/cubes/c/query", {"by": ["k"], "where": "k > 3"})
        assert cells["rows"] == first.ok("POST", "/v1/query", {"sql": sql})["rows"]

    def wait_for_standbys(*standbys):
        wanted = {"leader": first.url, "helpers": sorted(node.url for node in standbys)}
        wait_until(lambda: first.ok("GET", "/v1/nodes") == wanted)

    wait_for_standbys(killed, successor)
    publish_and_check()
    killed.process.kill()
    publish_and_check()
    wait_for_standbys(successor)
    first.process.terminate()
    first.process.wait()
    first = leader(postgres, [successor])
    wait_until(lambda: answers(first))
    killed.start("--store", killed.store)
    wait_for_standbys(killed)
    publish_and_check()
    first.ok("POST", "/v1/streams/in/end")
    assert first.run(run, "30s")["state"] == "finished"

    world.feed("in", [e for start in range(0, count, 2000) for e in events(start, start + 2000)])
    world.run(partitioned(1, STAGES.format("")))
    assert first.events("out") == world.rows("out")
