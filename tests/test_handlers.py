"""Handlers mean what figure 3 of the exception-handler paper says."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace_broker.faults import FailedError, Fault, NeverSentError, failed
from support.world import CrashError, World, assert_keys_name_bodies, document


def xml(term):
    match term:
        case ("seq", *terms):
            return f"<sequence>{''.join(map(xml, terms))}</sequence>"
        case ("repeat", inner, n):
            return f'<repeat n="{n}">{xml(inner)}</repeat>'
        case (name, value):
            return f"<{name}>{value}</{name}>"


def invoke(name, term=None, more=""):
    handler = f"<exceptionHandler>{xml(term)}</exceptionHandler>" if term else ""
    return f'<invoke service="{name}" operation="go">{handler}{more}</invoke>'


def fail(_):
    raise failed("error", "no")


def trace(world):
    """The services called, with the milliseconds that passed between them."""
    seen, before = [], 0.0
    for name, at in [*((call.service, call.at) for call in world.calls), (None, world.elapsed)]:
        seen += [round((at - before) * 1000)] * (at - before > 0.002) + [name] * bool(name)
        before = at
    return seen


def figure_3(term, run, seen):
    """The paper's rules, read one by one. True stands for T."""
    match term:
        case ("delay", k):
            seen += [seen.pop() + k if isinstance(seen[-1], int) else k] if k else []
            return False
        case ("alternative", t):
            return run(t)
        case ("retry", k):
            return k > 0 and (run("w") or figure_3(("retry", k - 1), run, seen))
        case ("seq", first, second):
            return figure_3(first, run, seen) or figure_3(second, run, seen)
        case ("repeat", inner, n):
            return n > 0 and (
                figure_3(inner, run, seen) or figure_3(("repeat", inner, n - 1), run, seen)
            )


terms = st.recursive(
    st.tuples(st.just("retry"), st.integers(0, 3))
    | st.tuples(st.just("delay"), st.sampled_from([0, 100, 300]))
    | st.tuples(st.just("alternative"), st.sampled_from("ab")),
    lambda inner: (
        st.tuples(st.just("seq"), inner, inner)
        | st.tuples(st.just("repeat"), inner, st.integers(0, 3))
    ),
    max_leaves=6,
)


@settings(max_examples=150)
@given(terms, st.integers(0, 12))
def test_random_terms_agree_with_the_paper(tmp_path, term, succeeds_at):
    expected, numbers = [], itertools.count()

    def model(name):
        expected.append(name)
        return next(numbers) == succeeds_at

    handled = model("w") or figure_3(term, model, expected)
    world = World(tmp_path)
    for name in "wab":
        world.serve(name, lambda call: 1 if len(world.calls) == succeeds_at + 1 else fail(call))
    run = world.run(document(invoke("w", term)))
    assert trace(world) == expected
    assert run["state"] == ("finished" if handled else "failed")


WORKFLOW_A = f"""<workflow name="a"><composition>{invoke("a")}</composition>
    <exceptionHandler><retry>5</retry></exceptionHandler></workflow>"""
ADD_TWO_DOUBLE = (
    "seq",
    ("repeat", ("seq", ("alternative", 11), ("delay", 100)), 2),
    ("alternative", 101),
)
NESTED = f"<sequence>{invoke('x')}{invoke('w', ('retry', 1))}<exceptionHandler><retry>1</retry></exceptionHandler></sequence>"
CASES = [
    (invoke("w", ("retry", 0)), "", ["w"]),
    (invoke("w", ("delay", 100)), "", ["w", 100]),
    (invoke("w", ("seq", ("retry", 1), ("delay", 100))), "", ["w", "w", 100]),
    (invoke("w", ("seq", ("repeat", ("retry", 5), 0), ("alternative", "a"))), "", ["w", "a"]),
    (invoke("w", ("seq", ("alternative", "a"), ("retry", 1))), WORKFLOW_A, ["w", "a", "w"]),
    (NESTED, "", ["x", "w", "w", "x", "w", "w"]),
    (invoke("w", ADD_TWO_DOUBLE), "", ["w", "11", 100, "11", 100, "101"]),
    ('<call workflow="a"/>', WORKFLOW_A, ["a"] * 6),
    (invoke("w", ("repeat", ("retry", 0), "forever")), "", ["w"]),
]


def failing_world(tmp_path):
    world = World(tmp_path)
    world.serve("x", lambda _: None)
    for name in ("w", "a", "11", "101"):
        world.serve(name, fail)
    return world


@pytest.mark.parametrize(("composition", "more", "expected"), CASES)
def test_known_traces(tmp_path, composition, more, expected):
    world = failing_world(tmp_path)
    assert world.run(document(composition, more=more))["state"] == "failed"
    assert trace(world) == expected


