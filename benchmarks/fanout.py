"""A hundred pipelines on one stream, beside one. compare.py runs it: `fanout.py READINGS [files] [server]`.

Each figure is the CPU time of the whole process, from its start until all pipelines have finished.
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import uvloop

from server import COMMAND, bodies_of, publish, row, serving

MANY = 100
WINDOW = """<window time="ts" size="1m" by="sensor" lateness="5s">
  <aggregate name="n">count(*)</aggregate><aggregate name="mean">avg(temp)</aggregate></window>"""


def sensor(number):
    return f"""<filter where="sensor = 's-{number:05}'"/>"""


def site(number):
    return f"""<filter where="site = 'site-{number % 20:02}' and temp > {26 + number // 20}"/>"""


def rule(number):
    limit = 36.5 + number / 100
    return f'<alert name="r{number}" when="temp > {limit}" by="sensor" time="ts"/>'


def own_window(number):
    """No two of these have the same size, key and aggregates."""
    size = ("10s", "30s", "1m", "5m", "1h")[number % 5]
    key = ("sensor", "site", "status", "site status")[number // 5 % 4]
    values = ("avg(temp)", "max(temp)", "sum(humidity)", "min(humidity)", "stddev(temp)")
    return f"""<window time="ts" size="{size}" by="{key}" lateness="5s">
      <aggregate name="n">count(*)</aggregate>
      <aggregate name="value">{values[number // 20]}</aggregate></window>"""


CASES = {
    "Each writes one sensor's events": sensor,
    "Each writes one site's hot events": site,
    "Each has a window over one sensor": lambda number: sensor(number) + WINDOW,
    "Each has a window over all events": lambda _: WINDOW,
    "Each has a different window over all events": own_window,
    "Each has an alert rule": rule,
}


def document(stages, count):
    pipelines = []
    for number in range(count):
        output = "" if stages is rule else f'to="out{number}"'
        opening = f'<pipeline activityID="p{number}" from="readings" {output}>'
        pipelines.append(f"{opening}{stages(number)}</pipeline>")
    return f"<dscl><composition><parallel>{''.join(pipelines)}</parallel></composition></dscl>"


def cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


async def files(text, readings, folder):
    (folder / "d.xml").write_text(text)
    options = "--input", f"readings={readings}", "--data", folder / "data"
    before = cpu_of_children()
    subprocess.run([COMMAND, "run", folder / "d.xml", *options], check=True, capture_output=True)
    return cpu_of_children() - before


async def server(text, readings, folder):
    async with serving(folder) as client:
        run = (await client.submit(text))["id"]
        await publish(client, bodies_of(readings))
        await client.end("readings")
        while (state := (await client.run(run, "60s"))["state"]) in ("running", "waiting"):
            pass
        assert state == "finished", state
        spent = client.process.cpu_times()
        return spent.user + spent.system


async def main():
    readings = Path(sys.argv[1])
    for way, title in (files, "`headrace run`"), (server, "On a server"):
        if sys.argv[2:] and way.__name__ not in sys.argv[2:]:
            continue
        print(f"\n| {title}: CPU seconds | One pipeline | {MANY} | Ratio |")
        print("| --- | --- | --- | --- |")
        for case, stages in CASES.items():
            seconds = []
            for count in 1, MANY:
                with tempfile.TemporaryDirectory() as folder:
                    seconds.append(await way(document(stages, count), readings, Path(folder)))
            one, many = seconds
            row(case, f"{one:.1f} | {many:.1f} | {many / one:.1f}")


if __name__ == "__main__":
    uvloop.run(main())
