"""Queries that need more memory than the server has, and clients that do not read their answers."""

import asyncio
import time

import aiohttp

import headrace
from abuses.kit import TOKEN, case

ROWS = "(select range as id, hash(range) as key from range(20000000))"


@case
async def large_query(client, _):
    """A query groups 20 million rows by a key that differs in each."""
    sql = f"select count(*) as n from (select key, max(id) from {ROWS} group by key)"
    (row,) = await client.query(sql)
    return row["n"] == 20_000_000, f"{row['n']:,} groups"


@case
async def greedy_queries(client, _):
    """Six queries at once each build a value of several GiB, which cannot spill."""

    async def refusal():
        try:
            await client.query("select len(list(range::text)) from range(1000000000)")
        except headrace.ApiError as error:
            return str(error)
        return "an answer"

    said = set(await asyncio.gather(*(refusal() for _ in range(6))))
    return all("--memory" in each for each in said), "; ".join(said)


@case
async def unread_answers(client, _):
    """Four clients ask for 40 MB each and read nothing, and then another asks as much."""
    sql = "select repeat('x', 1000) || range as s from range(40000)"
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {TOKEN}"}) as session:
        unread = [await session.post(f"{client.url}/v1/query", json={"sql": sql}) for _ in range(4)]
        began = time.monotonic()
        count = len(await client.query(sql))
        took_s = time.monotonic() - began
        late = await unread[0].json()
    is_whole = count == len(late["rows"]) == 40_000
    return is_whole, f"Whole answers, the last after {took_s:.1f} s"
