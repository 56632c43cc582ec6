"""Random commands of an operator under random faults, in virtual time, against promises 2 and 9.

Every event is accounted for, and no apply, rerun, reset, restore or restart doubles or deletes
data unless the command says so by name. The parts are in tests/support/operations/.

`SEEDS=100-199 pytest tests/hardening/test_operations.py` runs other seeds. File sources and sinks
pace themselves by the real clock, so a seed that fails may need a few tries to fail again.
"""

import asyncio
import random
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import pytest

import headrace
from headrace.cli import maintenance
from headrace_broker.computing import MarkingExecutor
from headrace_engine.storage import RunFilter, StoreError
from headrace_engine.storage.purging import DELETED
from headrace_engine.virtual_time import VirtualTimeLoop
from support.dying import DyingStore
from support.faults import FailingStore, compact_early, read_events, run_lives, seeds
from support.operations.commands import Operator, back_up
from support.operations.hardships import Hardships, check_no_orphans, settle_dead_letters
from support.operations.invariants import check_always, check_at_rest, list_runs
from support.operations.model import Model
from support.operations.outside import Files, Service, now
from support.world import CrashError, document

DEFAULT_SEEDS = 10
LIVES = 10
COMMANDS_PER_LIFE = 20
RETAIN_RUNS_S = 90
SETTLE_S = 200
"""Long enough for two scheduled runs, and then for the events that they have read to expire."""

MUST_HAPPEN = {
    "apply: changed",
    "apply: unchanged",
    "apply refused: retention_shortened",
    "cancel of chore",
    "cancel of chore.child",
    "cancel of document",
    "cancel of feed",
    "deleting cut short",
    "disk full",
    "dry run: refused",
    "events of in expired",
    "events of labels expired",
    "isolated: run",
    "memory short",
    "overrun",
    "repeated after a crash",
    "rerun of chore",
    "rerun of chore.child",
    "rerun of feed",
    "rerun of tally",
    "rerun refused: already_running",
    "rerun refused: output_would_double",
    "reset refused: output_would_double",
    "reset: changed",
    "restore",
    "resume of feed",
    "runs deleted",
    "shortened",
    "stop of feed",
    "submit refused: already_running",
    "submit refused: retention_shortened",
}
"""What the default seeds must reach between them, or the checks would prove nothing."""


@dataclass
class Backup:
    """A backup's file, and what was known when it was begun."""

    file: Path
    model: Model
    instances: set[str]
    copied: set[int]
    """The lines that were in the stream `out`."""


