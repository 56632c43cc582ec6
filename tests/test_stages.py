"""Stages that compute, route and call, and what becomes of the rows that fail."""

import asyncio
import itertools

import pytest

from headrace.language import UsageError
from headrace_broker.faults import FailedError, Fault, NeverSentError, failed
from support.world import (
    CrashError,
    World,
    activity,
    assert_accounted_for,
    assert_keys_name_bodies,
    document,
)

NUMBERS = [{"i": i} for i in range(20)]


def piped(world, rows, stages, more="", **given):
    world.feed("in", rows)
    run = world.run(
        document(f'<pipeline from="in" to="out">{stages}</pipeline>', "limit:int=3", more), **given
    )
    assert_accounted_for(run)
    return run


def column(world, name, stream="out"):
    return [row.get(name) for row in world.rows(stream)]


def call(attributes="", handler=""):
    return f'<invoke activityID="call" service="s" operation="o" {attributes}>{handler}</invoke>'


def handler(terms, on=""):
    attribute = f'on="{on}"' if on else ""
    return f"<exceptionHandler {attribute}>{terms}</exceptionHandler>"


def echo(trouble=lambda rows, call: None):
    """A service for batches and rows alike, which marks what it has seen."""

    async def answer(call):
        rows = call.body.get("rows", [call.body])
        if waiting := trouble([row["i"] for row in rows], call):
            await waiting
        return [row | {"seen": True} for row in rows] if "rows" in call.body else {"seen": True}

    return answer


def refusing(kind, bad):
    def trouble(numbers, _):
        if set(numbers) & set(bad):
            raise failed(kind, "not that one")

    return echo(trouble)


def test_fused_stages_count_apart_and_see_no_row_that_was_filtered_out(world):
    stages = """<filter activityID="a" where="s != 'x'"/><derive name="n">s * 2</derive>
        <filter activityID="b" where="N > $limit"/><select columns="n"/>"""
    run = piped(world, [{"s": text} for text in ["1", "x", "2", "3"]], stages)
    assert world.rows("out") == [{"n": 4}, {"n": 6}]
    assert [activity(run, name)["rows"]["removed"] for name in "ab"] == [1, 1]


@pytest.mark.parametrize(
    ("terms", "values", "dead"), [("", [2, 6], 1), ("<skip/>", [2, None, 6], 0)]
)
def test_a_row_that_an_expression_fails_on_is_isolated(world, terms, values, dead):
    piped(
        world,
        [{"s": "1"}, {"s": "two"}, {"s": "3"}],
        f'<derive activityID="d" name="n">s * 2{handler(terms)}</derive>',
    )
    assert column(world, "n") == values
    letters = world.rows("dead_letters")
    assert [(x["activity"], x["stream"], x["record"]) for x in letters] == [
        ("d", "in", {"s": "two"})
    ] * dead
    assert all('s is "two"' in letter["reason"] for letter in letters)


def test_a_column_that_no_row_has_is_null_and_is_reported(world):
    run = piped(world, NUMBERS, '<filter activityID="f" where="j is null"/>')
    assert (len(world.rows("out")), activity(run, "f")["absent_columns"]) == (20, ["j"])


def test_branches_rejoin_in_order_and_parallel_passes_its_input_on(world):
    world.serve("s", echo())
    piped(
        world,
        NUMBERS[:6],
        f"""<condition>
          <when test="i % 3 = 0">{call()}</when>
          <when test="i % 3 &lt; 2"><derive name="one">true</derive><emit to="ones"/></when>
        </condition>
        <parallel><sequence><filter where="i > 3"/><emit to="big"/></sequence><select columns="i"/></parallel>""",
    )
    assert [(row["i"], row.get("seen"), row.get("one")) for row in world.rows("out")] == [
        (i, i % 3 == 0 or None, i % 3 == 1 or None) for i in range(6)
    ]
    assert (column(world, "i", "ones"), column(world, "i", "big")) == ([1, 4], [4, 5])


