"""A stage that makes a batch far larger takes it in parts, and gives what it would give at once."""

import json

import pytest

from headrace_engine.growth_quota import SizeLimits
from headrace_engine.log.batches import EncodedBatch
from headrace_engine.workflow.lifecycle import ConflictError
from support.catalog import numbers
from support.world import (
    CrashError,
    World,
    assert_accounted_for,
    assert_keys_name_bodies,
    document,
    open_node,
)

GROWTH = 20_000
ROW = 100_000
BIG = "b" * 2000
EVENTS = [
    {"n": n, "k": n % 2, "t": f"2026-03-01T00:00:{n:02}Z", "l": [1, 2, 3, 4]} for n in range(30)
]
OTHER = [{"k": n % 2, "t": f"2026-03-01T00:00:{n:02}Z", "text": BIG[:1500]} for n in range(4)]
WINDOW = '<window size="2s" time="t"><aggregate name="a">{}</aggregate></window>'
COPY = '<derive name="s">$big || n</derive>'
GROWING = {
    "variable": COPY,
    "constant": f"""<derive name="s">'{BIG}'</derive>""",
    "costly": """<derive name="s">repeat('x', n * 100)</derive>""",
    "aggregate": WINDOW.format("len(max($big))"),
    "closed windows": WINDOW.format("sum(n)") + '<derive name="s">$big || $big</derive>',
    "unnest": COPY + '<unnest column="l"/>',
    "lookup": '<lookup from="other" on="k" as="o"/>',
    "join": '<join with="other" on="k" time="t" within="1m" as="o"/>',
    "before a join": COPY + '<join with="other" on="k" time="t" within="1s" as="o"/>',
    "before a window": COPY + WINDOW.format("sum(len(s))"),
    "group": f"""<condition><when test="k = 0"><dedupe by="n" within="1h"/>{COPY}{COPY.replace('"s"', '"u"')}</when></condition>""",
}


@pytest.fixture
def small(monkeypatch):
    """Return a function that sets small limits. It gives the sizes of the batches written after."""

    def set_limits():
        sizes = []
        encode = EncodedBatch.of
        monkeypatch.setattr(SizeLimits, "within", lambda _: SizeLimits(GROWTH, ROW, 2 * ROW))
        monkeypatch.setattr(
            EncodedBatch, "of", lambda rows, **how: sizes.append(rows.nbytes) or encode(rows, **how)
        )
        return sizes

    return set_limits


def pipeline(stages):
    return document(f'<pipeline from="in" to="out">{stages}</pipeline>', f"big:string={BIG}")


def fed(folder, stages):
    world = World(folder)
    world.feed("in", EVENTS)
    if '"other"' in stages:
        world.feed("other", OTHER)
    return world


@pytest.mark.parametrize("name", GROWING)
def test_parts_give_the_same_rows_across_crashes(name, tmp_path, small):
    stages = GROWING[name]
    whole = fed(tmp_path, stages)
    whole.run(pipeline(stages))
    sizes = small()
    world = fed(tmp_path, stages)
    run = world.run_crashing(pipeline(stages), [6, 4])
    assert run["state"] == "finished", run["error"]
    order = repr if "join" in name else lambda _: 0
    assert sorted(world.rows("out"), key=order) == sorted(whole.rows("out"), key=order) != []
    assert max(sizes) < 2 * GROWTH
    assert_accounted_for(run)


def test_calls_before_and_after_the_cut_keep_their_keys_across_crashes(tmp_path, small):
    small()
    world = fed(tmp_path, "")
    world.serve("s", lambda call: call.body["rows"])
    stages = f'<invoke service="s" operation="a"/>{COPY}<invoke service="s" operation="b"/>'
    world.run_crashing(pipeline(stages), [7, 4, 3, 4])
    assert [row["n"] for row in world.rows("out")] == list(range(30))
    assert_keys_name_bodies(world.calls)
    calls = {call.key: call for call in world.calls}.values()
    for operation in "ab":
        sent = [row["n"] for c in calls if c.operation == operation for row in c.body["rows"]]
        assert sent == list(range(30))
    assert len(calls) > 3


