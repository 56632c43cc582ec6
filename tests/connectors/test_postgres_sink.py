"""The PostgreSQL sink on a real server: odd tables, odd events, restores, crashes and TLS."""

import asyncio
import shutil
import socket
from contextlib import closing

import asyncpg
import pyarrow as pa
import pytest
import trustme

from headrace_services.connectors.postgres.restore import RestoreGuard
from support.brokers import Nats, Postgres
from support.shell import wait_until
from support.sinks import WINDOWS, Site, numbered, reading


@pytest.fixture(scope="module")
def cluster():
    with closing(Postgres()) as server:
        yield server


@pytest.fixture
def db(cluster):
    script(
        cluster,
        "DROP SCHEMA public CASCADE; CREATE SCHEMA public; GRANT USAGE ON SCHEMA public TO public",
    )
    return cluster


def script(db, sql):
    async def run():
        connection = await asyncpg.connect(db.url)
        await connection.execute(sql)
        await connection.close()

    asyncio.run(run())


def refused(letters, field="id"):
    return [letter["record"].get(field) for letter in letters]


def as_guest(db, grants):
    script(db, f"DROP ROLE IF EXISTS guest; CREATE ROLE guest LOGIN; {grants}")
    return db.url.replace("//me:", "//guest:")


# Defaults

TABLES = {
    "keyed": "CREATE TABLE out (id int PRIMARY KEY, v text NOT NULL DEFAULT 'new')",
    "keyless": "CREATE TABLE out (id int, v text DEFAULT 'new')",
    "deferrable": "CREATE TABLE out (id int PRIMARY KEY DEFERRABLE, v text DEFAULT 'new')",
    "domain": """CREATE DOMAIN state AS text NOT NULL DEFAULT 'new';
        CREATE TABLE out (id int PRIMARY KEY, v state, other state)""",
    "partitioned": """CREATE TABLE out (id int, v text DEFAULT 'new') PARTITION BY RANGE (id);
        CREATE TABLE part PARTITION OF out DEFAULT""",
    "view": """CREATE TABLE base (id int PRIMARY KEY, v text DEFAULT 'new');
        CREATE VIEW out AS SELECT *, id + 1 AS next FROM base""",
    "rule": """CREATE TABLE out (id int PRIMARY KEY, v text DEFAULT 'new');
        CREATE RULE told AS ON UPDATE TO out DO ALSO NOTIFY changed""",
    "generated key": """CREATE TABLE out (id int, v text DEFAULT 'new',
        next int GENERATED ALWAYS AS (id + 1) STORED PRIMARY KEY)""",
    "identity": """CREATE TABLE out (id int PRIMARY KEY, v text DEFAULT 'new',
        next int GENERATED ALWAYS AS IDENTITY)""",
    "id without an index": "CREATE TABLE out (id int, v text DEFAULT 'new', headrace_id text)",
}


@pytest.mark.parametrize("kind", TABLES)
def test_any_table_gets_its_defaults_and_nothing_twice(db, tmp_path, kind):
    script(db, TABLES[kind])
    site = Site(tmp_path, db.url)
    site.deliver([{"id": 1}])
    site.hold_back([{"id": 2, "v": "paid", "next": 9}, {"id": 3}, {"id": 4}], db.url)
    site.copy("crashed")
    assert site.deliver() == site.deliver(data="crashed") == []
    assert db.query("SELECT id, v::text FROM out ORDER BY id") == [
        (1, "new"),
        (2, "paid"),
        (3, "new"),
        (4, "new"),
    ]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("kind", ["keyed", "deferrable", "view"])
def test_an_update_resets_only_the_columns_that_the_stream_has_had(db, tmp_path, kind, together):
    script(db, TABLES[kind] + "; INSERT INTO out (id, v) VALUES (1, 'old'), (3, 'old')")
    events = [{"id": 1}, {"id": 2, "v": "paid"}, {"id": 3}]
    Site(tmp_path, db.url).deliver(*([events] if together else [[event] for event in events]))
    assert db.query("SELECT v FROM out ORDER BY id") == [("old",), ("paid",), ("new",)]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("stream", ["in", "out"])
