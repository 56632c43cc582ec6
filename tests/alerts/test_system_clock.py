"""A system clock that is wrong for a while, either way, and the changes of daylight saving time."""

import asyncio

import msgspec
import pytest

from headrace_dscl.values import format_time
from headrace_engine.storage import RunFilter
from headrace_services.alerting.muting import Silence
from support.alerting import SystemClock, configured, events_of, publish, rule, serving
from support.world import document

MONTH_S = 30 * 86_400
either_way = pytest.mark.parametrize("wrong_s", [MONTH_S, -MONTH_S])


@pytest.fixture
def clock(tmp_path):
    return SystemClock(tmp_path)


def pipeline(stages):
    return document(f'<pipeline from="in" to="out">{stages}</pipeline>')


async def schedule(node, attributes):
    text = f'<dscl name="s" {attributes}><composition><wait for="1ms"/></composition></dscl>'
    await node.apply("s", text)


async def runs_started(node):
    return len(await node.engine.store.runs(RunFilter(name="s"), 2000))


@pytest.mark.parametrize("restarts", [False, True])
def test_a_schedule_goes_on_once_a_fast_clock_is_put_right(clock, restarts):
    async def wrong(node):
        await schedule(node, 'schedule="* * * * *"')
        clock.wrong_s = MONTH_S
        await asyncio.sleep(5)
        return None if restarts else await right(node)

    async def right(node):
        clock.wrong_s = 0
        before = await runs_started(node)
        await asyncio.sleep(120)
        return await runs_started(node) - before

    assert (clock.run(wrong) or clock.run(right)) == 2


@pytest.mark.parametrize(
    ("wrong_s", "expected"),
    [
        pytest.param(-86_400, [1, 3, 6], id="of a day, only the two that were due are made up"),
        pytest.param(-45, [1, 2, 4], id="the last is not taken again"),
    ],
)
def test_a_slow_clock_neither_stalls_a_schedule_nor_repeats_runs(clock, wrong_s, expected):
    async def scenario(node):
        await schedule(node, 'schedule="* * * * *" missed="all" overlap="allow"')
        counts = []
        for clock.wrong_s, lasts_s in (0, 40), (wrong_s, 120), (0, 60):
            await asyncio.sleep(lasts_s)
            counts.append(await runs_started(node))
        return counts

    assert clock.run(scenario) == expected


def test_in_a_repeated_hour_the_next_scheduled_time_is_not_in_the_past(tmp_path):
    night = {"schedule": "30 2 * * *", "timezone": "Europe/Oslo"}

    async def scenario(node):
        await schedule(node, " ".join(f'{name}="{value}"' for name, value in night.items()))
        made = node.alerts.silence(
            msgspec.convert({"match": {"k": 1}, "for": "5m"} | night, Silence)
        )
        return node.documents.listing()[0]["next_turn"], made["from"], made["active"]

    second_quarter_past_two = SystemClock(tmp_path, "2026-10-25T01:15Z")
    assert second_quarter_past_two.run(scenario) == ("2026-10-26T01:30:00Z",) * 2 + (False,)


