"""The anomaly detector's score on NAB, and each algorithm's speed. compare.py runs it: `mining.py READINGS`.

It needs the series and the scorer in ../shared.
"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stages import measure

from server import COMMAND, HERE, row

SHARED = HERE.parent.parent / "shared"
PIPELINE = (
    '<dscl><composition><pipeline from="readings" to="minutes">{}</pipeline></composition></dscl>'
)
STAGES = {
    "anomaly, one key": '<mine of="temp"/>',
    "anomaly, 1,000 keys": '<mine of="temp" by="sensor"/>',
    "scale": '<mine using="scale" of="temp" by="sensor"/>',
    "forecast": '<mine using="forecast" of="temp" time="ts" by="sensor"/>',
    "cluster": '<mine using="cluster" of="temp humidity"/>',
    "classify": '<mine using="classify" of="temp humidity" target="site"/>',
}
COUNT = 300_000


def nab(folder):
    data, points, began = SHARED / "data/nab", 0, time.perf_counter()
    names = [path.relative_to(data) for path in sorted(data.glob("*/*.csv"))]
    stages = '<mine of="value"/>'
    pipelines = "".join(
        f'<pipeline from="i{n}" to="o{n}">{stages}</pipeline>' for n in range(len(names))
    )
    (folder / "d.xml").write_text(f"<dscl><composition>{pipelines}</composition></dscl>")
    files = []
    for n, name in enumerate(names):
        (folder / name).parent.mkdir(exist_ok=True)
        files += [f"--input=i{n}={data / name}", f"--output=o{n}={folder / name}"]
    subprocess.run([COMMAND, "run", folder / "d.xml", *files], check=True, capture_output=True)
    took = time.perf_counter() - began
    points = sum(len((folder / name).read_bytes().splitlines()) - 1 for name in names)
    scorer = [sys.executable, SHARED / "tools/nab_score.py", data / "windows.json", folder]
    score = json.loads(subprocess.check_output(scorer))["score"]
    row(
        f"NAB, {len(names)} series",
        f"score {score}; {round(points / took, -3):,.0f} points/s",
    )


def main(readings):
    print("\n| Mining, whole process | |\n| --- | --- |")
    with tempfile.TemporaryDirectory() as folder, readings.open("rb") as lines:
        nab(Path(folder))
        (source := Path(folder, "some.jsonl")).write_bytes(b"".join(itertools.islice(lines, COUNT)))
        for name, stage in STAGES.items():
            seconds, mib = measure(PIPELINE.format(stage), source, rounds=1)
            row(name, f"{round(COUNT / seconds, -3):,.0f} points/s, {mib:.0f} MiB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
