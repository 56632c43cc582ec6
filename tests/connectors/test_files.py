"""Files and folders as sources, sinks and tables."""

import csv
import gzip
import json
import os
import shutil
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.server import Server
from support.shell import EXAMPLES, wait_until
from support.world import document, read_lines


def bound_server(shell, url, direction, composition=""):
    (shell.folder / "logs").mkdir(exist_ok=True)
    shell.write("headrace.toml", f'[connectors.far]\nurl = "{url}"')
    server = Server(shell).start()
    server.submit(
        document(composition, more=f'<streams><stream name="s" {direction}="far"/></streams>')
    )
    return server


def add(path, text):
    with path.open("a") as file:
        file.write(text)


def lines(*numbers):
    return "".join(f'{{"n": {n}}}\n' for n in numbers)


def numbers(server, at_least):
    server.events("s", at_least)
    time.sleep(0.3)  # For what must not come.
    assert server("GET", "/v1/dead-letters").lines == []
    return [event["n"] for event in server.events("s")]


@pytest.mark.parametrize("pattern", ["logs/app.log", "logs/app.log*", "logs"])
@pytest.mark.parametrize("while_down", [False, True])
def test_a_followed_file_survives_renames_truncation_and_half_a_line(shell, pattern, while_down):
    server, log = bound_server(shell, pattern, "source"), shell.folder / "logs/app.log"
    count = 0

    def then(upto, *steps):
        nonlocal count
        if while_down:
            server.process.kill()
            server.process.wait()
        for step in steps:
            step()
        if while_down:
            server.start()
        assert numbers(server, count := upto) == list(range(count))

    then(2, lambda: add(log, lines(0, 1) + '{"n": '))
    then(4, lambda: add(log, '2}\n{"n": 3}'))
    then(
        6,
        lambda: add(log, "\n" + lines(4)),
        lambda: log.rename(f"{log}.1"),
        lambda: time.sleep(0.02),
        lambda: add(log, lines(5)),
    )
    then(
        8,
        lambda: add(log, lines(6)),
        lambda: shutil.copy(log, f"{log}.2"),
        lambda: time.sleep(0.3),
        lambda: log.write_text(lines(7)),
    )
    then(
        9,
        lambda: log.write_text(lines(8)),
        lambda: log.with_name("app.log.3.gz").write_bytes(gzip.compress(lines(0).encode())),
    )


def test_a_file_that_was_rotated_twice_meanwhile_is_read_in_order(shell):
    server, log = bound_server(shell, "logs/app.log", "source"), shell.folder / "logs/app.log"
    add(log, lines(0))
    server.events("s", 1)
    server.process.kill()
    server.process.wait()
    for n in 1, 2:
        add(log, lines(n))
        log.rename(f"{log}.{3 - n}")
        time.sleep(0.02)
    add(log, lines(3))
    assert numbers(server.start(), 4) == [0, 1, 2, 3]


def test_a_folder_takes_each_format_and_a_bad_file_holds_up_no_other(shell):
    server, folder = bound_server(shell, "logs/*", "source"), shell.folder / "logs"
    add(folder / "a.csv", 'Report\nn;note\n0;x\n1;"two\n')
    assert numbers(server, 1) == [0]
    add(folder / "a.csv", 'lines"\n2')
    (folder / "bad.parquet").write_text("PAR1")
    (folder / "b.json").write_text('[{"n": 3}]')
    pq.write_table(pa.table({"n": [4]}), folder / "c.parquet")
    (folder / "d.jsonl.gz").write_bytes(gzip.compress(lines(5).encode()))
    assert sorted(numbers(server, 5)) == [0, 1, 3, 4, 5]
    add(folder / "a.csv", "0;y\n")
    assert numbers(server.restart(), 6)[5:] == [20]
    wait_until(lambda: "bad.parquet" in shell("streams").stdout)


def read_back(path):
    if path.suffix == ".csv":
        return [
            {k: json.loads(v) if v[:1].isdigit() and "-" not in v else v for k, v in row.items()}
            for row in csv.DictReader(path.open())
        ]
    return pq.read_table(path).to_pylist() if path.suffix == ".parquet" else read_lines(path)


def delivered(server, count):
    server.events("s", count)
    wait_until(lambda: server.ok("GET", "/v1/streams")["ties"][0]["behind"] == 0)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_a_file_sink_holds_each_row_once_and_only_last_revisions(shell, name):
    stages = '<window time="t" size="1m" lateness="0s" idle="1h"><aggregate name="n">count(*)</aggregate></window>'
    server = bound_server(
        shell, f"logs/{name}", "sink", f'<pipeline from="in" to="s">{stages}</pipeline>'
    )
    path = shell.folder / "logs" / name
    for count, minute in enumerate([0, 1, 2, 0, 3]):
        server.publish("in", [{"t": f"2026-03-01T00:0{minute}:00Z"}])
        delivered(server, count)
        if count == 3:
            server.restart()
    assert [row["n"] for row in read_back(path)] == [2, 1, 1]
    server.publish("s", [{"n": 7, "new": "x"}])
    delivered(server, 5)
    assert (read_back(path)[3]["new"], [file.name for file in path.parent.iterdir()]) == (
        "x",
        [name],
    )