def test_a_null_field_is_null_and_an_absent_one_gets_the_default(db, tmp_path, stream, together):
    script(
        db,
        """CREATE TABLE out (id int PRIMARY KEY, v text DEFAULT 'new', o jsonb,
            n int NOT NULL DEFAULT 0); INSERT INTO out (id, v) VALUES (1, 'old')""",
    )
    events = [
        {"id": 1, "v": None},
        {"id": 2, "v": "paid", "o": {"a": 1, "b": None}},
        {"id": 3, "o": {"c": 2}},
        {"id": 4, "v": None},
        {"id": 5, "n": None},
        {"id": 6},
    ]
    select = '<pipeline from="in" to="out"><select columns="id v o n"/></pipeline>'
    site = Site(tmp_path, db.url, select)
    batches = [events] if together else [[event] for event in events]
    assert refused(site.deliver(*batches, stream=stream, emits=len(batches[0]))) == [5]
    assert db.query("SELECT id, v, o::text FROM out ORDER BY id") == [
        (1, None, None),
        (2, "paid", '{"a": 1, "b": null}'),
        (3, "new", '{"c": 2}'),
        (4, None, None),
        (6, "new", None),
    ]


def test_an_absent_key_gets_its_default_or_makes_a_dead_letter(db, tmp_path):
    script(db, "CREATE TABLE out (id serial, k int, v int, PRIMARY KEY (id, k))")
    events = [{"id": 50, "k": 1, "v": 1}, {"k": 1, "v": 2}, {"k": 1, "v": 3}, {"id": 51, "v": 4}]
    assert refused(Site(tmp_path, db.url).deliver(events), "v") == [4]
    assert db.query("SELECT id, v FROM out ORDER BY v") == [(50, 1), (1, 2), (2, 3)]


# No event stalls it


def test_any_name_gets_a_column_of_its_own(db, tmp_path):
    names = ["xmin", "headrace_xmin", "ctid", "headrace_id", "", "a\0b", "ab", "AB", 'q"; --', "$1"]
    names += ["é" * 40 + "1", "é" * 40 + "2", "c0", "given", "t"]
    event = {name: number for number, name in enumerate(names)}
    assert Site(tmp_path, db.url).deliver([event], [event]) == []
    assert [row[1:] for row in db.query("SELECT * FROM out")] == [tuple(event.values())] * 2
    assert db.query("SELECT headrace_xmin FROM out LIMIT 1") == [(0,)]


def test_a_user_s_columns_are_found_as_postgresql_spelt_them(db, tmp_path):
    long = "Long" * 20
    script(db, f"CREATE TABLE out (id int PRIMARY KEY, v text, {long} int)")
    events = [{"id": 1, "V": "a", long: 1}, {"id": 2, "v": "b", "V": "c"}]
    assert Site(tmp_path, db.url).deliver(events) == []
    assert db.query("SELECT * FROM out ORDER BY id") == [(1, "a", 1), (2, "b", None)]


def test_what_its_own_table_cannot_hold_leaves_no_trace(db, tmp_path):
    too_many = {f"f{n}": 1 for n in range(1700)}
    too_big = {f"f{n}": 1 for n in range(1200)}
    events = [
        {"id": 1},
        {"id": 2, **too_many},
        {"id": 3, "text": "a\0b"},
        {"id": 4, "nested": {"a": ["\0"]}},
        {"id": 5, **too_big},
        {"id": 6, "late": True},
    ]
    assert refused(Site(tmp_path, db.url).deliver(events)) == [2, 3, 4, 5]
    assert [row[1:] for row in db.query("SELECT * FROM out ORDER BY id")] == [(1, None), (6, True)]


def test_a_type_that_drifts_widens_its_column_unless_a_view_uses_it(db, tmp_path):
    site = Site(tmp_path, db.url)
    site.deliver([{"id": 1, "seen": 1, "free": 1}])
    script(db, "CREATE VIEW report AS SELECT seen FROM out")
    letters = site.deliver([{"id": 2, "seen": 1.5}, {"id": 3, "seen": 2, "free": 1.5}])
    assert (refused(letters), "used by a view" in letters[0]["reason"]) == ([2], True)
    assert db.query("SELECT seen, free::float FROM out ORDER BY id") == [(1, 1), (2, 1.5)]
    script(db, "DROP VIEW report")
    site.deliver([{"id": 4, "seen": 1.5}])
    assert db.query("SELECT seen::float FROM out WHERE id = 4") == [(1.5,)]


def test_arrow_s_other_types_are_written(db, tmp_path):
    odd = {
        "span": pa.array([pa.MonthDayNano([1, 2, 3000])]),
        "bytes": [b"\xff"],
        "large": pa.array([2**64 - 1], pa.uint64()),
        "nan": [float("nan")],
        "clock": pa.array([5], pa.time64("us")),
    }
    assert Site(tmp_path, db.url).deliver(pa.table(odd)) == []
    assert db.query("SELECT large::text FROM out") == [(str(2**64 - 1),)]


