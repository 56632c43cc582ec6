"""Each query as pipelines, as Flink SQL, and as the batch SQL that both are checked against.

Queries 5 and 7 give one winner for each window, with ties going to the higher id, in all three.
"""

from typing import NamedTuple


class Query(NamedTuple):
    columns: str
    """Of the result, with their types in Flink."""
    pipelines: str
    flink: str
    batch: str = ""
    """If it differs from Flink's."""


def _of(kind, stages, to="out"):
    return f"""<pipeline from="events" to="{to}"><filter where="kind = '{kind}'"/>{stages}</pipeline>"""


def _window(spans, by="", time="ts", **aggregates):
    inside = "".join(
        f'<aggregate name="{name}">{sql}</aggregate>' for name, sql in aggregates.items()
    )
    key, lateness = f' by="{by}"' * bool(by), "4s" if time == "ts" else "0s"
    return f'<window time="{time}" {spans}{key} lateness="{lateness}">{inside}</window>'


def _top(source, order):
    rank = f"ROW_NUMBER() OVER (PARTITION BY window_start, window_end ORDER BY {order})"
    return f"(SELECT *, {rank} AS place FROM {source}) WHERE place = 1"


_TUMBLE = "TABLE(TUMBLE(TABLE {}, DESCRIPTOR(ts), INTERVAL '10' SECOND))"
_BUCKET = "(SELECT *, time_bucket(INTERVAL 10 SECOND, ts) AS window_start, 0 AS window_end FROM {})"
_HOP = "TABLE(HOP(TABLE bid, DESCRIPTOR(ts), INTERVAL '2' SECOND, INTERVAL '10' SECOND))"
_HOPS = """(SELECT *, time_bucket(INTERVAL 2 SECOND, ts) - INTERVAL 2 SECOND * back AS window_start, 0 AS window_end
    FROM bid, range(5) AS hops(back))"""
_Q5 = "SELECT window_start, auction, num FROM " + _top(
    "(SELECT window_start, window_end, auction, count(*) AS num FROM {} GROUP BY window_start, window_end, auction)",
    "num DESC, auction DESC",
)
_Q7 = "SELECT window_start, auction, price, bidder FROM " + _top("{}", "price DESC, auction DESC")
_Q8 = """SELECT p.id, p.name, p.window_start
    FROM (SELECT id, name, window_start, window_end FROM {} GROUP BY id, name, window_start, window_end) p
    JOIN (SELECT seller, window_start, window_end FROM {} GROUP BY seller, window_start, window_end) a
    ON p.id = a.seller AND p.window_start = a.window_start AND p.window_end = a.window_end"""
_BID = "auction BIGINT, bidder BIGINT, price {}, ts TIMESTAMP_LTZ(3), channel STRING"
_SELECT_BID = '<select columns="auction bidder price ts channel"/>'

QUERIES = {
    "q0": Query(
        _BID.format("BIGINT"),
        _of("bid", _SELECT_BID),
        "SELECT auction, bidder, price, ts, channel FROM bid",
    ),
    "q1": Query(
        _BID.format("DOUBLE"),
        _of("bid", '<derive name="price">price * 0.908</derive>' + _SELECT_BID),
        "SELECT auction, bidder, price * 0.908E0 AS price, ts, channel FROM bid",
    ),
    "q2": Query(
        "auction BIGINT, price BIGINT",
        _of("bid", '<filter where="auction % 123 = 0"/><select columns="auction price"/>'),
        "SELECT auction, price FROM bid WHERE auction % 123 = 0",
    ),
    "q3": Query(
        "name STRING, city STRING, state STRING, id BIGINT",
        _of(
            "person",
            """<filter where="state in ('OR', 'ID', 'CA')"/><select columns="id name city state"/>""",
            "sellers",
        )
        + _of(
            "auction",
            '<filter where="category = 10"/><select columns="id seller"/><join with="sellers" on="seller=id" as="p"/>'
            + "".join(
                f'<derive name="{name}">p.{name}</derive>' for name in ("name", "city", "state")
            )
            + '<select columns="name city state id"/>',
        ),
        """SELECT p.name, p.city, p.state, a.id FROM auction a JOIN person p ON a.seller = p.id
        WHERE a.category = 10 AND p.state IN ('OR', 'ID', 'CA')""",
    ),
    "q5": Query(
        "window_start TIMESTAMP(3), auction BIGINT, num BIGINT",
        _of(
            "bid",
            _window('size="10s" slide="2s"', "auction", n="count(*)")
            + _window(
                'size="2s"',
                time="window_start",
                auction="arg_max(auction, n * 1000000000 + auction)",
                num="max(n)",
            )
            + '<select columns="window_start auction num"/>',
        ),
        _Q5.format(_HOP),
        _Q5.format(_HOPS),
    ),
    "q7": Query(
        "window_start TIMESTAMP(3), auction BIGINT, price BIGINT, bidder BIGINT",
        _of(
            "bid",
            _window(
                'size="10s"',
                price="max(price)",
                **{n: f"arg_max({n}, price * 1000000000 + auction)" for n in ("auction", "bidder")},
            )
            + '<select columns="window_start auction price bidder"/>',
        ),
        _Q7.format(_TUMBLE.format("bid")),
        _Q7.format(_BUCKET.format("bid")),
    ),
    "q8": Query(
        "id BIGINT, name STRING, window_start TIMESTAMP(3)",
        _of("auction", _window('size="10s"', "seller"), "sellers")
        + _of(
            "person",
            _window('size="10s"', "id name")
            + '<join with="sellers" on="id=seller" time="window_start" within="0s" lateness="0s" as="a"/>'
            + '<select columns="id name window_start"/>',
        ),
        _Q8.format(_TUMBLE.format("person"), _TUMBLE.format("auction")),
        _Q8.format(_BUCKET.format("person"), _BUCKET.format("auction")),
    ),
}
KINDS = ("person", "auction", "bid")
FIELDS = """kind STRING, id BIGINT, name STRING, email STRING, card STRING, city STRING, state STRING, extra STRING,
    item STRING, description STRING, reserve BIGINT, seller BIGINT, category BIGINT, auction BIGINT, bidder BIGINT,
    price BIGINT, channel STRING"""
