"""Constraints, rules, sagas and checkpoints, and that a crash changes none of their outcomes."""

import asyncio
import itertools
import re
from functools import partial

import pytest

import headrace
from headrace_broker.faults import failed
from headrace_dscl.errors import DocumentError
from support.shell import EXAMPLES, ROOT
from support.world import (
    CrashError,
    World,
    assert_accounted_for,
    assert_keys_name_bodies,
    compiled,
    document,
    live,
)


def do(operation, inner="", *names):
    parameters = "".join(f'<parameter variable="{name}"/>' for name in names)
    return f'<invoke service="s" operation="{operation}">{parameters}{inner}</invoke>'


def handler(terms, on=""):
    return f"<exceptionHandler{f' on={on!r}' * bool(on)}>{terms}</exceptionHandler>"


def undoable(name, *names):
    return do(name, f"<compensation>{do(f'un{name}', '', *names)}</compensation>", *names)


def answer(call):
    if call.operation in ("bad", "charge"):
        raise failed("error", "no")
    if call.operation == "slow":
        return asyncio.sleep(5)
    return call.body.get("venue", call.operation)


def example(name):
    return (EXAMPLES / f"{name}.xml").read_text()


def effects(world):
    """Each request once, as a service that honours keys would see them."""
    assert_keys_name_bodies(world.calls)
    calls = {call.key: call for call in world.calls}.values()
    return " ".join(call.operation + "".join(map(str, call.body.values())) for call in calls)


