"""What a node does for the leader: it steps the partitions that it is dealt, and builds their chunks of cubes."""

import asyncio
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import msgspec
import structlog
from aiohttp import web

from headrace.api.app import problem
from headrace.cluster.asking import ERRANDS
from headrace.language import VOCABULARY
from headrace_broker.faults import FailedError
from headrace_dscl.errors import InvalidError
from headrace_dscl.network import Network
from headrace_engine.engine import WORKERS
from headrace_engine.rows.duck import SqlError
from headrace_engine.stages import StatefulStage
from headrace_engine.storage import Store
from headrace_engine.streaming import machines
from headrace_engine.streaming.machines import Machines, OutOfTurnError, Steps
from headrace_services.warehouse.chunks import Order, build
from headrace_services.warehouse.messages import Limits
from headrace_services.warehouse.pool import Pool

_UNUSED_S = 300.0
_log = structlog.get_logger()


@lru_cache(64)
def _compiled(document: bytes) -> Network:
    return Network(document, "document", VOCABULARY)


class Helping:
    def __init__(self, store: Store, limits: Limits) -> None:
        """It only reads the store."""
        self._threads = ThreadPoolExecutor(WORKERS, "worker")
        self._work = partial(asyncio.get_running_loop().run_in_executor, self._threads)
        self._machines, self._pool = Machines(store, self._work), Pool(store.segments, limits)
        self.route = web.post(ERRANDS + "{errand:steps|chunk}", self._take)

    def tidy(self) -> None:
        self._machines.forget_unused(_UNUSED_S)

    def close(self) -> None:
        self._pool.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _take(self, request: web.Request) -> web.Response:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not secrets.compare_digest(given, f"Bearer {os.environ['HEADRACE_TOKEN']}".encode()):
            return problem(401, "this needs the nodes' own token")
        errand, body = request.match_info["errand"], await request.content.read()
        try:
            return web.Response(
                body=await (self._steps if errand == "steps" else self._chunk)(body)
            )
        except (OutOfTurnError, InvalidError, SqlError, FailedError):
            return problem(409, "do it without this node")
        except Exception as error:  # As when it lacks a package, or the store.
            _log.warning("errand failed", errand=errand, reason=f"{type(error).__name__}: {error}")
            return problem(500, "its log says why")

    async def _steps(self, body: bytes) -> bytes:
        steps = await self._work(machines.decode, body, Steps)
        stage = _compiled(steps.document).steps[steps.stage]
        assert isinstance(stage, StatefulStage)
        return await self._work(machines.encode, await self._machines.step(stage, steps.turns))

    async def _chunk(self, body: bytes) -> bytes:
        return await build(self._pool, msgspec.msgpack.decode(body, type=Order))
