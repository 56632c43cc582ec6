"""Calls that a service may have applied: what is compensated, and what never goes out again."""

import asyncio
import itertools
import json
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from headrace.language import UsageError
from headrace_broker.faults import NeverSentError, broken, failed
from headrace_dscl.errors import DocumentError
from support.shell import wait_until
from support.world import CrashError, World, assert_accounted_for, compiled, document, read_lines

FAILURES = {
    "refuse": lambda: failed("rejected", "declined", status=402),
    "error": lambda: failed("error", "oops", status=500),
    "busy": lambda: failed("unavailable", "busy", status=503),
    "denied": lambda: failed("denied", "who?", status=401),
    "conflict": lambda: failed("rejected", "under way", status=409),
    "down": lambda: NeverSentError("connection refused"),
    "break": lambda: broken("reset"),
}


async def act(word):
    if word == "hang":
        await asyncio.sleep(1000)
    if word in FAILURES:
        raise FAILURES[word]()


def script(words):
    """Each word in turn, and then the last for ever."""
    return itertools.chain(words.split(), itertools.repeat(words.split()[-1]))


def handler(terms):
    return f"<exceptionHandler>{terms}</exceptionHandler>"


def incidents(world):
    return list(world.job.run.engine.incidents)


REFUND = """<compensation><invoke service="shop" operation="refund">
    <parameter name="key" expr="$call.key"/><parameter name="outcome" expr="$call.outcome"/>
    <parameter variable="receipt"/></invoke></compensation>"""
UNDO = handler("<compensate/><skip/>")


def charge(inner=""):
    return f"""<invoke activityID="charge" service="pay" operation="charge" timeout="1s">
        <result variable="receipt"/>{REFUND}{inner}</invoke>"""


def payments(world, words, service="pay"):
    answers = script(words)

    async def answer(_):
        await act(next(answers))
        return f"from {service}"

    world.serve(service, answer)
    if service == "pay":
        world.serve("shop", lambda _: None)


def refunds(world):
    calls = {call.key: call for call in world.calls if call.operation == "refund"}
    return [call.body for call in calls.values()]


@pytest.mark.parametrize(
    ("words", "retries", "outcome"),
    [
        ("hang ok", 0, "succeeded"),
        ("break ok", 0, "succeeded"),
        ("hang conflict conflict ok", 0, "succeeded"),
        ("hang busy ok", 1, "succeeded"),
        ("hang error ok", 1, "succeeded"),
        ("hang", 0, "unknown"),
        ("hang conflict", 0, "unknown"),
        ("hang conflict", 1, "unknown"),
        ("break down", 1, "unknown"),
        ("hang denied", 0, "unknown"),
        ("hang error", 0, "unknown"),
        ("hang refuse", 0, None),
        ("hang refuse ok", 1, None),
        ("busy ok", 0, None),
        ("error ok", 0, None),
        ("conflict ok", 0, None),
    ],
)
def test_a_charge_is_refunded_unless_it_is_known_to_have_failed(world, words, retries, outcome):
    payments(world, words)
    text = document(charge(handler(f"<retry>{retries}</retry><compensate/><skip/>")), "receipt")
    assert world.run(text)["state"] == "finished"
    (key,) = {call.key for call in world.calls if call.operation == "charge"}
    receipt = "from pay" if outcome == "succeeded" else None
    expected = {"key": key, "outcome": outcome, "receipt": receipt}
    assert refunds(world) == ([expected] if outcome else [])
    alerts = [(found.name, found.key["activity"], found.key["call"]) for found in incidents(world)]
    assert alerts == ([("headrace.outcome-unknown", "charge", key)] if outcome == "unknown" else [])


def test_an_unknown_charge_is_refunded_once_whichever_commit_a_crash_hits(tmp_path):
    text = document(f"<sequence>{charge()}{UNDO}</sequence>", "receipt")
    for commits in itertools.count(1):
        world = World(tmp_path)
        payments(world, "hang")
        try:
            world.run(text, crash_after=commits)
            break
        except CrashError:
            world.run(text)
        assert [refund["outcome"] for refund in refunds(world)] == ["unknown"]
        assert len(incidents(world)) == 1
    assert commits > 3


