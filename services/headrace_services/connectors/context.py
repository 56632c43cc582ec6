"""The part of a task's context that sources and sinks share."""

import ssl
from collections.abc import Callable

from headrace_engine.engine import Engine
from headrace_engine.storage.state_tree import StateTree
from headrace_services.connectors.kinds import TLS_FILES, Connector

BATCH_MESSAGES = 20_000
"""The largest number of messages in a batch, where a connector has no limit of its own."""


Report = Callable[[str], None]


def report_nothing(error: str) -> None:
    """The `Report` of a task whose status nobody watches."""


class ConnectorError(Exception):
    """A task has failed. The operator sees the message as it is, and the task is restarted."""


class TaskContext:
    """What a source or sink task is given: the connector's settings, a stream and stored state.

    The manager creates one context for each binding, and passes the same context to every restart
    of the task.
    """

    def __init__(
        self,
        engine: Engine,
        stream: str,
        connector: Connector,
        target: str,
        tree: StateTree,
        name: str,
        report: Report,
    ) -> None:
        self.engine = engine
        self.stream = engine.log[stream]
        self.tree = tree
        """The binding's durable state, such as its offset. A change joins the next group commit."""
        self.url = connector.url
        self.options = connector.options
        self.secrets = connector.secrets
        self.target = target
        """The topic, subject or table in the external system."""
        self.name = name
        """Identifies the binding to the external system. It stays the same across restarts."""
        self.report = report
        """Sets the status that the operator sees: an error message, or "" for healthy."""

    def tls_context(self) -> ssl.SSLContext:
        """Return TLS settings that trust `ca_file` or the system's CAs, and present `cert_file`."""
        files = {name: str(self.options[name]) for name in TLS_FILES if self.options.get(name)}
        try:
            context = ssl.create_default_context(cafile=files.get("ca_file"))
            if "cert_file" in files:
                # Without a password, OpenSSL would prompt on the terminal if the key is encrypted.
                password = str(self.options.get("key_password", ""))
                context.load_cert_chain(files["cert_file"], files.get("key_file"), password)
        except OSError as error:
            raise ConnectorError(f"cannot use {' and '.join(files)}: {error}") from None
        return context

    def close(self) -> None:
        """Release what the context holds. The manager calls this when the binding ends."""
