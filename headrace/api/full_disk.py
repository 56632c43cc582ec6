"""Answers requests while commits wait for room on the disk, so that none of them hangs."""

import asyncio
from collections.abc import Awaitable

from headrace.api.declare import Route
from headrace.node.errors import NoRoomError
from headrace.node.node import Node

_PATIENCE_S = 10.0
_MESSAGE = "the disk is full, so nothing can be stored until some space is freed"


def refuse_change(node: Node, route: Route) -> None:
    """Raise `NoRoomError` for a request that could not be committed."""
    if node.stall.is_on and not is_read(route):
        raise NoRoomError(_MESSAGE)


def is_read(route: Route) -> bool:
    return route.method == "GET" or (route.method, route.scope) == ("POST", "read")


async def bounded[T](outcome: Awaitable[T]) -> T:
    """Await a read, which may need something that has yet to be committed."""
    try:
        async with asyncio.timeout(_PATIENCE_S):
            return await outcome
    except TimeoutError:
        raise NoRoomError(f"{_MESSAGE}, and the answer depends on that") from None
