"""Target of the http workload: POST {"n": n} -> {"n": n + 1}. Usage: step_server.py PORT"""

import sys

import uvloop
from aiohttp import web


async def increment(request):
    return web.json_response({"n": (await request.json())["n"] + 1})


async def step(request):
    """The same for Headrace, whose result is the whole reply."""
    return web.json_response((await request.json())["n"] + 1)


app = web.Application()
app.router.add_post("/", increment)
app.router.add_post("/step", step)
web.run_app(
    app,
    host="127.0.0.1",
    port=int(sys.argv[1]),
    access_log=None,
    print=None,
    loop=uvloop.new_event_loop(),
)
