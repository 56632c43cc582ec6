"""Headrace in Restate's layout: a server, runs started over HTTP, and the service in a third process.

The chain's step is on `headrace host`. The http step is a POST from the server to the plain service.
"""

import contextlib
import sys
from importlib.metadata import version
from urllib.parse import quote

import aiohttp
import harness
from harness import HOST

import headrace

service = headrace.Service("steps")
CHAIN = """<dscl name="{0}">
  <variables><variable name="n"/><variable name="last"/></variables>
  <composition>
    <loop while="n &lt; last">
      <invoke service="{0}" operation="step"><parameter variable="n"/><result variable="n"/></invoke>
    </loop>
  </composition>
</dscl>"""
FANOUT = """<dscl name="fanout">
  <variables><variable name="width"/><variable name="results"/></variables>
  <composition>
    <loop over="range(width)" as="n" collect="result" into="results" concurrency="100000">
      <invoke service="steps" operation="step"><parameter variable="n"/><result variable="result"/></invoke>
    </loop>
  </composition>
</dscl>"""


@service.operation
async def step(n: int) -> int:
    return n + 1


@contextlib.asynccontextmanager
async def engine(args, state):
    with contextlib.ExitStack() as stack:
        store = args.mode == "postgres" and await harness.start_postgres(stack, state)
        async with served(state, ["--store", f"postgresql://{store}"] if store else []) as jobs:
            yield jobs


@contextlib.asynccontextmanager
async def served(state, options):
    base = f"http://{HOST}:{(port := harness.free_port())}"
    env = {"HEADRACE_URL": base, "HEADRACE_TOKEN": "benchmark"}
    command = sys.executable, "-m", "headrace"
    with (
        harness.child(*command, "serve", "--data", state, "--port", port, *options, env=env),
        harness.child(*command, "host", "bench_served:service", env=env, cwd=harness.HERE),
    ):
        await harness.wait_port(port)
        async with aiohttp.ClientSession(
            raise_for_status=True,
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": "Bearer benchmark"},
        ) as http:
            documents = {}

            async def run(document, **values):
                query = "".join(f"&set={quote(f'{name}={n}')}" for name, n in values.items())
                async with http.post(f"{base}/v1/runs?wait=60s{query}", data=document) as response:
                    return (await response.json())["variables"]

            async def chain(n, steps, url):
                if url not in documents:
                    if url:
                        await http.put(f"{base}/v1/services/plain/endpoints/1", json={"url": url})
                    documents[url] = CHAIN.format("plain" if url else "steps").encode()
                return (await run(documents[url], n=n, last=n + steps))["n"]

            async def fanout(width):
                return sum((await run(FANOUT.encode(), width=width))["results"])

            yield chain, fanout


if __name__ == "__main__":
    harness.main("headrace", version("headrace"), ["served", "postgres"], engine)
