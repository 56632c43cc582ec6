"""Queries on a real server: what they see, their formats, what is refused, and their limits."""

import io
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import duckdb
import psutil
import pyarrow.parquet as pq
import pytest

from support.server import Server
from support.shell import ROOT, Shell, wait_until
from support.world import document


def rows(server, sql, **variables):
    return server.ok("POST", "/v1/query", {"sql": sql, "variables": variables})["rows"]


def refusal(server, sql):
    reply = server("POST", "/v1/query", {"sql": sql})
    assert reply.status == 400, reply.body
    return reply.json["detail"]


def segments(shell):
    return sorted(shell.folder.glob("**/segments/*/*.parquet"))


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("filled"))
    shell.write("shops.csv", "shop;town\n0;Oslo\n1;=Rome\n")
    shell.write(
        "headrace.toml",
        '[tables.shops]\nurl = "shops.csv"\n[query]\ntimeout = "3s"\nmemory_mib = 200\nrows = 200000',
    )
    server = Server(shell).start()
    server.publish(
        "orders", [{"id": i, "shop": i % 2, "ts": "2026-03-01T10:00:00Z"} for i in range(40_000)]
    )
    wait_until(lambda: segments(shell))
    yield server
    shell.close()


def test_a_query_sees_every_acknowledged_event_through_compaction_kills_and_a_backup(server, shell):
    count = 0
    for number in range(12):
        size = 20_000 if number % 3 else 3
        server.publish("s", [{"n": count + i} for i in range(size)])
        count += size
        if number % 4 == 3:
            time.sleep(0.15 * number / 4)
            server.restart()
        assert rows(server, "select count(*), count(distinct n), max(n) from s") == [
            [count, count, count - 1]
        ]
    outside = duckdb.sql(
        f"select n, _headrace_offset from read_parquet({[str(p) for p in segments(shell)]})"
    ).fetchall()
    assert len(outside) > 100_000
    assert all(n == offset for n, offset in outside)

    assert shell("backup", "copy.tar").returncode == 0
    (shell.folder / "cut.tar").write_bytes((shell.folder / "copy.tar").read_bytes()[:-1536])
    assert "cut short" in shell("restore", "cut.tar", "--data", "restored").stderr
    assert shell("restore", "copy.tar", "--data", "restored").returncode == 0
    server.restart("--data", "restored")
    assert [event["n"] for event in server.events("s")] == list(range(count))


def test_views_and_tables_join_with_streams_and_serve_lookups(filled):
    views = """<streams>
        <view name="towns">select town, n from totals join shops using (shop)</view>
        <view name="totals">select shop, count(*) as n from orders group by shop</view></streams>"""
    asking = """<query>select n from towns where town = $town<result variable="found"/></query>
        <pipeline from="visits" to="seen" until="caught-up"><lookup from="towns" on="town" as="sold"/></pipeline>"""
    filled.publish("visits", [{"town": "Oslo"}])
    run = filled.run(filled.submit(document(asking, "town:string=Oslo found", views)), "20s")
    assert run["variables"]["found"] == [{"n": 20_000}]
    assert filled.events("seen")[0]["sold"]["n"] == 20_000
    assert rows(filled, "from Towns where n > $least order by town", least=5) == [
        ["=Rome", 20_000],
        ["Oslo", 20_000],
    ]


def test_each_format_holds_the_same_rows(filled):
    shell = filled.shell
    sql = "select id, town, ts::timestamptz as ts from orders join shops using (shop) order by id"
    assert shell("query", sql + " limit 1").stdout.split() == [
        "id",
        "town",
        "ts",
        "0",
        "Oslo",
        "2026-03-01T10:00:00Z",
    ]
    lines = shell("query", sql, "--format", "csv").stdout.splitlines()
    assert (len(lines), lines[2]) == (40_001, '1,"\'=Rome","2026-03-01T10:00:00Z"')
    assert len(json.loads(shell("query", sql, "--json").stdout)["rows"]) == 40_000
    assert shell("query", sql, "-o", "out.parquet").returncode == 0
    assert pq.read_table(shell.folder / "out.parquet")["id"].to_pylist() == list(range(40_000))
    reply = filled("POST", "/v1/query?format=parquet", {"sql": "from orders limit 0"})
    assert (reply.media_type, pq.read_table(io.BytesIO(reply.body)).column_names) == (
        "application/vnd.apache.parquet",
        ["id", "shop", "ts"],
    )
    assert filled.ok(
        "POST", "/v1/query", {"sql": "select 1 a, '{\"b\":2}'::json a, sum(id) from orders"}
    )["rows"] == [[1, {"b": 2}, 799_980_000]]


