"""The process around a job: its data directory, its signals, its streams and its exit status."""

import asyncio
import os
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path

import msgspec
import uvloop

from headrace.job import progress, summary
from headrace.job.job import Job
from headrace.job.options import Plan
from headrace.language import VOCABULARY, UsageError
from headrace_broker.broker import Broker
from headrace_broker.faults import FailedError
from headrace_engine.engine import Engine
from headrace_engine.leaping import LeapingLoop
from headrace_engine.lifecycle import State
from headrace_engine.store import StoreError
from headrace_engine.store.sqlite import SqliteStore
from headrace_engine.tasks import task_group
from headrace_engine.view import view

Watcher = Callable[[Job], Coroutine[None, None, None]]


def run(
    plan: Plan,
    data: Path | None,
    as_json: bool,
    stdout: int,
    watcher: Watcher = progress.watch,
    virtual_time: bool = False,
) -> int:
    """Carry out a plan, and give the exit status. `watcher` runs beside it until it ends."""
    if as_json and any(path == "-" for _, path in plan.outputs):
        raise UsageError(
            "--json and an output named - would share standard output; write the stream to a file"
        )
    broker, started = _broker(plan), time.monotonic()
    directory = data or _scratch_directory()
    again = shlex.join(["headrace", *sys.argv[1:], *([] if data else ["--data", str(directory)])])
    try:
        store = SqliteStore(directory)
    except StoreError as error:
        raise UsageError(str(error)) from None
    try:
        loop = (
            partial(LeapingLoop, 0.0, lambda: broker.calls_under_way)
            if virtual_time
            else uvloop.new_event_loop
        )
        with asyncio.Runner(loop_factory=loop) as runner:
            origin, clock = time.time(), runner.get_loop().time
            now = (lambda: origin + clock()) if virtual_time else time.time
            job = runner.run(
                _carry_out(
                    Engine.open(store, broker, VOCABULARY, now),
                    plan,
                    stdout,
                    again,
                    progress.in_virtual_time if virtual_time else watcher,
                )
            )
    except StoreError as error:
        print(f"headrace: {error}\nTo go on from the last commit: {again}", file=sys.stderr)
        return 1
    finished = job.run.state is State.FINISHED and not job.trouble
    if not data and finished and not (job.dead_letters and not summary.dead_letter_file(job)):
        shutil.rmtree(directory)
    print(summary.summary(job, time.monotonic() - started, again), file=sys.stderr)
    if as_json:
        with os.fdopen(stdout, "wb", closefd=False) as out:
            out.write(
                msgspec.json.encode(view(job.run) | {"dead_letters": job.dead_letters}) + b"\n"
            )
    if finished:
        return 3 if job.dead_letters else 0
    return 2 if summary.input_is_at_fault(job) else 1


def claim_stdout() -> int:
    """Keep standard output for results: from here on, what a service prints goes to standard error."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    return stdout


def _broker(plan: Plan) -> Broker:
    broker = Broker()
    for name, provider in plan.services:
        try:
            broker.provide(name, provider)
        except FailedError as error:
            raise UsageError(
                f"--service {name}: {error.fault.message}; {error.fault.hint}"
            ) from None
    return broker


def _scratch_directory() -> Path:
    """A new directory that outlasts a restart, as the system's temporary ones may not."""
    import platformdirs

    parent = platformdirs.user_state_path("headrace")
    try:
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="run-", dir=parent))
    except OSError as error:
        raise UsageError(
            f"cannot keep state in {parent}: {error.strerror}; name a directory with --data"
        ) from None


async def _carry_out(
    opening: AbstractAsyncContextManager[Engine],
    plan: Plan,
    stdout: int,
    again: str,
    watcher: Watcher,
) -> Job:
    job: Job | None = None

    def interrupt() -> None:
        if job and job.run.state is State.RUNNING:
            print(
                "\nStopping: calls under way may finish. Press Ctrl-C again to leave at once.",
                file=sys.stderr,
            )
            job.run.stop()
        else:
            # Nothing is lost: this is no worse than a crash.
            print(
                "\x1b[?25h" * sys.stderr.isatty() + f"\nStopped. To resume: {again}",
                file=sys.stderr,
                flush=True,
            )
            os._exit(1)

    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, interrupt)
    async with opening as engine, task_group() as tasks:
        job = await Job.open(engine, plan, stdout)
        watching = tasks.create_task(watcher(job))
        await job.go()
        watching.cancel()
    return job
