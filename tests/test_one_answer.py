"""The same values go in through every format and out in every way, and give one answer.

The answer is worked out in plain Python. Each format gets the events in batches of its own, so that
a column is absent from one batch and has some other type in the next. `SEEDS` makes the test longer.
"""

import asyncio
import os
import random
from collections import defaultdict
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pyarrow as pa
import pytest

import headrace
from headrace_dscl.errors import InvalidError
from headrace_engine.log import compaction
from headrace_engine.questions import Question
from support import formats
from support.brokers import Kafka, Mosquitto, Nats, Postgres
from support.formats import meaning, parse
from support.world import document

START = datetime(2026, 3, 1, 8, tzinfo=UTC)
IDS = [2**63 - 1, 2**53 + 1, 2**53, -(2**63) + 1, 7, None]
POOLS = {
    "id": IDS,
    "x": [9, 10, 9.0, 10.5, -0.25, None],
    "ratio": [0.1, 0.1 + 0.2, 1e-7, 2.5e15, 3.0, None],
    "price": [*map(Decimal, ["0.10", "0.20", "1234567890123456.78", "-7.00"]), None],
    "code": ["007", "7", "1.10", "1.1", 'a "b",\nå', None],
    "flag": [True, False, None],
    "odd": [None, {}, [1, "1"], {"a": 2**53 + 1}, "9"],
    "v": [None, 7, 9.5, 10, 2**53 + 1, "007", "warm", True, {"a": 1}, [1, "a"]],
}
NAMES = ["n", "at", *(name for name in POOLS if name != "odd"), "o"]
ARROW_TYPES = {
    "at": pa.timestamp("ms", "Asia/Kolkata"),
    "price": pa.decimal128(20, 2),
    "code": pa.dictionary(pa.int8(), pa.string()),
    "x": pa.float32(),
}
BODIES = {
    "lines": ("application/x-ndjson", formats.as_json_lines),
    "json": ("application/json", formats.as_json),
    "csv": ("text/csv", lambda events: formats.as_csv(events, NAMES, ["v", "o"])),
    "arrow": (
        "application/vnd.apache.arrow.stream",
        lambda events: formats.as_arrow(events, ARROW_TYPES),
    ),
}
INPUTS = {name: [name] for name in [*BODIES, "parquet"]} | {"mixed": ["lines", "json", "arrow"]}
FILES = "out.jsonl", "out.json", "out.csv", "out.parquet", "*.jsonl", "*.csv", "*.parquet"

EXPRESSIONS = {
    "n": lambda e: e["n"],
    "id - 1": lambda e: e["id"] and e["id"] - 1,
    "id = 9007199254740992": lambda e: e["id"] and e["id"] == 2**53,
    "x > 9": lambda e: e["x"] and e["x"] > 9,
    "ratio * 2": lambda e: e["ratio"] and e["ratio"] * 2,
    "price * 3": lambda e: e["price"] and e["price"] * 3,
    "code = '7'": lambda e: e["code"] and e["code"] == "7",
    "not flag": lambda e: None if e["flag"] is None else not e["flag"],
    "hour(at)": lambda e: e["at"].astimezone(UTC).hour,
    "o.id": lambda e: e["o"]["id"],
    "o.size > 9": lambda e: e["o"]["size"] > 9,
    "o.odd": lambda e: e["o"]["odd"],
    "v": lambda e: e["v"],
}
AGGREGATES = {
    "count(*)": (len, lambda e: 1),
    "count(v)": (len, lambda e: e["v"]),
    "max(id)": (max, lambda e: e["id"]),
    "sum(x)": (sum, lambda e: e["x"]),
    "sum(price)": (sum, lambda e: e["price"]),
    "max(o.size)": (max, lambda e: e["o"]["size"]),
    "min(o.id)": (min, lambda e: e["o"]["id"]),
}
KEYS = {
    "code": lambda e: e["code"],
    "id": lambda e: e["id"],
    "price": lambda e: e["price"],
    "v": lambda e: e["v"],
}


def make_events(rng):
    events = []
    for n in range(48):
        zone = timezone(timedelta(hours=rng.choice([0, 1, -5])))
        at = START + timedelta(minutes=5 * n, milliseconds=rng.choice([0, 250]))
        event = {"n": n, "at": at.astimezone(zone)}
        event |= {name: rng.choice(pool) for name, pool in POOLS.items()}
        nested = {"id": rng.choice(IDS), "size": rng.choice([9, 10, 9.5]), "odd": event.pop("odd")}
        events.append(event | {"o": nested})
    return events