class Simulation:
    """One server's lives: commands, waits, backups and restores, with checks in between."""

    def __init__(self, seed, root, seen, hardships):
        root.mkdir()
        self.rng = random.Random(seed)
        self.folder = root / "data"
        self._root = root
        self._seen = seen
        self._hardships = hardships
        self._files = Files(root)
        self._service_rng = random.Random(seed)
        self._service = Service(self._draw_delay_s)
        self._operator = Operator(self.rng, self._files, Model(), seen)
        self._backup = None
        self._restores = 0
        self._repeatable = Counter()
        self._runs = set()

    async def live(self, is_calm):
        if self._backup and self.rng.random() < 0.15:
            await self._restore()
        store = DyingStore(self.folder, self.rng)
        self._hardships.begin_life(store, is_calm)
        try:
            await self._serve(store, is_calm)
        finally:
            self._hardships.end_life()
        check_no_orphans(self.folder)

    async def _serve(self, store, is_calm):
        asyncio.get_running_loop().set_default_executor(MarkingExecutor())  # As a server does.
        if await store.runs(RunFilter(states=(DELETED,)), 1):
            self._seen["deleting cut short"] += 1
        if not is_calm and not self._hardships.has_fatal_work:
            store.fail_after(self.rng.randrange(self.rng.choice([4, 30, 300, 600, 600])))
        settings = headrace.Settings(self._files.config, RETAIN_RUNS_S)
        async with headrace.embed(self.folder, settings=settings, now=now, store=store) as node:
            self._service.register(node)
            self._hardships.attach(node)
            await self._operator.catch_up(node)
            await self._check(node)
            if is_calm:
                await self._finish(node)
                return
            for _ in range(COMMANDS_PER_LIFE):
                await self._step(node, store)

    def _draw_delay_s(self, verb):
        return self._service_rng.choice([0, 0.1, 3])

    async def _step(self, node, store):
        if self.rng.random() < 0.05:
            await self._back_up(node)
        if self.rng.random() < 0.05:
            store.fail_after(self.rng.randrange(3))  # A crash in mid-command, or just after it.
        if self.rng.random() < 0.02:
            await self._operator.cancel_chores(node)
            store.fail_after(0)  # A crash while their instances are being destroyed.
        self._hardships.draw()
        await self._operator.resume_isolated(node)
        await self._operator.give_any_command(node)
        await self._check(node)
        await asyncio.sleep(self.rng.choice([0, 0, 0.01, 1, 1, 4, 15]))
        await self._check(node)

    async def _check(self, node):
        model = self._operator.model
        expired = model.expired.copy()
        await check_always(node, model, self._files)
        for stream in model.expired - expired:
            self._seen[f"events of {stream} expired"] += 1
        runs = {run["id"] for run in await list_runs(node)}
        self._seen["runs deleted"] += len(self._runs - runs)
        self._runs = runs

    async def _finish(self, node):
        await self._operator.put_all_to_work(node)
        await asyncio.sleep(SETTLE_S)
        await self._check(node)
        self._seen["overrun"] += await settle_dead_letters(node, self._operator.model)
        await check_at_rest(node, self._operator.model, self._files, self._repeatable)
        assert self._service.instances == set()

    async def _back_up(self, node):
        file = self._root / "backup.tar"
        model = deepcopy(self._operator.model)
        instances = set(self._service.instances)
        copied = {event["n"] for event in await read_events(node, "out")}
        await back_up(node, file)
        self._backup = Backup(file, model, instances, copied)

    async def _restore(self):
        """Give up the data directory, and go on from the last backup in a new one."""
        backup = self._backup
        self._restores += 1
        self.folder = self._root / f"restored-{self._restores}"
        findings = await maintenance.restore(backup.file, self.folder, None, set_aside=False)
        assert findings.losses == []
        self._seen["restore"] += 1
        self._operator.go_back_to(deepcopy(backup.model))
        self._runs = set()
        # The restored store cannot know of the instances that were made after its backup.
        self._service.instances &= backup.instances
        # The sink may deliver these lines again, and must then raise an incident.
        delivered = self._files.delivered()
        self._repeatable |= Counter({n: delivered[n] for n in delivered if n not in backup.copied})


@pytest.mark.long
def test_operating_a_server_neither_loses_nor_doubles_data(tmp_path, monkeypatch, subtests):
    compact_early(monkeypatch, rows=10)
    monkeypatch.setattr("headrace_services.connectors.files.source.POLL_S", 1.0)
    seen = Counter()
    chosen = seeds(f"1-{DEFAULT_SEEDS}")
    for seed in chosen:
        with subtests.test(seed=seed), monkeypatch.context() as patch:
            hardships = Hardships(seed, patch, seen)
            run_lives(Simulation(seed, tmp_path / str(seed), seen, hardships), seed, LIVES)
    print(*sorted(seen.items()), sep="\n")  # Shown with -s, or on a failure.
    if len(chosen) >= DEFAULT_SEEDS:
        assert MUST_HAPPEN - set(+seen) == set()


def test_a_failed_commit_ends_a_program_that_is_in_mid_command(tmp_path):
    async def program():
        store = FailingStore(tmp_path, random.Random(1))
        async with headrace.embed(tmp_path, now=now, store=store) as node:
            run = await node.submit(document('<wait signal="go"/>'))
            async with node.runs.hold(run["id"]) as held:
                store.fail_after(0)
                held.signal("other", None)
                await asyncio.sleep(10)

    async def bounded():
        with pytest.raises((CrashError, StoreError)):
            async with asyncio.timeout(60) as deadline:
                await program()
        assert not deadline.expired()

    asyncio.run(bounded(), loop_factory=VirtualTimeLoop)
