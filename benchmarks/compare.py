"""Measure Headrace beside its peers, and print Markdown tables.

    PEERS=some/dir python benchmarks/compare.py [PART...]

docs/reference/benchmarks.md names the part for each table. With none it runs them all, which takes hours.
Run install.sh first. $TMPDIR must be on a real disk. Linux only.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
PEERS = Path(os.environ["PEERS"])
ROUNDS = 3


def python(environment):
    return PEERS / environment / "bin/python"


def result_of(*command):
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(printed.splitlines()[-1])


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def header(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))


def readings(events):
    path = PEERS / f"readings-{events}.jsonl"
    if not path.exists():
        make = [sys.executable, HERE / "stream/make_readings.py", path.with_suffix(".part")]
        subprocess.run([*make, f"--events={events}"], check=True)
        path.with_suffix(".part").rename(path)
    return path


def window():
    """The steady rate is the slope between two sizes, which leaves out a JVM's start and warm-up."""
    small, large = 2_000_000, 20_000_000
    engines = {
        "Headrace": [HERE / "stream/run_headrace.sh"],
        "Headrace, published to a server": [python("headrace"), HERE / "stream/run_served.py"],
        **{
            name.title(): [python(name), HERE / f"stream/run_{name}.py"]
            for name in ("spark", "flink", "bytewax")
            if python(name).exists()
        },
        "One DuckDB query, no recovery": [python("batch"), HERE / "stream/run_duckdb.py"],
    }
    results = {(name, events): [] for name in engines for events in (small, large)}
    for _ in range(ROUNDS):  # Engines take turns, so that a slow minute falls on all of them.
        for (name, events), found in results.items():
            measure = [python("batch"), HERE / "stream/measure.py", readings(events), "--"]
            found.append(result_of(*measure, *engines[name]))
            print(name, events, found[-1], file=sys.stderr)
            if not found[-1]["correct"]:
                sys.exit(f"{name} gave wrong rows")

    header("", f"{small:,} events, s", f"{large:,}, s", "Steady events/s", "Peak MiB")
    for name in engines:
        short, long = ([run["wall_s"] for run in results[name, n]] for n in (small, large))
        slopes = [(large - small) / (b - a) for a, b in zip(short, long, strict=True)]
        row(
            name,
            f"{statistics.median(short):.1f}",
            f"{statistics.median(long):.1f}",
            f"{round(statistics.median(slopes), -3):,.0f}",
            f"{max(run['peak_mib'] for run in results[name, large])}",
        )


def steps():
    jobs = {"chain": ",.0f", "http": ",.0f", "latency": ".2f", "fanout": ".3f"}
    header(
        "",
        "chain, steps/s",
        "http, steps/s",
        "latency, ms a step",
        "fanout, s",
        "Memory after chain, MiB",
    )
    for name, script, mode, runs in [
        ("headrace", "headrace", "embedded", 1000),
        ("headrace", "served", "served", 1000),
        ("headrace", "headrace", "embedded-postgres", 1000),
        ("headrace", "served", "postgres", 1000),
        ("restate", "restate", "uvicorn", 1000),
        ("restate", "restate", "granian", 1000),
        ("temporal", "temporal", "local", 300),
        ("dbos", "dbos", "sqlite-wal", 200),
        ("dbos", "dbos", "postgres", 200),
    ]:
        command = [
            python(name),
            HERE / f"workflow/bench_{script}.py",
            f"--mode={mode}",
            f"--runs={runs}",
        ]
        results = {job: result_of(*command, job) for job in jobs}
        row(
            f"{name.title()} {results['chain']['version']}, {mode}",
            *(format(results[job]["median"], form) for job, form in jobs.items()),
            f"{results['chain']['rss_mb_after']}",
        )


def start():
    header("Whole process", "Median of 11, s")
    for arguments in [
        "run examples/count.xml --service math=examples.services:math",
        "check examples/machine.xml",
    ]:
        times = []
        for _ in range(11):
            with tempfile.TemporaryDirectory() as state:
                began = time.perf_counter()
                command = [PEERS / "headrace/bin/headrace", *arguments.split()]
                subprocess.run(
                    command,
                    cwd=HERE.parent,
                    env=os.environ | {"XDG_STATE_HOME": state},
                    check=True,
                    capture_output=True,
                )
                times.append(time.perf_counter() - began)
        row(f"`headrace {arguments}`", f"{statistics.median(times):.3f}")


def _on_readings(name, count=2_000_000):
    def part():
        subprocess.run([python("headrace"), HERE / f"{name}.py", readings(count)], check=True)

    part.__name__ = name
    return part


def wide():
    subprocess.run([python("headrace"), HERE / "wide.py"], check=True)


def soak():
    subprocess.run([python("headrace"), HERE / "soak.py"], check=True)


def abuse():
    subprocess.run([python("headrace"), HERE / "abuse.py"], check=True)


def resilience():
    data = HERE.parent.parent / "shared/data/wfcommons"
    subprocess.run(
        [python("headrace"), HERE / "resilience.py", *[data] * data.exists()], check=True
    )
    if data.exists():
        subprocess.run([python("headrace"), HERE / "diagnosis.py", data], check=True)


def console():
    data = HERE.parent.parent / "shared/data/wfcommons"
    if data.exists():
        subprocess.run([python("headrace"), HERE / "console.py", data], check=True)


def nexmark():
    if not (path := PEERS / "nexmark-2000000.jsonl").exists():
        subprocess.run([sys.executable, HERE / "nexmark/generate.py", path, "2000000"], check=True)
    subprocess.run([python("batch"), HERE / "nexmark/measure.py", path], check=True)


if __name__ == "__main__":
    others = [
        *map(
            _on_readings,
            ("server", "broker", "stages", "sources", "mining", "alerts", "fanout", "cluster"),
        )
    ]
    others.append(_on_readings("warehouse", 20_000_000))
    parts = {
        part.__name__: part
        for part in (window, nexmark, steps, start, resilience, console, wide, soak, *others, abuse)
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