def batches_of(events, rng):
    """Yield batches of random sizes, in which a null may be left out."""
    while events:
        size = rng.choice([1, 1, 2, 5, 12])
        yield [
            {name: v for name, v in event.items() if v is not None or rng.random() < 0.5}
            for event in events[:size]
        ]
        events = events[size:]


def grouped(events, *keys):
    """Return a row for each group, of its keys and its aggregates."""
    groups = defaultdict(list)
    for event in events:
        groups[repr([key(event) for key in keys])].append(event)
    rows = []
    for group in groups.values():
        row = [key(group[0]) for key in keys]
        for combine, pick in AGGREGATES.values():
            values = [value for value in map(pick, group) if value is not None]
            row.append(combine(values) if values or combine is len else None)
        rows.append(row)
    return rows


def hour_of(event):
    return event["at"].astimezone(UTC).replace(minute=0, microsecond=0)


def elements(tag, prefix, texts):
    return "".join(f'<{tag} name="{prefix}{n}">{text}</{tag}>' for n, text in enumerate(texts))


def declarations():
    """Text formats have no decimals and CSV has no nested values, so those are declared."""
    price = '<field name="price" type="decimal"/>'
    fields = {
        "csv": f'{price}<field name="v" type="json"/><field name="o" type="json"/>',
        "arrow": "",
    }
    streams = ['<stream name="parquet" source="parquet"/>']
    streams += [
        f'<stream name="{name}">{fields.get(name, price)}</stream>'
        for name in INPUTS
        if name != "parquet"
    ]
    dimensions = f'<dimension levels="{" ".join(KEYS)}"/><dimension time="at"/>'
    measures = elements("measure", "a", AGGREGATES)
    cubes = [f'<cube name="of_{n}" from="{n}">{dimensions}{measures}</cube>' for n in INPUTS]
    return document("", more=f"<streams>{''.join(streams + cubes)}</streams>")


class Sinks:
    """One sink of each kind, for each of two rounds."""

    def __init__(self, folder, stack):
        self.folder = folder
        self.servers = {
            kind.__name__.lower(): stack.enter_context(closing(kind()))
            for kind in (Postgres, Kafka, Nats, Mosquitto)
        }
        self.kinds = [*self.servers, *(f"file{n}" for n in range(len(FILES)))]

    def connectors(self, when):
        """Prepare a round's sinks, each named like its stream, and return their configuration."""
        urls = {kind: server.url for kind, server in self.servers.items()}
        urls |= {f"file{n}": f"{when}/file{n}/{name}" for n, name in enumerate(FILES)}
        return "".join(f'connectors.{when}_{kind}.url = "{url}"\n' for kind, url in urls.items())

    def prepare(self, when):
        for kind, server in self.servers.items():
            if kind != "postgres":
                server.prepare(f"{when}_{kind}")

    def received(self, when, kind):
        if kind == "postgres":
            sql = f"SELECT to_jsonb(t) - 'headrace_id' FROM {when}_postgres t"
            return [parse(text) for (text,) in self.servers[kind].query(sql)]
        if kind in self.servers:
            return [parse(text) for text in self.servers[kind].received(f"{when}_{kind}")]
        files = (self.folder / when / kind).iterdir()
        return [row for file in files for row in formats.read_file(file)]