@pytest.mark.parametrize(
    ("stages", "fits", "too_large"),
    [
        ('<unnest column="l"/>', {"s": BIG, "l": [1] * 45}, {"s": BIG, "l": [1] * 55}),
        (
            "".join(f"""<derive name="s{n}">s || ''</derive>""" for n in range(9)),
            {"s": "x" * 9900},
            {"s": "x" * 10_100},
        ),
    ],
)
def test_only_a_row_that_is_itself_over_the_limit_is_a_dead_letter(
    world, small, stages, fits, too_large
):
    small()
    world.feed("in", [fits | {"n": 0}, too_large | {"n": 1}, fits | {"n": 2}])
    run = world.run(pipeline(stages))
    assert {row["n"] for row in world.rows("out")} == {0, 2}
    (letter,) = world.rows("dead_letters")
    assert "the limit on a row that --memory sets" in letter["reason"]
    assert_accounted_for(run)


def test_a_handler_may_skip_a_row_that_is_too_large(world, small):
    small()
    world.feed("in", [{"s": BIG, "l": [1] * 60}, {"s": "", "l": [2]}])
    world.run(pipeline('<unnest column="l"><exceptionHandler><skip/></exceptionHandler></unnest>'))
    assert [row["l"] for row in world.rows("out")] == [[1] * 60, 2]


@pytest.mark.parametrize(("copies", "state"), [(3, "finished"), (4, "failed")])
def test_rows_that_must_stay_together_have_a_limit_of_their_own(tmp_path, small, copies, state):
    small()
    world = fed(tmp_path, "")
    world.serve("s", lambda call: [{"count": len(call.body["rows"])}])
    stages = f'<derive name="s">repeat($big, {copies})</derive>'
    run = world.run(pipeline(stages + '<invoke service="s" operation="a" each="all"/>'))
    assert run["state"] == state
    if state == "finished":
        assert world.rows("out") == [{"count": 30}]
    else:
        assert "cannot be taken in parts, the limit that --memory sets" in run["error"]["message"]


def test_a_row_that_was_too_large_is_so_again_after_a_crash_in_its_call(world, small):
    small()
    world.feed("in", [{"s": BIG, "l": [1] * 60}, {"s": "", "l": [2]}])
    world.serve("s", lambda call: call.body["rows"])
    text = pipeline("""<unnest column="l"><exceptionHandler><skip/></exceptionHandler></unnest>
        <invoke service="s" operation="a"/>""")
    with pytest.raises(CrashError):
        world.run(text, crash_when=lambda: world.calls)
    world.run(text)
    assert [row["l"] for row in world.rows("out")] == [[1] * 60, 2]


def interrupted(attributes):
    """Return a pipeline that stops in a later part of its first batch, unless `limit` is raised."""
    return document(
        f"""<pipeline activityID="p" from="in" to="out" {attributes}>
          <unnest activityID="u" column="l"/>
          <derive activityID="d" name="s">case when n >= $limit then s::int else 0 end
            <exceptionHandler><suspend/></exceptionHandler></derive>
        </pipeline>""",
        "limit:int=7",
    ).replace("<dscl>", '<dscl name="d">')


def json_lines(events):
    return "".join(json.dumps(event) + "\n" for event in events).encode()


WIDE = [{"n": n, "s": BIG, "l": [1, 2, 3, 4]} for n in range(10)]


@pytest.mark.virtual_time
async def test_the_next_run_goes_on_from_the_last_part_that_committed(tmp_path, small):
    small()
    text = interrupted('start="last-run" until="caught-up"')
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        await node.streams.publish("in", json_lines(WIDE))
        first = await node.submit(text, wait_s=10)
        assert first["state"] == "stopped"
        assert 0 < len(await numbers(node, "out")) < 40
    async with open_node(tmp_path, "2026-03-01T00:01Z") as node:
        await node.streams.publish("in", json_lines([WIDE[0] | {"n": 10}]))
        second = await node.submit(text.replace(">7<", ">99<"), wait_s=10)
        assert second["state"] == "finished"
        assert await numbers(node, "out") == sorted([*range(11)] * 4)


@pytest.mark.virtual_time
async def test_a_cancelled_run_has_read_the_batch_that_it_has_partly_committed(tmp_path, small):
    small()
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        await node.streams.publish("in", json_lines(WIDE))
        first = await node.submit(interrupted(""), wait_s=10)
        assert first["state"] == "stopped"
        await node.command(first["id"], "cancel")
        with pytest.raises(ConflictError, match="that the cancelled run"):
            await node.submit(interrupted(""))
