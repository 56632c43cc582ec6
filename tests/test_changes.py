"""A run goes on under a changed document, or refuses to."""

import pytest

from headrace.language import UsageError
from headrace_broker.faults import failed
from support.world import assert_keys_name_bodies, document

PARAMETER = '<parameter variable="i"/>'


def do(operation, inside="", attributes=""):
    return f'<invoke service="s" operation="{operation}" {attributes}>{inside}</invoke>'


@pytest.fixture(autouse=True)
def service(world):
    """It echoes `i`, and refuses the operation x, and the first call with i = 7."""

    def answer(call):
        sevens = [seen for seen in world.calls if seen.body.get("i") == 7]
        if call.operation == "x" or sevens == [call]:
            raise failed("denied", "no")
        return {"echo": call.body.get("i")}

    world.serve("s", answer)


def test_a_failed_run_goes_on_under_a_mended_document(world):
    assert world.run(document(do("a") + do("x") + do("c")))["state"] == "failed"
    assert world.run(document(do("z") + do("a") + do("b") + do("c")))["state"] == "finished"
    assert world.operations == ["a", "x", "b", "c"]


def test_a_change_that_would_mix_up_lookalikes_is_refused(world):
    pay = [do("p", f'<parameter name="n" expr="{n}"/>') for n in range(3)]
    world.run(document(pay[1] + do("x") + pay[2]))
    with pytest.raises(UsageError, match="activityID"):
        world.run(document(pay[0] + pay[1] + do("x") + pay[2]))


def test_a_block_does_not_take_over_the_mark_of_one_that_was_removed(world):
    world.run(document(f"<sequence>{do('a')}</sequence><sequence>{do('x')}{do('c')}</sequence>"))
    world.run(document(f"<sequence>{do('b')}{do('c')}</sequence>"))
    assert world.operations == ["a", "x", "b", "c"]


@pytest.mark.parametrize(
    ("items", "called"), [("[1, 3]", [1, 7, 3]), ("[1]", [1, 7]), ("[2, 3]", None)]
)
def test_a_loop_takes_a_mended_list_if_what_is_done_keeps_its_position(world, items, called):
    text = document(f'<loop over="xs" as="i">{do("o", PARAMETER)}</loop>', "xs")
    world.run(text, values=["xs=[1, 7, 3]"])
    run = world.run(text, values=[f"xs={items}"])
    assert run["state"] == ("finished" if called else "failed")
    assert [call.body["i"] for call in world.calls] == (called or [1, 7])


ROW = do("o", attributes='each="row"')


@pytest.mark.parametrize(
    ("before", "after", "calls"),
    [
        (
            f'<condition><when test="i > 3">{ROW}</when></condition>',
            f'<condition><when test="i > 3"/></condition>{ROW}',
            12,
        ),
        (
            f'<parallel><filter where="i > 1"/>{ROW}</parallel>{ROW}',
            f'<parallel><filter where="i > 2"/>{ROW}</parallel>{ROW}',
            17,
        ),
    ],
)
def test_a_recorded_reply_serves_only_the_same_rows_and_always_those(world, before, after, calls):
    world.feed("in", [{"i": i} for i in range(8)])
    for stages in before, after:
        world.run(document(f'<pipeline from="in" to="out">{stages}</pipeline>'))
    assert world.rows("out") == [{"i": i, "echo": i} for i in range(8)]
    assert len(world.calls) == calls
    assert_keys_name_bodies(world.calls)


def test_a_pipeline_sees_new_values_but_not_what_a_sibling_has_assigned(world):
    world.feed("in", [{"i": 7}])
    pipeline = (
        f'<pipeline from="in" to="out">{ROW}<derive name="all">[$a, $b, $c]</derive></pipeline>'
    )
    composition = f'<parallel>{pipeline}<assign variable="a">9</assign></parallel>'
    world.run(document(composition, "a:int=1 b:int=1 c:int=1"))
    world.run(document(composition, "a:int=1 b:int=2 c:int=1"), values=["c=3"])
    assert world.rows("out")[0]["all"] == [1, 2, 3]