def test_an_unknown_charge_is_not_refunded_with_the_receipt_of_the_iteration_before(world):
    payments(world, "ok hang")
    world.run(document(f'<loop over="[1, 2]" as="n">{charge()}{UNDO}</loop>', "receipt"))
    assert [(refund["outcome"], refund["receipt"]) for refund in refunds(world)] == [
        ("unknown", None),
        ("succeeded", "from pay"),
    ]


def test_each_service_that_may_have_charged_is_asked_again_under_its_own_key(world):
    payments(world, "hang ok")
    payments(world, "hang ok", "spare")
    inner = charge(handler("<alternative>spare</alternative>"))
    world.run(document(f"<sequence>{inner}{UNDO}</sequence>", "receipt"))
    keys = {call.key: call.service for call in world.calls}
    assert [(keys[refund["key"]], refund["receipt"]) for refund in refunds(world)] == [
        ("spare", "from spare"),
        ("pay", "from pay"),
    ]


def test_a_charge_whose_result_fits_no_variable_is_refunded_and_not_repeated(world):
    payments(world, "ok")
    world.run(document(charge(UNDO), "receipt:int=0"))
    assert world.operations == ["charge", "refund"]


def test_the_error_says_that_the_outcome_is_unknown_and_a_resume_waits_out_a_409(world):
    payments(world, "hang conflict ok")
    text = document('<invoke service="pay" operation="charge" timeout="1s"/>')
    error = world.run(text)["error"]
    assert (error["outcome"], error["key"]) == ("unknown", world.calls[0].key)
    assert world.run(text)["state"] == "finished"


def test_a_409_to_the_repeat_after_a_crash_is_waited_out(world):
    payments(world, "ok conflict ok")
    text = document('<invoke service="pay" operation="charge"/>')
    crash_after_first_call(world, text)
    assert (world.run(text)["state"], len(world.calls)) == ("finished", 3)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ('<assign variable="receipt">$call.key</assign>', "is for a <compensation>"),
        (charge().replace("$call.key", "$call.id"), "use key or outcome"),
    ],
)
def test_call_is_checked(body, said):
    with pytest.raises(DocumentError) as refusal:
        compiled(document(body, "receipt"))
    assert said in str(refusal.value)


def test_a_variable_named_call_keeps_its_meaning(world):
    payments(world, "ok")
    body = f"<sequence>{charge()}<fail/>{UNDO}</sequence>".replace("$call.key", "$call")
    world.run(document(body.replace("$call.outcome", "1"), "receipt call:int=7"))
    assert refunds(world)[0]["key"] == 7


def serve_rows(world, words, service="s"):
    """A service that follows the words in each call that has row 1, and answers the others."""
    answers = script(words)

    async def answer(call):
        if any(row["i"] == 1 for row in call.body["rows"]):
            await act(next(answers))
        return call.body["rows"]

    world.serve(service, answer)


def pipeline(attributes="", inner=""):
    stage = f"""<invoke activityID="book" service="s" operation="o" maxRows="4" timeout="1s"
        {attributes}>{inner}</invoke>"""
    return document(f'<pipeline from="in" to="out">{stage}</pipeline>')


def book(world, *stage, **given):
    if not world.inputs:
        world.feed("in", [{"i": i} for i in range(12)])
    run = world.run(pipeline(*stage), **given)
    assert_accounted_for(run)
    return run


def most_keys_of_a_row(world):
    calls = {call.key: call for call in world.calls}.values()
    return max(Counter(row["i"] for call in calls for row in call.body["rows"]).values())


def passed(world):
    return [row["i"] for row in world.rows("out")]


def assert_first_batch_is_unknown(world):
    letters = world.rows("dead_letters")
    assert [letter["record"]["i"] for letter in letters] == [0, 1, 2, 3]
    mark = f"outcome unknown (Idempotency-Key {world.calls[0].key})"
    assert all(letter["reason"].startswith(mark) for letter in letters)
    assert (passed(world), most_keys_of_a_row(world)) == (list(range(4, 12)), 1)
    assert [found.key["activity"] for found in incidents(world)] == ["book"]


