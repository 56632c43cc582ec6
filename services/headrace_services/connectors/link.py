"""What every connector module is given: its connector, its stream, and its stored state."""

from collections.abc import Callable

from headrace_engine.engine import Engine
from headrace_engine.place import Place
from headrace_services.connectors.kinds import Connector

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
        place: Place,
        name: str,
    ) -> None:
        self.engine = engine
        self.stream = engine.log[stream]
        self.place = place
        self.url = connector.url
        self.options = connector.options
        self.target = target
        """The topic or the table."""
        self.name = name
        """Names this link to the other side, the same after each restart."""
        self.report: Callable[[str], None] = lambda trouble: None
        """Says what is wrong, or with nothing that all is well."""
