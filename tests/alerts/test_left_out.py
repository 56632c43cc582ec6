"""Users see how many rows an alert has left out, and `for` measures real time."""

import json

import pytest

from support.alerting import SystemClock, events_of, publish
from support.shell import wait_until
from support.world import activity, document

RULES = document(
    """<pipeline from="in">
      <alert activityID="hot" name="hot" when="v > 3" time="t"/>
      <alert activityID="cold" name="cold" when="v &lt; 0" time="t"/>
    </pipeline>"""
)
ROWS = [
    {"t": "2026-03-03", "v": 0},
    {"t": "2026-03-01", "v": 9},
    {"t": "2099-03-01", "v": 9},
    {"t": "2026-03-02", "v": 0},
]


@pytest.mark.parametrize("size", [1, 10**6])
def test_the_run_object_counts_them_whatever_the_batches_and_crashes(world, set_batch_bytes, size):
    set_batch_bytes(size)
    world.feed("in", ROWS)
    run = world.run_crashing(RULES, [3, 3])
    for found in activity(run, "hot"), activity(run, "cold"):
        assert (found["too_old"], found["from_future"], found["rows"]["out"]) == (2, 1, 4)


def test_run_says_how_to_sort_a_file_and_that_gives_the_right_alerts(shell):
    shell.write("in.jsonl", "".join(json.dumps(row) + "\n" for row in ROWS))
    command = "run", shell.write("d.xml", RULES), "--input=in=in.jsonl", "--output=alerts=-"
    result = shell(*command, "--data=a")
    assert result.stdout == ""
    assert "hot: left out 2 rows as older" in result.stderr
    assert "add --arrival in=t" in result.stderr
    lines = shell(*command, "--data=b", "--arrival", "in=t").stdout.splitlines()
    assert [json.loads(line)["state"] for line in lines] == ["firing", "resolved"]


def test_status_counts_them(server, shell):
    run = server.submit(RULES)
    server.publish("in", ROWS)
    wait_until(lambda: activity(server.run(run), "hot")["from_future"])
    assert "hot: left out 1 row as from the future" in shell("status", run).stdout


@pytest.mark.parametrize("wrong_s", [30 * 86_400, -30 * 86_400])
def test_setting_the_system_clock_is_no_time_that_a_condition_has_held(tmp_path, wrong_s):
    clock = SystemClock(tmp_path)

    async def scenario(node):
        await node.submit(
            document('<pipeline from="in"><alert name="a" when="v" for="1m"/></pipeline>')
        )
        fired = []
        for clock.wrong_s in 0, wrong_s, 0, 0:
            await publish(node, {"v": True}, then_s=25)
            fired.append(len(await events_of(node)))
        return fired

    assert clock.run(scenario) == [0, 0, 0, 1]
