"""Hybrid ALE, and the library of jobs on it."""

import itertools
import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.diagnosis import INVALID, Description, Model, Trajectories
from support.shell import ROOT


def causes(report):
    return [{cause.job for cause in diagnosis.causes} for diagnosis in report.diagnoses]


@pytest.mark.parametrize(
    ("c_has_failed", "expected"), [(False, [set()]), (True, [{"C"}, {"B", "C"}])]
)
def test_the_papers_example(c_has_failed, expected):
    model = Model()
    (a := model.declare_job("A")).trigger_failure(check=lambda _: False)
    (b := model.declare_job("B", [a.finished])).allow_failure()
    c = model.declare_job("C", [b.finished])
    c.trigger_failure(check=lambda _: c_has_failed, explain=lambda _: "exit 1")
    c.validate_success([b.failed])
    assert causes(report := model.diagnose()) == expected
    if c_has_failed:
        assert (report.diagnoses[0].causes[0].explanation, report.look_at) == ("exit 1", "B")


jobs = st.lists(
    st.tuples(
        st.sets(st.integers(0, 6)),
        st.sampled_from([None, None, True, False]),
        st.sampled_from([0.5, 0.1, 0.01]),
        st.booleans(),
    ),
    min_size=1,
    max_size=7,
)


@settings(max_examples=150)
@given(jobs, st.booleans())
def test_diagnoses_are_those_of_brute_force(jobs, minimal):
    """A job either fails with its parents, or does not run at all once one has."""
    model, parents = (
        Model(),
        [sorted(p for p in before if p < n) for n, (before, *_) in enumerate(jobs)],
    )
    for number, (_, seen_failed, chance, is_strict) in enumerate(jobs):
        before = [model.jobs[str(parent)] for parent in parents[number]]
        job = model.declare_job(
            str(number), [one.succeeded if is_strict else one.finished for one in before]
        )
        job.allow_failure(chance=chance)
        for one in before:
            job.trigger_failure("upstream", [one.failed], is_cause=False)
        if seen_failed is not None:
            (job.validate_success if seen_failed else job.validate_failure)()

    def fits(faults):
        ran, failed = set(), set()
        for number, (_, seen_failed, _, is_strict) in enumerate(jobs):
            if ran.issuperset(parents[number]) and not (
                is_strict and failed.intersection(parents[number])
            ):
                ran.add(number)
                if number in faults or failed.intersection(parents[number]):
                    failed.add(number)
                if seen_failed not in (None, number in failed):
                    return False
        return ran.issuperset(faults)

    sets = (
        set(s)
        for size in range(len(jobs) + 1)
        for s in itertools.combinations(range(len(jobs)), size)
    )
    expected = [faults for faults in sets if fits(faults)]
    expected = [s for s in expected if not (minimal and any(other < s for other in expected))]
    found = [set(map(int, names)) for names in causes(model.diagnose(1000, minimal))]
    assert sorted(map(sorted, found)) == sorted(map(sorted, expected))
    ranks = [(len(s), sum({0.5: 69, 0.1: 230, 0.01: 461}[jobs[n][2]] for n in s)) for s in found]
    assert ranks == sorted(ranks)


def test_it_says_when_there_are_more_and_keeps_to_its_time():
    model = Model()
    for number in range(30):
        model.declare_job(str(number)).allow_failure()
    assert (len((report := model.diagnose()).diagnoses), report.more) == (20, True)
    assert model.diagnose(limit_s=0)[:2] == ([], True)


def test_each_kind_of_statement():
    """A tank gains 1 or 2 at each of two steps, must not pass 3, and rings a bell at the moment that it has 2."""
    said = Description()
    said.default_fluent("-ringing")
    said.default_parameter("flow", 0)
    for name, flow in ("drip", 1), ("pour", 2):
        said.allow(name)
        said.inhibit(name, ["shut"])
        said.causes(
            name,
            "wet",
            update=lambda p, flow=flow: {"level": p.get("level", 0) + flow, "flow": flow},
        )
    said.impossible(["drip", "pour"])
    said.trigger("close", ["-shut"], lambda p: p["time"] == 1)
    said.causes("close", "shut")
    said.holds("ringing", ["wet"], lambda p: p["flow"] and p["level"] == 2)
    said.holds("heard", ["ringing"])
    said.holds(INVALID, ["wet"], lambda p: p.get("level", 0) > 3)
    said.holds(INVALID, ["shut", "-heard"])
    found = list(Trajectories(said).best({"drip": 1, "pour": 2}))
    assert [({*t.actions} - {"close"}, t.parameters) for t in found] == [
        ({"drip"}, {"level": 2, "flow": 0}),
        ({"pour"}, {"level": 2, "flow": 0}),
        ({"drip", "pour"}, {"level": 3, "flow": 0}),
    ]
    assert found[2].actions == {"pour": 0, "drip": 1, "close": 1}
    assert all(t.fluents == {"wet", "shut", "heard"} for t in found)


def test_what_a_law_ensures_must_be_true_afterwards():
    said = Description()
    said.allow("guess", ["-done"])
    said.causes("guess", "done", update=lambda p: {"n": 1}, ensures=lambda p: p["n"] == 2)
    assert [t.actions for t in Trajectories(said).best({"guess": 1})] == [{}]


def test_the_manuals_example_runs(shell):
    (code,) = re.findall(
        r"```python\n(.*?)```",
        (ROOT / "docs/reference/diagnosis-library.md").read_text(),
        re.DOTALL,
    )
    assert shell.spawn(sys.executable, "-c", code).wait() == 0
