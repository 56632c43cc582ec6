"""A few events take shorter ways than many do, and get the same results."""

import random

from support.alerting import SystemClock, events_of, publish
from support.world import World, activity, document


def test_odd_lines_read_the_same_in_a_short_text_as_in_a_long_one(tmp_path):
    odd = (
        b'{"n": 1}\r\n \t{"n": 2} \n\n\x0c\n{"n": \r\n{"n": }\r\n[1]\n{"s": "\xff"}\n{"n":\r3}\n{}'
    )

    def read(name, first_line):
        world = World(tmp_path)
        world.feed("in", first_line + odd + b"\n", "in.jsonl")
        world.run(document('<pipeline from="in" to="out"/>'))
        dead = [(letter["record"], letter["reason"]) for letter in world.rows("dead_letters")]
        return [row.get("n") for row in world.rows("out")], dead

    values, dead = read("short", b'{"n": 0}\n')
    assert values == [0, 1, 2, 3, None]
    assert [reason.split(":")[0] for _, reason in dead] == ["line 6", "line 7", "line 8", "line 9"]
    assert read("long", b'{"n": 0' + b" " * 10_000 + b"}\n") == (values, dead)


def test_rules_give_the_same_alerts_and_counts_row_by_row_as_in_one_batch(
    tmp_path, set_batch_bytes
):
    chance = random.Random(3)
    rows = [
        {"n": n, "k": chance.choice([1, 2, None]), "v": chance.choice([0, 0, 0, 5, 9, None])}
        for n in range(80)
    ]
    limits = 4, 8, 100
    rules = "".join(f'<alert activityID="r{n}" name="r{n}" when="v > {n}" by="k"/>' for n in limits)

    def alerts(size):
        set_batch_bytes(size)
        world = World(tmp_path)
        world.feed("in", rows)
        run = world.run(document(f'<pipeline from="in">{rules}</pipeline>'))
        for limit in limits:
            counts = activity(run, f"r{limit}")["rows"]
            assert (counts["in"], counts["out"]) == (80, 80)
        return sorted((a["row"]["n"], a["name"], a["state"]) for a in world.rows("alerts"))

    row_by_row = alerts(1)
    assert {name for _, name, _ in row_by_row} == {"r4", "r8"}
    assert row_by_row == alerts(10**6)


class SlowMachine(SystemClock):
    """A clock on which all work takes time."""

    def now(self):
        self.wrong_s += 0.001
        return super().now()


def test_a_trickle_into_many_rules_is_processed_in_fewer_batches_than_it_came_in(tmp_path):
    rules = "".join(f'<alert name="r{n}" when="v > {n}"/>' for n in range(40))
    appended = []

    async def scenario(node):
        await node.submit(document(f'<pipeline from="in">{rules}</pipeline>'))
        await publish(node, {"v": 0})
        for n in range(1, 21):
            await publish(node, {"v": n % 2}, then_s=0)
        appended.append(node.engine.log.growth["alerts"].batches)
        await publish(node, {"v": 0})
        return await events_of(node)

    alerts = SlowMachine(tmp_path).run(scenario)
    assert [alert["state"] for alert in alerts] == ["firing", "resolved"] * 10
    assert appended[0] < 10
