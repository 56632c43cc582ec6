"""The process that runs queries. It ends if one goes beyond its memory or its time."""

import io
import os
import re
import resource
import signal
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import duckdb
import msgspec
import pyarrow as pa

from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions.sql import named, quote
from headrace_engine.questions import ABSENT
from headrace_engine.rows import duck, jsonrows, tables
from headrace_engine.rows.tables import Table
from headrace_engine.storage.segment_store import SegmentStore
from headrace_services.formats.writers import Writer
from headrace_services.warehouse import fence, memory
from headrace_services.warehouse.cubes import Cubes
from headrace_services.warehouse.messages import Format, Limits, Needs, Refusal, Request
from headrace_services.warehouse.relations import Relations, Source

_PART_ROWS = 2**15
_AS_TEXT = ("UHUGEINT", "BIGNUM", "BIT", "TIME WITH TIME ZONE")
"""Arrow would get these as something else."""
_BESIDE_BYTES = 768 * 2**20
"""For Python, the tails, the answer's text, and what DuckDB does not count."""
_encode = msgspec.msgpack.Encoder().encode


class Worker:
    def __init__(self, pipe: Connection, segment_store: SegmentStore, limits: Limits) -> None:
        self._pipe, self._limits = pipe, limits
        self._db = db = duckdb.connect(
            config=duck.SETTINGS
            | {
                "threads": min(os.cpu_count() or 1, 8),
                "memory_limit": f"{limits.memory_mib}MiB",
                "temp_directory": "",
                "enable_external_access": True,
            }
        )
        if segment_store.is_remote:
            from fsspec.implementations.arrow import ArrowFSWrapper

            db.register_filesystem(ArrowFSWrapper(segment_store.system))
        db.execute(f"""
            SET TimeZone = 'UTC'; SET parquet_metadata_cache = true; SET enable_progress_bar = false;
            SET enable_external_file_cache = false; SET allowed_directories = [{quote(segment_store.url_of(""))}];
            SET enable_external_access = false; SET lock_configuration = true
        """)
        self._relations, self._cubes = Relations(db, segment_store), Cubes(db)

    def serve(self) -> None:
        while True:
            request = msgspec.msgpack.decode(self._pipe.recv_bytes(), type=Request)
            signal.setitimer(signal.ITIMER_REAL, self._limits.timeout_s)
            end = None
            try:
                for part in _formatted(self._answer(request), request.format):
                    self._pipe.send_bytes(_encode(part))
            except InvalidError as error:
                end = Refusal(error.message, error.hint)
            except (
                duckdb.Error,
                duck.SqlError,
                pa.ArrowException,
                OSError,
                ValueError,
                MemoryError,
                RecursionError,
            ) as error:
                end = _explained(error)
            self._pipe.send_bytes(_encode(end))
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _prepare(self, wanted: list[str], request: Request) -> None:
        names = fence.in_order(self._db, wanted, request.views, [*request.views, *request.names])
        self._relations.make_room(names)
        had = {name: self._relations.get(name) for name in names if name not in request.views}
        self._pipe.send_bytes(_encode(Needs({n: r.version if r else "" for n, r in had.items()})))
        # The wait for an input to end, or for compaction, is not the query's time.
        left_s, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        sources = msgspec.msgpack.decode(self._pipe.recv_bytes(), type=dict[str, Source])
        signal.setitimer(signal.ITIMER_REAL, left_s)
        for name in names:
            if name in sources:
                self._relations.define(name, sources[name])
            elif name in request.views:
                self._relations.forget(name)
                self._db.execute(f"CREATE OR REPLACE VIEW {named(name)} AS {request.views[name]}")

    def _answer(self, request: Request) -> Iterator[Table]:
        question, known = request.question, [*request.views, *request.names]
        parameters: Any
        notes = None
        if request.cube:
            if not (source := fence.resolve(request.cube.source, known)):
                raise fence.unknown(request.cube.source, known)
            self._prepare([source], request)
            sql, parameters, absent = self._cubes.select(
                request, source, self._relations.get(source)
            )
            notes = {ABSENT: msgspec.json.encode(absent)} if absent else None
        else:
            select = fence.Select(self._db, sql := question.sql, known)
            for name in select.parameters - question.variables.keys():
                raise InvalidError(f"the query has no value for ${name}", "give it as a variable")
            self._prepare(select.reads, request)
            parameters = {name: question.variables[name] for name in select.parameters}
        result = self._db.sql(sql, params=parameters or None)
        about = list(zip(result.columns, map(str, result.types), strict=True))
        if any(kind in _AS_TEXT for _, kind in about):
            listed = (
                f"#{n}" + "::VARCHAR" * (kind in _AS_TEXT) + f" AS c{n}"
                for n, (_, kind) in enumerate(about, 1)
            )
            result = result.project(", ".join(listed))
        reader, count = result.to_arrow_reader(_PART_ROWS), 0
        for batch in reader:
            if (count := count + len(batch)) > self._limits.rows:
                hint = "add a LIMIT, or raise rows in [query] of headrace.toml"
                raise InvalidError(f"the answer has over {self._limits.rows:,} rows", hint)
            yield _plain(pa.table(batch), about).replace_schema_metadata(notes)
        if not count:
            yield _plain(pa.Table.from_batches([], reader.schema), about).replace_schema_metadata(
                notes
            )