@either_way
@pytest.mark.parametrize("time", ["", 'time="t"'])
def test_absent_measures_real_silence(clock, wrong_s, time):
    async def scenario(node):
        await node.submit(pipeline(f'<alert name="a" absent="1m" by="k" {time}/>'))
        firing = []
        for clock.wrong_s, keys in (0, "abc"), (wrong_s, "ab"), (0, "a"):
            for key in keys * (9 // len(keys)):
                await publish(node, {"k": key, "t": format_time(clock.true())}, then_s=10)
            firing.append([(a["key"]["k"], a["state"]) for a in await events_of(node)])
        return firing

    assert clock.run(scenario) == [[], [("c", "firing")], [("c", "firing"), ("b", "firing")]]


@either_way
@pytest.mark.parametrize("shape", ['size="10s"', 'size="10s" slide="5s"', 'gap="3s"'])
def test_windows_close_whole_again_once_the_clock_is_right(clock, wrong_s, shape):
    text = pipeline(
        f"""<window {shape} lateness="0s" idle="2s"><aggregate name="n">count(*)</aggregate></window>
        <alert name="few" when="n &lt; 3"/>"""
    )

    async def bursts(node, *counts):
        for count in counts:
            for number in range(count):
                await publish(node, {"number": number})
            await asyncio.sleep(20 - count)

    async def wrong(node):
        await node.submit(text)
        await bursts(node, 3)
        clock.wrong_s = wrong_s
        await bursts(node, 3)

    async def right(node):
        await bursts(node, 3, 1, 3)
        return await events_of(node), await events_of(node, "out")

    clock.run(wrong)
    clock.wrong_s = 0
    alerts, windows = clock.run(right)
    assert [(a["state"], a["row"]["n"]) for a in alerts] == [("firing", 1), ("resolved", 3)]
    assert len({window["window_start"] for window in windows}) == len(windows)


def test_a_left_join_waits_for_partners_again_once_a_fast_clock_is_put_right(clock):
    async def scenario(node):
        await node.submit(pipeline('<join with="other" on="id" within="10s" type="left" as="o"/>'))
        for number, clock.wrong_s in enumerate([0, MONTH_S, 0]):
            await publish(node, {"id": number})
            await publish(node, {"id": number}, stream="other")
            await publish(node, {"id": 10 + number}, then_s=40)
        return await events_of(node, "out")

    assert [(row["id"], bool(row["o"])) for row in clock.run(scenario)] == [
        (number + alone, not alone) for number in range(3) for alone in (0, 10)
    ]


def test_rows_stamped_by_a_fast_clock_do_not_move_the_clock_of_a_later_reader(clock):
    async def scenario(node):
        for clock.wrong_s, key in (0, "a"), (MONTH_S, "b"), (0, "a"):
            await publish(node, {"k": key})
        await node.submit(pipeline('<alert name="a" absent="1m" by="k"/>'))
        await asyncio.sleep(30)
        early = await events_of(node)
        await asyncio.sleep(60)
        return len(early), len(await events_of(node))

    assert clock.run(scenario) == (0, 2)


def test_a_query_is_asked_again_once_a_fast_clock_is_put_right(clock):
    async def scenario(node):
        await node.submit(pipeline('<query every="2s">SELECT 1 AS one</query>'))
        for clock.wrong_s in MONTH_S, 0, 0:
            await publish(node, {"k": 1}, then_s=5)
        return len(await events_of(node, "out"))

    assert clock.run(scenario) == 3


def silence(node, **match):
    return node.alerts.silence(msgspec.convert({"match": match, "for": "1m"}, Silence))


def muted(node):
    alerts = node.alerts.listing(None, 9)["alerts"]
    return [alert["key"]["k"] for alert in alerts if alert["muted_by"]]


@either_way
@pytest.mark.parametrize("is_made_while_wrong", [False, True])
def test_a_silence_keeps_its_length(clock, wrong_s, is_made_while_wrong):
    async def scenario(node):
        await node.submit(rule(to=""))
        await publish(node, {"k": 1, "v": 1})
        clock.wrong_s = wrong_s * is_made_while_wrong
        silence(node, k=1)
        seen = []
        for clock.wrong_s in wrong_s, 0, 0:
            await asyncio.sleep(25)
            seen.append(muted(node))
        return seen

    assert clock.run(scenario) == [[1], [1], []]


def test_a_silence_outlives_a_start_with_a_fast_clock(clock):
    async def first(node):
        await node.submit(rule(to=""))
        await publish(node, {"k": 1, "v": 1})
        silence(node, k=1)

    async def later(node):
        await asyncio.sleep(1)
        return muted(node)

    clock.run(first)
    clock.wrong_s = MONTH_S
    clock.run(later)
    clock.wrong_s = 0
    assert clock.run(later) == [1]


def test_reminders_and_retries_go_on_when_the_clock_is_set_back(shell, receiver):
    shell.write(
        "sitecustomize.py",
        "import os, time\nreal = time.time\n"
        f"time.time = lambda: real() - {MONTH_S} * os.path.exists('slow')\n",
    )
    shell.env["PYTHONPATH"] = str(shell.folder)

    def answer(post):
        shell.write("slow", "")
        return 503 if len(receiver.posts) == 1 else 200

    receiver.answer = answer
    server = serving(shell, configured(ops=receiver.url) + 'remind = "500ms"')
    server.publish("in", [{"k": 1, "v": 1}])
    assert [alert.get("reminder") for alert in receiver.taken(3)[:3]] == [None, True, True]
