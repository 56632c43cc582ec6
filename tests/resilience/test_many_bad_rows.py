"""A service that fails on many rows: finding them is cheap, and no row gets a second key."""

import asyncio
import itertools

import pytest

from headrace_broker.faults import failed
from headrace_broker.load_balancer import RETRIES_AT_ONCE, RETRIES_PER_S
from headrace_engine.streaming.poison_rows import ROW_RETRIES_MAX
from support.world import CrashError, MortalStore, assert_keys_name_bodies, document

SYNC_S = 1.0


@pytest.fixture
def slow_disk(monkeypatch):
    """Make each commit take a second of virtual time, in which calls take none."""
    commit = MortalStore.commit

    async def slow_commit(store, changes):
        await asyncio.sleep(SYNC_S)
        await commit(store, changes)

    monkeypatch.setattr(MortalStore, "commit", slow_commit)


def pipeline(attributes="", handler=""):
    stage = f'<invoke service="s" operation="o" {attributes}>{handler}</invoke>'
    return document(f'<pipeline from="in" to="out">{stage}</pipeline>')


def serve(world, row_count, bad, kind="error"):
    """Serve a function that fails on the rows in `bad`. Return by row the keys that applied it."""
    applied = {}

    def answer(call):
        rows = call.body["rows"]
        if any(row["i"] in bad for row in rows):
            raise failed(kind, "a bad row")
        for row in rows:
            applied.setdefault(row["i"], set()).add(call.key)
        return rows

    world.feed("in", [{"i": i} for i in range(row_count)])
    world.serve("s", answer)
    return applied


def outcome(world):
    passed = [row["i"] for row in world.rows("out")]
    return passed, [letter["record"]["i"] for letter in world.rows("dead_letters")]


def test_where_bad_rows_are_common_each_row_costs_little_more_than_one_key(world):
    serve(world, 256, range(1, 256, 2), "rejected")
    world.run(pipeline())
    assert outcome(world) == ([*range(0, 256, 2)], [*range(1, 256, 2)])
    assert len(world.calls) < 256 * 1.25


def test_a_run_of_bad_rows_does_not_make_the_good_rows_after_it_go_singly(world):
    serve(world, 1000, {*range(32), 900}, "rejected")
    world.run(pipeline())
    assert outcome(world)[1] == [*range(32), 900]
    assert len(world.calls) < 200


def test_retries_of_bad_rows_do_not_wait_for_the_retry_budget_of_the_service(world):
    bad = {i for i in range(200) if i % 5}
    serve(world, 200, bad)
    world.run(pipeline())
    assert outcome(world)[1] == sorted(bad)
    assert world.calls[-1].at - world.calls[0].at < 1


def test_once_every_call_fails_retries_are_held_to_the_budget_of_the_service(world):
    serve(world, 80, range(20, 80))
    handler = '<exceptionHandler><retry backoff="0s">10</retry><deadLetter/></exceptionHandler>'
    world.run(pipeline('maxRows="1"', handler))
    waited = 60 * 10 - ROW_RETRIES_MAX - RETRIES_AT_ONCE
    assert world.calls[-1].at - world.calls[0].at == pytest.approx(waited / RETRIES_PER_S, abs=1)


def test_calls_that_may_be_repeated_wait_for_the_disk_only_after_a_split(world, slow_disk):
    serve(world, 128, range(1, 128, 2))
    world.run(pipeline('repeatable="true"'))
    assert outcome(world) == ([*range(0, 128, 2)], [*range(1, 128, 2)])
    assert world.elapsed < len(world.calls) * SYNC_S / 5


def test_other_calls_are_each_stored_before_they_go_out(world, slow_disk):
    serve(world, 8, {3, 4})
    world.run(pipeline())
    assert all(b.at - a.at >= SYNC_S for a, b in itertools.pairwise(world.calls))


@pytest.mark.parametrize("calls", [2, 100])
def test_no_row_gets_two_keys_if_the_service_is_mended_during_a_crash(world, slow_disk, calls):
    bad = set(range(1, 128, 2))
    applied = serve(world, 128, bad, "rejected")
    text = pipeline('repeatable="true"')
    with pytest.raises(CrashError):
        world.run(text, crash_when=lambda: len(world.calls) >= calls)
    bad.clear()
    world.run(text)
    passed, dead = outcome(world)
    assert sorted(passed + dead) == [*range(128)]
    assert {i: len(keys) for i, keys in applied.items()} == dict.fromkeys(passed, 1)
    assert_keys_name_bodies(world.calls)