def test_a_sink_leaves_alone_a_file_that_it_did_not_write(shell):
    (shell.folder / "mine.csv").write_text("precious")
    bound_server(shell, "mine.csv", "sink").publish("s", [{"n": 1}])
    wait_until(lambda: "did not write it" in shell("streams").stdout)
    assert (shell.folder / "mine.csv").read_text() == "precious"


def test_a_run_reads_the_files_that_are_there_and_fills_its_sink(shell):
    shell.write(
        "headrace.toml", 'connectors.a.url = "in-*.csv"\nconnectors.b.url = "parts/*.parquet"'
    )
    shell.write("in-1.csv", "n\n1\n2"), shell.write("in-2.csv", "n\n3\n")
    streams = '<streams><stream name="in" source="a"/><stream name="out" sink="b"/></streams>'
    shell.write("d.xml", document('<pipeline from="in" to="out"/>', more=streams))
    for _ in range(2):
        shell.run("d.xml", "--data", "state")
        assert pq.read_table(shell.folder / "parts")["n"].to_pylist() == [1, 2, 3]
    shell.write("in-3.csv", "day\n01/02/2026\n")
    assert "day-first" in shell("run", "d.xml").stderr


def test_a_lookup_follows_its_table(shell):
    table = shell.folder / "customers.csv"
    table.write_text("id;name\n7;Ann\n")
    shell.write("headrace.toml", 'tables.customers.url = "customers.csv"')
    server = Server(shell).start()
    run = server.submit(
        document(
            '<pipeline from="in" to="out"><lookup from="customers" on="who=id" as="c"/></pipeline>'
        )
    )

    def after(content, count):
        table.write_text(content)
        os.utime(table, (count, count))
        server.publish("in", [{"who": "7"}, {"who": "8"}])

    after("id;name\n7;Ann\n", 2)
    server.events("out", 2)
    after("id;name\n8;Bo\n", 4)
    assert [event["c"] and event["c"]["name"] for event in server.events("out", 4)] == [
        "Ann",
        None,
        None,
        "Bo",
    ]
    after("id;name\n8;Bo\n7;A;B\n9;C\n", 6)
    assert "'customers' from customers.csv: line 3" in server.run(run, "30s")["error"]["message"]


def test_what_one_published_body_shows_of_its_spelling_serves_the_next(server):
    def publish(text):
        return server(
            "POST", "/v1/streams/s/events", "Title\nday;v\n" + text, Content_Type="text/csv"
        )

    assert 'dates="day-first"' in publish("01/02/2026;1\n").json["detail"]
    assert [
        publish(text).json["accepted"] for text in ("13/02/2026;2,5\n", "01/02/2026;1,234\n")
    ] == [1, 1]
    assert server.events("s")[1] == {"day": "2026-02-01", "v": 1.234}
    server.submit(document("", more='<streams><stream name="r" unnamed="last"/></streams>'))
    assert (
        "accepted: 1"
        in server.shell("publish", "r", server.shell.write("r.csv", "a,b\nx,1,2\n")).stdout
    )


def test_the_payments_example(shell):
    folder = EXAMPLES / "payments"
    inputs = [f"--input={name}={folder / name}.csv" for name in ("payments", "refunds")]
    shell.run(
        folder / "payments.xml", f"--config={folder}/headrace.toml", *inputs,
        "--service=risk=examples.services:risk", "--output=scored=scored.jsonl",
    )  # fmt: skip
    rows = sorted(read_lines(shell.folder / "scored.jsonl"), key=lambda row: row["payment_id"])
    assert [(row["payment_id"], row["country"], row["refunded"], row["risk"]) for row in rows] == [
        ("p1", "NO", 0, 0.1),
        ("p2", "DE", 80, 0.6),
        ("p3", None, 0, 0.4),
        ("p4", "NO", 0, 0.1),
    ]


def test_a_folder_that_is_away_for_a_while_is_not_read_again(shell):
    server, folder = bound_server(shell, "logs/*.jsonl", "source"), shell.folder / "logs"
    add(folder / "a.jsonl", lines(0))
    server.events("s", 1)
    folder.rename(shell.folder / "away")
    wait_until(lambda: "there is no folder" in shell("streams").stdout)
    (shell.folder / "away").rename(folder)
    add(folder / "a.jsonl", lines(1))
    assert numbers(server, 2) == [0, 1]


@pytest.mark.parametrize(
    ("streams", "status", "said"),
    [
        ('<stream name="in" source="a"/><stream name="out" sink="b"/>', 2, "without end"),
        (
            '<stream name="in" source="c"/><stream name="out" sink="b"/><stream name="x" sink="b"/>',
            2,
            "the same files",
        ),
        (
            '<stream name="in" source="c"/><stream name="out" sink="d"/>',
            1,
            "cannot write 'out' to 'd'",
        ),
    ],
)
def test_a_sink_that_could_only_do_harm_or_wait_ends_the_run(shell, streams, status, said):
    urls = {
        "a": "o/*",
        "b": "o/out.csv",
        "c": shell.write("in.csv", "n\n1\n"),
        "d": shell.write("mine.csv", "x"),
    }
    shell.write(
        "headrace.toml", "".join(f'connectors.{name}.url = "{url}"\n' for name, url in urls.items())
    )
    outcome = shell(
        "run",
        shell.write(
            "d.xml",
            document('<pipeline from="in" to="out"/>', more=f"<streams>{streams}</streams>"),
        ),
    )
    assert (outcome.returncode, said in outcome.stderr) == (status, True)
