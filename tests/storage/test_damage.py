"""A flipped bit causes an error and an alert, never a wrong total, and `verify` says what is lost."""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing

import pytest

from support.brokers import Postgres
from support.server import Server
from support.shell import wait_until
from support.stores import (
    PAYMENTS,
    SEGMENT_ROWS,
    expected_totals,
    flip_bit,
    segment_files,
    totals,
)
from support.world import document

COPYING = document('<pipeline from="pay" to="copied" until="caught-up"/>')
WITHOUT_SECOND_SEGMENT = PAYMENTS[:SEGMENT_ROWS] + PAYMENTS[2 * SEGMENT_ROWS :]


def verify(shell, *arguments, status):
    result = shell("verify", *arguments, "--json")
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def losses(findings):
    return [(loss["stream"], loss["events"], loss["offsets"]) for loss in findings["losses"]]


def last_batch(data):
    """Return the log file of the one batch in the tail, and where in it the batch is."""
    with closing(sqlite3.connect(data / "headrace.db")) as db:
        sql = "SELECT file, position, length FROM batch_pointers WHERE stream = 'pay'"
        ((file, position, length),) = db.execute(sql)
    return data / "tail" / file, position, length


def flip_in_last_batch(data):
    file, position, length = last_batch(data)
    flip_bit(file, position + length // 2)


def flip_in_second_segment(data):
    flip_bit(segment_files(data)[1])


@pytest.mark.parametrize(
    ("flip", "lost"),
    [
        (flip_in_second_segment, [SEGMENT_ROWS, 2 * SEGMENT_ROWS]),
        (flip_in_last_batch, [3 * SEGMENT_ROWS, len(PAYMENTS)]),
    ],
)
def test_damage_stops_its_readers_until_it_is_set_aside(shell, data, flip, lost):
    kept = PAYMENTS[: lost[0]] + PAYMENTS[lost[1] :]
    flip(data)
    server = Server(shell).start("--data", "data")
    reply = server("POST", "/v1/query", {"sql": "select sum(amount) from pay"})
    assert reply.status == 503
    assert "does not match its checksum" in reply.json["detail"]
    assert "checksum" in shell("backup", "second.tar").stderr
    assert not (shell.folder / "second.tar").exists()
    run = server.submit(COPYING)
    wait_until(lambda: (server.run(run)["waiting_for"] or {}).get("kind") == "disk")
    (alert,) = server.events("alerts", 1)
    assert (alert["name"], alert["key"]["stream"]) == ("headrace.segment-damaged", "pay")

    assert losses(verify(shell, data, status=1)) == [("pay", lost[1] - lost[0], [lost])]
    assert "in use" in shell("verify", data, "--set-aside").stderr
    server.stop()
    output = shell("verify", "--data", data, "--set-aside").stdout
    assert f"events of 'pay': offsets {lost[0]} to {lost[1] - 1}; arrived from" in output
    assert len([*data.glob("segments/pay/*.damaged")]) == 1
    assert losses(verify(shell, data, status=0)) == []

    server.start("--data", "data")
    assert server.run(run, "30s")["state"] == "finished"
    assert totals(server) == totals(server, "copied") == expected_totals(kept)
    server.publish("pay", PAYMENTS[:1])
    assert server.events("pay") == [*kept, PAYMENTS[0]]
    assert server.ok("GET", "/v1/streams/pay")["events"] == len(PAYMENTS) + 1
    assert shell("alerts", "resolve", "headrace.segment-damaged").returncode == 0
    assert [event["state"] for event in server.events("alerts", 2)] == ["firing", "resolved"]


def test_damage_under_a_running_server_is_found_and_a_copy_mends_it(shell, data):
    server = Server(shell).start("--data", "data")
    assert totals(server) == expected_totals(PAYMENTS)
    file = segment_files(data)[0]
    flip_bit(file)
    assert server("POST", "/v1/query", {"sql": "select sum(amount) from pay"}).status == 503

    with tarfile.open(shell.folder / "backup.tar") as backup:
        backup.extract(f"segments/pay/{file.name}", data, filter="data")
    assert totals(server) == expected_totals(PAYMENTS)


def test_a_merge_gives_no_new_checksum_to_damage(shell, data):
    flip_in_second_segment(data)
    server = Server(shell).start("--data", "data")
    for _ in range(5):
        server.publish("pay", PAYMENTS[:SEGMENT_ROWS])
        server("POST", "/v1/query", {"sql": "from pay"})
    assert len(segment_files(data)) == 8
    assert losses(verify(shell, data, status=1))[0][1] == SEGMENT_ROWS


def test_only_the_damaged_file_s_events_are_lost_where_schemas_interleave(shell):
    server = Server(shell).start("--data", "data")
    for n in range(130):
        server.publish("pay", [{"amount": n, "note": "odd" if n % 2 else 0}])
    totals(server)
    server.stop()
    even = segment_files(shell.folder / "data")[0]
    last = int(even.name.split("-")[1])
    even.unlink()
    ((_, _, offsets),) = losses(verify(shell, "data", "--set-aside", status=0))
    assert offsets == [[n, n + 1] for n in range(0, last + 1, 2)]

    server.start("--data", "data")
    kept = [n for n in range(130) if n % 2 or n > last]
    assert [event["amount"] for event in server.events("pay")] == kept
    assert server.run(server.submit(COPYING), "30s")["state"] == "finished"
    assert [event["amount"] for event in server.events("copied")] == kept


def flip_in_backup(shell, ending):
    with tarfile.open(shell.folder / "backup.tar") as backup:
        member = [member for member in backup if member.name.endswith(ending)][:2][-1]
    flip_bit(shell.folder / "backup.tar", member.offset_data + member.size // 2)


def test_a_backup_with_a_damaged_segment_restores_only_by_giving_it_up(shell, data):
    assert verify(shell, "backup.tar", status=0)["segments"] == 3
    flip_in_backup(shell, ".parquet")
    assert losses(verify(shell, "backup.tar", status=1))[0][1] == SEGMENT_ROWS
    refused = shell("restore", "backup.tar", "--data", "new")
    assert refused.returncode == 2
    assert "33,000 events" in refused.stderr

    assert "33,000 events" in shell("restore", "backup.tar", "--data", "new", "--set-aside").stdout
    assert totals(Server(shell).start("--data", "new")) == expected_totals(WITHOUT_SECOND_SEGMENT)


def test_a_backup_with_a_damaged_database_is_refused(shell, data):
    flip_in_backup(shell, "headrace.db")
    for command in ("verify", "backup.tar"), ("restore", "backup.tar", "--data", "new"):
        result = shell(*command)
        assert result.returncode > 0
        assert "does not match its checksum" in result.stderr
    assert not (shell.folder / "new/headrace.db").exists()


def test_a_store_on_postgresql_is_checked_and_mended_alike(shell, data):
    with closing(Postgres()) as postgres:
        server = Server(shell)
        store = "--store", postgres.url, "--data", "shared"
        assert "holds no store" in shell("verify", *store).stderr
        assert shell("restore", "backup.tar", *store).returncode == 0
        shutil.move(segment_files(shell.folder / "shared")[1], shell.folder / "away")
        assert "which the database lists" in shell("serve", "--port", 0, *store).stderr
        assert losses(verify(shell, *store, status=1))[0][1] == SEGMENT_ROWS

        verify(shell, *store, "--set-aside", status=0)
        server.start(*store)
        assert totals(server) == expected_totals(WITHOUT_SECOND_SEGMENT)
        assert "stop all nodes" in shell("verify", *store, "--set-aside").stderr
