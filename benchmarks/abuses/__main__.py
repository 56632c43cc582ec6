"""Run one case, and print its outcome as JSON."""

import asyncio
import json
import sys
from pathlib import Path

import aiohttp

import headrace
from abuses import gather_cases
from abuses.kit import TOKEN


async def main(name, url, data):
    try:
        async with headrace.Client(url, TOKEN) as client:
            outcome = await gather_cases()[name](client, Path(data))
    except (aiohttp.ClientError, headrace.ApiError) as error:
        outcome = False, f"{type(error).__name__}: {error}"
    print(json.dumps(outcome))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
