"""The main module of a query worker, which answers one query at a time with its own DuckDB.

`messages.py` describes the protocol. The limits are enforced by ending the process: SIGALRM kills
it when a query runs beyond its timeout, and `resources.py` bounds its memory. The pool explains
either death to the user.
"""

import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import duckdb
import msgspec
import pyarrow as pa

from headrace_broker.hiding import Hidden
from headrace_broker.memory.failures import is_lack_of_memory
from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions.sql import named, quote
from headrace_engine.confinement import Confinement
from headrace_engine.questions import ABSENT
from headrace_engine.rows import duck, tables, time_casts, time_functions
from headrace_engine.rows.tables import Table
from headrace_engine.storage.segment_store import SegmentStore
from headrace_services.warehouse import fence, syntax
from headrace_services.warehouse.cube_operands import define_key_text
from headrace_services.warehouse.cubes import Cubes, columns_read
from headrace_services.warehouse.decimal_columns import DecimalColumns
from headrace_services.warehouse.encoding import encoded
from headrace_services.warehouse.messages import (
    Allowance,
    CubePlan,
    Limits,
    Needs,
    Refusal,
    Request,
    decode_request,
    encode,
)
from headrace_services.warehouse.mixed import range_checks
from headrace_services.warehouse.mixed.calls import ROUNDING, divides_to_whole
from headrace_services.warehouse.mixed.decimal_members import IsDecimal, MayHaveDecimals
from headrace_services.warehouse.mixed.numbers import DEFINE_CANONICAL, finite
from headrace_services.warehouse.mixed.operand_types import makes_json
from headrace_services.warehouse.mixed.operators import may_compare_kinds
from headrace_services.warehouse.mixed.using import Kinds, may_join_kinds
from headrace_services.warehouse.mixed.walk import MixedValues
from headrace_services.warehouse.refusals import explained
from headrace_services.warehouse.relations import Relation, Relations, Source
from headrace_services.warehouse.resources import ADJUSTABLE, Resources
from headrace_services.warehouse.rounding import tried
from headrace_services.warehouse.syntax import Syntax, Tree
from headrace_services.warehouse.twins import Twins, unmarked
from headrace_services.warehouse.used_columns import columns_used

_decode_sources = msgspec.msgpack.Decoder(dict[str, Source] | None).decode
_AS_TEXT = ("UHUGEINT", "BIGNUM", "BIT", "TIME WITH TIME ZONE")
"""These types are cast to text, as Arrow would get them as something else."""


class _WithdrawnError(Exception):
    """The warehouse no longer wants an answer to the present request."""


class _ResultColumn(NamedTuple):
    """A column of an answer, with its type in DuckDB."""

    name: str
    sql_type: Any

    @property
    def kind(self) -> str:
        return str(self.sql_type)


class _Context(NamedTuple):
    """What decides how a query and its views are rewritten."""

    views: dict[str, str]
    """The SQL of each view that is read, after that of the views which it reads."""
    twins: Twins
    uses_json: bool
    uses_decimals: bool
    is_decimal: IsDecimal
    may_have_decimals: MayHaveDecimals
    kinds: Kinds
    may_round: bool
    """Whether there is arithmetic, and a column of doubles, some of which may stand for integers."""
    has_exact_doubles: bool = False


