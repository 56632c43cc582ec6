"""Both stores list the sizes of keyed state by the prefixes of its owners."""

from contextlib import AsyncExitStack, aclosing

import pytest

from headrace_engine.storage import Changes
from headrace_engine.storage.lease import Database
from headrace_engine.storage.postgres import PostgresStore
from headrace_engine.storage.sqlite import SqliteStore

LONG = "é" * 2000


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    return request.param == "postgres" and request.getfixturevalue("postgres").url


async def test_only_the_values_under_the_prefixes_are_listed(tmp_path, url):
    owners = ["a/1", "a/2", "b", f"{LONG}x/1", f"{LONG}y/1"]
    async with AsyncExitStack() as stack:
        if url:
            database = await stack.enter_async_context(aclosing(Database(url, tmp_path)))
            store = PostgresStore(database, await database.open(), await database.claim("me"))
        else:
            store = await stack.enter_async_context(aclosing(SqliteStore(tmp_path)))
        await store.commit(Changes(keyed_state={(owner, "k"): b"abc" for owner in owners}))
        found = await store.value_sizes(["a/", f"{LONG}x"], 10)
        assert sorted(found) == [(owner, "k", 3) for owner in ("a/1", "a/2", f"{LONG}x/1")]
        assert len(await store.value_sizes(["a/", "b"], 2)) == 2
