"""The fault injection that the seeded simulations share.

A simulation is a series of *lives*. Each life is one process: a new event loop in virtual time,
with a node on the same data directory. Every life but the last has a store that fails at a random
commit. The last life has no faults, so that all work can end and be checked.
"""

import asyncio
import json
import os
import random
from contextlib import aclosing, suppress

from headrace_engine.log.verification import verify
from headrace_engine.storage import StoreError
from headrace_engine.storage.keys import Owner
from headrace_engine.storage.manifest import Manifest
from headrace_engine.storage.sqlite import SqliteStore
from headrace_engine.virtual_time import VirtualTimeLoop
from support.world import CrashError


def seeds(default):
    """Return the seeds that the variable SEEDS names, or else `default`. Both are like "1-16"."""
    first, last = map(int, os.environ.get("SEEDS", default).split("-"))
    return range(first, last + 1)


class FailingStore(SqliteStore):
    """A store in which one commit ends in a crash, a full disk or a failed sync.

    The commit that fails may have been stored all the same.
    """

    def __init__(self, directory, rng):
        super().__init__(directory)
        self._commits_left = None
        self._error = rng.choice([CrashError, StoreError])
        self._stores_last_commit = rng.random() < 0.5

    def fail_after(self, commits):
        """Let that many more commits succeed, and make the next one fail."""
        self._commits_left = commits

    async def commit(self, changes):
        await asyncio.sleep(0.001)  # Whatever does not wait for the commit goes on meanwhile.
        if self._commits_left == 0:
            if self._stores_last_commit:
                await super().commit(changes)
            raise self._error
        if self._commits_left is not None:
            self._commits_left -= 1
        await super().commit(changes)


def set_disk_low(node, is_low):
    """Make a node find its disk down to the reserve, or not."""
    engine = node.engine
    # The compactor keeps the function that the engine had when it made the compactor.
    engine.disk_is_low = engine.compactor._disk_is_low = lambda: is_low


def compact_early(monkeypatch, rows):
    """Make small streams go to segments, and those segments merge."""
    monkeypatch.setattr("headrace_engine.log.compaction.TAIL_ROWS", rows)
    monkeypatch.setattr("headrace_engine.log.compaction.FAN_IN", 3)


def skim_early(monkeypatch):
    """Make even small batches of JSON be stored as text, if their readers do not use every field."""
    monkeypatch.setattr("headrace_services.ingest.decoding.SKIM_FROM_BYTES", 0)
    monkeypatch.setattr("headrace_services.ingest.decoding._SHARE_MAX", 1)
    monkeypatch.setattr("headrace_services.ingest.decoding._SHARE_MAX_IF_COMPACTED", 1)
    monkeypatch.setattr("headrace_services.formats.jsonlines._SAMPLE_BYTES", 0)


async def read_events(node, stream):
    return [
        json.loads(line) async for part in node.streams.read(stream) for line in part.splitlines()
    ]


def run_lives(simulation, seed, faulty_lives):
    """Call `simulation.live(is_calm)` for each life, and verify the store after each.

    The simulation also has a random generator `rng`, and its data directory as `folder`.
    """
    random.seed(seed)  # For jitter, and the choice of endpoints.
    elapsed_s = 0.0
    for life in range(faulty_lives + 1):
        is_calm = life == faulty_lives
        injected = () if is_calm else (CrashError, StoreError)
        loop = VirtualTimeLoop(elapsed_s)
        with asyncio.Runner(loop_factory=lambda loop=loop: loop) as runner:
            with suppress(*injected):
                runner.run(simulation.live(is_calm))
            downtime_s = simulation.rng.choice([0, 1, 100])
            elapsed_s = loop.time() + downtime_s
            runner.run(_check_store(simulation.folder, needs_segments=is_calm))


async def _check_store(folder, needs_segments):
    """Wherever a crash has cut compaction short, no event is harmed and no file is left over."""
    async with aclosing(SqliteStore(folder, is_owner=False)) as store:
        findings = await verify(store)
        garbage = dict(await store.entries(Owner.SEGMENT_GARBAGE))
        listed = (await Manifest.read(store)).files
        assert (findings.losses, findings.unknown, findings.ahead) == ([], [], [])
        assert set(store.segments.files()) <= listed | garbage.keys()
        assert listed or not needs_segments
