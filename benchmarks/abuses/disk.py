"""Work that fills the disk."""

import asyncio
import time

from abuses.kit import (
    case,
    server_options,
    with_variable,
)


@case
@server_options("--retain-runs=5s")
async def retention(client, data):
    """A hundred runs of two megabytes each expire, and their disk space must come back."""

    def size_mib():
        return sum(path.stat().st_size for path in data.glob("headrace.db*")) >> 20

    large = with_variable("abuser", """<assign variable="v">repeat('x', 2000000)</assign>""")
    largest_mib = 0
    for _ in range(100):
        await client.submit(large, wait="1m")
        largest_mib = max(largest_mib, size_mib())
    while await anext(client.runs("abuser"), None):
        await asyncio.sleep(0.5)
    end = time.monotonic() + 10
    while size_mib() > largest_mib / 2 and time.monotonic() < end:
        await asyncio.sleep(0.2)
    return size_mib() <= largest_mib / 2, f"A store of {size_mib()} MiB, from {largest_mib}"
