"""What `serve` and `host` share: logging, TLS, signals and the listening socket."""

import asyncio
import faulthandler
import os
import resource
import signal
import socket
import ssl
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import structlog

from headrace import collector
from headrace.language import UsageError

SHUTDOWN_MAX_S = 25.0
"""How long a server may take to exit after a signal, or after its last call has ended."""
_FILES_WANTED = (10_240, 65_536)
"""Limits on open files to ask for, in rising order, as macOS may refuse all but the first."""


class _LossyLogger(structlog.PrintLogger):
    """Drops a line that cannot be written, as the log may be on a full disk."""

    def msg(self, message: str) -> None:
        with suppress(OSError):
            super().msg(message)

    log = debug = info = warning = error = critical = exception = msg


def set_up() -> None:
    """Configure logging, and tune the interpreter and its limits for a long-running process."""
    rendering = (
        structlog.dev.ConsoleRenderer()
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    stamps = structlog.processors.add_log_level, structlog.processors.TimeStamper("iso")
    structlog.configure(
        [*stamps, structlog.processors.format_exc_info, rendering],
        logger_factory=lambda *_: _LossyLogger(sys.stderr),
    )
    # Each call over plain HTTP holds a socket, and the usual limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        for wanted in _FILES_WANTED:
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, wanted)), hard))
    # A worker takes the GIL back after each call into Arrow, and would wait 5 ms for a busy loop.
    sys.setswitchinterval(0.0002)
    collector.limit_pauses()


def tls_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    """Return a server's TLS context, or None if neither file is given."""
    if not (certificate or key):
        return None
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        tls.load_cert_chain(certificate or "", key)
    except OSError as error:
        raise UsageError(f"cannot use --tls-cert and --tls-key: {error}") from None
    return tls


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise UsageError(f"cannot listen on {host}:{port}: {reason}") from None


def url_of(host: str, port: int, tls: object) -> str:
    """Return the URL of a listener, with https if `tls` is true."""
    scheme = "https" if tls else "http"
    if ":" in host:
        host = f"[{host}]"
    return f"{scheme}://{host}:{port}"


def shutdown_event() -> asyncio.Event:
    """Return an event that the first SIGINT or SIGTERM sets. A second signal ends the process."""
    event = asyncio.Event()

    def interrupt() -> None:
        if event.is_set():
            os._exit(1)  # No worse than a crash.
        event.set()

    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, interrupt)
    return event


def set_exit_deadline() -> None:
    """Unless it exits in time, have the process print its threads' stacks and end as in a crash.

    Calling this again moves the deadline. Its timer needs neither the event loop nor the GIL.
    """
    faulthandler.dump_traceback_later(SHUTDOWN_MAX_S, exit=True)


def set_exit_deadline_on_signal() -> None:
    """Make the signals of `shutdown_event` set the deadline, even while the event loop is stuck."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, partial(_with_exit_deadline, signal.getsignal(number)))
        signal.siginterrupt(number, False)


def _with_exit_deadline(handler: Any, *arguments: object) -> None:
    set_exit_deadline()
    handler(*arguments)


async def postpone_exit_while(is_busy: Callable[[], object]) -> None:
    """Keep moving the deadline for as long as there is work that may finish. Cancel this to end it."""
    while True:
        if is_busy():
            set_exit_deadline()
        await asyncio.sleep(SHUTDOWN_MAX_S / 25)
