"""Turns the options of `headrace run` into a plan, and finds their mistakes before the job starts."""

import graphlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from headrace import mocking
from headrace.cli.service_import import load_service
from headrace.config import Config
from headrace.language import UsageError
from headrace_broker.kit.service import Service
from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Activity, Condition, Parallel, Pipeline, Wait
from headrace_dscl.elements.common import Step
from headrace_dscl.elements.warehouse import Cube
from headrace_dscl.errors import DocumentError, InvalidError, suggest
from headrace_dscl.network import Network
from headrace_dscl.values import from_setting
from headrace_engine.runtime.stream_ends import writers
from headrace_engine.stages import ALERT_HISTORY, ALERTS, BUILT_IN, DEAD_LETTERS


class Plan(Struct):
    """The checked options of one `headrace run` command."""

    network: Network
    inputs: dict[str, str]
    """By stream: the path of its file."""
    outputs: list[tuple[str, str]]
    """Pairs of a stream and a path."""
    services: list[tuple[str, str | Service]]
    values: dict[str, Any]
    signals: list[tuple[str, Any]]
    config: Config
    arrivals: dict[str, str] = {}
    """By stream: the column that says when each event arrived."""
    reuse: Path | None = None
    """The data directory of an earlier job, whose results are to be reused."""
    memory_bytes: int | None = None


def plan(
    network: Network,
    dead_letters: str | None = None,
    config: Config = Config(),  # noqa: B008  # It is frozen.
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    services: Sequence[str] = (),
    values: Sequence[str] = (),
    signals: Sequence[str] = (),
    mocks: Sequence[str] = (),
    arrivals: Sequence[str] = (),
) -> Plan:
    """Parse and check the options, or raise `UsageError`."""
    if unknown := config.unknown_channels(network):
        raise DocumentError(network.file, unknown)
    files = _pairs("--input", "STREAM=FILE", inputs)
    targets = _pairs("--output", "STREAM=FILE", outputs)
    if dead_letters:
        targets.append((DEAD_LETTERS, dead_letters))
    providers = _pairs("--service", "NAME=URL or NAME=module:attr", services)
    replayed = dict(_pairs("--arrival", "STREAM=COLUMN", arrivals))
    try:
        mocked = mocking.services(mocks)
    except InvalidError as error:
        raise UsageError(f"--mock: {error.message}; {error.hint}") from None
    problems = [
        *(
            _unknown("--arrival: no --input is named", n, dict(files))
            for n in replayed.keys() - dict(files).keys()
        ),
        *_stream_problems(network, files, targets, config),
        *_file_problems([*files, ("", network.file)], targets),
        *_service_problems(network, [*mocked, *dict(providers), *config.services]),
    ]
    if problems:
        raise UsageError("\n  and ".join(problems))
    provided = [(name, _provider(name, where)) for name, where in providers]
    if both := mocked.keys() & dict(providers).keys():
        raise UsageError(
            f"the service {min(both)!r} has both --mock and --service; mock all its operations, or none"
        )
    provided += mocked.items()
    settings = _pairs("--set", "NAME=VALUE", values, blank=True)
    return Plan(
        network=network,
        inputs=dict(files),
        outputs=targets,
        services=provided,
        values={name: _value(network, name, text) for name, text in settings},
        signals=[
            (name, _signal(network, name, text))
            for name, text in _pairs("--signal", "NAME=JSON", signals)
        ],
        config=config,
        arrivals=replayed,
    )


def _pairs(
    option: str, form: str, given: Sequence[str], blank: bool = False
) -> list[tuple[str, str]]:
    """Split each `NAME=VALUE` of an option. With `blank`, the value may be empty."""
    parts = [text.partition("=") for text in given]
    for name, equals, value in parts:
        if not (name and equals and (value or blank)):
            raise UsageError(f"{option} takes {form}, not {name + equals + value!r}")
    return [(name, value) for name, _, value in parts]