@pytest.mark.parametrize(
    ("sql", "said"),
    [
        ("select shopp from orders", r'"shopp".*did you mean "shop"'),
        ("from ordres", "'ordres'; did you mean 'orders'"),
        ("select date_trunc('day', ts) from orders", "ts::timestamptz"),
        ("select from where", "syntax error"),
        ("select $x", r"no value for \$x"),
        *(
            (sql, "one SELECT")
            for sql in [
                "create table t(a int)",
                "select 1; select 2",
                "set threads = 1",
                "copy orders to 'x.csv'",
                "attach 'x.db'",
                "install httpfs",
                "with d as (delete from orders returning *) from d",
                "",
            ]
        ),
        ("from read_text('headrace.toml')", r"cannot call read_text\(\)"),
        ("select (select count(*) from query('from orders'))", r"cannot call query\(\)"),
        ("describe 'shops.csv'", "no stream, view or table"),
        ("from (with \"SEGMENT\" as (select 1) select 1), 'SEGMENT'", "no stream, view or table"),
        ("from read_parquet('SEGMENT')", "cannot call"),
        ("select setseed(0.5)", "cannot call"),
        (
            "from (with duckdb_views as (select 1) select 1), duckdb_views",
            "no stream, view or table",
        ),
    ],
)
def test_a_wrong_or_forbidden_query_is_told_why(filled, sql, said):
    assert re.search(said, refusal(filled, sql.replace("SEGMENT", str(segments(filled.shell)[0]))))


def test_greedy_queries_end_and_the_server_goes_on(filled):
    def is_overtaken(threads, stream):
        endless = threads.submit(
            refusal, filled, "select sum(hash(range)) from range(100000000000000)"
        )
        assert filled.publish(stream, [{"a": 1}])["accepted"] == 1
        assert rows(filled, f"from {stream}") == [[1]]
        was_running = not endless.done()
        assert "took over 3s" in endless.result()
        return was_running

    with ThreadPoolExecutor() as threads:
        # On a busy machine, a second worker may take those seconds to start.
        assert any(is_overtaken(threads, f"beside{attempt}") for attempt in range(4))
    assert "memory" in refusal(
        filled, "select length(repeat('x' || range, 1000000000)) from range(10)"
    )
    assert "memory" in refusal(filled, "select len(list(range::text)) from range(1000000000)")
    assert "over 200,000 rows" in refusal(filled, "select 1 from range(200001)")
    assert rows(filled, "select count(*) from orders") == [[40_000]]


def test_queries_work_and_memory_is_capped_where_the_kernel_refuses_the_limit(shell):
    """macOS refuses RLIMIT_DATA, which Python reports as this ValueError."""
    shell.write(
        "sitecustomize.py",
        """import resource
real = resource.setrlimit
def setrlimit(which, limits):
    if which == resource.RLIMIT_DATA:
        raise ValueError("current limit exceeds maximum limit")
    real(which, limits)
resource.setrlimit = setrlimit
""",
    )
    shell.env["PYTHONPATH"] += f":{shell.folder}"
    shell.write("headrace.toml", "[query]\nmemory_mib = 128")
    server = Server(shell).start()
    assert rows(server, "select 1") == [[1]]
    # DuckDB does not count these 3.2 GB toward its own limit.
    greedy = "select length(repeat('x' || range, 200000000)) from range(8)"
    assert "process died, most likely for want of memory" in refusal(server, greedy)
    assert rows(server, "select 2") == [[2]]


def test_workers_end_with_a_killed_server(server):
    assert rows(server, "select 1") == [[1]]
    (worker,) = psutil.Process(server.process.pid).children()
    server.process.kill()
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_the_sales_example_alerts_on_a_cell_and_its_cube_can_be_pivoted(server, shell):
    def orders(count, country, refunded):
        return [
            {
                "ts": "2026-03-01T10:30:00Z",
                "country": country,
                "city": "A",
                "amount": 2,
                "refunded": refunded,
            }
        ] * count

    server.ok("PUT", "/v1/documents/sales", (ROOT / "examples/sales.xml").read_text())
    assert server.ok("POST", "/v1/cubes/sales/query", {"by": ["day"]})["rows"] == []
    server.publish("orders", orders(100, "NO", True) + orders(100, "IT", False))
    server.events("alerts", 1)
    server.restart().publish("orders", orders(900, "NO", False))
    assert [(a["key"]["country"], a["state"]) for a in server.events("alerts", 2)] == [
        ("NO", "firing"),
        ("NO", "resolved"),
    ]
    answer = json.loads(
        shell(
            "cube",
            "sales",
            "month",
            "--pivot",
            "country",
            "--where",
            "day >= '2026-03-01'",
            "--json",
        ).stdout
    )
    assert answer["columns"][:3] == ["month", "IT orders", "IT revenue"]
    assert answer["rows"] == [["2026-03-01T00:00:00Z", 100, 200, 0, 1000, 2000, 0.1]]
    assert "did you mean 'city'" in shell("cube", "sales", "cty").stderr
    assert server("POST", "/v1/cubes/sale/query", {}).status == 404


def test_wide_values_are_not_changed(filled):
    filled.publish("ids", [{"id": 2**53 + 1}])
    filled.publish("ids", [{"id": 0.5}])
    assert sorted(rows(filled, "from ids")) == [[0.5], [2**53 + 1]]
    assert rows(filled, f"select {2**128 - 1}::uhugeint, '101'::bit") == [[str(2**128 - 1), "101"]]
    assert (
        filled("POST", "/v1/query", {"sql": "select $n", "variables": {"n": 2**70}}).status == 400
    )


def test_the_command_shows_every_digit_of_a_decimal(server, shell):
    for how in (), ("--json",):
        assert (
            "12345678901234567890.12"
            in shell("query", "select 12345678901234567890.12 as d", *how).stdout
        )
