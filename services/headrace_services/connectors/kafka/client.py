"""What the Kafka source and sink share: librdkafka's settings, its thread, and its errors."""

import asyncio
import re
import sys
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer

from headrace_services.connectors.context import ConnectorError, TaskContext

WAIT_S = 5.0
_VAGUE = (KafkaError._TRANSPORT, KafkaError._TIMED_OUT, KafkaError._MSG_TIMED_OUT)
"""Error codes that do not say why a call failed. Only the error callback receives the cause."""
_VARYING = re.compile(r" \(after \d+ms in state [^)]*\)")
"""The part of an error that differs at each attempt, and would make each look like a new error."""


class _MaskedLog:
    """A logger for the lines that the options `debug` and `log_level` enable. It hides secrets."""

    def __init__(self, context: TaskContext) -> None:
        self._secrets = context.secrets

    def log(self, level: int, template: str, *values: object) -> None:
        print(self._secrets.hide_text(template % values), file=sys.stderr)


def settings(context: TaskContext, defaults: dict[str, Any]) -> dict[str, Any]:
    """Return librdkafka's configuration, in which the connector's options override `defaults`."""
    return {
        "bootstrap.servers": context.url.partition("://")[2].strip("/"),
        "client.id": context.name,
        "log_level": 0,
        **defaults,
        **context.options,
        "logger": _MaskedLog(context),
    }


class Connection[Client: (Consumer, Producer)]:
    """A consumer or a producer, with a thread on which its blocking calls run in order."""

    def __init__(
        self, client_class: Callable[[dict[str, Any]], Client], config: dict[str, Any]
    ) -> None:
        errors: list[KafkaError] = []

        def remember_error(error: KafkaError) -> None:
            if error.code() != KafkaError._ALL_BROKERS_DOWN:  # It only follows the others.
                errors[:] = [error]

        self.client: Client = client_class({**config, "error_cb": remember_error})
        self._last_error: list[KafkaError] = errors
        self._thread = ThreadPoolExecutor(1, "kafka")

    async def call[T](self, function: Callable[..., T], *args: Any) -> T:
        """Run a blocking function on the client's thread, and return its result."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)

    async def explain(self, error: KafkaError) -> str:
        """Return an error's cause, such as a refused connection, password or certificate."""
        if error.code() not in _VAGUE:
            return error.str()
        await self.call(self.client.poll, 0.1)  # Callbacks run only within a poll.
        if not self._last_error:  # librdkafka does not report each broker that hangs up.
            return f"{error.str()} (if it hangs up, check security.protocol and the client certificate)"
        return _VARYING.sub("", self._last_error[0].str())

    def call_later(self, function: Callable[[], object]) -> None:
        """Queue a function behind the calls that are under way, without waiting for it."""
        self._thread.submit(function)

    def close(self) -> None:
        """Close the client once its last call has returned, without waiting for that."""
        client = self.client
        self.call_later(client.close if isinstance(client, Consumer) else client.purge)
        self._thread.shutdown(wait=False)


@asynccontextmanager
async def connected[Client: (Consumer, Producer)](
    client_class: Callable[[dict[str, Any]], Client], config: dict[str, Any]
) -> AsyncIterator[Connection[Client]]:
    """Open a client for the block, and turn the library's exceptions into `ConnectorError`."""
    try:
        connection = Connection(client_class, config)
    except KafkaException as error:
        raise ConnectorError(error.args[0].str()) from None
    try:
        yield connection
    except KafkaException as error:
        raise ConnectorError(await connection.explain(error.args[0])) from None
    finally:
        connection.close()
