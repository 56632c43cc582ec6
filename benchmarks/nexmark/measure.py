"""Time the queries on Headrace and Flink, check their rows, and print a Markdown table.

$PEERS/batch/bin/python measure.py INPUT [QUERY...]
"""

import itertools
import os
import statistics
import sys
import tempfile
from pathlib import Path

import duckdb
from queries import FIELDS, KINDS, QUERIES

HERE, PEERS = Path(__file__).resolve().parent, Path(os.environ["PEERS"])
sys.path.append(str(HERE.parent / "stream"))
from timing import SMALL, run  # noqa: E402

ROUNDS = int(os.environ.get("ROUNDS", 3))
RUN = 'mkdir -p "$3/rows" && exec "$0" run "$1" --input "events=$2" --output "out=$3/rows/rows.jsonl" --data "$3/state"'


def read(files, columns):
    types = (column.split() for column in columns.split(","))
    struct = ", ".join(
        f"{name}: '{'TIMESTAMP' if 'TIMESTAMP' in kind else kind}'" for name, kind in types
    )
    return f"read_json({files}, format = 'newline_delimited', columns = {{{struct}}})"


def check(db, query, rows):
    got = f"FROM {read([str(path) for path in rows.iterdir() if path.name[0] not in '._'], query.columns)}"
    want = query.batch or query.flink
    (wrong,) = db.sql(
        f"SELECT count(*) FROM (({got} EXCEPT ALL {want}) UNION ALL ({want} EXCEPT ALL {got}))"
    ).fetchall()[0]
    if wrong:
        sys.exit(f"{wrong} rows are wrong in {rows}")
    return db.sql(f"SELECT count(*) {got}").fetchall()[0][0]


def main(source, names):
    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    db.execute(f"CREATE TABLE events AS FROM {read([str(source)], FIELDS + ', ts TIMESTAMP')}")
    for kind in KINDS:
        db.execute(f"CREATE VIEW {kind} AS FROM events WHERE kind = '{kind}'")
    (events,) = db.sql("SELECT count(*) FROM events").fetchall()[0]
    print(
        f"\n| NEXMark, {events:,} events | Rows | Headrace, events/s | Flink SQL | Ratio | Whole process, s |"
    )
    print("| --- " * 6 + "|")
    for name in names:
        walls, smalls = {"headrace": [], "flink": []}, {"headrace": [], "flink": []}
        for engine in [*walls] * ROUNDS:
            with tempfile.TemporaryDirectory() as folder, source.open("rb") as lines:
                work = Path(folder)
                (work / "small.jsonl").write_bytes(b"".join(itertools.islice(lines, SMALL)))
                (work / "q.xml").write_text(
                    f"<dscl><composition><parallel>{QUERIES[name].pipelines}</parallel></composition></dscl>"
                )
                command = {
                    "headrace": ["sh", "-c", RUN, PEERS / "headrace/bin/headrace", work / "q.xml"],
                    "flink": [PEERS / "flink/bin/python", HERE / "run_flink.py", "--query", name],
                }[engine]
                walls[engine].append(run(command, source, work / "full", 120)[0])
                smalls[engine].append(run(command, work / "small.jsonl", work / "small", 120)[0])
                rows = check(db, QUERIES[name], work / "full/rows")
        wall, small = (
            [statistics.median(times) for times in each.values()] for each in (walls, smalls)
        )
        ours, theirs = ((events - SMALL) / (a - b) for a, b in zip(wall, small, strict=True))
        rates = f"{round(ours, -3):,.0f} | {round(theirs, -3):,.0f} | {ours / theirs:.1f}"
        print(f"| {name} | {rows:,} | {rates} | {wall[0]:.1f} and {wall[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or QUERIES)
