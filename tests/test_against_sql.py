"""Each stage gives what one batch SQL query over the same events does: in any order, with any
lateness, in partitions or not, however the events are cut into batches, and whenever the process dies."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace_engine.streaming.state_backend import run_cache, state_table
from support.world import World, assert_accounted_for, document

START = datetime(2026, 3, 1, tzinfo=UTC)
EXAMPLES = settings(max_examples=25)
# Each event is a time in seconds, a key and a value.
events = st.lists(
    st.tuples(
        st.integers(-15, 75), st.sampled_from(["a", "a", "b", None]), st.none() | st.integers(0, 5)
    ),
    min_size=1,
    max_size=24,
)
# Batch size, crash points, lateness, whether memory is cramped, and the number of partitions.
circumstances = st.tuples(
    st.integers(50, 500),
    st.lists(st.integers(1, 14), max_size=2),
    st.sampled_from(["", 'lateness="0s"', 'lateness="0s"', 'lateness="12s"']),
    st.booleans(),
    st.sampled_from([1, 1, 3]),
)


def seconds(value):
    """Normalise a row for comparison: times become seconds from the start, and NULL fields go."""
    if isinstance(value, dict):
        return {k: seconds(v) for k, v in value.items() if v is not None and k != "revision"}
    if isinstance(value, list):
        return [seconds(inner) for inner in value]
    if isinstance(value, str) and value.startswith("2026-"):
        value = (datetime.fromisoformat(value) - START).total_seconds()
    return round(float(value), 6) if isinstance(value, int | float | Decimal) else value


def in_order(rows):
    return sorted((seconds(row) for row in rows), key=lambda row: json.dumps(row, sort_keys=True))


@pytest.fixture
def agree(tmp_path, set_batch_bytes, monkeypatch):
    def check(circumstances, composition, sql, **streams):
        """Assert that a composition gives the rows of `sql`, in which each stream is a table of
        the index `i`, the time `t` in seconds, the key `k` and the value `v`."""
        size, crashes, lateness, cramped, partitions = circumstances
        set_batch_bytes(size)
        # With no room, every path to and from the disk is taken.
        monkeypatch.setattr(state_table, "SHARD_BYTES", 150 if cramped else 2**22)
        monkeypatch.setattr(state_table, "RUNS_MAX", 3 if cramped else 8)
        monkeypatch.setattr(state_table, "_COMPACTION_BYTES_MAX", 400 if cramped else 2**25)
        monkeypatch.setattr(run_cache, "_LOOKUP_BYTES_MAX", 0 if cramped else 2**24)
        for name in "_lookup_cache", "_write_cache":
            monkeypatch.setattr(run_cache, name, run_cache.SizedCache(0 if cramped else 2**24))
        for module in (
            "windows.fixed.FLUSH_BYTES",
            "windows.sessions.FLUSH_BYTES",
            "matching.join._FLUSH_BYTES",
        ):
            monkeypatch.setattr(f"headrace_services.stages.{module}", 100 if cramped else 2**24)
        monkeypatch.setattr(
            "headrace_services.stages.windows.fixed._EXPANDED_ROWS_MAX", 4 if cramped else 2**19
        )
        world = World(tmp_path)
        db = duckdb.connect()
        for name, rows in streams.items():
            rows = [{"i": i, "t": t, "k": k, "v": v} for i, (t, k, v) in enumerate(rows)]
            db.register(
                name,
                pa.Table.from_pylist(
                    rows, pa.schema({"i": "int64", "t": "int64", "k": "string", "v": "int64"})
                ),
            )
            world.feed(
                name,
                [row | {"t": (START + timedelta(seconds=row["t"])).isoformat()} for row in rows],
            )
        if not composition.startswith("<parallel>"):
            composition = f'<pipeline from="a" to="out">{composition}</pipeline>'
        spread = "".join(
            f'<stream name="{name}" partitions="{partitions}" key="i"/>'
            for name in ("a", "mid")
            if f'"{name}"' in composition
        )
        text = document(composition.replace("LATE", lateness), more=f"<streams>{spread}</streams>")
        run = world.run_crashing(text, crashes)
        assert (run["error"], world.rows("dead_letters")) == (None, [])
        assert_accounted_for(run)
        assert in_order(world.rows("out")) == in_order(db.sql(sql).to_arrow_table().to_pylist())

    return check


def aggregates(**texts):
    inside = "".join(f'<aggregate name="{name}">{text}</aggregate>' for name, text in texts.items())
    return inside, ", ".join(
        f"{text.replace('by t', 'by t, i')} AS {name}" for name, text in texts.items()
    )


kinds = st.sampled_from(
    [
        aggregates(
            n="count(*)", total="sum(v)", spread="var_pop(v)", opening="first(v order by t)"
        ),
        aggregates(
            middle="median(v)",
            high="quantile_cont(v, 0.9)",
            kinds="count(distinct v)",
            rows="list(i order by i)",
        ),
    ]
)


def hopping(source, size, slide, selected, time="t", by="k"):
    return f"""SELECT {by}, w AS window_start, w + {size} AS window_end, {selected}
        FROM {source} JOIN range(-{slide * 40}, 200, {slide}) AS windows(w) ON w <= {time} AND {time} < w + {size}
        GROUP BY ALL"""


def sessions(source, gap, selected, time="t", by="k"):
    return f"""SELECT {by}, min({time}) AS window_start, max({time}) + {gap} AS window_end, {selected} FROM (
        SELECT *, sum(begins) OVER (PARTITION BY {by} ORDER BY {time}) AS session FROM (
          SELECT *, coalesce({time} - lag({time}) OVER (PARTITION BY {by} ORDER BY {time}) >= {gap}, true)::INT AS begins
          FROM {source}))
        GROUP BY {by}, session"""


@EXAMPLES
@given(circumstances, events, kinds, st.sampled_from([(10, 10), (20, 5), (25, 10)]))
def test_sliding_windows(agree, circumstances, a, kind, spans):
    window = (
        f'<window time="t" size="{spans[0]}s" slide="{spans[1]}s" by="k" LATE>{kind[0]}</window>'
    )
    agree(circumstances, window, hopping("a", *spans, kind[1]), a=a)


@EXAMPLES
@given(circumstances, events, kinds)
def test_sessions(agree, circumstances, a, kind):
    agree(
        circumstances,
        f'<window time="t" gap="10s" by="k" LATE>{kind[0]}</window>',
        sessions("a", 10, kind[1]),
        a=a,
    )


@EXAMPLES
@given(circumstances, events)
def test_dedupe(agree, circumstances, a):
    sql = "SELECT * FROM a QUALIFY row_number() OVER (PARTITION BY k, v ORDER BY i) = 1"
    agree(circumstances, '<dedupe by="k v" within="1h"/>', sql, a=a)


@EXAMPLES
@given(circumstances, events)
def test_dedupe_within_event_time(agree, circumstances, a):
    sql = """WITH RECURSIVE seen(n, kept) AS (
        SELECT 0, []::STRUCT(i BIGINT, t BIGINT, k VARCHAR)[] UNION ALL
        SELECT n + 1, if(list_filter(kept, lambda x: x.k IS NOT DISTINCT FROM k AND abs(x.t - t) < 10) = [],
          list_append(kept, {i: i, t: t, k: k}), kept) FROM seen JOIN a ON i = n)
      SELECT * FROM a WHERE i IN (SELECT unnest(kept).i FROM seen)"""
    agree(circumstances, '<dedupe by="k" within="10s" time="t"/>', sql, a=a)


def lagged(source, of, order, by="k"):
    frame = f"PARTITION BY {by} ORDER BY {order} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
    return f"SELECT *, last_value({of} IGNORE NULLS) OVER ({frame}) AS before FROM {source}"


@EXAMPLES
@given(circumstances, events)
def test_previous(agree, circumstances, a):
    agree(circumstances, '<previous of="v" by="k" as="before"/>', lagged("a", "v", "i"), a=a)


@EXAMPLES
@given(circumstances, events, events)
def test_lookup(agree, circumstances, a, b):
    sql = (
        "SELECT a.*, (SELECT arg_max(b, b.i) FROM b WHERE b.k = a.k AND b.v = a.v) AS found FROM a"
    )
    agree(circumstances, '<lookup from="b" on="k v" as="found"/>', sql, a=a, b=b)


@EXAMPLES
@given(circumstances, events, events, st.sampled_from(["inner", "left"]))
def test_join(agree, circumstances, a, b, kind):
    sql = f"SELECT a.*, if(b.i IS NULL, NULL, b) AS other FROM a {kind} JOIN b ON a.k = b.k AND abs(a.t - b.t) <= 7"
    join = f'<join with="b" on="k" time="t" within="7s" type="{kind}" as="other" LATE/>'
    agree(circumstances, join, sql, a=a, b=b)


@EXAMPLES
@given(circumstances, events)
def test_unnest(agree, circumstances, a):
    stages = '<derive name="xs">range(v)</derive><unnest column="xs"/>'
    agree(circumstances, stages, "SELECT *, unnest(range(v)) AS xs FROM a", a=a)


def counted(stream, kind):
    """Return stages whose rows are revised, change keys, are retracted and come back, and their SQL."""
    spans = 'gap="6s"' if kind is sessions else 'size="10s"'
    stages = f"""<window time="t" {spans} by="k" lateness="0s"><aggregate name="n">count(*)</aggregate></window>
        <filter where="n != 2"/><derive name="odd">n % 2</derive>"""
    sql = (
        sessions(stream, 6, "count(*) AS n")
        if kind is sessions
        else hopping(stream, 10, 10, "count(*) AS n")
    )
    return stages, f"(SELECT *, n % 2 AS odd FROM ({sql}) WHERE n != 2)"


LATER = {
    "sliding": (
        '<window time="window_start" size="30s" slide="20s" by="odd" LATE><aggregate name="m">sum(n)</aggregate></window>',
        lambda rows: hopping(
            f"(SELECT window_start AS t, n, odd FROM {rows})", 30, 20, "sum(n)::INT AS m", by="odd"
        ),
    ),
    "median": (
        '<window time="window_end" size="30s" by="odd" LATE><aggregate name="m">median(n)</aggregate></window>',
        lambda rows: hopping(
            f"(SELECT window_end AS t, n, odd FROM {rows})", 30, 30, "median(n) AS m", by="odd"
        ),
    ),
    "sessions": (
        '<window time="window_end" gap="15s" by="odd" LATE><aggregate name="m">sum(n)</aggregate></window>',
        lambda rows: sessions(
            f"(SELECT window_end AS t, n, odd FROM {rows})", 15, "sum(n)::INT AS m", by="odd"
        ),
    ),
    "previous": (
        '<previous of="n" by="k" as="before"/>',
        lambda rows: lagged(rows, "n", "window_start"),
    ),
    "dedupe": ('<dedupe by="k window_start"/>', lambda rows: f"FROM {rows}"),
    "unnest": (
        '<derive name="x">range(4 - n)</derive><unnest column="x"/>',
        lambda rows: f"SELECT *, unnest(range(4 - n)) AS x FROM {rows}",
    ),
}


@pytest.mark.parametrize("later", LATER)
@EXAMPLES
@given(circumstances, events, st.sampled_from([hopping, sessions]), st.booleans())
def test_a_revised_row_counts_once_in_a_later_stage(agree, later, circumstances, a, kind, across):
    first, rows = counted("a", kind)
    second, sql = LATER[later]
    two = f'<parallel><pipeline from="a" to="mid">{first}</pipeline><pipeline from="mid" to="out">{second}</pipeline></parallel>'
    agree(circumstances, two if across else first + second, sql(rows), a=a)


@pytest.mark.parametrize("how", ["inner", "left", "lookup"])
@EXAMPLES
@given(circumstances, events, events, st.sampled_from([hopping, sessions]))
def test_revised_rows_count_once_on_both_sides(agree, how, circumstances, a, b, kind):
    left, a_rows = counted("a", kind)
    right, b_rows = counted("b", hopping)
    stage = f'<join with="mid" on="odd" time="window_end=window_start" within="10s" type="{how}" as="other" LATE/>'
    match = "a.odd = b.odd AND abs(a.window_end - b.window_start) <= 10"
    if how == "lookup":
        stage = '<lookup from="mid" on="k window_start" as="other"/>'
        match = "a.k = b.k AND a.window_start = b.window_start"
    both = f'<pipeline from="b" to="mid">{right}</pipeline><pipeline from="a" to="out">{left}{stage}</pipeline>'
    sql = f"SELECT a.*, if(b.n IS NULL, NULL, b) AS other FROM {a_rows} a {how.replace('lookup', 'left')} JOIN {b_rows} b ON {match}"
    agree(circumstances, f"<parallel>{both}</parallel>", sql, a=a, b=b)
