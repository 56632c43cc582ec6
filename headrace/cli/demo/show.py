"""The demo: readings, two endpoints of which one is killed, and a look at what came of it."""

import asyncio
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, redirect_stderr
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from headrace.cli.job import command, options, progress
from headrace.cli.job.job import Job
from headrace.language import load
from headrace_engine.tasks import task_group

SENSORS = 10
HOT_SENSOR = 3
MINUTES = 60
_HERE = Path(__file__).parent


def _readings() -> Iterator[str]:
    """Yield a line a second for each sensor. One boiler overheats for a while, and one line is torn."""
    rng = random.Random(1)
    start = datetime(2026, 3, 1, 8, tzinfo=UTC)
    for second in range(MINUTES * 60):
        for sensor in range(SENSORS):
            hot = sensor == HOT_SENSOR and 20 <= second // 60 < 30
            line = json.dumps({
                "ts": (start + timedelta(seconds=second)).isoformat(),
                "sensor": f"boiler-{sensor}",
                "fahrenheit": round(rng.gauss(195 if hot else 150, 5), 1),
                "status": "ok" if rng.random() > 0.01 else "fault",
            })  # fmt: skip
            yield line[:50] if (second, sensor) == (777, 7) else line


def _read(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(name).read_text(encoding="utf-8").splitlines()]


def start_endpoints(stack: ExitStack) -> tuple[list[subprocess.Popen[bytes]], list[str]]:
    """Start two endpoints of the service `units`, and return their processes and their URLs."""
    endpoints = [
        stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-P", _HERE / "units.py"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        )
        for _ in range(2)
    ]
    urls = [f"http://127.0.0.1:{int(e.stdout.readline())}" for e in endpoints if e.stdout]
    return endpoints, urls


def show() -> int:
    """Run the demo in a temporary folder, and return the exit status."""
    with ExitStack() as stack:
        stack.enter_context(chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.enter_context(redirect_stderr(sys.stdout))
        lines = list(_readings())
        Path("readings.jsonl").write_text("\n".join(lines) + "\n")
        print(
            f"Made {len(lines):,} readings from {SENSORS} boilers. The document is {_HERE / 'plant.xml'}"
        )
        endpoints, urls = start_endpoints(stack)
        print(f"Started two endpoints of the service 'units': {' and '.join(urls)}")

        async def kill_an_endpoint(job: Job) -> None:
            async with task_group() as tasks:
                tasks.create_task(progress.watch(job))
                while (calls := job.run.history.counters("convert").calls) < 12:
                    await asyncio.sleep(0.01)
                endpoints[0].kill()
                print(f"Killed {urls[0]} after {calls} calls. Watch for the failover.\n")

        outputs = ["minutes=minutes.jsonl", "alerts=alerts.jsonl"]
        plan = options.plan(
            load(_HERE / "plant.xml"),
            "dead.jsonl",
            inputs=["readings=readings.jsonl"],
            outputs=outputs,
            services=[f"units={url}" for url in urls],
        )
        if command.run(plan, Path("data"), False, 1, kill_an_endpoint) not in (0, 3):
            return 1
        return _report(lines)


def _report(lines: list[str]) -> int:
    """Print the alerts and dead letters. Return 0 if every reading is accounted for, and else 1."""
    print()
    for alert in _read("alerts.jsonl"):
        print(f"Alert {alert['name']} {alert['state']} at {alert['time']}: {alert['message']}")
    dead = _read("dead.jsonl")
    for letter in dead:
        print(f"Set aside as a dead letter: {letter['record']}")
    faulty = sum('"fault"' in line for line in lines)
    counted = sum(row["n"] for row in _read("minutes.jsonl"))
    adds_up = counted + faulty + len(dead) == len(lines)
    print(
        f"{counted:,} counted in windows + {faulty} filtered out + {len(dead)} set aside "
        f"= {counted + faulty + len(dead):,} of {len(lines):,} readings. The totals {'add' if adds_up else 'do not add'} up."
    )
    return 0 if adds_up else 1
