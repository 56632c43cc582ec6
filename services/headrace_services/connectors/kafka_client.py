"""What the Kafka source and sink share: librdkafka's settings, its thread, and its errors."""

import asyncio
import re
import sys
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer

from headrace_services.connectors.link import ConnectorError, Link

T = TypeVar("T")
Client = TypeVar("Client", Consumer, Producer)

WAIT_S = 5.0
_VAGUE = (KafkaError._TRANSPORT, KafkaError._TIMED_OUT, KafkaError._MSG_TIMED_OUT)
"""A call that fails with one of these does not say why. The error callback does."""
_VARYING = re.compile(r" \(after \d+ms in state [^)]*\)")
"""With this left in, each try would be logged as a new trouble."""


class _MaskedLog:
    """Takes the lines that the options `debug` and `log_level` ask for, and hides secrets in them."""

    def __init__(self, link: Link) -> None:
        self._secrets = link.secrets

    def log(self, level: int, template: str, *values: object) -> None:
        print(self._secrets.hide_text(template % values), file=sys.stderr)


def settings(link: Link, defaults: dict[str, Any]) -> dict[str, Any]:
    return {
        "bootstrap.servers": link.url.partition("://")[2].strip("/"),
        "client.id": link.name,
        "log_level": 0,
        **defaults,
        **link.options,
        "logger": _MaskedLog(link),
    }


class Connection(Generic[Client]):
    """A consumer or a producer, with a thread for its calls, which block."""

    def __init__(self, kind: Callable[[dict[str, Any]], Client], config: dict[str, Any]) -> None:
        errors: list[KafkaError] = []

        def note(error: KafkaError) -> None:
            if error.code() != KafkaError._ALL_BROKERS_DOWN:  # It only follows the others.
                errors[:] = [error]

        self.client: Client = kind({**config, "error_cb": note})
        self._last_error: list[KafkaError] = errors
        self._thread = ThreadPoolExecutor(1, "kafka")

    async def call(self, job: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, job, *args)

    async def explain(self, error: KafkaError) -> str:
        """An error's cause, such as a refused connection, password or certificate."""
        if error.code() not in _VAGUE:
            return error.str()
        await self.call(self.client.poll, 0.1)  # Callbacks run only within a poll.
        if not self._last_error:  # librdkafka does not report each broker that hangs up.
            return f"{error.str()} (if it hangs up, check security.protocol and the client certificate)"
        return _VARYING.sub("", self._last_error[0].str())

    def call_later(self, job: Callable[[], object]) -> None:
        """Run a job after the calls that are under way, without waiting for it."""
        self._thread.submit(job)

    def close(self) -> None:
        """The client is closed after its last call has returned."""
        client = self.client
        self.call_later(client.close if isinstance(client, Consumer) else client.purge)
        self._thread.shutdown(wait=False)


@asynccontextmanager
async def connected(
    kind: Callable[[dict[str, Any]], Client], config: dict[str, Any]
) -> AsyncIterator[Connection[Client]]:
    """Turns the library's exceptions into `ConnectorError`."""
    try:
        connection = Connection(kind, config)
    except KafkaException as error:
        raise ConnectorError(error.args[0].str()) from None
    try:
        yield connection
    except KafkaException as error:
        raise ConnectorError(await connection.explain(error.args[0])) from None
    finally:
        connection.close()
