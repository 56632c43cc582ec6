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

from headrace_services.connectors.kinds import TLS_FILES, nats_servers
from headrace_services.connectors.link import ConnectorError, Link

WAIT_S = 5.0

# With no handler, Python would print the library's tracebacks, in which nothing hides a secret.
logging.getLogger("nats").addHandler(logging.NullHandler())


@asynccontextmanager
async def connected(link: Link) -> AsyncIterator[tuple[Client, JetStreamContext]]:
    causes: list[Exception] = []

    async def note(error: Exception) -> None:
        """The next call fails too, but does not say why."""
        causes[:] = [error]

    servers = nats_servers(link.url)
    options: dict[str, Any] = {"name": link.name, "ping_interval": 10, "reconnect_time_wait": 0}
    for name, value in link.options.items():
        if name not in (*TLS_FILES, "key_password"):
            options[name] = value
    if link.options.keys() & TLS_FILES:
        options["tls"] = link.tls_context()
    client = Client()
    was_connected = False
    try:
        # Zero attempts would mean no end of them.
        await client.connect(
            servers, allow_reconnect=False, max_reconnect_attempts=1, error_cb=note, **options
        )
        was_connected = True
        yield client, client.jetstream(timeout=WAIT_S)
    except NoStreamResponseError:
        raise ConnectorError(_no_stream(link)) from None
    except (ConnectionResetError, BrokenPipeError):
        if was_connected or "cert_file" in link.options:
            raise
        raise ConnectorError("the server hung up; it may want cert_file and key_file") from None
    except (NoServersError, ConnectionClosedError, TimeoutError) as error:
        told = (str(each) or type(each).__name__ for each in (error, *causes))
        raise ConnectorError(": ".join(dict.fromkeys(told))) from None
    finally:
        with suppress(Exception):
            await client.close()


def _no_stream(link: Link) -> str:
    return f"no JetStream stream has the subject {link.target!r}"


async def _ask(client: Client, request: str, **body: str) -> Any:
    """Call JetStream's API, for what the library's own calls leave out."""
    reply = await client.request(f"$JS.API.{request}", msgspec.json.encode(body), WAIT_S)
    answer = msgspec.json.decode(reply.data)
    if "error" in answer:
        APIError.from_error(answer["error"])  # It raises.
    return answer


async def streams_with(client: Client, subject: str) -> list[str]:
    return (await _ask(client, "STREAM.NAMES", subject=subject)).get("streams") or []


async def oldest_time(client: Client, stream: str) -> float | None:
    """When a stream's oldest message was published, if it has any."""
    state = (await _ask(client, f"STREAM.INFO.{stream}"))["state"]
    return datetime.fromisoformat(state["first_ts"]).timestamp() if state["messages"] else None


async def find_stream(link: Link, client: Client) -> str:
    """The name of the one stream that holds the link's subject."""
    names = await streams_with(client, link.target)
    if not names:
        raise ConnectorError(_no_stream(link))
    if len(names) > 1:
        raise ConnectorError(
            f"{link.target!r} spans the streams {', '.join(names)}; tie one to each"
        )
    return names[0]
