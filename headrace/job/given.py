"""What a command gives a data directory, and whether that fits the run which is there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from headrace.job.options import Plan
from headrace.language import VOCABULARY, UsageError
from headrace_broker.broker import Broker
from headrace_dscl.network import fingerprint
from headrace_engine.engine import Engine
from headrace_engine.runtime.change import change
from headrace_engine.storage import RunFilter, StoreError
from headrace_engine.storage.directory import DATABASE
from headrace_engine.storage.keys import JobKey, Owner
from headrace_engine.storage.sqlite import SqliteStore
from headrace_engine.workflow import reuse
from headrace_engine.workflow.lifecycle import ConflictError, State
from headrace_engine.workflow.run import Run

ANEW = "to start afresh, use a new --data"


class Given(msgspec.Struct):
    """What the command has given this data directory so far."""

    inputs: dict[str, str]
    """By stream: the digest of its file."""
    values: dict[str, Any]
    signals: list[tuple[str, Any]]
    written: list[tuple[str, str]]
    """The outputs that are complete."""
    arrivals: dict[str, str] = {}


def take_up(run: Run, given: Given, plan: Plan, inputs: dict[str, str]) -> None:
    if run.network.name != plan.network.name and plan.network.document.name:
        raise UsageError(
            f"the data directory holds a run of {run.network.name!r}, not of {plan.network.name!r}; {ANEW}"
        )
    for name, digest in inputs.items():
        if given.inputs.get(name, digest) != digest:
            raise UsageError(
                f"the input {plan.inputs[name]} has changed since this run started; {ANEW}"
            )
    for name in inputs.keys() - given.inputs.keys():
        if name in run.engine.heads.values:
            raise UsageError(f"the stream {name!r} has begun without an --input; {ANEW}")
    if given.arrivals != plan.arrivals:
        raise UsageError(f"--arrival has changed since this run started; {ANEW}")
    values = {
        name: value
        for name, value in plan.values.items()
        if name not in given.values or given.values[name] != value
    }
    same = fingerprint(run.network.document) == fingerprint(plan.network.document)
    if run.state is State.FINISHED and not (same and plan.values == given.values):
        raise UsageError(
            f"this run has finished, and {'--set' if same else 'the document'} has changed since; {ANEW}"
        )
    if not same or values:
        with explained():
            change(run, plan.network, values)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except ConflictError as error:
        raise UsageError(f"the document has changed, and {error}; undo that, or {ANEW}") from None


async def results_in(data: Path) -> dict[str, list[reuse.ReusableResult]]:
    if not (data / DATABASE).exists():
        raise UsageError(f"--reuse: {data} is no data directory")
    try:
        async with Engine.open(SqliteStore(data), Broker(), VOCABULARY) as engine:
            if not (run_id := (await engine.load_tree(Owner.JOB)).get(JobKey.RUN, str)):
                raise UsageError(f"--reuse: {data} is a server's; use `headrace rerun`")
            (record,) = await engine.store.runs(RunFilter(id=run_id), 1)
            return reuse.reusable(
                await engine.load(record), await engine.store.attempts(run_id), ()
            )
    except StoreError as error:
        raise UsageError(f"--reuse: {error}") from None


def digest_of(path: str) -> str:
    if path == "-" or not Path(path).is_file():
        return "a pipe"
    with Path(path).open("rb") as file:
        # In large parts, as this thread waits for the GIL after each while Arrow is imported.
        digest, part = xxhash.xxh3_128(), memoryview(bytearray(2**24))
        while size := file.readinto(part):
            digest.update(part[:size])
    return digest.hexdigest()
