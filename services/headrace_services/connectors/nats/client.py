"""What the NATS source and sink share: a connection, and finding a subject's stream."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from typing import Any

import msgspec
from nats.aio.client import Client
from nats.errors import ConnectionClosedError, NoServersError
from nats.js import JetStreamContext
from nats.js.errors import APIError, NoStreamResponseError

from headrace_services.connectors.context import ConnectorError, TaskContext
from headrace_services.connectors.kinds import TLS_FILES, nats_servers

WAIT_S = 5.0

# With no handler, Python would print the library's tracebacks, in which nothing hides a secret.
logging.getLogger("nats").addHandler(logging.NullHandler())


@asynccontextmanager
async def connected(context: TaskContext) -> AsyncIterator[tuple[Client, JetStreamContext]]:
    """Connect for the block, and turn the library's vaguer exceptions into `ConnectorError`."""
    causes: list[Exception] = []

    async def remember_error(error: Exception) -> None:
        """Keep the cause, because the next call will fail without saying why."""
        causes[:] = [error]

    servers = nats_servers(context.url)
    options: dict[str, Any] = {"name": context.name, "ping_interval": 10, "reconnect_time_wait": 0}
    for name, value in context.options.items():
        if name not in (*TLS_FILES, "key_password"):
            options[name] = value
    if context.options.keys() & TLS_FILES:
        options["tls"] = context.tls_context()
    client = Client()
    was_connected = False
    try:
        # To this library, zero attempts would mean unlimited attempts.
        await client.connect(
            servers,
            allow_reconnect=False,
            max_reconnect_attempts=1,
            error_cb=remember_error,
            **options,
        )
        was_connected = True
        yield client, client.jetstream(timeout=WAIT_S)
    except NoStreamResponseError:
        raise ConnectorError(_no_stream(context)) from None
    except ConnectionResetError, BrokenPipeError:
        if was_connected or "cert_file" in context.options:
            raise
        raise ConnectorError("the server hung up; it may want cert_file and key_file") from None
    except (NoServersError, ConnectionClosedError, TimeoutError) as error:
        texts = (str(each) or type(each).__name__ for each in (error, *causes))
        raise ConnectorError(": ".join(dict.fromkeys(texts))) from None
    finally:
        with suppress(Exception):
            await client.close()


def _no_stream(context: TaskContext) -> str:
    return f"no JetStream stream has the subject {context.target!r}"


async def _request_api(client: Client, request: str, **body: str) -> Any:
    """Call JetStream's API directly, for fields and filters that the library leaves out."""
    reply = await client.request(f"$JS.API.{request}", msgspec.json.encode(body), WAIT_S)
    answer = msgspec.json.decode(reply.data)
    if "error" in answer:
        APIError.from_error(answer["error"])  # It raises.
    return answer


async def streams_with(client: Client, subject: str) -> list[str]:
    """Return the names of the JetStream streams that hold a subject."""
    return (await _request_api(client, "STREAM.NAMES", subject=subject)).get("streams") or []


async def oldest_time(client: Client, stream: str) -> float | None:
    """Return when a stream's oldest message was published, or None if the stream is empty."""
    state = (await _request_api(client, f"STREAM.INFO.{stream}"))["state"]
    return datetime.fromisoformat(state["first_ts"]).timestamp() if state["messages"] else None


async def find_stream(context: TaskContext, client: Client) -> str:
    """Return the name of the one JetStream stream that holds the binding's subject."""
    names = await streams_with(client, context.target)
    if not names:
        raise ConnectorError(_no_stream(context))
    if len(names) > 1:
        raise ConnectorError(
            f"{context.target!r} spans the streams {', '.join(names)}; give each a <stream> of its own"
        )
    return names[0]
