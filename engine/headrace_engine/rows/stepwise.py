"""Evaluates an expression one operation at a time, so that each row gets what it would get alone.

A batch comes here only if its one query could not be made, or has failed: it has values of mixed
kinds, integers that a double would round, or rows on which the expression fails. Any part of the
expression that can still run as one query does. For each other operation, the operands are computed
first, the rows are split by the operands' kinds, and each part gets a query with typed columns.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions import alternatives, arithmetic, paths, time_sql
from headrace_dscl.expressions.sql import (
    COMPARISONS,
    JSON_AS_TEXT,
    NOTHING,
    NeedsSplitError,
    Sql,
    Translator,
    asks_for_numbers,
    may_round,
    operation_of,
    wants_times,
    writes_json,
)
from headrace_dscl.expressions.tree import Node, column
from headrace_dscl.shapes import DECIMAL
from headrace_engine.rows import duck, json_decimals, jsonrows, null_decimals, splitting, tables
from headrace_engine.rows.columns import contiguous
from headrace_engine.rows.duck import SqlError
from headrace_engine.rows.row_sets import (
    Gathered,
    Inputs,
    Operands,
    Result,
    as_doubles,
    by_kinds,
    by_variants,
    failure_mask,
    is_wide,
    null_mask,
)
from headrace_engine.rows.spellings import spellings_of
from headrace_engine.rows.splitting import true_indices
from headrace_engine.rows.tables import Column

_EXPLAINED_MAX = 5
"""DuckDB names the cause for one row a query, so only this many rows of a part get a cause."""
_OVERFLOWING = ("+", "-", "*")
_CONVERSIONS = ("cast", "number", "read", "time", "truth")
"""These never give NULL for a value, unless they fail on it."""
_NULL_IS_A_VALUE = ("is", "least", "greatest", "nullif")
"""These look at their other operands even if one is NULL, and may then give NULL."""


class _Step(NamedTuple):
    """One operation, whose operands are constants or the columns of `Operands`."""

    node: Node
    wants_time: bool
    stored: frozenset[str]
    """The operands that are fields or constants, and not computed from fields."""


class Evaluator:
    """Evaluates expressions with one set of variables. It is given each name with its `$`."""

    def __init__(self, variable: Callable[[str], Any]) -> None:
        self._variable = variable

    def evaluate(self, node: Node, rows: Inputs) -> Result:
        """Evaluate a whole expression, on rows split as `null_decimals.py` says."""
        deciding = list(null_decimals.deciding_paths(node))
        if not deciding or not rows.count:
            return self._evaluate(node, rows)
        node, names = _with_paths_as_operands(node)
        declared = {
            names[paths.parts_of(path)]: null_decimals.is_declared(path, self._variable)
            for path in deciding
        }
        results = {name: self._decimals_apart(parts, rows) for parts, name in names.items()}
        gathered = Gathered(rows.count)
        for indices, typed in by_variants(results, rows.count):
            for within, own in null_decimals.settled(typed.columns, typed.count, declared):
                gathered.add(indices.take(within), self._evaluate(node, Inputs(own, len(within))))
        return gathered.result()

    def _evaluate(self, node: Node, rows: Inputs, wants_time: bool = False) -> Result:
        if not rows.count:
            return Result([], {})
        if parts := paths.parts_of(node):
            return self.path(parts, rows)
        if not _has_tags(rows):
            return self._computed(node, rows, wants_time)

        # The rows in which a path leads to a decimal get it in a column of that type.
        node, names = _with_paths_as_operands(node)
        results = {name: self._decimals_apart(parts, rows) for parts, name in names.items()}
        gathered = Gathered(rows.count)
        for indices, typed in by_variants(results, rows.count):
            own = Inputs(typed.columns, typed.count)
            gathered.add(indices, self._computed(node, own, wants_time))
        return gathered.result()

    def _decimals_apart(self, parts: tuple[str, ...], rows: Inputs) -> Result:
        values = splitting.column_of(self.path(parts, rows).variants, rows.count)
        return Result(json_decimals.apart(values), {})

    def _computed(self, node: Node, rows: Inputs, wants_time: bool) -> Result:
        with suppress(NeedsSplitError, SqlError):
            return Result([self._select(node, rows, wants_time, is_speculative=True)], {})
        match operation_of(node):
            case "and" | "or":
                return self._and_or(node, rows)
            case "case":
                return self._case(node, rows)
            case "coalesce":
                return self._coalesce(self._alternatives(node.args, rows), rows)
            case "not":
                node = Node("not", (Node("truth", node.args),))
        return self._operation(node, rows, wants_time)

    def holds(self, node: Node, rows: Inputs) -> tuple[Column, dict[int, str]]:
        """Return a condition's value for each row, and the rows that it fails on."""
        return _as_truth(self.evaluate(Node("truth", (node,)), rows), rows.count)

    def _holds(self, node: Node, rows: Inputs) -> tuple[Column, dict[int, str]]:
        return _as_truth(self._evaluate(Node("truth", (node,)), rows), rows.count)

    def _select(self, node: Node, rows: Inputs, wants_time: bool, is_speculative: bool) -> Column:
        if is_speculative and _has_tags(rows):
            raise NeedsSplitError
        translator = Translator(self._variable, rows.sql, is_speculative=is_speculative)
        sql = translator.translate(node, wants_time)
        if sql == NOTHING:
            return pa.nulls(rows.count)
        return _query(sql.text, rows, translator)

    # Operations that choose which rows their operands are computed for.

    def path(self, parts: tuple[str, ...], rows: Inputs) -> Result:
        """Return for each row the first reading of a path that is not NULL."""
        found: list[Column] = []
        for name, fields in paths.readings(parts):
            for spelling in spellings_of(name, rows.columns):
                values = contiguous(rows.columns[spelling])
                if fields:
                    node = reduce(lambda base, f: Node("field", (base,), f), fields, column("0"))
                    outer = Inputs({"0": json_decimals.as_strings(values)}, rows.count)
                    values = json_decimals.from_strings(self._select(node, outer, False, False))
                for earlier in found:
                    values = _only(values, earlier.is_null())
                found.append(values)
        return Result(found, {})

    def _and_or(self, node: Node, rows: Inputs) -> Result:
        """An operand that settles a row does so even if another operand fails on that row."""
        decisive = node.op == "or"
        combine = pc.or_kleene if decisive else pc.and_kleene
        truth = tables.repeat(not decisive, rows.count)
        failures: dict[int, str] = {}
        for arg in node.args:
            undecided = true_indices(pc.fill_null(pc.not_equal(truth, decisive), True))
            own, own_failures = self._holds(arg, rows.take(undecided))
            placed = splitting.variants_of([(undecided, own)], rows.count)
            truth = combine(truth, splitting.column_of(placed, rows.count).cast(pa.bool_()))
            failures = splitting.renumbered(own_failures, undecided) | failures
        unknown = set(true_indices(truth.is_null()).to_pylist()) if failures else set()
        return Result([truth], {row: why for row, why in failures.items() if row in unknown})

    def _alternatives(self, nodes: Sequence[Node], rows: Inputs) -> list[Node]:
        """Wrap each node in the conversion that one query would give it beside the others."""
        kind = alternatives.intended_kind([self._translated(node, rows) for node in nodes])
        return [Node("read", (node,), kind) if kind else node for node in nodes]

    def _translated(self, node: Node, rows: Inputs) -> Sql:
        """Return the SQL of a node, for its shape."""

        def any_spelling(name: str) -> Sql:
            first = {key: rows.columns[key] for key in spellings_of(name, rows.columns)[:1]}
            return Inputs(first, rows.count).sql(name)

        return Translator(self._variable, any_spelling).translate(node)

    def _case(self, node: Node, rows: Inputs) -> Result:
        results = self._alternatives([*node.args[1::2], node.args[-1]], rows)
        gathered = Gathered(rows.count)
        remaining = tables.indices(rows.count)
        for test, result in zip(node.args[:-1:2], results, strict=False):
            truth, failures = self._holds(test, rows.take(remaining))
            gathered.add(remaining, Result([], failures))
            is_chosen = pc.fill_null(truth, False)
            chosen = remaining.filter(is_chosen)
            gathered.add(chosen, self._evaluate(result, rows.take(chosen)))
            remaining = remaining.filter(
                pc.invert(pc.or_(is_chosen, failure_mask(failures, len(truth))))
            )
        gathered.add(remaining, self._evaluate(results[-1], rows.take(remaining)))
        return gathered.result()

    def _coalesce(self, nodes: Sequence[Node], rows: Inputs) -> Result:
        gathered = Gathered(rows.count)
        remaining = tables.indices(rows.count)
        for node in nodes:
            result = self._evaluate(node, rows.take(remaining))
            gathered.add(remaining, result)
            remaining = remaining.filter(null_mask(result, len(remaining)))
        return gathered.result()

    # All other operations.

    def _operation(self, node: Node, rows: Inputs, wants_time: bool) -> Result:
        step, results = self._with_operands(node, rows, wants_time)
        gathered = Gathered(rows.count)
        # An operand that has failed counts as NULL for now.
        for indices, operands in by_variants(results, rows.count):
            with suppress(NeedsSplitError, SqlError):
                values = self._select(step.node, operands, wants_time, is_speculative=True)
                gathered.add(indices, Result([values], {}))
                continue
            for within, typed in by_kinds(operands, _reads_numbers(step, operands)):
                apply = self._as_json if writes_json(node) else self._on_typed
                gathered.add(indices.take(within), apply(step, typed))
        whole = gathered.result()

        failures: dict[int, str] = {}
        for result in results.values():
            failures = result.failures | failures
        if not failures:
            return whole
        if operation_of(node) not in _NULL_IS_A_VALUE:
            # For a row alone, DuckDB would not compute an operand beside a NULL that settles it.
            settling = [r for name, r in results.items() if node.op != "in" or name == "0"]
            has_null = reduce(pc.or_, (null_mask(r, rows.count) for r in settling), False)
            for row in true_indices(pc.and_(null_mask(whole, rows.count), has_null)).to_pylist():
                failures.pop(row, None)
        is_sound = pc.invert(failure_mask(failures, rows.count))
        return Result([_only(v, is_sound) for v in whole.variants], whole.failures | failures)

    def _with_operands(
        self, node: Node, rows: Inputs, wants_time: bool
    ) -> tuple[_Step, dict[str, Result]]:
        """Compute a node's operands. Return the step that reads them, and each by its name."""
        args = []
        results = {}
        unites_types = operation_of(node) in null_decimals.SIDE_BY_SIDE
        for index, arg in enumerate(node.args):
            is_tagged = writes_json(node) and self._translated(arg, rows).shape.holds("decimal")
            if not is_tagged and self._is_plain_constant(arg, wants_times(node)):
                args.append(arg)
                continue
            results[str(index)] = self._evaluate(arg, rows, wants_times(node))
            operand = column(str(index))
            has_own_scale = arg.op in ("cast", "try_cast") and arg.value.endswith(")")
            if has_own_scale and not is_tagged:
                operand = Node("cast", (operand,), arg.value)
            elif unites_types and self._translated(arg, rows).shape == DECIMAL:
                operand = Node("cast", (operand,), "DECIMAL")  # Its null has that type too.
            args.append(operand)
        stored = frozenset(
            str(index)
            for index, arg in enumerate(node.args)
            if paths.parts_of(arg) or not _reads_columns(arg)
        )
        return _Step(Node(node.op, tuple(args), _step_value(node)), wants_time, stored), results

    def _is_plain_constant(self, node: Node, wants_time: bool) -> bool:
        """Whether a node is the same for every row, and can stay a part of its parent's query."""
        if node.op == "literal":
            return True
        if _reads_columns(node):
            return False
        try:
            value = self._select(node, Inputs({}, 1), wants_time, is_speculative=True)
        except NeedsSplitError, SqlError:
            return False
        if value.type == pa.int64() and node.op != "variable":
            return not is_wide(value).true_count
        return not tables.shape_of(value.type).holds_json

    def _as_json(self, step: _Step, operands: Operands) -> Result:
        """Apply an operation that writes JSON. Decimals pass through it as strings, and end up tagged."""
        node = step.node
        keys = map(str, range(0, len(node.args), 2)) if node.value == "json_object" else ()
        marked = {
            name: contiguous(json_decimals.as_strings(jsonrows.json_column(values, tags=True)))
            for name in operands.columns.keys() - keys
            if _has_decimals(values := operands.columns[name])
        }
        if not marked:
            return self._on_typed(step, operands)
        if node.value in ("array_to_json", "row_to_json"):  # These take no JSON.
            step = step._replace(node=Node("call", node.args, "to_json"))
        result = self._on_typed(step, Operands({**operands.columns, **marked}, operands.count))
        undo = json_decimals.as_digits if node.value in JSON_AS_TEXT else json_decimals.from_strings
        return Result([contiguous(undo(values)) for values in result.variants], result.failures)

    def _on_typed(self, step: _Step, operands: Operands) -> Result:
        """Apply an operation to operands of one kind each, and find the rows that it fails on."""
        try:
            return Result([self._select(step.node, operands, step.wants_time, False)], {})
        except SqlError as error:
            cause = str(error)
        everyone = tables.indices(operands.count)
        gathered = Gathered(operands.count)
        try:
            failing, values = self._partly(step, operands)
        except SqlError:  # It cannot be computed for any row of these kinds.
            return Result([], dict.fromkeys(range(operands.count), cause))
        gathered.add(everyone.filter(pc.invert(pc.is_in(everyone, failing))), Result(values, {}))

        is_widened = self._can_widen(step, operands.take(failing))
        if is_widened.true_count:
            widened = failing.filter(is_widened)
            gathered.add(widened, self._on_typed(step, as_doubles(operands.take(widened))))
            failing = failing.filter(pc.invert(is_widened))
        causes = dict.fromkeys(range(len(failing)), "")
        for index in range(min(len(failing), _EXPLAINED_MAX)):
            try:
                self._select(
                    step.node, operands.take(failing[index : index + 1]), step.wants_time, False
                )
            except SqlError as error:
                causes[index] = str(error)
        gathered.add(failing, Result([], causes))
        return gathered.result()

    def _partly(self, step: _Step, operands: Operands) -> tuple[Column, list[Column]]:
        """Return the indices of the rows that an operation fails on, and its values for the rest."""

        def is_null(rows: Operands, wrapper: str, *, is_lenient: bool = False) -> Column:
            translator = Translator(self._variable, rows.sql)
            sql = translator.translate(step.node, step.wants_time).text
            tried = wrapper.replace("?", _lenient(sql) if is_lenient else sql)
            return _query(f"TRY({tried}) IS NULL", rows, translator)

        def failing_among(suspects: Column) -> Column:
            # TRY gives NULL for a failure. A struct tells that from a NULL that is allowed.
            return suspects.filter(is_null(operands.take(suspects), "{'v': ?}"))

        def without(failing: Column) -> tuple[Column, list[Column]]:
            rest = operands.take(everyone.filter(pc.invert(pc.is_in(everyone, failing))))
            if not rest.count:
                return failing, []
            return failing, [self._select(step.node, rest, step.wants_time, False)]

        everyone = tables.indices(operands.count)
        with suppress(SqlError):
            # TRY goes row by row wherever one fails, and nearly all that fail do so in a cast.
            suspects = true_indices(is_null(operands, "?", is_lenient=True))
            return without(suspects if step.node.op in _CONVERSIONS else failing_among(suspects))
        return without(failing_among(everyone))

    def _can_widen(self, step: _Step, operands: Operands) -> Column:
        """Return for each row that has overflowed 64 bits whether to compute it with doubles.

        Its integers may have been doubles in the event, so it must not fail. It does only if an
        operand is a field or a constant that a double would round.
        """
        translator = Translator(self._variable, operands.sql)
        args = [translator.translate(arg) for arg in step.node.args]
        can_widen = (
            operation_of(step.node) in _OVERFLOWING
            and bool(operands.columns)
            and all(arg.kind == "integer" for arg in args)
            and not any(arg.is_constant and not arg.is_small for arg in args)
        )
        mask = tables.repeat(can_widen, operands.count)
        for name in step.stored if can_widen else ():
            mask = pc.and_not(mask, is_wide(operands.columns[name]))
        return mask


