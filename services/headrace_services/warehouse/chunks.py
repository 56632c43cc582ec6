"""A cube of a partitioned stream: each node keeps the cells of its partitions, and a question merges their answers."""

from collections.abc import Mapping
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from headrace_dscl.elements.document import Stream
from headrace_dscl.errors import InvalidError
from headrace_engine.helpers import Helpers
from headrace_services.warehouse.messages import Request, Share
from headrace_services.warehouse.pool import Pool


class Order(Struct):
    request: Request
    source: Any
    """A `Source`, the same for every node."""


async def build(pool: Pool, order: Order) -> bytes:
    """Raises `InvalidError` if the cube cannot be kept in cells."""

    async def supply(versions: Mapping[str, str]) -> dict[str, object]:
        return {name: order.source for name, had in versions.items() if had != order.source[0]}

    async with aclosing(pool.answer(order.request, supply)) as parts:
        return b"".join([part async for part in parts])


async def gather(pool: Pool, helpers: Helpers, stream: Stream, order: Order) -> list[bytes]:
    """Nothing, if any node could not build its chunk."""

    async def one(node: str, partitions: list[int]) -> bytes | None:
        share = Share(stream.key, stream.partitions, partitions)
        own = replace(order, request=replace(order.request, share=share))
        if node == helpers.own:
            return await build(pool, own)
        return await helpers.ask(node, "chunk", msgspec.msgpack.encode(own))

    try:
        chunks = await helpers.spread(stream.name, stream.partitions, one)
    except (InvalidError, OverflowError):
        return []
    return [*filter(None, chunks)] if all(chunks) else []
