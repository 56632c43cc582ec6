"""The activities."""

import asyncio
import itertools
import json

import pytest

from headrace_broker.faults import failed
from support.shell import outside_data
from support.world import CrashError, World, assert_keys_name_bodies, document


def do(operation, inside="", attributes=""):
    return f'<invoke service="s" operation="{operation}" {attributes}>{inside}</invoke>'


def napper(ended=None, failing=()):
    """An operation named like "a5" takes five seconds."""

    async def answer(call):
        await asyncio.sleep(float(call.operation[1:] or 0))
        if call.operation in failing:
            raise failed("error", f"{call.operation} broke")
        (ended if ended is not None else []).append(call.operation)
        return call.operation

    return answer


def test_a_condition_takes_its_first_true_branch_and_null_is_not_true(world):
    whens = "".join(
        f'<when test="{test}"><assign variable="x">{n}</assign></when>'
        for n, test in enumerate(["x > 1", "1 = 1", "true"])
    )
    assert world.run(document(f"<condition>{whens}</condition>", "x"))["variables"] == {"x": 1}


def test_empty_things_do_nothing_and_succeed(world):
    nothing = '<parallel/><sequence/><loop over="[]" as="x" collect="y" into="ys"><fail/></loop><loop while="false"><fail/></loop>'
    run = world.run(document(nothing, "ys"))
    assert (run["state"], run["variables"]) == ("finished", {"ys": []})


def test_a_loop_collects_in_input_order_and_keeps_to_its_concurrency(world):
    async def square(call):
        await asyncio.sleep(call.body["x"])
        return call.body["x"] ** 2

    world.serve("s", square)
    body = do("square", '<parameter variable="x"/><result variable="y"/>')
    run = world.run(
        document(
            f'<loop over="[5, 1, 3, 1]" as="x" collect="y" into="ys" concurrency="2">{body}</loop>',
            "ys",
        )
    )
    assert run["variables"] == {"ys": [25, 1, 9, 1]}
    assert [call.at for call in world.calls] == [0, 0, 1, 4]
    assert len({call.key for call in world.calls}) == 4


def test_a_failing_branch_lets_calls_finish_starts_nothing_and_resumes_from_the_failure(world):
    ended, failing = [], ["a1"]
    world.serve("s", napper(ended, failing))
    text = document(
        f'<parallel>{do("a1")}<sequence>{do("b5")}{do("c")}</sequence><wait for="1h"/></parallel>'
    )
    run = world.run(text)
    assert (run["error"]["activity"], ended, world.elapsed) == ("s.a1", ["b5"], 5)
    failing.clear()
    assert world.run(text)["state"] == "finished"
    assert sorted(world.operations) == ["a1", "a1", "b5", "c"]


def test_until_first_cancels_the_rest_and_ignores_their_answers(world):
    world.serve("s", napper())
    a, b = (do(name, f'<result variable="{name[0]}"/>') for name in ("a1", "b5"))
    run = world.run(document(f'<parallel until="first">{a}{b}</parallel><wait for="10s"/>', "a b"))
    assert (run["variables"], round(world.elapsed)) == ({"a": "a1", "b": None}, 11)


@pytest.mark.parametrize(
    "name", ["montage-chameleon-2mass-005d-001", "1000genome-chameleon-22ch-250k-001"]
)
def test_a_real_task_graph_runs_each_task_once_after_its_parents(world, name):
    tasks = json.loads(outside_data(f"wfcommons/{name}.json").read_text())["workflow"][
        "specification"
    ]["tasks"]
    ends = {}

    async def work(call):
        await asyncio.sleep(1 + len(world.calls) % 7)
        ends[call.operation] = asyncio.get_running_loop().time()

    world.serve("s", work)
    after = {
        task["id"]: f'after="{" ".join(task["parents"])}"' * bool(task["parents"]) for task in tasks
    }
    body = "".join(
        do(task, attributes=f'activityID="{task}" {after[task]}') for task in reversed(after)
    )
    assert world.run(document(f"<parallel>{body}</parallel>"))["state"] == "finished"
    assert sorted(world.operations) == sorted(after)
    starts = {call.operation: call.at for call in world.calls}
    assert all(ends[parent] <= starts[task["id"]] for task in tasks for parent in task["parents"])