def test_an_event_that_cannot_be_encoded_is_a_dead_letter(db, tmp_path):
    texts = pa.array([b"a", b"\xff", b"b", b"c", b"\xff"]).view(pa.string())
    letters = Site(tmp_path, db.url).deliver(pa.table({"id": range(5), "text": texts}))
    assert refused(letters) == [1, 4]
    assert db.query("SELECT id, right(headrace_id, 1)::int FROM out ORDER BY id") == [
        (n, n) for n in (0, 2, 3)
    ]


def test_whatever_refuses_a_row_refuses_only_that_row(db, tmp_path):
    script(
        db,
        """CREATE DOMAIN small AS int CHECK (VALUE < 10);
        CREATE TABLE out (id int PRIMARY KEY, n small, s varchar(2), q tsquery, r regclass)
            PARTITION BY RANGE (id);
        CREATE TABLE part PARTITION OF out FOR VALUES FROM (0) TO (100);
        CREATE FUNCTION judge() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            ASSERT new.id <> 6;
            IF new.id = 7 THEN RAISE insufficient_privilege; END IF;
            IF new.id = 8 THEN RAISE SQLSTATE 'AB123'; END IF;
            RETURN new;
        END $$;
        CREATE TRIGGER judge BEFORE INSERT ON out FOR EACH ROW EXECUTE FUNCTION judge();
        ALTER TABLE out ENABLE ROW LEVEL SECURITY;
        CREATE POLICY some_rows ON out USING (true) WITH CHECK (id <> 9)""",
    )
    events = [
        {"id": 1, "n": 2.0},
        {"id": 1, "n": 11},
        {"id": 2, "n": 0.5},
        {"id": 3, "s": "long"},
        {"id": 4, "q": "a & &"},
        {"id": 5, "r": "nothing"},
        *({"id": n} for n in (6, 7, 8, 9, 100)),
        {"unknown": 1},
        {"id": 10, "q": "a & b"},
    ]
    letters = Site(tmp_path, as_guest(db, "GRANT ALL ON out TO guest")).deliver(events)
    assert refused(letters) == [1, 2, 3, 4, 5, 6, 7, 8, 9, 100, None]
    assert db.query("SELECT id, n FROM out ORDER BY id") == [(1, 2), (10, None)]


@pytest.mark.parametrize(
    ("grants", "said", "mend"),
    [
        ("GRANT SELECT ON out TO guest", "permission denied", "GRANT ALL ON out TO guest"),
        (
            "GRANT ALL ON out TO guest; ALTER TABLE out DROP CONSTRAINT out_pkey",
            "needs a text column headrace_id",
            "ALTER TABLE out ADD headrace_id text",
        ),
    ],
)
def test_what_would_refuse_any_row_makes_the_sink_wait(db, tmp_path, grants, said, mend):
    script(db, TABLES["keyed"])

    async def scenario(session):
        await session.publish([{"id": 1}])
        await session.wait_for(lambda: said in (session.sink["reason"] or ""))
        await asyncio.to_thread(script, db, mend)
        await session.deliver()
        return await session.letters()

    assert Site(tmp_path, as_guest(db, grants))(scenario) == []
    assert db.query("SELECT id FROM out") == [(1,)]


def test_a_batch_that_passes_the_statement_timeout_is_bisected(db, tmp_path):
    script(db, "CREATE TABLE out (n int PRIMARY KEY, slow text DEFAULT pg_sleep(0.02))")
    site = Site(tmp_path, f"{db.url}?statement_timeout=400")
    assert site.deliver(numbered(*range(25))) == []
    assert db.query("SELECT count(*) FROM out") == [(25,)]


def test_refused_rows_leave_no_savepoints_that_would_fill_the_lock_table(db, tmp_path):
    locks = "(SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'transactionid')"
    script(
        db,
        f"""CREATE FUNCTION locks() RETURNS bigint LANGUAGE sql RETURN {locks};
        CREATE TABLE out (n int PRIMARY KEY CHECK (n % 2 = 0), held bigint DEFAULT locks())""",
    )
    assert len(Site(tmp_path, db.url).deliver(numbered(*range(200)))) == 100
    assert db.query("SELECT count(*), max(held) < 30 FROM out") == [(100, True)]


def test_a_dead_letter_that_a_sink_refuses_does_not_breed(db, tmp_path):
    script(db, "CREATE TABLE out (id int PRIMARY KEY)")

    async def scenario(session):
        await session.node.streams.publish("in", b"not JSON\n{}\n")
        await session.wait_for(lambda: session.incidents and session.sink["behind"] == 0)
        return session.incidents, len(await session.letters())

    site = Site(tmp_path, db.url, stream="dead_letters")
    assert site(scenario) == (["headrace.dead-letter-refused"], 1)