@pytest.mark.parametrize("words", ["hang hang hang hang ok", "hang conflict conflict ok"])
def test_a_batch_that_is_answered_late_keeps_its_key(world, words):
    serve_rows(world, words)
    book(world)
    assert (passed(world), most_keys_of_a_row(world)) == (list(range(12)), 1)


@pytest.mark.parametrize(
    ("words", "terms"),
    [
        ("hang", ""),
        ("break", ""),
        ("hang conflict", ""),
        ("hang error", ""),
        ("hang", "<deadLetter/>"),
        ("hang busy", "<retry>1</retry><deadLetter/>"),
        ("hang", "<alternative>spare</alternative>"),
        ("hang", '<rule test="$error.outcome is null"><alternative>willing</alternative></rule>'),
    ],
)
def test_a_batch_that_stays_unanswered_is_dead_letters_and_is_never_halved(world, words, terms):
    serve_rows(world, words)
    serve_rows(world, "refuse", "spare")
    serve_rows(world, "ok", "willing")
    book(world, "", terms and handler(terms))
    assert_first_batch_is_unknown(world)


def test_an_alternative_gets_the_key_of_a_call_that_may_have_been_applied(world):
    answers = script("break down")
    world.serve("s", lambda _: act(next(answers)))
    serve_rows(world, "ok", "spare")
    book(world, "", handler("<alternative>spare</alternative>"))
    assert passed(world) == list(range(12))
    assert next(call.key for call in world.calls if call.service == "spare") == world.calls[0].key


def test_rows_that_an_alternative_may_have_applied_keep_its_key(world):
    serve_rows(world, "busy ok")
    serve_rows(world, "hang", "spare")
    book(world, "", handler("<alternative>spare</alternative>"))
    _, spare, again = world.calls[:3]
    assert (spare.service, again.service, again.key) == ("spare", "s", spare.key)


def test_only_later_batches_take_a_workflow_that_would_call_under_another_key(world):
    answers = script("break down")
    world.serve("s", lambda _: act(next(answers)))
    serve_rows(world, "ok", "spare")
    world.feed("in", [{"i": i} for i in range(12)])
    workflow = """<workflow name="w"><variables><variable name="rows"/></variables><composition>
        <invoke service="spare" operation="o"><parameter variable="rows"/></invoke></composition></workflow>"""
    text = pipeline("", handler("<alternative>w</alternative>"))
    world.run(text.replace("<composition>", workflow + "<composition>"))
    spared = [row["i"] for c in world.calls if c.service == "spare" for row in c.body["rows"]]
    assert spared == passed(world) == list(range(4, 12))
    assert len(world.rows("dead_letters")) == 4


def test_skip_passes_an_unanswered_batch_on_whole(world):
    serve_rows(world, "hang")
    book(world, "", handler("<skip/>"))
    assert (passed(world), len(world.calls)) == (list(range(12)), 3)


def test_a_half_that_goes_unanswered_is_not_halved_again(world):
    serve_rows(world, "error error error error hang error")
    book(world)
    assert [letter["record"]["i"] for letter in world.rows("dead_letters")] == [0, 1]


@pytest.mark.parametrize(
    ("words", "attributes"), [("hang refuse", ""), ("hang", 'repeatable="true"')]
)
def test_a_batch_is_halved_once_it_is_refused_or_if_it_is_repeatable(world, words, attributes):
    serve_rows(world, words)
    book(world, attributes)
    (letter,) = world.rows("dead_letters")
    assert (letter["record"], "unknown" in letter["reason"]) == ({"i": 1}, False)