def test_timeouts_of_calls_and_of_blocks(tmp_path):
    for composition, name, seconds in [
        (do("a60"), "s.a60", 30),
        (f'<sequence activityID="all" timeout="7s">{do("a5")}{do("b5")}</sequence>', "all", 7),
        ('<wait signal="go" timeout="2d"/>', "wait-go", 172_800),
    ]:
        world = World(tmp_path)
        world.serve("s", napper())
        error = world.run(document(composition))["error"]
        assert (error["kind"], error["activity"], round(world.elapsed)) == (
            "timeout",
            name,
            seconds,
        )


def stop_after(seconds, seen=None):
    async def beside(job):
        await asyncio.sleep(seconds)
        (seen if seen is not None else []).append(job.run.waiting_for)
        job.run.stop()

    return beside


def test_a_wait_keeps_its_deadline_across_a_restart(world):
    world.serve("s", napper())
    text, seen = document(f'{do("a")}<wait for="3d"/>{do("b")}'), []
    assert world.run(text, beside=stop_after(2 * 86_400, seen))["state"] == "stopped"
    assert seen[0].kind == "timer"
    world.run(text)
    assert [(call.operation, round(call.at)) for call in world.calls] == [
        ("a", 0),
        ("b", 3 * 86_400),
    ]


def test_stopping_lets_a_call_finish_and_records_it(world):
    world.serve("s", napper())
    text = document(do("a5") + do("b"))
    assert world.run(text, beside=stop_after(1))["state"] == "stopped"
    assert world.run(text)["state"] == "finished"
    assert world.operations == ["a5", "b"]


def test_signals_are_kept_and_the_same_command_sends_none_twice(world):
    text = document(
        "".join(f'<wait signal="go"><result variable="{name}"/></wait>' for name in "ab"), "a b"
    )
    for _ in range(2):
        assert world.run(text, signals=["go=1"], beside=stop_after(5))["variables"] == {
            "a": 1,
            "b": None,
        }
    assert world.run(text, signals=["go=1", 'go={"x": 2}'])["variables"] == {"a": 1, "b": {"x": 2}}


FACTORIAL = """<workflow name="f">
  <variables><variable name="n"/><variable name="r"><value type="int">1</value></variable></variables>
  <composition><condition><when test="n > 1">
    <call workflow="f"><parameter name="n" expr="n - 1"/><result variable="r"/></call>
    <assign variable="r">r * n</assign>
  </when></condition></composition></workflow>"""


@pytest.mark.parametrize(("n", "expected"), [(5, 120), (1000, None)])
def test_workflows_call_each_other_up_to_a_stated_depth(world, n, expected):
    call = (
        f'<call workflow="f"><parameter name="n" expr="{n}"/><result variable="x" from="r"/></call>'
    )
    run = world.run(document(call, "x", FACTORIAL))
    assert run["variables"] == {"x": expected}
    assert expected or "40 deep" in run["error"]["message"]


def test_a_typed_variable_is_never_rounded(world):
    run = world.run(
        document(
            '<assign variable="i">6 / 2</assign><assign variable="i">i / 2</assign>', "i:int=0"
        )
    )
    assert (run["variables"], run["error"]["kind"]) == ({"i": 3}, "rejected")


def test_the_error_is_the_first_cause_with_its_iteration_endpoint_and_attempt(world):
    def answer(call):
        if call.body == {"i": 2, "j": 1}:
            raise failed("error", "this one")

    world.serve("s", answer)
    inner = do("go", '<parameter variable="i"/><parameter variable="j"/>', 'activityID="deep"')
    error = world.run(
        document(f'<loop over="range(4)" as="i"><loop over="range(4)" as="j">{inner}</loop></loop>')
    )["error"]
    assert (error["activity"], error["turn"], error["endpoint"], error["attempt"]) == (
        "deep",
        (3, 2),
        "s-0",
        1,
    )