class Worker:
    """Serves the requests that come over a pipe."""

    def __init__(
        self, confinement: Confinement, folder: str, segment_store: SegmentStore, limits: Limits
    ) -> None:
        self._pipe = confinement.pipe
        self._limits = limits
        settings: dict[str, Any] = {"temp_directory": folder, "enable_external_access": True}
        self._db = db = duckdb.connect(config=duck.SETTINGS | settings)
        self._resources = Resources(db, confinement, folder, limits)
        if segment_store.is_remote:
            from fsspec.implementations.arrow import ArrowFSWrapper

            db.register_filesystem(ArrowFSWrapper(segment_store.system))
        db.execute(f"""
            SET TimeZone = 'UTC'; SET parquet_metadata_cache = true; SET enable_progress_bar = false;
            SET enable_external_file_cache = false; SET allowed_directories = [{quote(segment_store.url_of(""))}];
            SET allowed_configs = {ADJUSTABLE};
            SET enable_external_access = false; SET lock_configuration = true
        """)
        db.execute(DEFINE_CANONICAL)
        db.execute(range_checks.DEFINE_IN_RANGE)
        time_functions.register(db)
        define_key_text(db)
        time_casts.define_macros(db)
        self._sql = Syntax(db)
        self._relations = Relations(db, segment_store)
        self._cubes = Cubes(db)

    def serve(self) -> None:
        while True:
            allowance = msgspec.msgpack.decode(self._pipe.recv_bytes(), type=Allowance)
            self._resources.allow(allowance)
            request = decode_request(self._pipe.recv_bytes())
            signal.setitimer(signal.ITIMER_REAL, self._limits.timeout_s)
            refusal = None
            try:
                refusal = self._send_answer(request, allowance.answer_bytes)
            except _WithdrawnError:
                pass
            except InvalidError as error:
                lacks: Any = "memory" if is_lack_of_memory(error.__context__) else None
                refusal = Refusal(unmarked(error.message), error.hint, lacks)
            except (
                duckdb.Error,
                duck.SqlError,
                pa.ArrowException,
                OSError,
                ValueError,
                MemoryError,
                RecursionError,
            ) as error:
                refusal = explained(error)
            self._pipe.send_bytes(encode(refusal))
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _send_answer(self, request: Request, bytes_max: int | None) -> Refusal | None:
        size_bytes = 0
        for part in encoded(self._answer(request), request.format):
            size_bytes += len(part)
            if bytes_max is not None and size_bytes > bytes_max:
                return Refusal("the answer is too large for a first try", "", "answer_bytes")
            self._pipe.send_bytes(encode(part))
        return None

    def _prepare(
        self, wanted: list[str], request: Request, query: Tree | None, columns: list[str]
    ) -> _Context:
        """Define the views that are wanted, and those that they read, in their current versions.

        They are for a `query`, or else for a cube that uses these `columns`.
        """
        known = [*request.views, *request.names]
        names = fence.with_dependencies(self._db, wanted, request.views, known)
        relations = self._load(names, request)
        texts = {
            name: time_casts.rewritten(self._db, request.views[name])
            for name in names
            if name in request.views
        }
        views = [self._sql.query(text) for text in texts.values()]
        used = columns_used(query, views, columns)
        trees = [query, *views] if query else views
        twins = Twins([each.columns for each in relations], trees)
        for relation in relations:
            self._relations.define(relation, used, twins)
        # A view may have read columns into memory.
        self._resources.give_rest_to_duckdb(self._relations.size_bytes())
        called = {node.get("function_name", "").lower() for node in syntax.nodes(trees)}

        def uses(kind: str) -> bool:
            return any(each.columns_with(kind, used) for each in relations)

        uses_json = uses("json") or makes_json(trees)
        may_round = uses("double") and bool(request.cube or called & ROUNDING)
        is_decimal = partial(self._relations.is_decimal, relations)
        kinds = {each.name.lower(): each.kinds for each in relations}
        may_have_decimals = DecimalColumns(self._db, relations, trees, used).may_have_decimals
        context = _Context(
            texts,
            twins,
            uses_json,
            uses("decimal"),
            is_decimal,
            may_have_decimals,
            kinds,
            may_round,
        )
        self._define_views(context)
        return context

    def _define_views(self, context: _Context) -> None:
        for name, text in context.views.items():
            self._relations.forget(name)
            sql = self._rewritten(text, context, {}, is_shown=False)
            self._db.execute(f"CREATE OR REPLACE VIEW {named(name)} AS {sql}")

    def _rewritten(
        self, sql: str, context: _Context, variables: Mapping[str, Any], *, is_shown: bool
    ) -> str:
        """Return the SQL to run in place of a user's. It `is_shown` unless it is that of a view."""
        query = self._sql.query(sql)
        new = deepcopy(query)
        context.twins.mark(new, self._sql)
        is_exact = context.has_exact_doubles
        checks = None
        if context.may_round and not is_exact and range_checks.are_needed(new, is_shown=is_shown):
            is_exact = not range_checks.can_be_added(new)
            checks = None if is_exact else range_checks.RangeChecks(self._sql, new)
        needs_types = context.uses_json or context.uses_decimals or is_exact
        needs_types = needs_types or divides_to_whole(new)
        if needs_types or may_compare_kinds(new, variables) or may_join_kinds(new, context.kinds):
            walk = MixedValues(
                self._db, variables, context.is_decimal, context.may_have_decimals, is_exact, checks
            )
            walk.rewrite(new, context.uses_json)
        elif checks:
            checks.add_everywhere(new)
        return sql if new == query else self._sql.sql_of_query(new)

    def _load(self, names: list[str], request: Request) -> list[Relation]:
        """Return the streams and tables among `names`, after fetching those that are out of date."""
        self._relations.make_room(names, self._resources.cache_bytes)
        versions = {}
        for name in names:
            if name not in request.views:
                relation = self._relations.get(name)
                versions[name] = relation.version if relation else ""
        self._pipe.send_bytes(encode(Needs(versions)))
        # The wait for the sources is not the query's time.
        left_s, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        sources = _decode_sources(self._pipe.recv_bytes())
        signal.setitimer(signal.ITIMER_REAL, left_s)
        if sources is None:
            raise _WithdrawnError
        while sources:
            self._relations.load(*sources.popitem())
        self._resources.give_rest_to_duckdb(self._relations.size_bytes())
        return [relation for name in versions if (relation := self._relations.get(name))]

    def _answer(self, request: Request) -> Iterator[Table]:
        """Run a request's query, and yield its answer in at least one part."""
        known = [*request.views, *request.names]
        if request.cube:
            return self._answer_cube(request, request.cube, known)
        return self._answer_select(request, known)

    def _answer_cube(self, request: Request, cube: CubePlan, known: list[str]) -> Iterator[Table]:
        question = request.question
        source = fence.resolve(cube.source, known)
        if not source:
            raise fence.unknown(cube.source, known)
        context = self._prepare([source], request, None, columns_read(cube, question))

        def run(context: _Context) -> Iterator[Table]:
            relation = self._relations.get(source)
            query = self._cubes.select(
                question,
                cube,
                source,
                relation,
                context.is_decimal,
                context.may_have_decimals,
                context.has_exact_doubles,
                context.may_round,
            )
            metadata = None
            if query.absent_columns:
                metadata = {ABSENT: msgspec.json.encode(query.absent_columns)}
            for rows in self._run(query.sql, query.parameters):
                yield rows.replace_schema_metadata(metadata)

        return self._unrounded(run, context)

    def _answer_select(self, request: Request, known: list[str]) -> Iterator[Table]:
        variables = request.question.variables
        select = fence.Select(self._db, request.question.sql, known)
        missing = select.parameters - variables.keys()
        if missing:
            message = f"the query has no value for ${min(missing)}"
            raise InvalidError(message, "give it as a variable")
        parameters = {name: variables[name] for name in select.parameters}
        written = time_casts.rewritten(self._db, request.question.sql)
        context = self._prepare(select.reads, request, self._sql.query(written), [])

        def run(context: _Context) -> Iterator[Table]:
            return self._run(
                self._rewritten(written, context, variables, is_shown=True), parameters
            )

        return self._unrounded(run, context)

    def _unrounded(
        self, run: Callable[[_Context], Iterator[Table]], context: _Context
    ) -> Iterator[Table]:
        """Return an answer. Exact arithmetic is slow, so it is used only if one on doubles shows a need."""
        if context.may_round:
            trial = tried(run(context))
            if trial.whole_answer is not None:
                return iter([trial.whole_answer])
            if trial.has_long_doubles:
                context = context._replace(has_exact_doubles=True)
                self._define_views(context)
        return run(context)

    def _run(self, sql: str, parameters: Any) -> Iterator[Table]:
        result = self._db.sql(sql, params=parameters or None)
        columns = list(map(_ResultColumn, map(unmarked, result.columns), result.types, strict=True))
        if any(column.kind in _AS_TEXT or "JSON" in column.kind for column in columns):
            listed = (
                f"#{n}::VARCHAR AS c{n}"
                if column.kind in _AS_TEXT
                else f"{finite(f'#{n}', column.sql_type)} AS c{n}"
                for n, column in enumerate(columns, 1)
            )
            result = result.project(", ".join(listed))
        reader = result.to_arrow_reader(self._resources.batch_rows)
        count = 0
        for batch in reader:
            count += len(batch)
            if count > self._limits.rows:
                hint = "add a LIMIT, or raise rows in [query] of headrace.toml"
                raise InvalidError(f"the answer has over {self._limits.rows:,} rows", hint)
            step = self._resources.rows_to_encode(len(batch), batch.nbytes)
            for start in range(0, len(batch), step):
                yield _normalised(pa.table(batch.slice(start, step)), columns)
        if not count:
            yield _normalised(pa.Table.from_batches([], reader.schema), columns)


def _normalised(rows: Table, columns: list[_ResultColumn]) -> Table:
    """Convert rows to the types that streams have, and make the names of their columns distinct."""
    by_name: dict[str, Any] = {}
    for values, column in zip(rows.columns, columns, strict=True):
        name = column.name
        while name in by_name:
            name += "_"
        if column.kind.startswith("MAP"):
            values = duck.query("SELECT to_json(c) AS j FROM t", {"c": values})["j"]
        elif column.kind == "JSON":
            values = tables.as_json(values)
        elif "JSON" in column.kind:
            values = values.cast(duck.with_json(values.type, column.sql_type))
        by_name[name] = values
    return tables.normalise(pa.table(by_name))


def main(pipe_fd: str, folder: str, settings: str) -> None:
    Hidden("pandas").install()
    segment_store, limits = msgspec.json.decode(settings, type=tuple[SegmentStore, Limits])
    confinement = Confinement(pipe_fd, folder)
    try:
        worker = Worker(confinement, folder, segment_store, limits)
        confinement.report_ready()
        worker.serve()
    except EOFError, ConnectionError, MemoryError:
        confinement.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