# Restores

WINDOW_TABLE = (
    "CREATE TABLE out (k text, window_start timestamptz, n numeric, PRIMARY KEY (k, window_start))"
)


def test_copies_of_a_store_never_give_two_events_one_id(db, tmp_path):
    async def publish_without_a_sink(session):
        await session.publish(numbered(5))

    site = Site(tmp_path, db.url)
    site.deliver(numbered(0))
    site.hold_back(numbered(1), db.url)
    for name in "first", "second":
        site.copy(name)
    site.deliver(numbered(2, 3))
    site.deliver(numbered(4), data="first")
    site.connect(None)
    site(publish_without_a_sink, "second")
    site.connect(db.url)
    site.deliver(data="second")
    assert db.query("SELECT n FROM out ORDER BY n") == [(n,) for n in range(6)]


def test_nats_drops_a_restored_store_s_repeats_and_not_its_new_events(tmp_path):
    with closing(Nats()) as far:
        far.prepare("out")
        site = Site(tmp_path, far.url)
        site.deliver()
        site.hold_back(numbered(0), far.url)
        site.copy("restored")
        site.deliver(numbered(1))
        site.deliver(numbered(2), data="restored")
        assert far.received("out") == [b'{"n":%d}' % n for n in range(3)]


def test_events_of_format_1_keep_their_ids(db, tmp_path):
    site = Site(tmp_path, db.url)
    site.deliver()
    site.hold_back(numbered(0, 1), db.url)
    name = site.make_format_1()
    script(
        db, f"ALTER TABLE out ADD n bigint; INSERT INTO out VALUES ('{name}-0', 0), ('{name}-2', 7)"
    )
    site.deliver(numbered(2))
    assert db.query("SELECT n FROM out ORDER BY n") == [(0,), (1,), (2,), (7,)]


@pytest.mark.parametrize("table", ["own", "user's", "no right to create"])
def test_a_restored_store_neither_revises_nor_deletes_a_row_of_after_the_backup(
    db, tmp_path, table
):
    url = db.url
    if table != "own":
        script(db, WINDOW_TABLE)
    if table == "no right to create":
        url = as_guest(db, "GRANT ALL ON out TO guest")
    site = Site(tmp_path, url, WINDOWS)
    site.deliver([*(reading(0, 1, k) for k in "abc"), reading(1, 1)], stream="in", emits=3)
    site.copy("restored")
    site.deliver([reading(0, 10, "a"), reading(0, 10, "b")], stream="in", emits=2)
    # 0.5 changes the type of a column, and so every row's xmin.
    site.deliver([reading(0, 0.5, "c")], stream="in", emits=1, data="restored")
    late = [reading(0, 1, "a"), reading(0, 5000, "b"), reading(0, 1, "c")]
    letters = site.deliver(late, stream="in", emits=3, data="restored")
    assert sorted(refused(letters, "k")) == ["a", "b"]
    assert db.query("SELECT k, n::float FROM out ORDER BY k") == [("a", 11), ("b", 11), ("c", 2.5)]


@pytest.mark.parametrize("may_create", [True, False])
def test_a_restored_backup_of_format_1_does_not_revise_what_format_1_delivered(
    db, tmp_path, may_create
):
    script(db, WINDOW_TABLE)
    site = Site(
        tmp_path, db.url if may_create else as_guest(db, "GRANT ALL ON out TO guest"), WINDOWS
    )
    site.deliver([reading(0, 1)], stream="in")
    site.make_format_1()
    site.back_up()
    script(db, "INSERT INTO out VALUES ('a', '2026-03-01T00:00:00Z', 501)")
    site.restore("restored")
    site.deliver(data="restored")
    events = [reading(0, 1, "b"), reading(1, 1)]
    assert refused(site.deliver(events, stream="in", emits=2, data="restored"), "k") == ["a"]
    assert len(site.deliver([reading(0, 1, "b")], stream="in", emits=1, data="restored")) == 1
    assert db.query("SELECT k, n::int FROM out ORDER BY k") == [("a", 501), ("b", 2)]


def test_a_restored_backup_of_format_1_does_not_use_its_ids_again(db, tmp_path):
    """Not even for events that come before its sink runs."""
    site = Site(tmp_path, db.url)
    site.deliver()
    name = site.make_format_1()
    site.back_up()
    script(db, f"ALTER TABLE out ADD n bigint; INSERT INTO out VALUES ('{name}-0', 0)")
    site.restore("restored")
    site.connect(None)
    site(lambda session: session.publish(numbered(1)), "restored")
    site.connect(db.url)
    assert site.deliver(numbered(2), data="restored") == []
    assert db.query("SELECT n FROM out ORDER BY n") == [(0,), (1,), (2,)]


