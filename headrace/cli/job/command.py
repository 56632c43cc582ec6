"""The process around a job: its data directory, event loop, OS signals, output and exit status."""

import asyncio
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop

from headrace.cli.job import progress, summary
from headrace.cli.job.job import Job, open_job
from headrace.cli.job.options import Plan
from headrace.language import UsageError
from headrace_broker.broker import Broker
from headrace_broker.memory.budget import MemoryBudget
from headrace_broker.secrets import names_a_secret
from headrace_broker.signatures import mismatches
from headrace_dscl import decimals
from headrace_dscl.declare import within
from headrace_dscl.elements.handlers import Alternative
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.errors import InvalidError
from headrace_engine.storage import StoreError
from headrace_engine.storage.directory import clear_scratch
from headrace_engine.storage.spilling import SpillSpace
from headrace_engine.storage.sqlite import SqliteStore
from headrace_engine.tasks import task_group
from headrace_engine.virtual_time import VirtualTimeLoop
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.view import view

if TYPE_CHECKING:
    from headrace_broker.provision import Provision

Watcher = Callable[[Job], Coroutine[None, None, None]]
_SHOW_CURSOR = "\x1b[?25h"
"""The progress bar hides the terminal's cursor."""


def run(
    plan: Plan,
    data: Path | None,
    as_json: bool,
    stdout: int,
    watcher: Watcher = progress.watch,
    virtual_time: bool = False,
) -> int:
    """Carry out a plan, and return the exit status. `watcher` runs beside the job until it ends."""
    if as_json and any(path == "-" for _, path in plan.outputs):
        raise UsageError(
            "--json and an output named - would share standard output; write the stream to a file"
        )
    started = time.monotonic()
    broker = Broker(memory=MemoryBudget(plan.memory_bytes))
    provisions = _provide_services(broker, plan, virtual_time)
    directory = data or _scratch_directory()
    resume_command = _command_line([] if data else ["--data", str(directory)])
    store = _open_store(directory)
    clear_scratch(directory)
    if virtual_time:
        watcher = progress.in_virtual_time
    try:
        with _event_loop(broker, virtual_time) as (runner, now):
            opening = open_job(store, broker, plan, now, stdout, SpillSpace(directory))
            starts = [partial(each.start, now, not virtual_time) for each in provisions]
            job = runner.run(_carry_out(opening, resume_command, watcher, starts))
    except StoreError as error:
        advice = f"To go on from the last commit: {resume_command}"
        print(f"headrace: {error}\n{advice}", file=sys.stderr)
        return 1
    if not data and not _needs_directory(job):
        shutil.rmtree(directory)
    print(summary.summary(job, time.monotonic() - started, resume_command), file=sys.stderr)
    if as_json:
        _write_json(job, stdout)
    return _exit_status(job)


def _open_store(directory: Path) -> SqliteStore:
    try:
        return SqliteStore(directory)
    except StoreError as error:
        raise UsageError(str(error)) from None


@contextmanager
def _event_loop(
    broker: Broker, virtual_time: bool
) -> Iterator[tuple[asyncio.Runner, Callable[[], float]]]:
    """Open the job's event loop, and yield its runner and the wall clock that goes with it."""
    if not virtual_time:
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            yield runner, time.time
        return
    with asyncio.Runner(
        loop_factory=partial(VirtualTimeLoop, 0.0, broker.calls_under_way)
    ) as runner:
        origin = time.time()
        elapsed = runner.get_loop().time
        yield runner, lambda: origin + elapsed()


def _needs_directory(job: Job) -> bool:
    """Return whether the job can be resumed, or has dead letters that are in no file."""
    if not (job.is_complete or job.run.state is State.CANCELLED):
        return True
    return bool(job.dead_letters) and not summary.dead_letter_file(job)


def _write_json(job: Job, stdout: int) -> None:
    """Write what `--json` shows: the run object, and what else has happened in the job."""
    result = {
        **view(job.run),
        "dead_letters": job.dead_letters,
        "incidents": [
            {"name": incident.name, "key": incident.key, "message": incident.message}
            for incident in job.engine.incidents
        ],
        "diagnoses": job.diagnosis["diagnoses"],
        "children": {str(state): count for state, count in job.children.states.items()},
    }
    with os.fdopen(stdout, "wb", closefd=False) as out:
        out.write(decimals.encode(result) + b"\n")


def _exit_status(job: Job) -> int:
    if job.is_complete:
        return 3 if job.dead_letters or any(job.engine.incidents) else 0
    return 2 if summary.input_is_at_fault(job) else 1


def _command_line(more: list[str]) -> str:
    """Return this command with more arguments. Its credentials are shown only on a terminal."""
    arguments = ["headrace", *sys.argv[1:], *more]
    if not sys.stderr.isatty():
        arguments = [_without_credentials(argument) for argument in arguments]
    return shlex.join(arguments)


def _without_credentials(argument: str) -> str:
    def hide_value(pair: re.Match[str]) -> str:
        return f"{pair[1]}=[secret]" if names_a_secret(pair[1]) else pair[0]

    if "://" not in argument:
        return argument
    argument = re.sub(r"(?<=://)[^/]*@", "[secret]@", argument)
    return re.sub(r"(?<=[?&])([^=&]+)=[^&#]*", hide_value, argument)


def claim_stdout() -> int:
    """Keep standard output for results: from here on, what a service prints goes to standard error."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    return stdout


def _provide_services(broker: Broker, plan: Plan, virtual_time: bool) -> list[Provision]:
    """Give the broker what the command line names. The rest comes from headrace.toml."""
    network = plan.network
    given = dict(plan.services)
    for name, provider in plan.services:
        try:
            broker.provide(name, provider)
        except InvalidError as error:
            raise UsageError(f"--service {name}: {error.message}; {error.hint}") from None
    # A stage with a misspelt operation would make a dead letter of every row.
    for step, problem in mismatches(network, broker.registry.offers):
        if isinstance(step, InvokeStage) and not step.handlers:
            raise UsageError(f"{network.file}:{step.line}: {problem.message}; {problem.hint}")
    named = {*network.services, *(term.target for term in within(network.document, Alternative))}
    # A physical document names a declared service by its URL.
    if network.urls:
        named |= {name for name, known in plan.config.services.items() if known.url or known.wsdl}
    named -= given.keys()
    for name in named.intersection(plan.config.services):
        if virtual_time and plan.config.services[name].pool:
            raise UsageError(
                f"--virtual-time starts no pool; give {name!r} a --mock or a --service"
            )
    return plan.config.provisions(broker.registry, named)


def _scratch_directory() -> Path:
    """Make a data directory that survives a reboot, which the system's temporary ones may not."""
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
    opening: AbstractAsyncContextManager[Job],
    resume_command: str,
    watcher: Watcher,
    starts: Sequence[Callable[[], None]],
) -> Job:
    """Open and run the job. A first Ctrl-C stops it gracefully, and a second exits at once."""
    job: Job | None = None

    def interrupt() -> None:
        if job and job.stop():
            print(
                "\nStopping: calls under way may finish. Press Ctrl-C again to leave at once.",
                file=sys.stderr,
            )
        else:
            # Nothing is lost: this is no worse than a crash.
            if sys.stderr.isatty():
                sys.stderr.write(_SHOW_CURSOR)
            print(f"\nStopped. To resume: {resume_command}", file=sys.stderr, flush=True)
            os._exit(1)

    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, interrupt)
    async with opening as opened, task_group() as tasks:
        job = opened
        for start in starts:
            start()
        watching = tasks.create_task(watcher(job))
        await job.go()
        watching.cancel()
        await job.diagnose()
    return job
