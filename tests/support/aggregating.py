"""Takes batches through a window's aggregator, with no pipeline around it."""

import json

from headrace_dscl.expressions import Expression
from headrace_engine.rows import columns, jsonrows, projection, tables
from headrace_services.stages.timing import WatermarkPolicy
from headrace_services.stages.windows.aggregator import Aggregator
from headrace_services.stages.windows.spec import WindowSpec

WIDE = 2**53 + 1
ROWS_KEPT = {"kept": "median(n)"}
"""With this among them, a window keeps its rows in the place of partials."""


def aggregate(batches, compact=False, number=float, stored=(), **aggregates):
    """Take batches of the columns `k` and `v` through an aggregator, and return each key's values."""
    lines = jsonrows.padded_lines(aggregate_table(batches, compact, stored, **aggregates))
    return [json.loads(line, parse_float=number) for line in lines.splitlines()]


def aggregate_table(batches, compact=False, stored=(), **aggregates):
    spec = WindowSpec(
        time="",
        by=("k",),
        aggregates={name: Expression(text) for name, text in aggregates.items()},
        size_s=1,
        slide_s=None,
        gap_s=None,
        timezone="UTC",
        watermark=WatermarkPolicy(None, 1, 1),
    )
    aggregator = Aggregator(spec)
    parts = list(stored)
    for batch in batches:
        inputs = projection.apply([aggregator.inputs], batch, {}).rows
        state = aggregator.start(inputs.append_column("w", tables.repeat(0, len(batch))), ["w"])
        parts.append(state.append_column("key", columns.keys_of(state)))
        if compact:
            parts = [aggregator.merge(tables.concat_unmarked(parts), ["w", "key"])]
    results = aggregator.finish(tables.concat_unmarked(parts), {}, {})
    values = results.select([f"v{index}" for index in range(len(aggregates))])
    return values.rename_columns(list(aggregates))


def in_batches(values, size, keys="a"):
    events = [{"k": keys[n % len(keys)], "v": v, "n": n} for n, v in enumerate(values)]
    return [tables.table_of(events[n : n + size], 0) for n in range(0, len(events), size)]


def in_every_way(values, keys="a", **aggregates):
    """Return the one answer that all ways of batching and of keeping state give."""
    first, *others = (
        [
            {name: row[name] for name in aggregates}
            for row in aggregate(in_batches(values, size, keys), compact, **aggregates, **more)
        ]
        for size, compact in ((len(values), False), (1, False), (2, True))
        for more in ({}, ROWS_KEPT)
    )
    assert others == [first] * len(others)
    return first
