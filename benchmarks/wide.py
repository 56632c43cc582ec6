"""Every stage, activity, format, route and command, small and large, and on inputs that nothing was tuned to.

`wide.py [PART or PART:NAME...]`. Each figure is one measurement. $PEERS holds the inputs.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import duckdb
import uvloop
from echoes import service

import headrace
from server import COMMAND, HERE, LINES, TOKEN, bodies_of, row, serving, timed

INPUTS = Path(os.environ["PEERS"], "wide")
USUAL = (
    "i AS id, 1770000000000 + i AS ts, 'k' || hash(i) % 1000 AS k, (hash(i, 1) % 10000) / 100 AS v"
)
SHAPES = {
    "usual": USUAL,
    "200 fields": USUAL + "".join(f", hash(i, {n}) % 1000 AS f{n}" for n in range(196)),
    "strings of 2 KB": USUAL + ", repeat(md5(i::VARCHAR), 64) AS note",
    "nested": USUAL + ", {a: {b: [i, 2], c: 'x'}, d: [{e: i % 7}]} AS more",
    "mixed nested": USUAL + ", to_json({a: if(i % 2 = 0, to_json(i), to_json('x'))}) AS more",
    "one key": USUAL.replace("hash(i) % 1000", "0"),
    "all new keys": USUAL.replace("hash(i) % 1000", "i"),
    "an hour's disorder": USUAL.replace("+ i AS", "+ i - (hash(i, 2) % 3600000)::BIGINT AS"),
}
HEAVY = {"200 fields", "strings of 2 KB"}
"""These have a tenth of the rows."""
SUM = '<aggregate name="s">sum(v)</aggregate></window>'
STAGES = {
    "none": "",
    "filter, derive, select": '<filter where="v > 10"/><derive name="w">v * 2</derive><select columns="k w"/>',
    "condition": '<condition><when test="v > 50"><derive name="w">1</derive></when><otherwise><emit to="low"/></otherwise></condition>',
    "window": f'<window time="ts" size="1m" by="k" lateness="5s">{SUM}',
    "sliding": f'<window time="ts" size="5m" slide="1m" by="k" lateness="5s">{SUM}',
    "median": '<window time="ts" size="1m" by="k" lateness="5s"><aggregate name="m">median(v)</aggregate></window>',
    "sessions": f'<window time="ts" gap="3s" by="k" lateness="5s">{SUM}',
    "dedupe": '<dedupe by="k v"/>',
    "previous": '<previous of="v" by="k" as="p"/>',
    "lookup": '<lookup from="in" on="k" as="o"/><select columns="id"/>',
    "join": '<join with="in" on="id" time="ts" within="1s" as="o"/><select columns="id"/>',
    "unnest": '<derive name="x">[1, 2]</derive><unnest column="x"/>',
    "alert": '<alert name="a" when="v > 99.9" by="k"/>',
    "mine": '<mine using="scale" of="v" by="k"/>',
    "invoke, Arrow": '<invoke service="s" operation="arrow"/>',
    "invoke, lists": '<invoke service="s" operation="lists"/>',
    "invoke, for one row in 100": '<filter where="id % 100 = 0"/><invoke service="s" operation="one" each="row" concurrency="100"/>',
}
CALL = '<invoke service="s" operation="one"><parameter name="v" expr="1"/>{}</invoke>'
TURNS = '<loop over="range({n})" as="i"{how}>{body}</loop>'
LARGE = '<assign variable="y">range(1000000)</assign>'
ACTIVITIES = {
    "assign": '<loop while="x &lt; {n}"><assign variable="x">x + 1</assign></loop>',
    "condition": TURNS.format(n="{n}", how="", body='<condition><when test="i % 2 = 0"/></condition>'),
    "call": TURNS.format(n="{n}", how="", body='<call workflow="w"/>'),
    "invoke, 100 at once": TURNS.format(n="{n}", how=' concurrency="100"', body=CALL.format("")),
    "collect": TURNS.format(n="{n}", how=' concurrency="100" collect="r" into="y"', body=CALL.format('<result variable="r"/>')),
    "wait": TURNS.format(n="{n}", how=' concurrency="1000"', body='<wait for="1ms"/>'),
    "beside 10 MB": LARGE + TURNS.format(n="{n}", how=' concurrency="100"', body=CALL.format("")),
    "reading 10 MB": LARGE + TURNS.format(n="{n}", how="", body='<assign variable="x">y[i + 1]</assign>'),
}  # fmt: skip


def made(count, shape="usual", suffix="jsonl"):
    INPUTS.mkdir(exist_ok=True)
    if not (path := INPUTS / f"{count}-{[*SHAPES].index(shape)}.{suffix}").exists():
        how = {"json": "(ARRAY)", "jsonl": "(FORMAT json)", "jsonl.gz": "(FORMAT json)"}.get(
            suffix, ""
        )
        duckdb.execute(f"COPY (SELECT {SHAPES[shape]} FROM range({count}) t(i)) TO '{path}' {how}")
    return path


def document(composition):
    variables = '<variables><variable name="x"><value type="int">0</value></variable><variable name="y"/></variables>'
    return f'<dscl name="d">{variables}<workflow name="w"><composition/></workflow><composition>{composition}</composition></dscl>'


def piped(stages, to=""):
    return document(f'<pipeline from="in"{to}>{stages}</pipeline>')


def process(*arguments, limit_s=120):
    began = time.perf_counter()
    try:
        subprocess.run(
            [COMMAND, *arguments], cwd=HERE, capture_output=True, check=True, timeout=limit_s
        )
    except subprocess.TimeoutExpired:
        return f"over {limit_s}"
    return f"{time.perf_counter() - began:.2f}"


def run(text, source=None, out=None):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "d.xml")).write_text(text)
        options = [f"--input=in={source}"] * bool(source) + [
            f"--output=out={folder}/out.{out}"
        ] * bool(out)
        options += ["--service=s=echoes:service"] * ('service="s"' in text)
        return process("run", path, f"--data={folder}/data", *options)


@asynccontextmanager
async def hosted(folder, *options):
    async with serving(folder, *options) as client:
        env = os.environ | {"HEADRACE_URL": client.url, "HEADRACE_TOKEN": TOKEN}
        with subprocess.Popen(
            [COMMAND, "host", "echoes:service"], cwd=HERE, env=env, stderr=subprocess.DEVNULL
        ) as host:
            try:
                while not (await client.request("GET", "services"))["endpoints"]:
                    await asyncio.sleep(0.02)
                client.env = env
                yield client
            finally:
                host.kill()


async def finished(wait):
    assert (run := await wait)["state"] == "finished", run["error"]


async def served(text, bodies):
    with tempfile.TemporaryDirectory() as folder:
        async with hosted(folder) as client:
            began = time.perf_counter()
            await client.submit(text)
            for body in bodies:
                await client.request("POST", "streams", "in", "events", body=body, media_type=LINES)
            await client.end("in")
            await finished(client.run("d", "5m"))
            return f"{time.perf_counter() - began:.2f}"


async def embedded(text, bodies):
    with tempfile.TemporaryDirectory() as folder:
        async with headrace.embed(folder, {"s": service}) as node:
            began = time.perf_counter()
            await node.submit(text)
            for body in bodies:
                await node.streams.publish("in", body)
            await node.streams.end("in")
            await finished(node.run("d", 300))
            return f"{time.perf_counter() - began:.2f}"


def table(title, columns, rows, only):
    print(f"\n| {title} | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 1)}|")
    for name, cells in rows.items():
        if only in name:
            row(name, " | ".join(cells()))


def sizes(only):
    def cells(text):
        yield from (run(text, made(count)) for count in (1, 1000, 10**6, 10**7))
        yield from (uvloop.run(way(text, bodies_of(made(10**6)))) for way in (served, embedded))

    columns = "1 row", "1,000", "1,000,000", "10,000,000", "1,000,000, served", "embedded"
    table("Stage", columns, {name: lambda s=s: cells(piped(s)) for name, s in STAGES.items()}, only)


def shapes(only):
    def cells(text):
        return (
            run(text, made(10**5 if shape in HEAVY else 10**6, shape)) for shape in [*SHAPES][1:]
        )

    table(
        "Stage",
        [*SHAPES][1:],
        {name: lambda s=s: cells(piped(s)) for name, s in STAGES.items()},
        only,
    )


def activities(only):
    def cells(form):
        yield from (run(document(form.format(n=count))) for count in (1, 1000, 10**5, 10**6))
        yield from (
            uvloop.run(way(document(form.format(n=10**5)), [])) for way in (served, embedded)
        )

    columns = "1 step", "1,000", "100,000", "1,000,000", "100,000, served", "embedded"
    table("Activity", columns, {name: lambda a=a: cells(a) for name, a in ACTIVITIES.items()}, only)


def formats(only):
    def cells(suffix):
        text = piped("", ' to="out"')
        return (run(text, made(count, suffix=suffix), suffix) for count in (1, 1000, 10**6, 10**7))

    rows = {
        name: lambda name=name: cells(name)
        for name in ("jsonl", "jsonl.gz", "json", "csv", "parquet")
    }
    table("From and to", ("1 row", "1,000", "1,000,000", "10,000,000"), rows, only)


def pipelines(only):
    def cells(count):
        many = "".join(
            f'<pipeline activityID="p{n}" from="in">{STAGES["window"]}</pipeline>'
            for n in range(count)
        )
        return (run(document(f"<parallel>{many}</parallel>"), made(rows)) for rows in (1000, 10**6))

    table(
        "Pipelines, each a window",
        ("1,000 rows", "1,000,000"),
        {f"{n}": lambda n=n: cells(n) for n in (1, 10, 100)},
        only,
    )


async def _routes(folder):
    async with hosted(folder) as client:
        await client.apply("d", piped(STAGES["alert"] + STAGES["window"], ' to="out"'))
        for body in [*bodies_of(made(10**6)), b"torn\n" * 100_000]:
            await client.request("POST", "streams", "in", "events", body=body, media_type=LINES)
        waiting = document('<wait signal="go"/>').replace('"d"', '"w"', 1)
        await asyncio.gather(*(client.submit(waiting) for _ in range(10_000)))
        names = {"runs": "d", "documents": "d", "streams": "in", "alerts": "a"}
        found = {}
        for path, methods in (await client.request("GET", "openapi.json"))["paths"].items():
            parts = [
                names.get(path.split("/")[2], "") if "{" in part else part
                for part in path.split("/")[2:]
            ]
            if "get" in methods and parts and all(parts) and path != "/v1/events":

                async def read(parts=parts):
                    try:
                        async with client.open("GET", *parts) as response:
                            await response.read()
                    except headrace.ApiError as error:
                        assert error.status < 500

                found[f"`GET {path}`"] = await timed(read())
        for words in (
            "runs", "status d", "logs d", "why d", "documents", "services", "streams", "alerts", "tail in", "dead-letters",
            "query from(out)", "signal w go", "stop d", "resume d",
            f"publish more {made(10**6)}", f"backup {folder}/b.tar", "dead-letters discard",
        ):  # fmt: skip
            command = [COMMAND, *(word.replace("(", " ").rstrip(")") for word in words.split())]
            done = asyncio.to_thread(
                subprocess.run, command, env=client.env, stdout=subprocess.DEVNULL, check=True
            )
            found[f"`headrace {words.partition(' /')[0]}`"] = await timed(done)
        return found


def routes(only):
    with tempfile.TemporaryDirectory() as folder:
        found = uvloop.run(_routes(folder))
    rows = {
        name: lambda took=took: [f"{took:.3f}"]
        for name, took in sorted(found.items(), key=lambda pair: -pair[1])
    }
    table("With 1,000,000 events, 100,000 dead letters and 10,000 runs", ["Seconds"], rows, only)


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (sizes, shapes, activities, formats, pipelines, routes)
    }
    for name, _, only in (argument.partition(":") for argument in sys.argv[1:] or parts):
        parts[name](only)