def test_a_function_in_the_process_is_halved(shell):
    shell.write(
        "mine.py",
        "import asyncio\nasync def o(rows):\n"
        "    await asyncio.sleep(1000 if {'i': 1} in rows else 0)\n    return rows\n",
    )
    shell.write("in.jsonl", "".join(f'{{"i": {i}}}\n' for i in range(4)))
    text = pipeline("", handler("<deadLetter/>")).replace("1s", "300ms")
    files = "--input=in=in.jsonl", "--dead-letters=dead.jsonl"
    shell.run(shell.write("d.xml", text), "--service=s=mine:o", *files, status=3)
    assert json.loads((shell.folder / "dead.jsonl").read_text())["record"] == {"i": 1}


def test_a_batch_keeps_its_key_whichever_commit_a_crash_hits(tmp_path):
    for commits in itertools.count(1):
        world = World(tmp_path)
        serve_rows(world, "hang conflict")
        try:
            book(world, crash_after=commits)
            break
        except CrashError:
            book(world)
        assert_first_batch_is_unknown(world)
    assert commits > 5


def stop_after_a_timeout(world):
    async def stop(job):
        while not world.calls:
            await asyncio.sleep(0.01)
        job.run.stop()

    assert book(world, beside=stop)["state"] == "stopped"


def test_a_change_of_the_document_does_not_send_unanswered_rows_under_a_new_key(world):
    serve_rows(world, "hang ok")
    stop_after_a_timeout(world)
    book(world, "", '<parameter name="version" expr="2"/>')
    assert_first_batch_is_unknown(world)


def test_marking_a_call_repeatable_keeps_its_key(world):
    serve_rows(world, "hang ok")
    stop_after_a_timeout(world)
    book(world, 'repeatable="true"')
    assert (passed(world), most_keys_of_a_row(world)) == (list(range(12)), 1)


def test_a_batch_that_release_0_1_0_was_holding_is_not_halved(world):
    serve_rows(world, "hang conflict")
    stop_after_a_timeout(world)
    with closing(sqlite3.connect(world.folder / "data" / "headrace.db")) as db, db:
        assert db.execute("DELETE FROM entries WHERE key LIKE '%open calls%'").rowcount
        db.execute(
            """UPDATE entries SET value = CAST(json_remove(CAST(value AS TEXT), '$.cause.key',
            '$.cause.outcome') AS BLOB) WHERE CAST(value AS TEXT) LIKE '{"action"%'"""
        )
    book(world)
    assert_first_batch_is_unknown(world)


def test_a_batch_whose_reply_cannot_be_used_is_sent_once(world):
    world.serve("s", lambda _: {"ok": True})
    book(world)
    reasons = [letter["reason"] for letter in world.rows("dead_letters")]
    assert (len(world.calls), len(reasons)) == (3, 12)
    assert all(reason.startswith("applied (") for reason in reasons)


def test_a_rule_can_keep_an_unknown_call_from_its_alternative(world):
    payments(world, "hang")
    payments(world, "ok", "spare")
    rule = '<rule test="$error.outcome is not null"><fail/></rule>'
    text = document(charge(handler(f"{rule}<alternative>spare</alternative>")), "receipt")
    assert (world.run(text)["state"], len(world.calls)) == ("failed", 1)


SLOW_BANK = """
import json, threading, headrace

service = headrace.Service("pay")

def note(*entry):
    with open("bank.jsonl", "a") as file:
        file.write(json.dumps(entry) + "\\n")

@service.operation
def charge():
    note("charge", headrace.current_call().idempotency_key)
    threading.Event().wait()

@service.operation
def refund(key, outcome, receipt):
    note(outcome, key)
"""


def test_a_server_refunds_a_charge_that_a_host_never_answers_and_raises_an_alert(server, shell):
    shell.write("bank.py", SLOW_BANK)
    shell.start("host", "bank:service")
    wait_until(lambda: server.ok("GET", "/v1/services")["endpoints"])
    text = document(charge(UNDO).replace('"shop"', '"pay"'), "receipt")
    assert server.ok("POST", "/v1/runs?wait=30s", text)["state"] == "finished"
    *charges, (outcome, key) = read_lines(shell.folder / "bank.jsonl")
    assert (outcome, {tuple(entry) for entry in charges}) == ("unknown", {("charge", key)})
    (alert,) = server.events("alerts", 1)
    assert (alert["name"], alert["key"]["call"]) == ("headrace.outcome-unknown", key)


