"""What every connector module is given: its connector, its stream, and its stored state."""

import ssl
from collections.abc import Callable

from headrace_engine.engine import Engine
from headrace_engine.storage.state_tree import StateTree
from headrace_services.connectors.kinds import TLS_FILES, Connector

BATCH_MESSAGES = 20_000


class ConnectorError(Exception):
    """Its message says all that the operator needs."""


class Link:
    """One stream's connection to one outside system. It outlasts reconnections."""

    def __init__(
        self,
        engine: Engine,
        stream: str,
        connector: Connector,
        target: str,
        tree: StateTree,
        name: str,
    ) -> None:
        self.engine = engine
        self.stream = engine.log[stream]
        self.tree = tree
        self.url = connector.url
        self.options = connector.options
        self.secrets = connector.secrets
        self.target = target
        """The topic or the table."""
        self.name = name
        """Names this link to the other side, the same after each restart."""
        self.report: Callable[[str], None] = lambda trouble: None
        """Says what is wrong, or with nothing that all is well."""

    def tls_context(self) -> ssl.SSLContext:
        """Trusts `ca_file`, or else the system's authorities, and presents `cert_file` if given."""
        files = {name: str(self.options[name]) for name in TLS_FILES if self.options.get(name)}
        try:
            context = ssl.create_default_context(cafile=files.get("ca_file"))
            if "cert_file" in files:
                # Without a password, OpenSSL would ask the terminal for that of an encrypted key.
                password = str(self.options.get("key_password", ""))
                context.load_cert_chain(files["cert_file"], files.get("key_file"), password)
        except OSError as error:
            raise ConnectorError(f"cannot use {' and '.join(files)}: {error}") from None
        return context

    def close(self) -> None:
        """Its tie has ended."""
