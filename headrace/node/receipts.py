"""Idempotency keys: a request that is repeated with the same key takes effect only once.

The first request stores a receipt, which is a hash of its body and its response, in the same
transaction as its effect. So after a crash there are both or neither. A repeat finds the receipt
and gets the stored response. A second index orders the receipts by time, so that they can be
deleted after a day.
"""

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

_LIFETIME_S = 86_400
_EXPIRED_AT_ONCE = 1000
_OWNER = KeyedStateOwner.RECEIPTS

SaveResponse = Callable[[Any], None]
"""Stores a request's response in the journal's open transaction."""


class KeyReusedError(ConflictError):
    """An idempotency key has come again, with another body."""

    code = "idempotency_key_reused"


class Receipts:
    """The stored responses to the requests that came with an idempotency key."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def once(
        self,
        scope: str,
        key: str | None,
        body: bytes,
        act: Callable[[SaveResponse], Awaitable[Any]],
    ) -> Any:
        """Call `act` and return its response, or for a repeated key return the stored response.

        `act` is given a function, which it must call with its response in the transaction of its
        effect. Keys in different scopes do not clash. With no key, `act` is always called.
        """
        if key is None:
            return await act(lambda _: None)
        engine = self._engine
        name = digest(f"{scope}\n{key}".encode(errors="replace"))
        body_hash = xxhash.xxh3_128_hexdigest(body)

        def save_response(response: Any) -> None:
            changes = engine.journal.changes.keyed_state
            changes[_OWNER, _receipt_key(name)] = msgspec.json.encode((body_hash, response))
            changes[_OWNER, f"{_time_key(engine.now())}/{name}"] = b""

        async def act_unless_repeated() -> Any:
            async with self._locks.setdefault(name, asyncio.Lock()):
                stored = await engine.store.keyed_state(_OWNER, [_receipt_key(name)])
                if not stored:
                    response = await act(save_response)
                    await engine.journal.durable()
                    return response
                first_body_hash, response = msgspec.json.decode(stored[_receipt_key(name)])
                if first_body_hash != body_hash:
                    raise KeyReusedError(
                        "this Idempotency-Key came with another body before; use a new key"
                    )
                return response

        # A caller who gives up must not release the key's lock before its effect is known.
        return await asyncio.shield(act_unless_repeated())

    async def expire(self) -> None:
        """Delete the receipts that are more than a day old."""
        engine = self._engine
        while True:
            stop = _time_key(engine.expiry_clock() - _LIFETIME_S)
            expired = await engine.store.scan(
                _OWNER, ServerKey.RECEIPT_BY_TIME, stop, _EXPIRED_AT_ONCE
            )
            if not expired:
                return
            changes = engine.journal.changes.keyed_state
            for time_key, _ in expired:
                name = time_key.rpartition("/")[2]
                changes[_OWNER, time_key] = None
                changes[_OWNER, _receipt_key(name)] = None
            await engine.journal.durable()


def _receipt_key(name: str) -> str:
    return f"{ServerKey.RECEIPT}{name}"


def _time_key(time: float) -> str:
    """Return the start of a key in the index by time. Its fixed width makes keys sort by time."""
    return f"{ServerKey.RECEIPT_BY_TIME}{time:015.3f}"
