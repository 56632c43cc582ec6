"""Services over plain HTTP and in process, through the real command."""

import json
import re

import pytest

from support.shell import EXAMPLES
from support.world import document, read_lines

COUNT, INSTANCE = EXAMPLES / "count.xml", EXAMPLES / "instance.xml"


def test_count_gives_45_over_http_with_a_key_for_each_iteration_and_one_trace(shell):
    endpoint = shell.endpoint()
    assert shell.run(COUNT, "--service", f"math={endpoint.url}")["variables"]["total"] == 45
    assert len({call["key"] for call in endpoint.calls}) == 10
    assert (
        len(
            {
                re.fullmatch("00-([0-9a-f]{32})-[0-9a-f]{16}-01", call["trace"])[1]
                for call in endpoint.calls
            }
        )
        == 1
    )


def test_count_imports_neither_arrow_nor_duckdb(shell):
    shell.env["PYTHONPROFILEIMPORTTIME"] = "1"
    result = shell("run", COUNT, "--service", "math=examples.services:add")
    assert "total = 45" in result.stderr
    assert "msgspec" in result.stderr
    assert not re.search("pyarrow|duckdb|aiohttp", result.stderr)


def test_a_call_that_breaks_is_repeated_elsewhere_with_its_key(shell):
    dying, steady = shell.endpoint(dies_at=2), shell.endpoint()
    run = shell.run(COUNT, "--service", f"math={dying.url}", "--service", f"math={steady.url}")
    assert run["variables"]["total"] == 45
    assert dying.calls[-1]["key"] in [call["key"] for call in steady.calls]


def test_an_instance_gives_111_both_ways(shell):
    endpoint = shell.endpoint()
    for provider in (endpoint.url, "examples.services:counter"):
        assert shell.run(INSTANCE, "--service", f"counter={provider}")["variables"]["seen"] == 111
    assert [call["method"] for call in endpoint.calls] == ["POST", "POST", "POST", "GET", "DELETE"]


def test_instances_by_url_and_variable_are_destroyed_when_the_run_finishes(shell):
    endpoint = shell.endpoint()
    text = document(
        """<createService factory-ref="factory"><parameter name="start" expr="5"/><result variable="c"/></createService>
        <querySDE instance-ref="c" sdName="value"><result variable="seen"/></querySDE>""",
        "factory c seen",
    )
    assert (
        shell.run(shell.write("d.xml", text), "--set", f"factory={endpoint.url}")["variables"][
            "seen"
        ]
        == 5
    )
    assert endpoint.calls[-1]["method"] == "DELETE"


def test_a_handler_makes_a_new_instance_when_one_dies_with_its_endpoint(shell):
    endpoints = [shell.endpoint(dies_at=2), shell.endpoint()]
    text = INSTANCE.read_text().replace(
        "</Sequence>", "<exceptionHandler><retry>1</retry></exceptionHandler></Sequence>"
    )
    run = shell.run(
        shell.write("d.xml", text), *(f"--service=counter={endpoint.url}" for endpoint in endpoints)
    )
    assert run["variables"]["seen"] == 111


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        (307, "error"),
        (401, "denied"),
        (404, "rejected"),
        (408, "unavailable"),
        (409, "rejected"),
        (429, "unavailable"),
        (500, "error"),
        (503, "unavailable"),
    ],
)
def test_a_failing_reply_has_its_kind_and_keeps_its_body(shell, code, kind):
    endpoint = shell.endpoint()
    text = document(
        f'<invoke service="s" operation="status"><parameter name="code" expr="{code}"/></invoke>'
    )
    result = shell.run(
        shell.write("d.xml", text),
        "--service",
        f"s={endpoint.url.replace('//', '//me:secret@')}",
        status=1,
    )
    assert (result["error"]["kind"], result["error"]["endpoint"], endpoint.count) == (
        kind,
        endpoint.url,
        1,
    )
    assert "as you wished" in result["error"]["message"]


def test_a_202_is_polled_for_its_result(shell):
    text = document('<invoke service="s" operation="slowly"><result variable="x"/></invoke>', "x")
    assert shell.run(shell.write("d.xml", text), "--service", f"s={shell.endpoint().url}")[
        "variables"
    ] == {"x": "at last"}


FUNCTIONS = """
from __future__ import annotations
import time
import headrace, pandas as pd, polars as pl, pyarrow as pa, pyarrow.compute as pc

def arrow(rows: pa.Table):
    print("noise")
    return rows.append_column("twice", pc.multiply(rows["v"], 2))
def pandas(rows: pd.DataFrame):
    return rows.assign(twice=rows.v * 2)
def polars(rows: pl.DataFrame):
    return rows.with_columns(twice=pl.col("v") * 2)
async def plain(rows):
    return [row | {"twice": row["v"] * 2} for row in rows]
def row(v):
    return {"twice": v * 2}
def rejects():
    raise headrace.Rejected("never")
def tires():
    raise headrace.Unavailable("later")
def breaks():
    raise TimeoutError("my own")
def gives_up():
    raise __import__("asyncio").CancelledError("by itself")
def hangs():
    time.sleep(1000)
"""


@pytest.mark.parametrize("name", ["arrow", "pandas", "polars", "plain", "row"])
def test_a_function_gets_rows_as_its_annotation_asks(shell, name):
    shell.write("mine.py", FUNCTIONS)
    shell.write(
        "in.jsonl",
        '{"id": 9007199254740993, "v": 1.5, "s": "a", "o": {"x": [1]}}\n{"id": null, "v": 2}\n',
    )
    stage = f'<invoke service="s" operation="{name}" each="{"row" if name == "row" else "batch"}"/>'
    shell.write("d.xml", document(f'<pipeline from="in" to="out">{stage}</pipeline>'))
    shell.run(
        "d.xml",
        "--service",
        f"s=mine:{name}",
        "--input",
        "in=in.jsonl",
        "--output",
        "out=out.jsonl",
    )
    assert read_lines(shell.folder / "out.jsonl") == [
        {"id": 2**53 + 1, "v": 1.5, "s": "a", "o": {"x": [1]}, "twice": 3},
        {"id": None, "v": 2, "twice": 4},
    ]