def test_a_long_loop_takes_no_more_space_than_a_short_one(tmp_path):
    async def entries(job):
        while job.run.state != "finished":
            await asyncio.sleep(1)
        await job.engine.journal.durable()
        sizes.append(
            (
                len(await job.engine.store.entries(job.run.id)),
                len(await job.engine.store.attempts(job.run.id)),
            )
        )

    sizes = []
    for iterations in (1100, 2500):
        world = World(tmp_path)
        world.serve("s", lambda call: call.body["i"] + 1)
        step = do("next", '<parameter variable="i"/><result variable="i"/>')
        world.run(
            document(f'<loop while="i &lt; {iterations}">{step}</loop>', "i:int=0"), beside=entries
        )
    assert sizes[0] == sizes[1]


def test_a_loop_that_never_waits_can_be_stopped(world):
    async def stop_soon(job):
        while job.run.variables.get("i") < 500:
            await asyncio.sleep(0)
        job.run.stop()

    run = world.run(
        document('<loop while="true"><assign variable="i">i + 1</assign></loop>', "i:int=0"),
        beside=stop_soon,
    )
    assert run["state"] == "stopped"


EVERYTHING = document(
    f"""<loop while="i &lt; 3">
          <assign variable="i">i + 1</assign>
          <condition>
            <when test="total % 2 = 0">
              {do("add", '<parameter name="a" variable="total"/><parameter name="b" expr="1"/><result variable="total"/>')}
              {do("note", '<parameter variable="total"/>')}
            </when>
            <otherwise><call workflow="double"><parameter name="n" variable="total"/><result variable="total" from="n"/></call></otherwise>
          </condition>
        </loop>
        <parallel>
          <loop over="range(4)" as="x" collect="y" into="ys" concurrency="2">
            {do("add", '<parameter name="a" variable="x"/><parameter name="b" variable="total"/><result variable="y"/>')}
          </loop>
          <wait activityID="nap" for="1m"/>
          {do("last", attributes='after="nap"')}
        </parallel>""",
    "i:int=0 total:int=0 ys",
    f"""<workflow name="double"><variables><variable name="n"/></variables><composition>
      {do("add", '<parameter name="a" variable="n"/><parameter name="b" variable="n"/><result variable="n"/>')}{do("note")}
    </composition></workflow>""",
)


def test_a_crash_at_any_commit_changes_no_outcome_and_no_key(tmp_path):
    for commits in itertools.count():
        world = World(tmp_path)
        world.serve("s", lambda call: call.body.get("a", 0) + call.body.get("b", 0))
        try:
            world.run(EVERYTHING, crash_after=commits)
            break
        except CrashError:
            run = world.run(EVERYTHING)
        assert run["variables"] == {"i": 3, "total": 3, "ys": [3, 4, 5, 6]}
        assert len({call.key for call in world.calls}) == 11
        assert len(world.calls) <= 11 + 2
        assert_keys_name_bodies(world.calls)
    assert commits > 10


def test_a_handler_that_never_waits_can_be_stopped(world):
    async def stop_soon(job):
        while job.run.history.counters("fail").retries < 50:
            await asyncio.sleep(0)
        job.run.stop()

    forever = '<exceptionHandler><repeat n="forever"><retry>1</retry></repeat></exceptionHandler>'
    assert world.run(document(f"<fail>{forever}</fail>"), beside=stop_soon)["state"] == "stopped"


@pytest.mark.parametrize("first", ["", '<assign variable="i">0</assign>'])
def test_a_retried_loop_repeats_keys_only_for_the_iterations_that_it_repeats(world, first):
    def third_fails(_):
        if len(world.calls) == 3:
            raise failed("error", "once")

    world.serve("s", third_fails)
    loop = f'<loop while="i &lt; 4">{do("next")}<assign variable="i">i + 1</assign></loop>'
    world.run(
        document(f"{first}{loop}<exceptionHandler><retry>1</retry></exceptionHandler>", "i:int=0")
    )
    assert (len(world.calls), len({call.key for call in world.calls})) == (7 if first else 5, 4)