class Trial:
    """Takes the events out of a node in every way, and notes each answer that is wrong."""

    def __init__(self, node, events, sinks):
        self.node = node
        self.events = events
        self.sinks = sinks
        self.wrong = []

    def compare(self, what, found, expected):
        """The order of rows does not count."""
        missing = meaning(expected)
        extra = []
        for row in meaning(found):
            if row in missing:
                missing.remove(row)
            else:
                extra.append(row)
        if missing or extra:
            self.wrong.append(f"{what}: {len(missing)} rows such as {missing[:1]}, not {extra[:1]}")

    async def until(self, is_ready):
        async with asyncio.timeout(60):
            while not is_ready():
                await asyncio.sleep(0.02)

    async def read(self, stream, names):
        parts = [part async for part in self.node.streams.read(stream)]
        return [[parse(line).get(name) for name in names] for line in b"".join(parts).splitlines()]

    async def ask(self, question):
        try:
            parts = [part async for part in self.node.warehouse.answer(question, "json")]
        except InvalidError as error:
            return [error.message]
        return parse(b"".join(parts))["rows"]

    async def run(self, pipelines, streams=""):
        text = document(f"<parallel>{pipelines}</parallel>", more=f"<streams>{streams}</streams>")
        run = await self.node.submit(text, wait_s=60)
        assert run["state"] == "finished", run

    async def check_stages(self, when, source):
        stages = {"derived": elements("derive", "e", EXPRESSIONS)}
        aggregates = elements("aggregate", "a", AGGREGATES)
        for key in KEYS:
            stages[key] = f'<window time="at" size="1h" by="{key}">{aggregates}</window>'
        prefix = f"{when}_{source}_"
        pipeline = '<pipeline from="{}" to="{}">{}</pipeline>'
        await self.run("".join(pipeline.format(source, prefix + n, s) for n, s in stages.items()))
        for number, (text, compute) in enumerate(EXPRESSIONS.items()):
            found = await self.read(prefix + "derived", ["n", f"e{number}"])
            self.compare(prefix + text, found, [[e["n"], compute(e)] for e in self.events])
        for key, pick in KEYS.items():
            names = ["window_start", key, *(f"a{n}" for n in range(len(AGGREGATES)))]
            found = await self.read(prefix + key, names)
            self.compare(f"{prefix}window by {key}", found, grouped(self.events, hour_of, pick))

    async def check_warehouse(self, when, source):
        what = f"{when}_{source}_"
        quoted = ", ".join(f'"{name}"' for name in NAMES)
        found = await self.ask(Question(f'SELECT {quoted} FROM "{source}"'))
        self.compare(what + "query", found, [[e[name] for name in NAMES] for e in self.events])
        for key, pick in KEYS.items():
            sql = f'SELECT {key}, {", ".join(AGGREGATES)} FROM "{source}" GROUP BY 1'
            found = await self.ask(Question(sql))
            self.compare(f"{what}query by {key}", found, grouped(self.events, pick))
            found = await self.ask(Question(cube=f"of_{source}", by=("hour", key)))
            self.compare(f"{what}cube by {key}", found, grouped(self.events, hour_of, pick))

    async def check_sinks(self, when):
        """Every sink gets the events of every input."""
        await asyncio.to_thread(self.sinks.prepare, when)
        names = [f"{when}_{kind}" for kind in self.sinks.kinds]
        await self.run("".join(f'<pipeline from="{n}" to="{when}_all"/>' for n in INPUTS))
        await self.run(
            "".join(f'<pipeline from="{when}_all" to="{n}" until="caught-up"/>' for n in names),
            "".join(f'<stream name="{name}" sink="{name}"/>' for name in names),
        )
        bindings = self.node.streams.connectors.listing
        await self.until(lambda: not any(binding["behind"] for binding in bindings()))
        for kind in self.sinks.kinds:
            found = await asyncio.to_thread(self.sinks.received, when, kind)
            self.compare(f"{when}_{kind}", found, self.events * len(INPUTS))

    async def check(self, when):
        for source in INPUTS:
            await self.check_stages(when, source)
            await self.check_warehouse(when, source)
        await self.check_sinks(when)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "1"))))
async def test_every_way_in_and_out_gives_one_answer(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(compaction, "TAIL_ROWS", 1)
    monkeypatch.setattr("headrace_services.connectors.files.part_files._PART_S", 0.05)
    monkeypatch.setattr("headrace_engine.log.cache._APPENDED_BYTES", 0)
    rng = random.Random(seed)
    events = make_events(rng)
    (tmp_path / "in").mkdir()
    for number, batch in enumerate(batches_of(events, rng)):
        path = tmp_path / f"in/{number:03}.parquet"
        path.write_bytes(formats.as_parquet(batch, ARROW_TYPES))
        os.utime(path, (number, number))

    with ExitStack() as stack:
        sinks = await asyncio.to_thread(Sinks, tmp_path, stack)
        config = tmp_path / "headrace.toml"
        source = 'connectors.parquet.url = "in/*.parquet"\n'
        config.write_text(source + sinks.connectors("before") + sinks.connectors("after"))
        async with headrace.embed(tmp_path / "data", None, headrace.Settings(config)) as node:
            trial = Trial(node, events, sinks)
            log = node.engine.log
            async with node.engine.compactor.paused():
                await node.apply("streams", declarations())
                for stream in [name for name in INPUTS if name != "parquet"]:
                    for batch in batches_of(events, rng):
                        media_type, encode = BODIES[rng.choice(INPUTS[stream])]
                        receipt = await node.streams.publish(stream, encode(batch), media_type)
                        assert receipt == {"accepted": len(batch), "rejected": 0}, stream
                await trial.until(lambda: log["parquet"].head.end_offset == len(events))
                for stream in INPUTS:
                    await node.streams.end(stream)
                await trial.check("before")
            await trial.until(lambda: all(log.segments.end(n) == len(events) for n in INPUTS))
            await trial.check("after")
            assert not trial.wrong, "\n".join(trial.wrong)
            assert await trial.read("dead_letters", ["reason"]) == []