def test_a_group_skips_a_row_as_it_came_in(world):
    world.serve("s", refusing("rejected", [1]))
    stages = f"""<sequence><derive name="a">1</derive>{call('each="row"')}<derive name="b">2</derive>{handler("<skip/>")}</sequence>"""
    piped(world, NUMBERS[:3], stages)
    assert [(row["i"], row.get("a"), row.get("b")) for row in world.rows("out")] == [
        (0, 1, 2),
        (1, None, None),
        (2, 1, 2),
    ]


def test_a_reply_replaces_its_batch_and_a_batch_keeps_to_max_rows(world):
    world.serve(
        "s", lambda call: [{"n": len(call.body["rows"])}] * (9 if len(world.calls) == 1 else 1)
    )
    run = piped(world, NUMBERS, call('maxRows="8"'))
    assert column(world, "n") == [8] * 10 + [4]
    assert (activity(run, "call")["rows"]["added"], activity(run, "call")["rows"]["removed"]) == (
        1,
        10,
    )


def test_rows_are_called_side_by_side_and_keep_their_order(world):
    world.serve("s", echo(lambda numbers, _: asyncio.sleep(2 - numbers[0] % 2)))
    piped(
        world,
        NUMBERS,
        call('each="row" concurrency="4"', '<parameter name="next" expr="i + $limit"/>'),
    )
    assert world.rows("out") == [row | {"seen": True} for row in NUMBERS]
    assert [call.at for call in world.calls[:5]] == [0, 0, 0, 0, 1]
    assert world.calls[1].body == {"i": 1, "next": 4}


@pytest.mark.parametrize("each", ["batch", "row"])
@pytest.mark.parametrize(("kind", "tries"), [("rejected", 1), ("error", 4)])
def test_by_default_the_rows_at_fault_are_dead_letters_and_no_other_is_repeated(
    world, each, kind, tries
):
    world.serve("s", refusing(kind, [3, 17]))
    piped(world, NUMBERS, call(f'each="{each}"'))
    assert [letter["record"]["i"] for letter in world.rows("dead_letters")] == [3, 17]
    assert column(world, "i") == [i for i in range(20) if i not in (3, 17)]
    sent = [[row["i"] for row in call.body.get("rows", [call.body])] for call in world.calls]
    assert sorted(i for numbers in sent if not {3, 17} & {*numbers} for i in numbers) == column(
        world, "i"
    )
    assert sent.count([3]) == tries
    assert_keys_name_bodies(world.calls)


def test_an_outage_holds_the_batch_for_as_long_as_it_takes(world):
    def down(_, call):
        if call.at < 3600:
            raise (
                NeverSentError("refused")
                if call.at < 1800
                else FailedError(Fault("unavailable", "busy", status=503))
            )

    async def look(job):
        await asyncio.sleep(2000)
        seen.append(job.run.waiting_for[:2])

    seen = []
    world.serve("s", echo(down))
    piped(world, NUMBERS, call(), beside=look)
    assert (seen, len(world.rows("out")), len({call.key for call in world.calls})) == (
        [("service", "s")],
        20,
        1,
    )
    assert world.elapsed < 3610


@pytest.mark.parametrize("each", ["batch", "row"])
@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("poison", [[0], [11], [3, 4, 18]])
def test_a_row_that_hangs_its_service_is_a_dead_letter(world, each, concurrency, poison):
    world.serve("s", echo(lambda numbers, _: {*poison} & {*numbers} and asyncio.sleep(1000)))
    how = f'each="{each}" concurrency="{concurrency}" repeatable="{str(each == "batch").lower()}"'
    piped(world, NUMBERS, call(f'{how} timeout="1s"'))
    assert [letter["record"]["i"] for letter in world.rows("dead_letters")] == poison
    assert column(world, "i") == [i for i in range(20) if i not in poison]