PROCEED, UNDO = handler("<proceed/>"), handler("<compensate/>")
BUMP = '<assign variable="i">i + 1</assign>'
SIDE = f'<workflow name="side"><composition>{do("x")}{do("y")}</composition></workflow>'
CASES = {
    "before": (do("a", '<require before="i > 0"/>'), "failed", "", 0),
    "before, mended": (do("a", '<require before="i > 0"/>' + handler(BUMP + "<retry>1</retry>"), "i"), "finished", "a1", 1),
    "after, waived": (BUMP.replace("</", f'<require after="i > 5"/>{PROCEED}</') + do("b"), "finished", "b", 1),
    "waived this once": (
        f'<loop over="[1, 2]" as="n">{do("a", """<require before="false"/>""" + handler(BUMP + "<proceed/>"))}</loop>',
        "finished", "a a", 2,
    ),
    "waived from outside": (
        f'<sequence>{do("a")}{do("b", """<require before="false"/>""")}{PROCEED}</sequence>', "finished", "a b", 0,
    ),
    "proceed waives no error": (do("bad", PROCEED), "failed", "bad", 0),
    "always": (
        f'<sequence><require always="i &lt; 2"/><loop while="true">{do("a", "", "i")}{BUMP}{handler("<skip/>")}</loop></sequence>{do("b")}',
        "failed", "a0 a1", 2,
    ),
    "the whole workflow": (f'<require after="i = 1"/>{do("a")}', "failed", "a", 0),
    "calls in a handler": (
        do("bad", handler(f'<repeat n="2"><call workflow="side"/>{BUMP}</repeat><skip/>')) + do("b"),
        "finished", "bad x y x y b", 2,
    ),
    "fail gives up": (do("bad", handler("<fail/><skip/>")), "failed", "bad", 0),
    "suspend": (do("bad", handler(BUMP + "<suspend/>")) + do("b"), "stopped", "bad", 1),
    "no true rule": (do("bad", handler(f'<rule test="$error.kind = \'timeout\'"><skip/></rule>{BUMP}')), "failed", "bad", 1),
    "a saga of iterations": (
        f'<sequence><loop while="i &lt; 3">{undoable("a", "i")}{BUMP}</loop>{do("bad")}{UNDO}</sequence>',
        "failed", "a0 a1 a2 bad una2 una1 una0", 3,
    ),
    "a saga of branches": (
        f"""<parallel><sequence><wait for="2m"/>{undoable("b")}<wait for="2m"/>{do("bad")}</sequence>{undoable("a")}
            <sequence><wait for="1h"/>{undoable("c")}</sequence>{UNDO}</parallel>""",
        "failed", "a b bad unb una", 0,
    ),
    "a saga that is tried afresh": (
        f"""<sequence>{undoable("a")}{BUMP}<condition><when test="i &lt; 2"><fail/></when></condition>
            {handler("<compensate/><retry>1</retry>")}</sequence>""",
        "finished", "a una a", 2,
    ),
    "a saga in a saga": (
        f"""<sequence>{undoable("a")}<sequence>{undoable("b")}{do("bad")}{handler("<compensate/><skip/>")}</sequence>
            <sequence>{undoable("c")}{UNDO}</sequence><fail/>{UNDO}</sequence>""",
        "failed", "a b bad unb c unc una", 0,
    ),
    "a compensation's own handler": (
        f"""<sequence>{undoable("a")}{do("b", f"<compensation>{do('bad')}{handler(BUMP + '<skip/>')}</compensation>")}
            <fail/>{UNDO}</sequence>""",
        "failed", "a b bad una", 1,
    ),
    "a call that is under way when a branch fails": (
        f'<parallel><sequence><wait for="1s"/><fail/></sequence>{undoable("slow")}{UNDO}</parallel>', "failed", "slow unslow", 0,
    ),
    "a call that a timeout cuts off": (
        f'<sequence timeout="1s">{undoable("slow")}{UNDO}</sequence>', "failed", "slow unslow", 0,
    ),
    "each call is undone once": (
        f"""<sequence>{undoable("a")}{BUMP}{do("b", f"<compensation>{do('unb')}</compensation>", "i")}<fail/>
            {handler("<retry>1</retry><compensate/>")}</sequence>""",
        "failed", "a b1 b2 unb unb una", 2,
    ),
    "half a compensation is not retried over": (
        f"""<sequence><sequence>{do("a", f"<compensation>{do('bad')}</compensation>")}{undoable("b")}<fail/>{UNDO}</sequence>
            {handler("<retry>1</retry>")}</sequence>""",
        "failed", "a b unb bad", 0,
    ),
    "no rollback to what is undone": (
        f"""{undoable("a")}<checkpoint/><fail/>{handler("<compensate/><rollback/>")}""", "failed", "a una", 0,
    ),
    "each breach is waived by itself": (
        f"""<sequence><require always="i != 1 and i != 3"/>{BUMP * 4}{handler('<call workflow="side"/><proceed/>')}</sequence>""",
        "finished", "x y x y", 4,
    ),
    "retries and waivers come to an end": (
        f"""<sequence>{do("a", '<require before="false"/>')}{do("b", '<require before="false"/>')}
            {handler("<retry>1</retry><proceed/>")}</sequence>""",
        "finished", "a b", 0,
    ),
    "rollback": (
        f"""{do("a")}{BUMP}<checkpoint name="c"/>{BUMP}{undoable("b")}{do("bad")}{handler('<compensate/><rollback to="c"/>')}""",
        "stopped", "a b bad unb", 1,
    ),
}  # fmt: skip


def outcomes(tmp_path, text, services=("s",), **given):
    """With no crash, and then with one at each commit in turn."""
    for commits in itertools.chain([None], itertools.count(1)):
        world = World(tmp_path)
        for name in services:
            world.serve(name, answer)
        try:
            run = world.run(text, crash_after=commits, **given)
        except CrashError:
            run = world.run(text, **given)
        else:
            if commits:
                return
        yield world, run


@pytest.mark.parametrize("name", CASES)
def test_an_outcome_is_the_same_after_a_crash_at_any_commit(tmp_path, name):
    body, *expected = CASES[name]
    for world, run in outcomes(tmp_path, document(body, "i:int=0", SIDE)):
        assert [run["state"], effects(world), run["variables"]["i"]] == expected


@pytest.mark.parametrize(
    ("sold", "state", "calls"),
    [
        (20000, "finished", "playstadium"),
        (12600, "finished", "playmid"),
        (10000, "finished", "playsmall"),
        (4000, "cancelled", "refund"),
    ],
)
def test_the_concert(tmp_path, sold, state, calls):
    for world, run in outcomes(tmp_path, example("concert"), ["venue"], values=[f"sold={sold}"]):
        assert (run["state"], effects(world)) == (state, calls)


