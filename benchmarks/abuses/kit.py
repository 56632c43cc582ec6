"""What the cases share: their decorators, the hosted service, and ways to make a server work."""

import asyncio

import headrace

TOKEN = "benchmark"
LINES = "application/x-ndjson"

service = headrace.Service("s")
"""The innocent workflow and the failing pipeline call the same service."""


@service.operation
async def one(v):
    return {"w": v}


@service.operation
def even(rows):
    if any(row["n"] % 2 for row in rows):
        raise ValueError("n is odd")
    return rows


def case(function):
    """Mark a function as a case, which is named after it."""
    function.case_name = function.__name__.replace("_", "-")
    return function


def server_options(*options):
    """Give the server of a case further options."""

    def mark(function):
        function.server_options = options
        return function

    return mark


def document(name, composition, declarations=""):
    return f'<dscl name="{name}">{declarations}<composition>{composition}</composition></dscl>'


def with_variable(name, composition):
    return document(name, composition, '<variables><variable name="v"/></variables>')


async def start_pipeline(client, stages, name="abuser", declarations=""):
    """Start a pipeline from the stream `abused` to a stream of its own name."""
    pipeline = f'<pipeline from="abused" to="{name}">{stages}</pipeline>'
    await client.apply(name, document(name, pipeline, declarations))


async def post(client, body, media_type=LINES):
    path = "streams", "abused", "events"
    return await client.request("POST", *path, body=body, media_type=media_type)


async def wait_for_events(client, streams, count):
    """Wait until these streams together have so many events, and return how many each has."""
    while True:
        listed = (await client.request("GET", "streams"))["streams"]
        sizes = {stream["name"]: stream["events"] for stream in listed}
        found = [sizes.get(name, 0) for name in streams]
        if sum(found) >= count:
            return found
        await asyncio.sleep(0.2)


async def refusal_or_receipt(publishing):
    """Judge a body that may be either refused or stored."""
    try:
        receipt = await publishing
    except headrace.ApiError as error:
        return 400 <= error.status < 500, f"{error.status}: {error}"
    return True, f"{receipt['accepted']:,} events, {receipt['rejected']:,} dead letters"


async def one_dead_letter(client, expression, good, bad):
    """Send a bad event between two good ones, through an expression."""
    await start_pipeline(client, f'<derive name="result">{expression}</derive>')
    await client.publish("abused", [good, bad, good])
    sizes = await wait_for_events(client, ["abuser", "dead_letters"], 3)
    if sizes != [2, 1]:
        return False, f"{sizes[0]} rows and {sizes[1]} dead letters"
    (letter,) = [letter async for letter in client.dead_letters()]
    return True, f"A dead letter: {letter['reason']}"