@pytest.mark.parametrize("each", ["batch", "row"])
def test_a_service_that_hangs_for_all_costs_no_row(world, each):
    world.serve("s", echo(lambda _, call: call.at < 600 and asyncio.sleep(1000)))
    piped(world, NUMBERS, call(f'each="{each}" timeout="1s"'))
    assert column(world, "i") == list(range(20))


@pytest.mark.parametrize(
    ("kind", "each"), [("rejected", "row"), ("error", "batch"), ("denied", "batch")]
)
def test_a_broken_stage_fails_the_run_and_resuming_loses_nothing(world, kind, each):
    bad, rows = set(range(90, 300)), [{"i": i} for i in range(300)]
    world.serve("s", refusing(kind, bad))
    run = piped(world, rows, call(f'each="{each}" '))
    assert (run["state"], run["error"]["kind"], run["error"]["activity"]) == (
        "failed",
        kind,
        "call",
    )
    bad.clear()
    assert piped(world, rows, call(f'each="{each}"'))["state"] == "finished"
    assert column(world, "i") == list(range(300))


@pytest.mark.parametrize(
    ("failing", "terms", "state"),
    [(99, "", "finished"), (100, "", "failed"), (150, "<deadLetter/>", "finished")],
)
def test_a_hundred_rows_in_a_row_break_a_stage_unless_told_otherwise(
    world, set_batch_bytes, failing, terms, state
):
    set_batch_bytes(300)
    rows = [{"s": "1"}, *[{"s": "x"}] * failing, {"s": "2"}]
    assert piped(world, rows, f'<derive name="n">s + 1{handler(terms)}</derive>')["state"] == state


def test_a_reply_of_the_wrong_shape_is_an_error_of_the_stage(world):
    world.serve("s", lambda _: {"ok": True})
    piped(world, NUMBERS[:1], call())
    assert "not an array of rows" in world.rows("dead_letters")[0]["reason"]


def test_a_workflow_can_stand_in_for_a_stage(world):
    world.serve("s", refusing("error", [1]))
    spare = """<workflow name="w"><variables><variable name="i"/><variable name="seen"/></variables>
      <composition><assign variable="seen">i = 2</assign></composition></workflow>"""
    piped(world, NUMBERS[:3], call('each="row"', handler("<alternative>w</alternative>")), spare)
    assert column(world, "seen") == [True, False, True]


def test_a_stream_ends_when_all_that_could_write_to_it_have(world):
    world.feed("in", NUMBERS)
    run = world.run(
        document("""<parallel>
          <pipeline from="mid" to="out"/>
          <sequence><wait for="1h"/><pipeline from="in" to="mid"/></sequence>
          <condition><when test="false"><pipeline activityID="never" from="in" to="mid"/></when></condition>
        </parallel>""")
    )
    assert (run["state"], world.rows("out")) == ("finished", NUMBERS)


def test_a_commit_that_is_refused_leaves_nothing_of_its_batch(world):
    """The batch has events for a stream that is fine, a dead letter, and counts."""
    world.serve("s", echo(lambda rows, call: world.job.run.engine.log["out"].end()))
    stages = f'<emit activityID="copy" to="side"/><derive name="n">s * 2</derive>{call()}'
    run = piped(world, [{"i": 0, "s": "1"}, {"i": 1, "s": "two"}], stages)
    assert run["error"]["message"] == "the stream 'out' has ended"
    log = world.job.run.engine.log
    assert [log[name].head.end_offset for name in ("side", "out", "dead_letters")] == [0, 0, 0]
    assert activity(run, "copy")["rows"]["in"] == 0


def test_pipelines_that_would_wait_for_each_other_are_refused(world):
    world.feed("in", NUMBERS)
    with pytest.raises(UsageError, match="never end"):
        world.run(document('<pipeline from="mid" to="out"/><pipeline from="in" to="mid"/>'))