def test_the_trip(world):
    world.serve("travel", answer)
    assert world.run(example("trip"))["error"]["activity"] == "travel.charge"
    assert world.operations == [
        "flight",
        "hotel",
        "charge",
        "charge",
        "cancel_hotel",
        "cancel_flight",
    ]
    world.run(example("trip"))
    assert world.operations[6] == "flight"
    assert world.calls[6].key != world.calls[0].key


def test_a_compensation_that_fails_is_resumed_and_nothing_is_retried_meanwhile(world):
    broken = {"unb"}
    world.serve(
        "s",
        lambda call: (
            answer(call)
            if call.operation not in broken
            else (_ for _ in ()).throw(failed("error", "down"))
        ),
    )
    text = document(
        f"<sequence>{undoable('a')}{undoable('b')}<fail/>{handler('<compensate/><skip/>')}</sequence>"
    )
    assert world.run(text)["error"]["later"]["message"] == "down"
    broken.clear()
    assert (world.run(text)["state"], world.operations) == (
        "finished",
        ["a", "b", "unb", "unb", "una"],
    )


def test_after_a_rollback_the_run_goes_on_from_the_checkpoint_with_new_values(world):
    world.serve("s", answer)
    guarded = do("c", '<require before="i > 5"/>' + handler("<rollback/>"), "i")
    text = document(f"{do('a')}<checkpoint/>{BUMP}{do('b', '', 'i')}{guarded}", "i:int=0")
    assert world.run(text)["checkpoints"] == ["checkpoint"]
    assert (world.run(text, values=["i=7"])["state"], effects(world)) == ("finished", "a b1 b8 c8")


def test_migrate_rules_an_endpoint_out(world):
    for _ in range(3):
        world.serve("s", answer)
    text = document(
        f'<invoke service="s" operation="bad" timeout="1s">{handler("""<repeat n="5"><migrate/><retry>1</retry></repeat>""")}</invoke>'
    )
    assert "ruled out" in world.run(text)["error"]["later"]["message"]
    assert sorted(call.endpoint for call in world.calls) == ["s-0", "s-1", "s-2"]


@pytest.mark.parametrize(
    ("terms", "out", "dead"),
    [("", [4], 3), ("<skip/>", [None, 4, 18, None], 0), ("<proceed/>", [-2, 4, 18, None], 0)],
)
def test_a_stages_constraints_are_about_its_rows(world, terms, out, dead):
    world.feed("in", [{"v": -1}, {"v": 2}, {"v": 9}, {"v": None}])
    stage = f'<derive name="w">v * 2<require before="v > 0" after="w &lt; 10"/>{handler(terms, "constraint")}</derive>'
    assert_accounted_for(world.run(document(f'<pipeline from="in" to="out">{stage}</pipeline>')))
    assert ([row.get("w") for row in world.rows("out")], len(world.rows("dead_letters"))) == (
        out,
        dead,
    )


def test_a_stages_handler_calls_a_workflow_once_and_suspends(world):
    world.serve("s", answer)
    world.feed("in", [{"v": 1}, {"v": 2}])
    stage = do(
        "bad",
        handler('<rule test="$error.kind = \'error\'"><call workflow="side"/><suspend/></rule>'),
    )
    run = world.run(document(f'<pipeline from="in">{stage}</pipeline>', more=SIDE))
    assert (run["state"], world.operations) == ("stopped", ["bad", "x", "y"])


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (
            f'<pipeline from="in"><filter where="a">{handler("<rollback/>")}</filter></pipeline>',
            "inside a pipeline",
        ),
        ("<parallel><checkpoint/></parallel>", "no one position"),
        (
            f'<checkpoint/><pipeline from="in"/><fail>{handler("<rollback/>")}</fail>',
            "go back over the pipeline",
        ),
        (f"""<fail>{handler('<rollback to="x"/>')}</fail>""", "no checkpoint is named 'x'"),
        ('<fail><require before="$risk > 0"/></fail>', "is for <require before>"),
        ('<assign variable="i">$error</assign>', "for a handler's terms"),
        ("<fail><require/></fail>", "has no condition"),
    ],
)
def test_what_check_refuses(body, said):
    with pytest.raises(DocumentError, match=said):
        compiled(document(body, "i"))


