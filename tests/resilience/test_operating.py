"""What an operator does: raise, add a rule, roll back, rerun, ask where a value came from."""

import json

import pytest

from support.shell import EXAMPLES, wait_until
from support.world import document

CASUALTY = (EXAMPLES / "casualty.xml").read_text()


def waits(server, run, kind):
    wait_until(lambda: (server.run(run)["waiting_for"] or {}).get("kind") == kind)


def test_a_rule_is_added_live_and_later_runs_have_it(server, shell, receiver):
    server.register("ward", receiver)

    def patient(*symptoms):
        return server.submit(CASUALTY, "&".join(f"set={name}=true" for name in symptoms))

    def treatment(run):
        return server.run(run, "10s")["variables"]["treatment"]

    assert [
        treatment(patient(*s)) for s in (["abdominal_pain"], ["abdominal_pain", "pregnant"])
    ] == ["abdominal pain", "labour"]
    first, second = patient("rash"), patient("rash", "pregnant")
    waits(server, second, "rule")
    server.restart()
    differences = json.loads(shell("rule", first, "--json").stdout)["differences"]
    assert {(d["name"], d["case"], d["cornerstone"]) for d in differences} == {
        ("rash", True, False),
        ("abdominal_pain", False, True),
    }
    then = "--then=<assign variable='treatment'>'{}'</assign>"
    assert (
        "not true for this case"
        in shell("rule", first, "--test=fever and rash", then.format("x")).stderr
    )
    assert "no variable is named" in shell("rule", first, "--test=rush", then.format("x")).stderr
    added = json.loads(shell("rule", first, "--test=rash", then.format("rash"), "--json").stdout)
    assert [treatment(run) for run in (first, second, patient("rash"))] == ["rash"] * 3
    assert 'test="rash"' in shell("document", first).stdout

    # A wrong conclusion gets an exception, which must leave the cornerstone's as it is.
    assert (
        "cornerstone of rash" in shell("rule", second, "--test=not fever", then.format("x")).stderr
    )
    shell("rule", second, "--test=pregnant", then.format("gentle"))
    server.restart()
    assert [treatment(patient(*s)) for s in (["rash"], ["rash", "pregnant"])] == ["rash", "gentle"]
    shell("rule", "casualty", "--forget", added["id"])
    waits(server, patient("rash"), "rule")


def test_a_rule_is_added_to_a_handler_and_its_run_resumes(server, shell):
    text = document(
        '<fail message="odd"><exceptionHandler><rule test="false"/></exceptionHandler></fail>'
    )
    run = server.submit(text)
    assert server.run(run, "10s")["state"] == "failed"
    shell("rule", run, "--test=$error.message = 'odd'", "--then=<skip/>")
    assert server.run(run, "10s")["state"] == "finished"


@pytest.mark.parametrize("restart", [False, True])
def test_an_outside_exception_goes_to_the_branch_that_handles_it(server, restart):
    terms = '<assign variable="seen">$error.name || $error.value</assign><proceed/>'
    run = server.submit(
        document(
            f"""<parallel><wait signal="a"/><pipeline from="in"/>
                <sequence><wait signal="b"/><exceptionHandler on="external">{terms}</exceptionHandler></sequence></parallel>""",
            "seen",
        )
    )
    server.ok("POST", f"/v1/runs/{run}/exceptions/storm", '"!"')
    if restart:
        server.restart()
    wait_until(lambda: server.run(run)["variables"]["seen"] == "storm!")
    server.ok("POST", f"/v1/runs/{run}/signals/b")
    server.ok("POST", f"/v1/runs/{run}/exceptions/flood")
    error = server.run(run, "10s")["error"]
    assert (error["kind"], error["name"]) == ("external", "flood")


@pytest.mark.parametrize(("term", "state"), [("suspend", "stopped"), ("cancel", "cancelled")])
def test_a_handler_can_end_all_runs_of_its_document(server, term, state):
    text = document(
        f'<wait signal="a"><exceptionHandler><{term} scope="all"/></exceptionHandler></wait>'
    )
    runs, other = [server.submit(text) for _ in range(3)], server.submit(text, "name=other")
    server.ok("POST", f"/v1/runs/{runs[0]}/exceptions/recall")
    assert [server.run(run, "10s")["state"] for run in runs] == [state] * 3
    assert server.run(other)["state"] == "waiting"


def add(name, a, b, more=""):
    return f"""<invoke activityID="{name}" service="math" operation="add"><parameter name="a" expr="{a}"/>
        <parameter name="b" expr="{b}"/><result variable="{name}"/>{more}</invoke>"""


SUMS = document(
    add("x", "n", 1)
    + add("y", 10, 10)
    + add("z", "x", "y")
    + '<assign variable="w">z * 2</assign>',
    "n:int=1 x y z w",
)


def test_a_rerun_calls_only_what_has_other_inputs(server, shell):
    server.register("math", math := shell.endpoint())
    first = server.run(server.submit(SUMS, "set=n=2"), "10s")["id"]

    def rerun(run, *options):
        before = math.count
        made = json.loads(shell("rerun", run, *options, "--wait=10s", "--json").stdout)
        return made["id"], made["variables"]["w"], math.count - before

    second, *result = rerun(first, "--set=n=5")
    assert result == [52, 2]
    assert rerun(second)[1:] == (52, 0)
    assert rerun(second, "--again=y")[1:] == (52, 1)
    assert rerun(first, shell.write("document.xml", SUMS.replace('"10"', '"11"', 1)))[1:] == (48, 2)

    made = server.ok("GET", f"/v1/runs/{second}/provenance")["variables"]
    assert [made[name]["reused"] for name in "xyz"] == [False, True, False]
    assert [made["z"][key] for key in ("activity", "inputs", "endpoint")] == [
        "z",
        {"a": 6, "b": 20},
        math.url,
    ]
    assert (made["w"]["inputs"], made["n"]["activity"]) == ({"z": 26}, None)
    assert math.url in shell("provenance", second, "y").stdout


def test_a_rerun_reuses_nothing_that_was_compensated(server, shell):
    server.register("math", math := shell.endpoint())
    undone = add("y", 2, 2, f"<compensation>{add('z', 0, 0)}</compensation>")
    text = document(
        f"{add('x', 1, 1)}{undone}<fail/><exceptionHandler><compensate/></exceptionHandler>",
        "x y z",
    )
    server.run(run := server.submit(text), "10s")
    server.ok("POST", f"/v1/runs/{run}/rerun?wait=10s")
    assert [json.loads(call["body"])["a"] for call in math.calls] == [1, 2, 0, 2, 0]


def test_run_reuses_another_data_directory(shell):
    service = f"--service=math={(math := shell.endpoint()).url}"
    shell.run(shell.write("d.xml", SUMS), service, "--data=one")
    assert shell.run("d.xml", service, "--reuse=one", "--set=n=5")["variables"]["w"] == 52
    assert math.count == 5


def test_an_operator_rolls_back(server, shell):
    run = server.submit(
        document('<checkpoint name="c"/><assign variable="i">7</assign><fail/>', "i")
    )
    assert server.run(run, "10s")["variables"] == {"i": 7}
    assert "no checkpoint 'd'" in shell("rollback", run, "d").stderr
    shell("rollback", run, "c")
    assert server.run(run)["variables"] == {"i": None}