@pytest.mark.parametrize("block", ["sequence", 'loop over="[1]" as="x"'])
def test_retrying_a_block_does_not_repeat_what_its_pipeline_committed(world, block):
    world.feed("in", NUMBERS)
    world.serve("s", lambda _: None)
    inside = f'{call()}<pipeline from="in" to="out"/><fail/>{handler("<retry>2</retry>")}'
    world.run(document(f"<{block}>{inside}</{block.split()[0]}>"))
    assert (world.rows("out"), len(world.calls)) == (NUMBERS, 3)


def test_a_failure_in_one_batch_releases_the_batch_that_waits_to_hear_of_it(world):
    world.serve("s", refusing("denied", [130]))
    world.serve("t", refusing("rejected", [127]))
    run = piped(
        world,
        [{"i": i} for i in range(300)],
        call('each="row"') + '<invoke service="t" operation="o" each="row"/>',
    )
    assert (run["error"]["kind"], len(world.rows("out"))) == ("denied", 127)


def test_an_outage_that_begins_among_concurrent_calls_costs_no_row(world):
    def trouble(numbers, call):
        return asyncio.sleep(
            1000 if numbers[0] >= 10 and call.at < 600 else 0.01 * (1 + numbers[0] % 4)
        )

    world.serve("s", echo(trouble))
    piped(world, NUMBERS, call('each="row" concurrency="4" timeout="1s"'))
    assert column(world, "i") == list(range(20))


def test_a_crash_at_any_commit_repeats_calls_with_the_same_key_and_body(tmp_path, set_batch_bytes):
    """The first service answers differently each time, and the second must never see that."""
    set_batch_bytes(60)
    stages = f"""<invoke service="dice" operation="roll" maxRows="4"/>{call('each="row" concurrency="2"', handler("<retry>1</retry>"))}"""
    text = document(f'<pipeline from="in" to="out">{stages}</pipeline>')
    for commits in itertools.count():
        world, rolls = World(tmp_path), itertools.count()
        world.feed("in", NUMBERS[:14])
        world.serve(
            "dice",
            lambda call, rolls=rolls: [row | {"roll": next(rolls)} for row in call.body["rows"]],
        )
        world.serve("s", refusing("rejected", [5]))
        try:
            world.run(text, crash_after=commits)
            break
        except CrashError:
            assert_accounted_for(world.run(text))
        assert column(world, "i") == [i for i in range(14) if i != 5]
        assert len(world.rows("dead_letters")) == 1
        assert_keys_name_bodies(world.calls)
        assert len({call.key for call in world.calls if call.service == "s"}) == 14
        rolled = [
            row["i"]
            for c in {c.key: c for c in world.calls if c.service == "dice"}.values()
            for row in c.body["rows"]
        ]
        assert sorted(rolled) == list(range(14))
    assert commits > 10


def test_mending_a_later_stage_repeats_no_call_of_an_earlier_one(world):
    world.serve("s", echo())
    rows = [{"i": i} for i in range(200)]
    assert (
        piped(world, rows, call() + "<derive name=\"n\">cast('x' || i as int)</derive>")["state"]
        == "failed"
    )
    assert piped(world, rows, call() + '<derive name="n">i</derive>')["state"] == "finished"
    assert (len(world.calls), column(world, "n")) == (1, list(range(200)))


def test_the_built_in_streams_can_be_read_and_end_with_the_other_pipelines(world):
    world.serve("s", refusing("rejected", [1]))
    world.feed("in", [*NUMBERS[:2], "torn"])
    main = f"""<pipeline from="in">{call('each="row"')}<alert name="a" when="true"/></pipeline>"""
    readers = "".join(
        f'<pipeline from="{name}" to="seen-{name}"/>'
        for name in ("alerts", "attempts", "dead_letters")
    )
    assert world.run(document(f"<parallel>{main}{readers}</parallel>"))["state"] == "finished"
    assert column(world, "state", "seen-alerts") == ["firing"]
    assert column(world, "outcome", "seen-attempts") == ["ok", "rejected"]
    assert column(world, "activity", "seen-dead_letters") == [None, "call"]