PATTERNS = re.findall(
    r"## (.*)\n[^`]*(?:`[^`]+`[^`]*)*```xml\n([^`]*)```\n\n(.*) `(.*)`",
    (ROOT / "docs/concepts/patterns.md").read_text(),
)


def test_seventeen_patterns_have_a_document():
    assert len({number for title, *_ in PATTERNS for number in re.findall(r"\d+", title)}) == 17


@pytest.mark.parametrize(
    ("title", "text", "given", "calls"), PATTERNS, ids=[p[0][:20] for p in PATTERNS]
)
def test_a_pattern(world, title, text, given, calls):
    world.serve("s", answer)
    if "events" in given:
        world.feed("in", [{}, {}])
    if "exception" in given:
        service = headrace.Service("s")
        service.operations["b"] = partial(asyncio.sleep, 0)
        return check_interrupted(
            live(world.folder, "2026-03-01T00:00Z", partial(interrupt, text), {"s": service})
        )
    run = world.run(text, signals=["yes=true"] * ("signal" in given))
    assert " ".join(world.operations) == calls
    assert run["state"] == ("cancelled" if "20." in title else "finished")
    return None


async def interrupt(text, node):
    run = await node.submit(text, wait_s=60)
    await node.raise_exception(run["id"], "enough")
    return await node.run(run["id"], wait_s=86_400)


def check_interrupted(run):
    assert [(a["state"], a["skips"]) for a in run["activities"]] == [
        ("finished", 1),
        ("finished", 0),
    ]


@pytest.mark.parametrize(
    ("broken", "calls", "waited"),
    [
        ([], "AddTwoDouble AddTwoNumber SubTwoNumber", 0),
        (
            ["Service1 AddTwoDouble"] + ["11 AddTwoDouble"] * 2,
            "AddTwoDouble 11 11 101 AddTwoNumber SubTwoNumber",
            2,
        ),
        (["Service1 AddTwoNumber"], "AddTwoDouble AddTwoNumber AddTwoNumber SubTwoNumber", 0),
        (["Service1 SubTwoNumber"], "AddTwoDouble AddTwoNumber SubTwoNumber 502", 1),
    ],
)
def test_each_handler_of_the_math_workflow(world, broken, calls, waited):
    def compute(call):
        if (name := f"{call.service} {call.operation}") in broken:
            broken.remove(name)
            raise failed("error", "no")
        *added, last = call.body.values()
        return sum(added) + (last if call.operation.startswith("Add") else -last)

    for name in "Service1", "11", "101", "502":
        world.serve(name, compute)
    assert world.run(example("math-workflow"), values=["d=0.5"])["variables"]["result"] == 5.5
    assert (
        " ".join(c.operation if c.service == "Service1" else c.service for c in world.calls)
        == calls
    )
    assert round(world.elapsed * 10) == waited


def test_an_error_in_a_workflow_spec_names_its_own_line():
    text = example("math-workflow").replace('to="add.b"', 'to="add.c"')
    line = text[: text.index("add.c")].count("\n") + 1
    with pytest.raises(DocumentError, match=f"test.xml:{line}: no port named 'add.c'"):
        compiled(text)


def test_the_solver_makes_each_of_five_decisions(world):
    """Large sizes fail unless the mode is safe, huge ones always, and one endpoint after a while."""

    def solve(call):
        size, is_fast = call.body["size"], call.body["mode"] == "fast"
        if (
            size > 10**6
            or (size > 1000 and is_fast)
            or (call.endpoint == "solver-1" and len(world.calls) > 250)
        ):
            raise failed("error", "no")
        return call.body["mode"]

    for _ in range(2):
        world.serve("solver", solve)
    sizes = [10, 10, 5000] * 150 + [10**7] * 200
    run = world.run(example("solver"), values=[f"sizes={sizes}"])
    assert (run["state"], run["checkpoints"], run["error"]["kind"]) == (
        "stopped",
        ["risky", "start"],
        "constraint",
    )
    late = [call for call in world.calls[350:] if call.body["size"] < 10**6]
    assert sum(call.endpoint == "solver-1" for call in late) < len(late) / 10
    large = [call.body["mode"] for call in late if call.body["size"] > 1000]
    assert large.count("safe") > 0.9 * len(large)
    assert {call.body["mode"] for call in late if call.body["size"] == 10} == {"fast"}