def _plain(rows: Table, about: list[tuple[str, str]]) -> Table:
    """In the types that streams have, and with no name twice."""
    columns: dict[str, Any] = {}
    for values, (name, kind) in zip(rows.columns, about, strict=True):
        while name in columns:
            name += "_"
        if kind == "JSON[]":
            values = duck.query("SELECT to_json(CAST(c AS JSON[])) AS j FROM t", {"c": values})["j"]
        elif kind.startswith("MAP"):
            values = duck.query("SELECT to_json(c) AS j FROM t", {"c": values})["j"]
        columns[name] = tables.as_json(values) if kind == "JSON" else values
    return tables.normalise(pa.table(columns))


class _Sink(io.RawIOBase):
    """A file that hands over what has been written so far."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._parts.append(bytes(data))
        return len(self._parts[-1])

    def taken(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)


def _formatted(parts: Iterator[Table], form: Format) -> Iterator[bytes]:
    """In parts of a MiB or more, so that a short answer fails before it has begun."""
    held = b""
    for part in _written(parts, form):
        if len(held) >= 2**20:
            yield held
            held = b""
        held += part
    yield held


def _written(parts: Iterator[Table], form: Format) -> Iterator[bytes]:
    if form == "arrow":
        for data in map(tables.pack, parts):
            yield len(data).to_bytes(8, "little") + data
    elif form == "json":
        decode = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode
        for place, rows in enumerate(parts):
            opening = b'{"columns":%s,' % msgspec.json.encode(rows.column_names)
            if absent := (rows.schema.metadata or {}).get(ABSENT):
                opening += b'"absent_columns":%s,' % absent
            opening += b'"rows":['
            arrays = [[*row.values()] for row in decode(jsonrows.json_array(rows))]
            yield (b"," if place else opening) + msgspec.json.encode(arrays)[1:-1]
        yield b"]}"
    else:
        sink: Any = _Sink()
        writer = None
        for rows in parts:
            writer = writer or Writer(sink, f".{form}", rows.schema)
            writer.add(rows)
            yield sink.taken()
        assert writer
        writer.close()
        yield sink.taken()


def _explained(error: BaseException) -> Refusal:
    text = re.sub(r"^[A-Z][\w ]* Error: ", "", str(error).partition("\n\nLINE ")[0])
    if isinstance(error, duckdb.OutOfMemoryException | MemoryError) or re.search(
        "Out of Memory|bad_alloc", str(error)
    ):
        return Refusal(
            "the query needs more memory than it may have",
            "ask for less, or raise memory_mib in [query] of headrace.toml",
        )
    if isinstance(error, RecursionError):
        return Refusal("the query is nested too deeply", "make it flatter")
    message, _, more = text.strip().partition("\n")
    if found := re.search(r"Candidate bindings: (.*)|Did you mean (.*)\?", more):
        return Refusal(message, f"did you mean {found[1] or found[2]}?")
    if "VARCHAR" in message:
        return Refusal(message, "text stays text, so cast it, as in ts::timestamptz or n::double")
    if isinstance(error, pa.ArrowException):
        return Refusal(message, "cast that column to text")
    return Refusal(message, "DESCRIBE shows a stream's columns and their types")


def main(handle: str, given: str) -> None:
    segment_store, limits = msgspec.json.decode(given, type=tuple[SegmentStore, Limits])
    memory.cap(limits.memory_mib * 2**21 + _BESIDE_BYTES)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(10)
    try:
        Worker(Connection(int(handle)), segment_store, limits).serve()
    except (EOFError, ConnectionError):
        sys.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
