"""A table that cannot be read is unavailable, as a service is."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from headrace.config import Config, TableConfig
from support.brokers import Postgres
from support.server import Server
from support.shell import needs, wait_until
from support.world import activity, assert_accounted_for, document

LOOKUP = '<lookup activityID="find" from="prices" on="item" as="p">{}</lookup>'


class TlsPostgres(Postgres):
    """It takes connections over TLS only."""

    def arguments(self):
        arguments, data = super().arguments(), self.folder / "data"
        if not (data / "server.crt").exists():
            needs(shutil.which("openssl"), "openssl")
            request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
            names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
            files = "-keyout data/server.key -out data/server.crt"
            assert self.spawn(*f"{request} {names} {files}".split()).wait() == 0
            (data / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 trust\n")
        self.url += f"?sslmode=verify-full&sslrootcert={data}/server.crt"
        return *arguments, "-c", "ssl=on"


def served(shell, url, stages=None, more=""):
    shell.write("headrace.toml", f'alerts.after = "1s"\n[tables.prices]\nurl = "{url}"')
    server = Server(shell).start()
    pipeline = f'<pipeline from="in" to="out">{stages or LOOKUP.format("")}</pipeline>'
    return server, server.submit(document(pipeline, more=more))


def wait_for_table(server, run):
    wait_until(lambda: server.run(run)["waiting_for"] == {"kind": "service", "name": "prices"})


def costs(server, count):
    return [event["p"]["cost"] for event in server.events("out", count)]


def put(path, text):
    """As if it had been written a while ago."""
    path.write_text(text)
    os.utime(path, (path.stat().st_mtime - 60,) * 2)


def test_a_lookup_waits_for_postgresql_where_the_operator_sees_it(shell):
    with closing(TlsPostgres()) as postgres:
        postgres.query("CREATE TABLE prices AS SELECT 'a' AS item, 2 AS cost")
        postgres.kill()
        server, run = served(shell, postgres.url)
        server.publish("in", [{"item": "a"}])
        wait_for_table(server, run)
        (alert,) = server.events("alerts", 1)
        assert (alert["name"], alert["key"]["service"]) == ("headrace.stage-waiting", "prices")
        assert "Cause: The table prices is not available: cannot read the table" in alert["message"]
        assert "prices" in shell("status", run).stdout
        server.restart()
        wait_for_table(server, run)
        postgres.start()
        assert costs(server, 1) == [2]
        assert_accounted_for(server.run(run))


def test_a_job_on_files_ends_on_what_waiting_cannot_mend(shell):
    shell.write("in.csv", "item\na\n")
    shell.write("d.xml", document(f'<pipeline from="in" to="out">{LOOKUP.format("")}</pipeline>'))
    with closing(TlsPostgres()) as postgres:
        for url, kind, words in [
            (postgres.url, "unavailable", 'relation "prices" does not exist'),
            (
                postgres.url.replace("127.0.0.1", "localhost"),
                "unavailable",
                "certificate verify failed",
            ),
            (postgres.url.replace("//me", "//you"), "denied", '"you" does not exist'),
        ]:
            shell.write("headrace.toml", f'tables.prices.url = "{url}"')
            error = shell.run("d.xml", "--input=in=in.csv", status=1)["error"]
            assert (error["kind"], error["activity"]) == (kind, "find")
            assert words in error["message"]


def test_a_lookup_waits_for_sqlite_that_is_locked_or_being_replaced(shell):
    with closing(sqlite3.connect(shell.folder / "shop.db", isolation_level=None)) as db:
        db.execute("BEGIN EXCLUSIVE")
        db.execute("CREATE TABLE prices AS SELECT 'a' AS item, 2 AS cost")
        server, run = served(shell, "shop.db")
        server.publish("in", [{"item": "a"}])
        wait_for_table(server, run)
        db.execute("COMMIT")
    assert costs(server, 1) == [2]
    (shell.folder / "shop.db").rename(shell.folder / "away.db")

    def is_waiting():
        server.publish("in", [{"item": "a"}])
        return server.run(run, "0.3s")["waiting_for"] == {"kind": "service", "name": "prices"}

    wait_until(is_waiting)
    (shell.folder / "away.db").rename(shell.folder / "shop.db")
    count = len(server.events("in"))
    assert costs(server, count) == [2] * count


def test_a_lookup_waits_for_a_file_that_is_missing_empty_or_cut_short(shell):
    table = shell.folder / "prices.jsonl"
    put(table, '{"item": "a", "cost": 0}\n')
    server, run = served(shell, table.name)
    server.publish("in", [{"item": "a"}])
    server.events("out", 1)
    for cost, text in enumerate([None, "", "\n", '{"item": "b", "cost": 9}\n{"item": "a", "co'], 1):
        table.unlink()
        if text is not None:
            put(table, text)
        server.publish("in", [{"item": "a"}])
        wait_for_table(server, run)
        put(table, f'{{"item": "a", "cost": {cost}}}\n')
        assert costs(server, cost + 1) == list(range(cost + 1))


@pytest.mark.parametrize(
    ("name", "text", "has_no_rows"),
    [
        ("prices.csv", "item,cost\n", True),
        ("prices.json", "[]", True),
        ("prices.csv", "", False),
        ("prices.csv", "\ufeff\r\n", False),
        ("prices.jsonl", "\n", False),
    ],
)
def test_a_table_with_no_rows_is_not_a_blank_file(world, name, text, has_no_rows):
    put(world.folder / name, text)
    config = Config(tables={"prices": TableConfig(str(world.folder / name))})
    lookup = LOOKUP.format('<exceptionHandler on="unavailable"><deadLetter/></exceptionHandler>')
    world.feed("in", [{"item": "a"}])
    world.run(document(f'<pipeline from="in" to="out">{lookup}</pipeline>'), config=config)
    if has_no_rows:
        assert [row.get("p") for row in world.rows("out")] == [None]
    else:
        (letter,) = world.rows("dead_letters")
        assert "it is empty" in letter["reason"]


@pytest.mark.parametrize(
    ("terms", "out", "dead"),
    [("<skip/>", [{"item": "a"}], 0), ('<retry backoff="1ms">2</retry><deadLetter/>', [], 1)],
)
@pytest.mark.parametrize("is_on_group", [False, True])
def test_the_handlers_of_a_lookup_decide(world, terms, out, dead, is_on_group):
    (world.folder / "shop.db").touch()
    config = Config(tables={"prices": TableConfig(str(world.folder / "shop.db"))})
    handler = f'<exceptionHandler on="unavailable">{terms}</exceptionHandler>'
    stages = f"<sequence>{LOOKUP.format('')}{handler}</sequence>"
    text = document(
        f'<pipeline from="in" to="out">{stages if is_on_group else LOOKUP.format(handler)}</pipeline>'
    )
    world.feed("in", [{"item": "a"}])
    run = world.run_crashing(text, [2, 2, 2], config=config)
    assert (run["state"], world.rows("out")) == ("finished", out)
    letters = world.rows("dead_letters")
    assert ["no such table: prices" in letter["reason"] for letter in letters] == [True] * dead
    assert activity(run, "find")["rows"]["dead_lettered"] == dead
    assert_accounted_for(run)


def test_views_and_queries_wait_for_a_file_that_is_missing_at_the_start(shell):
    view = '<streams><view name="dear">from prices where cost > 1</view></streams>'
    server, viewing = served(shell, "prices.csv", '<lookup from="dear" on="item" as="p"/>', view)
    query = "<query>select sum(cost) as cost from prices</query>"
    asking = server.submit(
        document(f'<pipeline from="in" to="sums">{query}</pipeline>'), "name=asking"
    )
    server.publish("in", [{"item": "a"}])
    for run in viewing, asking:
        wait_for_table(server, run)
    assert "cannot read the table 'prices'" in shell("query", "from prices").stderr
    put(shell.folder / "prices.csv", "item,cost\na,2\n")
    assert costs(server, 1) == [2]
    assert server.events("sums", 1) == [{"cost": 2}]


@pytest.mark.parametrize(
    "composition",
    [
        "<query>from prices{}</query>",
        '<pipeline from="in" to="out"><query>from prices{}</query></pipeline>',
    ],
)
def test_the_handlers_of_a_query_see_a_table_as_unavailable(world, composition):
    (world.folder / "shop.db").touch()
    config = Config(tables={"prices": TableConfig(str(world.folder / "shop.db"))})
    if "pipeline" in composition:
        world.feed("in", [{"item": "a"}])
    handler = '<exceptionHandler on="unavailable"><skip/></exceptionHandler>'
    assert world.run(document(composition.format(handler)), config=config)["state"] == "finished"
