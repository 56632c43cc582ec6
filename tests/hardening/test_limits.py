"""Each limit that the manual states: what is within it works, and what is past it is refused with the limit.

The process may have 3 GiB of data and a minute of processor time.
"""

import json
import resource

import pytest

from support.world import document

MIB = 2**20


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


def assigned(expression):
    return document(f'<assign variable="x">{expression}</assign>', "x")


def padded(size):
    text = document("")
    comments, rest = divmod(size - len(text), 1000)
    return text + f"<!--{' ' * 993}-->" * comments + " " * rest


def calling(depth):
    flows = "".join(
        f'<workflow name="w{n}"><composition>'
        + f'<call workflow="w{n + 1}"/>' * (n < depth)
        + "</composition></workflow>"
        for n in range(1, depth + 1)
    )
    return document('<call workflow="w1"/>', more=flows)


def piped(stage="", more=""):
    return document(f'<pipeline from="in" to="out">{stage}</pipeline>', more=more)


DOCUMENTS = {
    "size": (padded, 16 * MIB, "16 MiB"),
    "nesting": (lambda n: document("<sequence>" * (n - 2) + "</sequence>" * (n - 2)), 64, "64"),
    "turns": (lambda n: document(f'<loop over="range({n})" as="i" concurrency="{n}"/>'), 100_000, "100,000"),
    "calls": (lambda n: piped(f'<invoke service="s" operation="f" concurrency="{n}"/>'), 10_000, "10,000"),
    "value": (lambda n: document("", f"x:json={'[' * n}{']' * n}"), 100, "100"),
    "depth": (lambda n: assigned("abs(" * (n - 1) + "1" + ")" * (n - 1)), 100, "100"),
    "parts": (lambda n: assigned(f"[{'1,' * (n - 2)}1]"), 20_000, "20,000"),
    "workflows": (calling, 40, "40"),
    "slide": (lambda n: piped(f'<window size="{n}s" slide="1s"/>'), 10_000, "10,000"),
    "partitions": (lambda n: piped('<dedupe by="a"/>', f'<streams><stream name="in" partitions="{n}"/></streams>'), 256, "256"),
}  # fmt: skip
RECORDS = {
    "record": (lambda n: json.dumps({"a": "x" * (n - len('{"a": ""}'))}), 64 * MIB, "64 MiB"),
    "fields": (lambda n: json.dumps(dict.fromkeys(map(str, range(n)), 1)), 4096, "4,096"),
}


def attempt(shell, text, record='{"a": 1}'):
    given = [
        f"--input=in={shell.write('in.jsonl', record + chr(10))}",
        "--output=out=out.jsonl",
    ] * ('from="in"' in text)
    mock = ["--mock=s.f=[]"] * ('service="s"' in text)
    return shell("run", shell.write("d.xml", text), *given, *mock, preexec_fn=capped)


@pytest.mark.parametrize("name", DOCUMENTS | RECORDS)
def test_a_limit_from_both_sides(shell, name):
    make, most, said = (DOCUMENTS | RECORDS)[name]
    for count in most, most + 1:
        result = (
            attempt(shell, make(count))
            if name in DOCUMENTS
            else attempt(shell, piped(), make(count))
        )
        assert (result.returncode == 0) == (count == most), result.stderr[:1000]
    assert result.returncode > 0
    assert said in result.stderr[:2000], result.stderr[:1000]


@pytest.mark.parametrize(
    "text",
    [
        document('<wait for="{}"/>'),
        document('<wait for="P{}"/>'),
        document('<loop over="[]" as="i" concurrency="{}"/>'),
        assigned("{}"),
        assigned("'{}"),
        assigned("a{}"),
        document("", "x:int={}"),
        document("<a{}/>"),
        document('<wait for="1s" after="a{}"/>'),
        piped('<alert name="a" when="true" message="{{{}"/><window/>'),
    ],
    ids=range(10),
)
def test_a_very_long_word_gets_a_short_refusal(shell, text):
    result = attempt(shell, text.replace("{}", "9" * 4 * MIB))
    assert (result.returncode, len(result.stderr) < 2000) == (2, True)


def test_a_server_s_limits(server):
    def posted(size):
        with_status = server.connect(
            "POST", "/v1/streams/s/events", b" " * size, Content_Type="application/x-ndjson"
        )
        return with_status.getresponse().status

    assert posted(64 * MIB) == 200
    with_length = server.connect(
        "POST", "/v1/streams/s/events", None, Content_Type="text/csv", Content_Length=64 * MIB + 1
    )
    assert with_length.getresponse().status == 413
    run = server.submit(document('<wait signal="other"/>'))
    statuses = [server("POST", f"/v1/runs/{run}/signals/go", "1").status for _ in range(1001)]
    assert statuses == [200] * 1000 + [409]


@pytest.mark.parametrize(("size", "state"), [(64 * MIB, "finished"), (64 * MIB + 1, "failed")])
def test_a_reply(shell, receiver, size, state):
    receiver.answer = lambda post: (200, {}, "x" * (size - 2))
    text = shell.write("d.xml", document('<invoke service="s" operation="f"/>'))
    run = json.loads(
        shell("run", text, f"--service=s={receiver.url}", "--json", preexec_fn=capped).stdout
    )
    assert (run["state"], "64 MiB" in str(run["error"])) == (state, state == "failed")
