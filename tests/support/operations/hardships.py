"""What befalls the simulated server apart from commands and failed commits, and must harm nothing."""

import asyncio
import random
import sqlite3
from contextlib import closing

from headrace_engine.storage import purging, sqlite_purge
from headrace_engine.storage.directory import DATABASE
from headrace_engine.storage.sqlite_write import Writer
from headrace_services.connectors.files.single_file import SingleFile
from headrace_services.ingest.group_decoder import GroupDecoder
from support.faults import read_events
from support.operations.commands import HUGE_SIZE
from support.operations.outside import Service

_FATAL = {
    "run": (Service, "send"),
    "source": (GroupDecoder, "speculate"),
    "sink": (SingleFile, "_append"),
}
"""By kind of work: a method in which it can kill the process."""


class Hardships:
    """Fatal work, which outlasts a restart, and shortages of memory and disk, which do not."""

    def __init__(self, seed, monkeypatch, seen):
        self._rng = random.Random(seed)
        self._step_rng = random.Random(seed)
        self._seen = seen
        self._store = None
        self._fatal_kind = None if seed % 5 else "run"  # Chance alone might never isolate one.
        self._deaths = 0
        self._record = None
        self._short_until = 0.0
        self._full_until = 0.0
        for kind, (owner, name) in _FATAL.items():
            monkeypatch.setattr(owner, name, self._maybe_fatal(kind, getattr(owner, name)))
        self._patch_store(monkeypatch)

    def begin_life(self, store, is_calm):
        self._store = store
        self._short_until = 0.0
        self._full_until = 0.0
        self._record = None
        if is_calm:
            self._fatal_kind = None

    @property
    def has_fatal_work(self):
        return self._fatal_kind is not None

    def attach(self, node):
        self._now = asyncio.get_running_loop().time
        node.engine.memory.is_short = lambda: self._now() < self._short_until
        self._record = node.engine.crash_guard.record
        self._store._stall = node.stall  # A node does that only for a store of its own.

    def draw(self):
        chance = self._rng.random()
        if chance < 0.02 and not self.has_fatal_work:
            self._fatal_kind = self._rng.choice(["run", "run", "source", "sink"])
            self._deaths = 0
        elif chance > 0.96:
            self._short_until = self._now() + self._rng.choice([1, 10])
            self._seen["memory short"] += 1
        elif chance > 0.94:
            self._full_until = self._now() + self._rng.choice([1, 10])

    def _maybe_fatal(self, kind, method):
        def call(*args):
            if kind == self._fatal_kind and self._is_death_due():
                self._deaths += 1
                self._store.die()
            return method(*args)

        return call

    def _is_death_due(self):
        """Fatal work kills the process once, and once more when it is on trial."""
        if self._store.has_died or not self._record:
            return False
        suspects = self._record.evidence.suspects
        computing = self._record.marks.computing() & suspects.keys()
        return not self._deaths or any(suspects[key].is_on_trial for key in computing)

    def _patch_store(self, monkeypatch):
        """Let commits find no room, and let time pass between the small steps of deleting."""
        commit = Writer.commit
        checkpoint = sqlite_purge.Purger._checkpoint

        def commit_if_room(writer):
            if self._full_until and self._now() < self._full_until:
                self._seen["disk full"] += 1
                error = sqlite3.OperationalError("database or disk is full")
                error.sqlite_errorname = "SQLITE_FULL"
                raise error
            commit(writer)

        def checkpoint_or_wait(purger):
            return 2**20 if self._step_rng.random() < 0.7 else checkpoint(purger)

        monkeypatch.setattr(Writer, "commit", commit_if_room)
        monkeypatch.setattr(sqlite_purge.Purger, "_checkpoint", checkpoint_or_wait)
        monkeypatch.setattr(purging, "STEP_ROWS", 20)

    def end_life(self):
        self._full_until = 0.0
        self._store.leave_remains()
        if self._deaths == 2 or not self._store.has_died:
            self._fatal_kind = None


async def settle_dead_letters(node, model):
    """Check that just the rows which overrun are dead letters. Delete those, and return how many."""
    measured = [(row["n"], row["length"]) for row in await read_events(node, "measured")]
    assert measured == [(n, size) for n, size in enumerate(model.sizes) if size != HUGE_SIZE]
    letters = await read_events(node, "dead_letters")
    overrun = [n for n, size in enumerate(model.sizes) if size == HUGE_SIZE]
    assert [letter["record"]["n"] for letter in letters] == overrun
    node.engine.log["dead_letters"].expire_before(len(letters))
    return len(letters)


def check_no_orphans(folder):
    """However deleting was cut short, no rows outlast their run."""
    sql = """SELECT owner FROM (
            SELECT run AS owner FROM attempts UNION SELECT owner FROM entries
            UNION SELECT substr(owner, 1, 23) FROM cells
        ) WHERE length(owner) = 23 AND owner NOT GLOB '*[^0-9a-f]*'
        AND owner NOT IN (SELECT id FROM runs)"""
    with closing(sqlite3.connect(folder / DATABASE)) as db:
        assert db.execute(sql).fetchall() == []