def _unknown(what: str, name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    return f"{what} {name!r}; {suggest(name, names, 'it has ' + (', '.join(names) or 'none'))}"


def _stream_problems(
    network: Network, inputs: list[tuple[str, str]], outputs: list[tuple[str, str]], config: Config
) -> Iterator[str]:
    """Yield what is wrong with the streams that the options and the document name."""
    given = [name for name, _ in inputs]
    sourced = {name for name, stream in network.streams.items() if stream.source}
    sunk = {name for name, stream in network.streams.items() if stream.sink}
    read = {name for pipeline in network.pipelines for name in pipeline.streams_read()}
    written = network.output_streams.get(network.document.composition.id, set())
    for name in {*given, *written} & {*BUILT_IN} - {ALERTS}:
        yield f"the stream {name!r} is Headrace's own, and nothing else may write to it"
    for name in dict.fromkeys(given):
        if given.count(name) > 1:
            yield f"--input names {name!r} twice; join the files, or pipe them to {name}=-"
        if name not in {*read, *sunk, *dict(outputs)} and not network.queries_warehouse:
            yield _unknown("--input: the document reads no stream", name, read)
    cubed = {cube.source for cube in within(network.document, Cube) if network.queries_warehouse}
    tables = config.tables.keys() - _read_as_streams(network)
    provided = {*written, *given, *sourced, *BUILT_IN, *network.views, *tables}
    for name in sorted((read | cubed) - provided):
        yield f"nothing provides the stream {name!r}; add --input {name}=FILE"
    for name, _ in outputs:
        if name not in {*written, *given, *sourced, ALERTS, ALERT_HISTORY, DEAD_LETTERS}:
            yield _unknown("--output: the document writes no stream", name, written)
    if read & {*written, *BUILT_IN}:
        yield from _deadlocks(network)


def _read_as_streams(network: Network) -> set[str]:
    """Return the names that must be streams, as a lookup table of that name would not do."""
    names = set()
    for pipeline in network.pipelines:
        for step in within(pipeline, Step):
            if isinstance(step, Pipeline):
                names.add(step.source)
            elif not getattr(step, "looks_up", False):  # Only some stages of the services have it.
                names.update(step.streams_read())
    return names


def _deadlocks(network: Network) -> Iterator[str]:
    """Yield a problem if pipelines would wait for each other for ever.

    A pipeline ends only after all writers of its stream, so none of those may wait for it. This
    looks for a cycle in the graph of which start or end of an activity waits for which.
    """
    waits: dict[tuple[str, str], set[tuple[str, str]]] = {}

    def visit(step: Activity) -> None:
        inner = [part for part in step.steps() if isinstance(part, Activity)]
        waits["end", step.id] = {("start", step.id), *(("end", part.id) for part in inner)}
        for index, part in enumerate(inner):
            ordered = not isinstance(step, Parallel | Condition)
            before = [inner[index - 1].id] if index and ordered else part.after
            waits["start", part.id] = {("start", step.id), *(("end", name) for name in before)}
            visit(part)
        if isinstance(step, Pipeline):
            waits["end", step.id] |= {
                ("end", writer.id)
                for name in step.streams_read()
                for writer in writers(network, name)
            }

    visit(network.document.composition)
    try:
        graphlib.TopologicalSorter(waits).prepare()
    except graphlib.CycleError as error:
        names = dict.fromkeys(
            name for _, name in error.args[1] if isinstance(network.steps[name], Pipeline)
        )
        yield (
            f"the pipeline {' and '.join(map(repr, names))} would never end, as a stream ends only "
            "after all its writers have; write to another stream, put the writer first, or put both in a <parallel>"
        )


def _file_problems(inputs: list[tuple[str, str]], outputs: list[tuple[str, str]]) -> Iterator[str]:
    for option, files in ("--input", inputs), ("--output", outputs):
        if [path for _, path in files].count("-") > 1:
            yield f"{option} names - twice, and there is one standard stream"
    taken = {_identity(Path(path)) for _, path in inputs if path != "-"}
    for path in (Path(path) for name, path in inputs if name and path != "-"):
        if path.is_dir() or not os.access(path, os.R_OK):
            yield f"cannot read {path}: {_why_unreadable(path)}"
    for path in (Path(path) for _, path in outputs if path != "-"):
        if path.is_dir():
            yield f"cannot write {path}: it is a directory"
        elif not path.parent.is_dir():
            yield f"cannot write {path}: no such directory"
        elif not os.access(path if path.exists() else path.parent, os.W_OK):
            yield f"cannot write {path}: permission denied"
        elif _identity(path) in taken and not path.is_char_device():
            yield f"cannot write {path}: it is an input, the document, or another output"
        taken.add(_identity(path))


def _why_unreadable(path: Path) -> str:
    if path.is_dir():
        return "it is a directory"
    return "permission denied" if path.exists() else "no such file"


def _identity(path: Path) -> object:
    """Return a value that is equal for two paths of the same file."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()


def _service_problems(network: Network, given: list[str]) -> Iterator[str]:
    for name in sorted(network.services - set(given)):
        yield f"nothing provides the service {name!r}; add --service {name}=URL or =module:attr, or declare it in headrace.toml"


def _provider(name: str, where: str) -> str | Service:
    if where.startswith(("http://", "https://")):
        return where
    if not where.rpartition(":")[2].isidentifier() or ":" not in where:
        raise UsageError(
            f"--service {name} needs a URL that starts with http:// or https://, or module:attr"
        )
    try:
        return load_service(where)
    except UsageError as error:
        raise UsageError(f"--service {name}: {error}") from None


def _value(network: Network, name: str, text: str) -> Any:
    declared = network.document.declared
    if name not in declared:
        raise UsageError(_unknown("--set: the document has no variable", name, declared))
    try:
        return from_setting(text, declared[name].type)
    except InvalidError as error:
        raise UsageError(f"--set {name}: {error.message}") from None


def _signal(network: Network, name: str, text: str) -> Any:
    awaited = {
        step.signal for step in network.steps.values() if isinstance(step, Wait) and step.signal
    }
    if name not in awaited:
        raise UsageError(_unknown("--signal: the document waits for no signal", name, awaited))
    return _json(f"--signal {name}", text)


def _json(option: str, text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError, RecursionError:
        raise UsageError(f"{option}: {text!r} is not JSON; text goes in double quotes") from None
