"""Makes the stores of a server that was killed with work in flight, on SQLite and on PostgreSQL.

Run it once for each release, with that release installed:
`PYTHONPATH=tests python tests/stored/make_in_flight.py VERSION`. test_in_flight.py goes on from there.
"""

import gzip
import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from support.brokers import Kafka, Postgres
from support.receiver import Receiver
from support.server import Server
from support.shell import Shell, wait_until

HERE = "/proc/self/cwd"
"""Offsets hold the paths of their files, and this one is the same wherever the test runs."""
FLOWS = """<dscl name="flows">
  <streams>
    <stream name="lines" source="log" sink="copy"/>
    <stream name="messages" source="kafka" topic="messages" sink="parts"/>
  </streams>
  <composition><parallel>
    <pipeline from="lines"><alert name="high" when="n > 1" by="n" to="hook"/></pipeline>
    <pipeline from="lines" to="scored">
      <invoke service="s" operation="score">
        <parameter name="factor" expr="case when true then 1.5 * 2 end"/>
      </invoke>
    </pipeline>
    <pipeline from="lines" to="named"><lookup from="names" on="n" as="known"/></pipeline>
  </parallel></composition></dscl>"""
DAILY = """<dscl name="daily"><composition>
  <pipeline from="many" to="totals" start="last-run" until="caught-up">
    <window time="t" size="1d">
      <aggregate name="total">sum(v) filter (where v > 0)</aggregate>
      <aggregate name="kinds">count(distinct v)</aggregate>
    </window>
  </pipeline></composition></dscl>"""
HANDLERS = {
    "retrying": '<retry backoff="60s">1</retry>',
    "pausing": "<delay>60s</delay><retry>1</retry>",
    "diverting": "<alternative>slow</alternative>",
    "performing": '<call workflow="slow"/><retry>1</retry>',
    "choosing": '<rule test="true"><delay>60s</delay><retry>1</retry></rule>',
}
HANDLING = """<dscl name="{name}">
  <workflow name="slow"><composition><wait signal="go"/></composition></workflow>
  <composition><invoke service="s" operation="{name}"><exceptionHandler>{terms}</exceptionHandler></invoke></composition>
</dscl>"""
MANY = 33_000


def configure(shell, receiver, kafka):
    shell.write(
        "headrace.toml",
        f"""
        services.s.url = "{receiver.url}/s"
        channels.hook.url = "{receiver.url}/hook"
        connectors.log.url = "{HERE}/files/in/app.log"
        connectors.copy.url = "{HERE}/files/out/copy.jsonl"
        connectors.parts.url = "{HERE}/files/parts/*.jsonl"
        connectors.kafka.url = "{kafka.url}"
        """,
    )
    kafka.prepare("messages")
    kafka.send("messages", [b'{"m": %d}' % m for m in range(6)])


def calls(receiver):
    """By path: the keys that its requests came under."""
    found = {}
    for post in receiver.posts:
        headers = {name.lower(): value for name, value in post.headers.items()}
        key = headers.get("idempotency-key") or headers["webhook-id"]
        found[post.path] = sorted({*found.get(post.path, ()), key})
    return found


def start_work(server, receiver, folder):
    receiver.answer = lambda post: 503 if post.path in ("/s/score", "/hook") else 500
    server.publish("names", [{"n": n, "name": f"name {n}"} for n in range(1, 5)])
    server.publish("many", [{"t": "2026-03-01T08:00Z", "v": 1}] * MANY)
    (folder / "files/in").mkdir(parents=True)
    (folder / "files/in/app.log").write_text('{"n": 1}\n{"n": 2}\n')
    server.ok("PUT", "/v1/documents/flows", FLOWS)
    assert server.run(server.submit(DAILY), "30s")["state"] == "finished"
    for name, terms in HANDLERS.items():
        server.submit(HANDLING.format(name=name, terms=terms))
    wait_until(lambda: len(calls(receiver)) == len(HANDLERS) + 2)
    server.events("messages", 6)
    wait_until(
        lambda: all(
            binding["behind"] in (0, None) for binding in server.ok("GET", "/v1/streams")["ties"]
        )
    )
    wait_until(lambda: [*folder.glob("data/segments*/many/*.parquet")])
    time.sleep(1)


def make(target, on_postgres):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shell = stack.enter_context(closing(Shell(folder)))
        del shell.env["PYTHONPATH"]  # It would put this checkout before the release.
        receiver = stack.enter_context(closing(Receiver()))
        configure(shell, receiver, stack.enter_context(closing(Kafka())))
        postgres = stack.enter_context(closing(Postgres())) if on_postgres else None
        store = ("--store", postgres.url) if postgres else ()
        server = Server(shell).start("--data", "data", *store)
        wait_until(lambda: '"serving"' in server.log.read_text())
        start_work(server, receiver, folder)
        target.mkdir(parents=True)
        if not postgres:
            (target / "backup.tar.gz").write_bytes(gzip.compress(server("GET", "/v1/backup").body))
        server.process.kill()
        server.process.wait()
        if postgres:
            dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", postgres.url])
            (target / "dump.sql.gz").write_bytes(gzip.compress(dump))
        else:
            with closing(sqlite3.connect(folder / "data/headrace.db")) as db:
                db.execute("VACUUM")
        for name in "data", "files":
            shutil.copytree(folder / name, target / name)
        facts = {"killed": time.time(), "keys": calls(receiver)}
        (target / "facts.json").write_text(json.dumps(facts, indent=2) + "\n")


if __name__ == "__main__":
    release = Path(__file__).with_name(f"{sys.argv[1]}-in-flight")
    make(release / "sqlite", on_postgres=False)
    make(release / "postgres", on_postgres=True)