def _with_paths_as_operands(node: Node) -> tuple[Node, dict[tuple[str, ...], str]]:
    """Replace each path by a column of its own. Also return those columns' names, by path."""
    names: dict[tuple[str, ...], str] = {}

    def as_operand(part: Node) -> Node | None:
        parts = paths.parts_of(part)
        return column(names.setdefault(parts, str(len(names)))) if parts else None

    return node.rewrite(as_operand), names


def _as_truth(result: Result, count: int) -> tuple[Column, dict[int, str]]:
    return splitting.column_of(result.variants, count).cast(pa.bool_()), result.failures


def _step_value(node: Node) -> Any:
    """Return the value of a node's step, which holds what its operands no longer show."""
    if node.op == "*":
        return may_round(node)
    return asks_for_numbers(node) if node.op in COMPARISONS else node.value


def _has_tags(rows: Inputs) -> bool:
    return any(map(json_decimals.has_tags, rows.columns.values()))


def _has_decimals(values: Column) -> bool:
    return tables.shape_of(values.type).holds("decimal") or json_decimals.has_tags(values)


def _reads_columns(node: Node) -> bool:
    return any(part.op == "name" for part in node.walk())


def _query(sql: str, rows: Inputs, translator: Translator) -> Column:
    found = duck.query(
        f"SELECT {sql} AS v FROM t", rows.given, translator.parameters, keeps_clock_times=True
    )
    return contiguous(found["v"])


def _lenient(sql: str) -> str:
    """Return SQL that gives NULL where a cast would fail."""
    tried = re.sub(r"('[^']*')|\bCAST\(", lambda found: found[1] or "TRY_CAST(", sql)
    return time_sql.lenient(tried)


def _reads_numbers(step: _Step, operands: Operands) -> bool:
    """Whether an operation reads text as a number, which is then exact if it is an integer."""
    op = operation_of(step.node)
    if op not in arithmetic.ON_INTEGERS:
        return (step.node.op, step.node.value) == ("read", "double")
    kinds: set[str] = {tables.shape_of(values.type).kind for values in operands.columns.values()}
    has_time_constant = any(arg.op in ("interval", "cast") for arg in step.node.args)
    return not (has_time_constant or arithmetic.is_about_times(op, kinds, step.wants_time))


def _only(values: Column, mask: Column) -> Column:
    """Return the values with NULL where the mask is false. Unlike `if_else`, it takes any type."""
    return values.take(pc.if_else(mask, tables.indices(len(values)), None))