def crash_after_first_call(world, text):
    with pytest.raises(CrashError):
        world.run(text, crash_when=lambda: world.calls)


def test_a_charge_that_a_crash_cut_off_is_refunded_though_its_repeats_get_500(world):
    payments(world, "ok error")
    world.serve("shop", lambda call: None)
    crash_after_first_call(world, text := document(charge(UNDO), "receipt"))
    assert world.run(text)["state"] == "finished"
    assert [call.body["outcome"] for call in world.calls if call.service == "shop"] == ["unknown"]
    assert len(incidents(world)) == 1


@pytest.mark.parametrize("around", ["{}", '<loop over="[1]" as="i">{}</loop>'])
def test_a_409_to_a_call_beyond_the_resumed_position_is_a_refusal(world, around):
    payments(world, "conflict")
    world.serve("shop", lambda call: None)
    refused = '<exceptionHandler on="409"><skip/></exceptionHandler>'
    later = around.format(f'<invoke service="pay" operation="charge">{refused}</invoke>')
    text = document(f'<invoke service="shop" operation="first"/><wait for="1h"/>{later}')

    async def crash_in_the_wait(job):
        await asyncio.sleep(60)
        raise CrashError

    with pytest.raises(CrashError):
        world.run(text, beside=crash_in_the_wait)
    assert world.run(text)["state"] == "finished"
    assert world.operations == ["first", "charge"]


def test_a_batch_that_a_crash_cut_off_is_not_halved_though_its_repeats_get_500(world):
    serve_rows(world, "ok error")
    world.feed("in", [{"i": i} for i in range(12)])
    crash_after_first_call(world, pipeline())
    book(world)
    assert_first_batch_is_unknown(world)
    assert {
        (letter["outcome"], letter["idempotency_key"]) for letter in world.rows("dead_letters")
    } == {("unknown", world.calls[0].key)}


def test_a_change_that_would_forget_an_unanswered_call_is_refused(world):
    serve_rows(world, "hang ok")
    stop_after_a_timeout(world)
    with pytest.raises(UsageError, match="outcome is unknown"):
        world.run(pipeline().replace('"book"', '"renamed"'))
    book(world)
    assert (passed(world), most_keys_of_a_row(world)) == (list(range(12)), 1)


def test_cancelling_names_the_calls_whose_rows_the_next_run_will_send_again(server, shell):
    server.register("s", endpoint := shell.endpoint())
    stage = '<invoke service="s" operation="sleep" each="row"/>'
    run = server.submit(document(f'<pipeline from="in" start="last-run">{stage}</pipeline>'))
    server.publish("in", [{"seconds": 30}])
    wait_until(lambda: endpoint.count)
    server.ok("POST", f"/v1/runs/{run}/cancel")
    (alert,) = server.events("alerts", 1)
    assert (alert["name"], alert["key"]["call"]) == (
        "headrace.outcome-unknown",
        endpoint.calls[0]["key"],
    )


def test_a_call_that_timed_out_under_format_1_is_not_passed_over_in_silence(world):
    payments(world, "hang")
    world.serve("shop", lambda call: None)
    text = document(charge(handler("<delay>1h</delay><compensate/><skip/>")), "receipt")

    async def stop_in_the_delay(job):
        await asyncio.sleep(60)
        job.stop()

    world.run(text, beside=stop_in_the_delay)
    with closing(sqlite3.connect(world.folder / "data" / "headrace.db")) as db, db:
        db.execute("DELETE FROM entries WHERE key LIKE 'sagas%' OR key LIKE 'outcome %'")
        db.execute(
            """UPDATE entries SET value = CAST(json_remove(CAST(value AS TEXT), '$.cause.key',
            '$.cause.outcome') AS BLOB) WHERE key LIKE 'handling:%'"""
        )
    assert world.run(text)["state"] == "finished"
    assert [incident.key["activity"] for incident in incidents(world)] == ["charge"]