@pytest.mark.parametrize(("composition", "more", "expected"), CASES)
def test_a_crash_at_any_commit_resumes_in_mid_handler(tmp_path, composition, more, expected):
    """At most the one call whose outcome was lost is made again, under the same key."""
    names = [name for name in expected if isinstance(name, str)]
    for commits in itertools.count():
        world = failing_world(tmp_path)
        try:
            world.run(document(composition, more=more), crash_after=commits)
            break
        except CrashError:
            made = len(world.calls)
        assert world.run(document(composition, more=more))["state"] == "failed"
        called = [call.service for call in world.calls]
        assert called in (names, names[:made] + names[made - 1 :])
        assert len({call.key for call in world.calls}) == len(set(names))
        assert_keys_name_bodies(world.calls)
    assert commits > len(names)


def test_the_first_matching_handler_stays_in_use(world):
    faults = iter(
        [Fault("rejected", "gone", status=404), Fault("timeout", "slow"), Fault("error", "odd")]
    )

    def answer(_):
        raise FailedError(next(faults))

    world.serve("w", answer)
    handlers = """<exceptionHandler on="timeout error"><skip/></exceptionHandler>
        <exceptionHandler on="denied 404"><retry>2</retry></exceptionHandler>"""
    error = world.run(document(invoke("w", more=handlers)))["error"]
    assert len(world.calls) == 3
    assert (error["kind"], error["message"], error["later"]["message"]) == (
        "rejected",
        "gone",
        "odd",
    )


def test_skip_goes_on_without_the_activity(world):
    world.serve("w", fail)
    skip = '<result variable="x"/><exceptionHandler><skip/></exceptionHandler>'
    run = world.run(
        document(invoke("w", more=skip) + '<assign variable="y">x + 1</assign>', "x:int=1 y")
    )
    assert run["variables"] == {"x": 1, "y": 2}


def test_backoff_doubles_with_jitter(world):
    world.serve("w", fail)
    world.run(
        document(
            invoke("w", more='<exceptionHandler><retry backoff="1s">4</retry></exceptionHandler>')
        )
    )
    waits = [later.at - call.at for call, later in itertools.pairwise(world.calls)]
    assert [wait / 2**n for n, wait in enumerate(waits)] == pytest.approx([1] * 4, abs=0.26)
    assert waits != pytest.approx([1, 2, 4, 8])


@pytest.mark.parametrize(("attribute", "distinct"), [("", 3), ('endpoint="same"', 1)])
def test_a_retry_prefers_an_endpoint_that_has_not_failed(world, attribute, distinct):
    for _ in range(3):
        world.serve("w", fail)
    world.run(
        document(
            invoke("w", more=f"<exceptionHandler><retry {attribute}>2</retry></exceptionHandler>")
        )
    )
    assert len({call.endpoint for call in world.calls}) == distinct
    assert len({call.key for call in world.calls}) == 1


def refuse(_):
    raise NeverSentError("connection refused")


def test_a_call_that_never_arrived_fails_over_without_a_handler(world):
    world.serve("w", refuse)
    world.serve("w", lambda _: 1)
    assert (
        world.run(document(f'<loop over="range(20)" as="i">{invoke("w")}</loop>'))["state"]
        == "finished"
    )
    assert [call.endpoint for call in world.calls].count("w-0") == 1


def test_no_endpoint_is_waited_for_until_the_timeout(world):
    world.serve("w", refuse)
    assert world.run(document(invoke("w")))["error"]["kind"] == "unavailable"
    assert world.elapsed == pytest.approx(30, abs=0.1)


def test_an_endpoint_that_returns_in_time_gets_the_call(world):
    world.serve("w", lambda call: refuse(call) if call.at < 10 else 1)
    assert world.run(document(invoke("w")))["state"] == "finished"


def test_no_endpoint_is_not_waited_for_while_an_alternative_remains(world):
    world.serve("w", refuse)
    world.serve("a", lambda _: 1)
    assert (
        world.run(document(invoke("w", ("seq", ("retry", 2), ("alternative", "a")))))["state"]
        == "finished"
    )
    assert world.elapsed == 0


def test_a_workflow_as_alternative_gets_the_inputs_and_gives_the_result(world):
    world.serve("w", fail)
    spare = """<workflow name="spare"><variables><variable name="n"/><variable name="x"/></variables>
        <composition><assign variable="x">n * 2</assign></composition></workflow>"""
    call = invoke(
        "w", ("alternative", "spare"), '<parameter name="n" expr="21"/><result variable="x"/>'
    )
    assert world.run(document(call, "x", spare))["variables"] == {"x": 42}
