"""`headrace serve`: the process around a node."""

import asyncio
import gc
import os
import secrets
import shutil
import signal
import ssl
import sys
from pathlib import Path

import msgspec
import structlog
import uvloop
from aiohttp import web

from headrace.client import token_file
from headrace.language import UsageError
from headrace.node.node import Node, Settings, embed
from headrace.web.app import application
from headrace.web.tokens import Tokens
from headrace_engine.store import StoreError
from headrace_engine.tasks import HaltedError, task_group

_CLOSE_S = 5.0
_log = structlog.get_logger()


class _Config(msgspec.Struct, forbid_unknown_fields=True):
    allow: list[str] = []


def allowed_urls(path: Path | None) -> list[str]:
    if path is None:
        return allowed_urls(usual) if (usual := Path("headrace.toml")).exists() else []
    try:
        return msgspec.toml.decode(path.read_bytes(), type=_Config).allow
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def serve(
    data: Path, host: str, port: int, certificate: Path | None, key: Path | None, settings: Settings
) -> int:
    rendering = (
        structlog.dev.ConsoleRenderer()
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    stamps = structlog.processors.add_log_level, structlog.processors.TimeStamper("iso")
    structlog.configure(
        [*stamps, structlog.processors.format_exc_info, rendering],
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    tls = None
    if certificate or key:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            tls.load_cert_chain(certificate or "", key)
        except OSError as error:
            raise UsageError(f"cannot use --tls-cert and --tls-key: {error}") from None
    # A worker takes the GIL back after each call into Arrow, and would wait 5 ms for a busy loop.
    sys.setswitchinterval(0.0002)
    gc.freeze()
    gc.set_threshold(10_000, 3, 3)
    try:
        uvloop.run(_serve(data, host, port, tls, settings))
    except StoreError as error:
        _log.error("store failed", reason=str(error))
        return 1 if error.__cause__ else 2
    return 0


async def _serve(
    data: Path, host: str, port: int, tls: ssl.SSLContext | None, settings: Settings
) -> None:
    ending = asyncio.Event()

    def interrupt() -> None:
        if ending.is_set():
            os._exit(1)  # No worse than a crash.
        ending.set()

    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, interrupt)
    async with embed(data, settings=settings) as node, task_group() as tasks:
        for leftover in data.glob("backup-*"):
            shutil.rmtree(leftover)
        given = os.environ.get("HEADRACE_TOKEN")
        admin = given or f"hr_{secrets.token_urlsafe(32)}"
        runner = web.AppRunner(
            application(node, Tokens(await node.engine.place("tokens"), admin)),
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=_CLOSE_S,
        )
        await runner.setup()
        try:
            try:
                await (
                    site := web.TCPSite(runner, host, port, ssl_context=tls, backlog=1024)
                ).start()
            except OSError as error:
                raise UsageError(f"cannot listen on {host}:{port}: {error.strerror}") from None
            port = runner.addresses[0][1]
            if not given:
                _leave_token(admin, port)
            _log.info(
                "serving",
                url=f"http{'s' * bool(tls)}://{host}:{port}",
                data=str(data),
                token="HEADRACE_TOKEN" if given else str(token_file(port)),
            )
            tasks.create_task(_log_news(node))
            await ending.wait()
            _log.info("draining")
            await site.stop()
            await node.drain()
        finally:
            await runner.cleanup()
    _log.info("stopped")


def _leave_token(token: str, port: int) -> None:
    """For the same user's commands."""
    path = token_file(port)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(0o600)
        path.write_text(token)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; set HEADRACE_TOKEN") from None


async def _log_news(node: Node) -> None:
    """What an operator acts on. Runs that merely start and finish would drown it."""
    try:
        async for items in node.news.after(0, node.closing):
            for item in items:
                if item.kind == "endpoint" or (
                    item.kind == "run" and item.data["state"] in ("failed", "stopped", "cancelled")
                ):
                    _log.info(item.kind, **item.data)
    except HaltedError:
        return