@pytest.mark.parametrize(
    ("name", "kind", "said"),
    [
        ("rejects", "rejected", "never"),
        ("tires", "unavailable", "later"),
        ("breaks", "error", "my own"),
        ("gives_up", "error", "by itself"),
        ("hangs", "timeout", "1s"),
        ("row", "rejected", "takes (v)"),
    ],
)
def test_a_function_fails_with_a_kind(shell, name, kind, said):
    shell.write("mine.py", FUNCTIONS)
    shell.write("d.xml", document(f'<invoke service="s" operation="{name}" timeout="1s"/>'))
    error = shell.run("d.xml", "--service", f"s=mine:{name}", status=1)["error"]
    assert error["kind"] == kind
    assert said in error["message"]


def test_a_stage_can_call_an_instance(shell):
    shell.write("in.jsonl", '{"by": 1}\n{"by": 2}\n')
    endpoints = [shell.endpoint(dies_at=2), shell.endpoint()]
    text = document(
        """<createService service="s" instance-name="c"><parameter name="start" expr="0"/></createService>
        <pipeline from="in"><invoke instance-name="c" operation="bump" each="row"/></pipeline>
        <querySDE instance-name="c" sdName="value"><result variable="seen"/></querySDE>
        <exceptionHandler><retry>1</retry></exceptionHandler>""",
        "seen",
    )
    services = [f"--service=s={endpoint.url}" for endpoint in endpoints]
    assert shell.run(shell.write("d.xml", text), "--input=in=in.jsonl", *services)["variables"] == {
        "seen": 3
    }


FRAMES = """import pandas as pd

def totals(rows: pd.DataFrame):
    return rows.groupby("region")["qty"].sum()

def spread(rows: pd.DataFrame):
    return rows.groupby("region").agg({"qty": ["min", "max"]})

def described(rows: pd.DataFrame):
    return rows[["qty"]].describe().head(1)

def binned(rows: pd.DataFrame):
    return rows.assign(month=rows.day.dt.to_period("M"), size=pd.cut(rows.qty, [0, 5])).head(2)

def counted(rows: pd.DataFrame):
    return rows.groupby(rows["qty"].values // 2).size()

def ranked(rows: pd.DataFrame):
    return rows.sort_values("n", ascending=False).head(2)

def misspelt(rows: pd.DataFrame):
    return rows["Qty"]
"""


def over_orders(shell, function, each='each="all"'):
    shell.write("mine.py", FRAMES)
    shell.write(
        "in.csv",
        "region,day,qty,note\n"
        + "".join(f"r{n % 2},2026-02-03,{n % 4},{'x' * 60}\n" for n in range(40_000)),
    )
    stages = (
        f'<select columns="region day qty"/><invoke service="s" operation="{function}" {each}/>'
    )
    shell.write("d.xml", document(f'<pipeline from="in" to="out">{stages}</pipeline>'))
    return shell(
        "run",
        "d.xml",
        f"--service=s=mine:{function}",
        "--input=in=in.csv",
        "--output=out=out.jsonl",
    )


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        ("totals", [{"region": "r0", "qty": 20_000}, {"region": "r1", "qty": 40_000}]),
        (
            "spread",
            [
                {"region": "r0", "qty_min": 0, "qty_max": 2},
                {"region": "r1", "qty_min": 1, "qty_max": 3},
            ],
        ),
        ("counted", [{"index": 0, "value": 20_000}, {"index": 1, "value": 20_000}]),
        ("described", [{"index": "count", "qty": 40_000}]),
        (
            "binned",
            [
                {"region": f"r{n}", "day": "2026-02-03", "qty": n, "month": "2026-02", "size": size}
                for n, size in enumerate([None, "(0.0, 5.0]"])
            ],
        ),
    ],
)
def test_a_pandas_function_can_have_the_whole_stream(shell, function, rows):
    assert over_orders(shell, function).returncode == 0
    assert read_lines(shell.folder / "out.jsonl") == rows


def test_the_whole_stream_is_never_halved_and_parts_are_pointed_out(shell):
    failure = over_orders(shell, "misspelt")
    assert (
        failure.returncode,
        "mine.py:22" in failure.stderr,
        "dead letter" in failure.stderr,
    ) == (1, True, False)
    assert 'add each="all"' in over_orders(shell, "totals", "").stderr
    text = document(
        '<pipeline from="in"><window size="1s"/><invoke service="s" operation="f" each="all"/></pipeline>'
    )
    assert "after a <window>" in shell("check", shell.write("w.xml", text)).stderr


def test_json_stays_json_in_a_frame_that_is_sorted_and_cut(shell):
    shell.write("mine.py", FRAMES)
    rows = [{"n": n, "m": {"a": a}} for n, a in enumerate([1, "1", [True]])]
    shell.write("in.json", json.dumps(rows))
    shell.write(
        "d.xml",
        document(
            '<pipeline from="in" to="out"><invoke service="s" operation="ranked"/></pipeline>'
        ),
    )
    shell.run("d.xml", "--service=s=mine:ranked", "--input=in=in.json", "--output=out=out.jsonl")
    assert read_lines(shell.folder / "out.jsonl") == rows[:0:-1]
