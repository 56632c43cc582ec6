"""Answers that are kept for a day, so that a request with the same idempotency key has no effect twice."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakValueDictionary

import msgspec
import xxhash

from headrace_dscl.network import digest
from headrace_engine.engine import Engine
from headrace_engine.storage.keys import KeyedStateOwner, ServerKey
from headrace_engine.workflow.lifecycle import ConflictError

KEPT_S = 86_400
Keep = Callable[[Any], None]


class Receipts:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def once(
        self, scope: str, key: str | None, body: bytes, act: Callable[[Keep], Awaitable[Any]]
    ) -> Any:
        """What `act` keeps, which it does in the transaction of its effect; or what it kept before."""
        if key is None:
            return await act(lambda _: None)
        name, engine = digest(f"{scope}\n{key}".encode(errors="replace")), self._engine

        content = xxhash.xxh3_128_hexdigest(body)

        def keep(answer: Any) -> None:
            cells = engine.journal.changes.keyed_state
            cells[KeyedStateOwner.RECEIPTS, f"{ServerKey.RECEIPT}{name}"] = msgspec.json.encode(
                (content, answer)
            )
            cells[
                KeyedStateOwner.RECEIPTS, f"{ServerKey.RECEIPT_BY_TIME}{engine.now():015.3f}/{name}"
            ] = b""

        async def locked() -> Any:
            async with self._locks.setdefault(name, asyncio.Lock()):
                for kept in (
                    await engine.store.keyed_state(
                        KeyedStateOwner.RECEIPTS, [f"{ServerKey.RECEIPT}{name}"]
                    )
                ).values():
                    earlier, answer = msgspec.json.decode(kept)
                    if earlier != content:
                        raise ConflictError(
                            "this Idempotency-Key came with another body before; use a new key"
                        )
                    return answer
                answer = await act(keep)
                await engine.journal.durable()
                return answer

        # A caller who gives up must not let go of the key before its effect is known.
        return await asyncio.shield(locked())

    async def expire(self) -> None:
        engine = self._engine
        while old := await engine.store.scan(
            KeyedStateOwner.RECEIPTS,
            ServerKey.RECEIPT_BY_TIME,
            f"{ServerKey.RECEIPT_BY_TIME}{engine.expiry_clock() - KEPT_S:015.3f}",
            1000,
        ):
            for key, _ in old:
                engine.journal.changes.keyed_state.update(
                    {
                        (KeyedStateOwner.RECEIPTS, key): None,
                        (
                            KeyedStateOwner.RECEIPTS,
                            f"{ServerKey.RECEIPT}{key.rpartition('/')[2]}",
                        ): None,
                    }
                )
            await engine.journal.durable()
