"""`examples/machine.xml` with real processes, on the NAB series and on one of our own."""

import csv
import math
import random
import time
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import pytest

from support.shell import EXAMPLES, outside_data, wait_until
from support.world import assert_accounted_for, read_lines


@pytest.fixture(params=["nab", "made up"])
def series(request, tmp_path):
    """A file of readings, and how many hours, readings and alerts it has."""
    if request.param == "nab":
        return (
            outside_data("nab/realKnownCause/machine_temperature_system_failure.csv"),
            1891,
            22_695,
            5,
        )
    start = datetime(2026, 1, 1, tzinfo=UTC)
    lines = (
        f"{start + timedelta(minutes=5 * n):%F %T},{70 + 30 * math.cos(n * math.tau / 4000):.3f}\n"
        for n in range(12_000)
    )
    (tmp_path / "series.csv").write_text("timestamp,value\n" + "".join(lines))
    return tmp_path / "series.csv", 1000, 12_000, 3


def command(series, **services):
    endpoints = [
        f"--service={name.replace('_', '-')}={e.url}"
        for name, group in services.items()
        for e in group
    ]
    files = [
        f"--input=readings={series[0]}",
        "--output=hours=hours.jsonl",
        "--output=alerts=alerts.jsonl",
    ]
    return [EXAMPLES / "machine.xml", "--data=data", *files, *endpoints]


def assert_right(shell, series, run):
    path, hours, readings, alerts = series
    expected = defaultdict(list)
    for row in csv.DictReader(path.read_text().splitlines()):
        expected[row["timestamp"][:13].replace(" ", "T") + ":00:00Z"].append(
            (float(row["value"]) - 32) / 1.8
        )
    rows = read_lines(shell.folder / "hours.jsonl")
    assert (len(rows), sum(row["n"] for row in rows)) == (hours, readings)
    assert {row["window_start"]: row["mean"] for row in rows} == pytest.approx(
        {hour: sum(v) / len(v) for hour, v in expected.items()}
    )
    events = read_lines(shell.folder / "alerts.jsonl")
    assert [event["state"] for event in events] == ["firing", "resolved"] * alerts
    assert len({event["id"] for event in events}) == alerts
    assert_accounted_for(run)


def test_in_process(shell, series):
    assert_right(
        shell, series, shell.run(*command(series), "--service=units=examples.services:units")
    )


def test_one_of_two_endpoints_dies(shell, series):
    both = [shell.endpoint(dies_at="first to 3") for _ in range(2)]  # The broker may favour either.
    assert_right(shell, series, shell.run(*command(series, units=both)))
    (dying,) = (endpoint for endpoint in both if endpoint.process.poll() is not None)
    (steady,) = (endpoint for endpoint in both if endpoint is not dying)
    assert dying.calls[-1] | {"trace": ""} in [call | {"trace": ""} for call in steady.calls]


def test_both_endpoints_die_and_the_spare_serves(shell, series):
    lasting = series[2] // 2000 - 1
    dying, spare = [shell.endpoint(dies_at=lasting) for _ in range(2)], shell.endpoint()
    assert_right(shell, series, shell.run(*command(series, units=dying, spare_units=[spare])))
    assert spare.count


@pytest.mark.parametrize("seed", [1, 2])
def test_killed_at_random_moments(shell, series, seed):
    rng, endpoint, kills = random.Random(seed), shell.endpoint(), 0
    arguments = command(series, units=[endpoint])
    while True:
        process, goal = shell.start("run", *arguments), endpoint.count + rng.randrange(4)
        wait_until(
            lambda process=process, goal=goal: endpoint.count >= goal or process.poll() is not None
        )
        time.sleep(rng.random() * (0.06 if goal > endpoint.count - 1 and kills % 3 else 0.4))
        process.kill()
        if process.wait() == 0:
            break
        kills += 1
    assert kills >= 2
    assert_right(shell, series, shell.run(*arguments))
    bodies = {}
    assert all(
        bodies.setdefault(call["key"], call["body"]) == call["body"] for call in endpoint.calls
    )
    assert sum(body.count('"value"') for body in bodies.values()) == series[2]


def test_the_demo_shows_a_failover_a_dead_letter_an_alert_and_its_totals(shell):
    result = shell("demo")
    assert result.returncode == 0
    for words in [
        "Killed http",
        "1 dead letter",
        "too-hot firing",
        "too-hot resolved",
        "The totals add up",
    ]:
        assert words in result.stdout
    calls = [line.split() for line in result.stdout.splitlines() if line.startswith("convert")][-1]
    retries, failovers = map(int, calls[3:5])
    assert retries + failovers > 0  # A call that the kill cuts off goes elsewhere as a retry.
