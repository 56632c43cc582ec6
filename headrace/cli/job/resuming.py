"""Resuming a job: what earlier commands gave a data directory, and whether this command fits that.

Running the same command again resumes its run. A changed document or `--set` is applied to the run,
and a new `--signal` is sent. A changed input file is refused.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from headrace.cli.job.options import Plan
from headrace.language import UsageError
from headrace.runtime import Runtime, RuntimeOptions, open_runtime
from headrace_broker.broker import Broker
from headrace_dscl.network import fingerprint
from headrace_engine.runtime.change import change
from headrace_engine.storage import RunFilter, StoreError
from headrace_engine.storage.directory import DATABASE
from headrace_engine.storage.keys import JobKey, Owner
from headrace_engine.storage.sqlite import SqliteStore
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.workflow import reuse
from headrace_engine.workflow.lifecycle import ENDED, ConflictError, State
from headrace_engine.workflow.run import Run

_START_AFRESH = "to start afresh, use a new --data"


class CommandRecord(msgspec.Struct):
    """What the commands so far have given this data directory. It is stored there."""

    inputs: dict[str, str]
    """By stream: the digest of its file."""
    values: dict[str, Any]
    signals: list[tuple[str, Any]]
    written: list[tuple[str, str]]
    """The stream and the path of each output that is complete."""
    arrivals: dict[str, str] = {}


async def find_or_create_run(
    runtime: Runtime, plan: Plan, tree: StateTree
) -> tuple[Run, CommandRecord]:
    """Return the data directory's run, changed as the plan asks, or else a new one."""
    engine = runtime.engine
    repository = runtime.scheduler.repository
    digests = asyncio.gather(*(engine.work(_file_digest, path) for path in plan.inputs.values()))
    if plan.inputs:
        _ = engine.log  # Arrow is imported while the files are read.
    inputs = dict(zip(plan.inputs, await digests, strict=True))
    if given := tree.get(JobKey.GIVEN, CommandRecord):
        (record,) = await engine.store.runs(RunFilter(id=tree.get(JobKey.RUN, str)), 1)
        run = await repository.load(record)
        _check_inputs(run, given, plan, inputs)
        _change_as_planned(runtime, run, given, plan)
    elif await engine.store.runs(RunFilter(), 1):
        raise UsageError(f"the data directory is a server's; {_START_AFRESH}")
    else:
        results = await _results_in(plan.reuse) if plan.reuse else {}
        run = repository.create(plan.network, plan.values)
        reuse.give(results, run)
        given = CommandRecord({}, {}, [], [], plan.arrivals)
        tree.set(JobKey.RUN, run.id)
    given.inputs |= inputs
    given.values = plan.values
    return run, given


def send_new_signals(run: Run, given: CommandRecord, plan: Plan) -> list[tuple[str, Any]]:
    """Send and return the signals that no earlier command has sent, so that none goes twice."""
    sent = list(given.signals)
    new = []
    for signal in plan.signals:
        if signal in sent:
            sent.remove(signal)
        else:
            new.append(signal)
    if run.state not in ENDED:
        for name, value in new:
            run.signal(name, value)
    given.signals += new
    return new


def _check_inputs(run: Run, given: CommandRecord, plan: Plan, inputs: dict[str, str]) -> None:
    """Refuse a command for another document, or with other files, than the run began with."""
    if run.network.name != plan.network.name and plan.network.document.name:
        raise UsageError(
            f"the data directory holds a run of {run.network.name!r}, not of {plan.network.name!r}; {_START_AFRESH}"
        )
    for name, digest in inputs.items():
        if given.inputs.get(name, digest) != digest:
            raise UsageError(
                f"the input {plan.inputs[name]} has changed since this run started; {_START_AFRESH}"
            )
    for name in inputs.keys() - given.inputs.keys():
        if name in run.engine.heads.values:
            raise UsageError(f"the stream {name!r} has begun without an --input; {_START_AFRESH}")
    if given.arrivals != plan.arrivals:
        raise UsageError(f"--arrival has changed since this run started; {_START_AFRESH}")


def _change_as_planned(runtime: Runtime, run: Run, given: CommandRecord, plan: Plan) -> None:
    """Apply a changed document and changed `--set` values to the run."""
    values = {
        name: value
        for name, value in plan.values.items()
        if name not in given.values or given.values[name] != value
    }
    same = fingerprint(run.network.document) == fingerprint(plan.network.document)
    if run.state is State.FINISHED and not (same and plan.values == given.values):
        raise UsageError(
            f"this run has finished, and {'--set' if same else 'the document'} has changed since; {_START_AFRESH}"
        )
    if not same or values:
        with explaining_conflicts():
            change(runtime.scheduler.environment, run, plan.network, values)


@contextmanager
def explaining_conflicts() -> Iterator[None]:
    """Turn a refused change into advice for the command line."""
    try:
        yield
    except ConflictError as error:
        raise UsageError(
            f"the document has changed, and {error}; undo that, or {_START_AFRESH}"
        ) from None


async def _results_in(data: Path) -> dict[str, list[reuse.ReusableResult]]:
    """Return the results that `--reuse` takes from another job's data directory."""
    if not (data / DATABASE).exists():
        raise UsageError(f"--reuse: {data} is no data directory")
    try:
        async with open_runtime(SqliteStore(data), Broker(), RuntimeOptions()) as runtime:
            engine = runtime.engine
            if not (run_id := (await engine.load_tree(Owner.JOB)).get(JobKey.RUN, str)):
                raise UsageError(f"--reuse: {data} is a server's; use `headrace rerun`")
            (record,) = await engine.store.runs(RunFilter(id=run_id), 1)
            return reuse.reusable(
                await runtime.scheduler.repository.load(record),
                await engine.store.attempts(run_id),
                (),
            )
    except StoreError as error:
        raise UsageError(f"--reuse: {error}") from None


def _file_digest(path: str) -> str:
    """Return a hash of an input file, or a constant for an input that cannot be read twice."""
    if path == "-" or not Path(path).is_file():
        return "a pipe"
    with Path(path).open("rb") as file:
        # In large parts, as this thread waits for the GIL after each while Arrow is imported.
        digest = xxhash.xxh3_128()
        part = memoryview(bytearray(2**24))
        while size := file.readinto(part):
            digest.update(part[:size])
    return digest.hexdigest()