def test_with_no_progress_table_a_batch_that_commits_just_before_a_crash_can_be_revised(
    db, tmp_path, monkeypatch
):
    async def crash(guard):
        """The copy is the store as it is on disk when PostgreSQL has committed."""
        shutil.copytree(tmp_path / "data", tmp_path / "crashed")
        monkeypatch.undo()

    script(db, WINDOW_TABLE)
    # Otherwise the batch, when it is sent again, would make the row this connection's own.
    script(
        db,
        """CREATE TRIGGER lazy BEFORE UPDATE ON out
        FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()""",
    )
    site = Site(tmp_path, as_guest(db, "GRANT ALL ON out TO guest"), WINDOWS)
    site.deliver()
    monkeypatch.setattr(RestoreGuard, "record_commit", crash)
    site.deliver([reading(0, 1), reading(1, 1)], stream="in", emits=1)
    assert db.query("SELECT n::int, to_regclass('headrace_sinks') FROM out") == [(1, None)]
    assert site.deliver([reading(0, 1)], stream="in", emits=1, data="crashed") == []
    assert db.query("SELECT n::int FROM out") == [(2,)]


def test_an_old_event_does_not_replace_a_newer_row_but_a_new_one_does(db, tmp_path):
    script(db, TABLES["keyed"])
    site = Site(tmp_path, db.url)
    site.deliver()
    site.hold_back([{"id": 1, "v": "old"}, {"id": 2, "v": "same"}], db.url)
    for name in "first", "second":
        site.copy(name)
    site.deliver([], [{"id": 1, "v": "after the backup"}])
    for name in "first", "second":
        assert refused(site.deliver(data=name)) == [1]
        assert db.query("SELECT v FROM out ORDER BY id") == [("after the backup",), ("same",)]
    site.deliver([{"id": 1, "v": "newest"}], data="second")
    assert db.query("SELECT v FROM out WHERE id = 1") == [("newest",)]


def test_a_restart_is_not_taken_for_a_restore(db, tmp_path):
    site = Site(tmp_path, db.url, WINDOWS)
    site.deliver([reading(0, 1), reading(1, 1)], stream="in", emits=1)
    script(db, "UPDATE out SET n = 100")
    site.deliver()
    assert site.deliver([reading(0, 1)], stream="in", emits=1) == []
    assert db.query("SELECT n FROM out") == [(2,)]


# The connection


def test_delivered_rows_outlast_a_crash_under_asynchronous_commit(db, tmp_path):
    script(db, "CREATE TABLE out (n int, mode text DEFAULT current_setting('synchronous_commit'))")
    Site(tmp_path, f"{db.url}?synchronous_commit=off").deliver(numbered(1))
    db.restart()
    assert db.query("SELECT n, mode FROM out") == [(1, "on")]


def test_a_first_host_that_hangs_is_passed_over(db, tmp_path, monkeypatch):
    monkeypatch.setattr("headrace_services.connectors.postgres.sink._CONNECT_S", 2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = db.url.replace("@", f"@127.0.0.1:{silent.getsockname()[1]},")
        Site(tmp_path, url).deliver(numbered(1))
    assert db.query("SELECT n FROM out") == [(1,)]


def test_over_tls_the_server_is_verified(db, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "right.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "wrong.pem")
    pem = db.folder / "data/server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    pem.chmod(0o600)
    if db.user:
        shutil.chown(pem, db.user)
    for setting in "ssl_cert_file = 'server.pem'", "ssl_key_file = 'server.pem'", "ssl = on":
        db.query(f"ALTER SYSTEM SET {setting}")
    db.query("SELECT pg_reload_conf()")
    wait_until(lambda: db.query("SHOW ssl") == [("on",)])
    script(
        db,
        """CREATE FUNCTION is_secure() RETURNS bool LANGUAGE sql
            AS 'SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()';
        CREATE TABLE out (n int, is_secure bool DEFAULT is_secure())""",
    )

    async def is_refused(session):
        await session.publish(numbered(1))
        await session.wait_for(
            lambda: "CERTIFICATE_VERIFY_FAILED" in (session.sink["reason"] or "")
        )

    url = f"{db.url}?sslmode=verify-full&sslrootcert={tmp_path}"
    site = Site(tmp_path, f"{url}/wrong.pem")
    site(is_refused)
    assert db.query("SELECT * FROM out") == []
    site.connect(f"{url}/right.pem")
    site.deliver()
    assert db.query("SELECT n, is_secure FROM out") == [(1, True)]
