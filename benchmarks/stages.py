"""The window job on other inputs, and stages with many keys. compare.py runs it: `stages.py READINGS`."""

import statistics
import sys
import tempfile
from pathlib import Path

import duckdb

from server import COMMAND, HERE, WINDOW, row

sys.path.append(str(HERE / "stream"))
from timing import run

RUN = 'mkdir -p "$3"; "$0" run "$1" --input "readings=$2" --output "minutes=$3/rows.jsonl" --data "$3/state" || [ $? = 3 ]'
KEYED = {
    "dedupe": '<dedupe by="id" within="24h"/><filter where="id &lt; 0"/>',
    "window": '<window time="ts" size="1d" by="id"><aggregate name="n">count(*)</aggregate></window><filter where="n > 1"/>',
    "previous": '<previous of="temp" by="id" as="before"/><filter where="id &lt; 0"/>',
    "sessions": '<window time="ts" gap="1m" by="id"><aggregate name="n">count(*)</aggregate></window><filter where="n > 1"/>',
}


def measure(text, source, rounds=3):
    """The median of seconds, and the most MiB."""
    results = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "d.xml").write_text(text)
            results.append(
                run(
                    ["sh", "-c", RUN, COMMAND, Path(folder, "d.xml")],
                    source,
                    Path(folder, "out"),
                    300,
                )
            )
    return statistics.median(result[0] for result in results), max(result[1] for result in results)


def inputs(readings, folder):
    db = duckdb.connect()
    db.execute(f"CREATE TABLE t AS FROM read_json('{readings}', timestampformat = 'none')")
    made = {
        "CSV": ("a.csv", "FROM t"),
        "Parquet": ("a.parquet", "FROM t"),
        "1% of rows failing an expression": (
            "text.jsonl",
            "SELECT *, if(id % 100 = 0, 'n/a', '32') AS zero FROM t",
        ),
    }
    for name, sql in made.values():
        db.execute(f"COPY ({sql}) TO '{folder / name}'" + " (FORMAT json)" * name.endswith("jsonl"))
    with readings.open("rb") as lines, (folder / "torn.jsonl").open("wb") as out:
        out.writelines(line if n % 100 else line[:40] + b"\n" for n, line in enumerate(lines))
    print(
        "\n| The window job, whole process | Seconds | MB/s | Peak MiB |\n| --- | --- | --- | --- |"
    )
    files = {"JSON Lines": readings, "1% of lines unreadable": folder / "torn.jsonl"}
    for title, path in (
        files | {title: folder / name for title, (name, _) in made.items()}
    ).items():
        seconds, peak = measure(
            WINDOW.replace("+ 32", "+ zero") if path.name == "text.jsonl" else WINDOW, path
        )
        row(title, f"{seconds:.2f} | {path.stat().st_size / seconds / 1e6:.0f} | {peak}")


def wide_events(readings, folder):
    """The window job without its test of `status` uses three fields."""
    more = ", ".join(
        f"{'humidity + ' if n % 2 else 'site || '}{n} AS field_{n}" for n in range(193)
    )
    rows = f"SELECT *, {more} FROM read_json('{readings}', timestampformat = 'none') LIMIT 500000"
    path = folder / "wide.jsonl"
    duckdb.execute(f"COPY ({rows}) TO '{path}' (FORMAT json)")
    seconds, peak = measure(WINDOW.replace("status = 'ok' and ", ""), path)
    row(
        "500,000 events of 200 fields, of which three are used",
        f"{seconds:.2f} | {path.stat().st_size / seconds / 1e6:.0f} | {peak}",
    )


def keys(readings, folder):
    print(
        "\n| Each event a new key: seconds, peak MiB | 1,000,000 keys | 10,000,000 |\n| --- | --- | --- |"
    )
    for count in 10**6, 10**7:
        with (folder / f"{count}.jsonl").open("w") as out:
            stamp = "2026-03-01T{:02}:{:02}:{:02}Z".format
            out.writelines(
                f'{{"id":{n},"ts":"{stamp(n // 3_600_000, n // 60_000 % 60, n // 1000 % 60)}","temp":20.5}}\n'
                for n in range(count)
            )
    for title, stages in KEYED.items():
        text = f'<dscl><composition><pipeline from="readings" to="minutes">{stages}</pipeline></composition></dscl>'
        found = (measure(text, folder / f"{count}.jsonl", 1) for count in (10**6, 10**7))
        row(title, " | ".join(f"{seconds:.1f}, {peak}" for seconds, peak in found))


if __name__ == "__main__":
    for part in inputs, wide_events, keys:
        if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(sys.argv[1]), Path(scratch))
