"""What documents have declared of streams."""

from headrace.node.retention import Retention
from headrace.node.streams import Streams
from headrace_dscl.network import Network
from headrace_services.warehouse.warehouse import Warehouse


class Catalog:
    """Passes a document's declarations to the parts that act on them."""

    def __init__(self, streams: Streams, warehouse: Warehouse, retention: Retention) -> None:
        self._parts = streams, warehouse, retention

    def declare(self, network: Network) -> None:
        for part in self._parts:
            part.declare(network)
