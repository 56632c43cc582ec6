"""Rewrites a document so that it names the currently best endpoints by URL, not by service."""

from functools import cache

from headrace_broker.registry import Registry
from headrace_broker.signatures import Calling
from headrace_broker.survey import best_endpoint
from headrace_dscl import markup
from headrace_dscl.declare import within
from headrace_dscl.elements.activities import CreateService
from headrace_dscl.elements.common import Labels
from headrace_dscl.elements.handlers import Alternative
from headrace_dscl.network import Network


def physical(network: Network, registry: Registry, now: float) -> bytes:
    """Return the document's source with each service replaced by the URL of its best endpoint.

    A service keeps its name if no URL leads to exactly that endpoint, as with a command, a pool, or
    no live endpoint.
    """

    @cache
    def url_of(service: str, labels: Labels = (), operation: str = "") -> str | None:
        balancer = registry.balancers.get(service)
        state = best_endpoint(balancer, labels, now) if balancer else None
        if state is None or state.source == "pool":
            return None
        address = state.endpoint.address
        _, reached = registry.locate(address, operation) or (None, state)
        # Two declared services can share a URL and differ in their credentials.
        same = reached is state or "configured" not in (reached.source, state.source)
        return address if same and address.startswith(("http://", "https://")) else None

    edits: dict[int, markup.Edit] = {}
    for step in network.steps.values():
        if isinstance(step, Calling) and step.service:
            is_factory = isinstance(step, CreateService)
            if url := url_of(step.service, step.labels, getattr(step, "operation", "")):
                # Its id would otherwise be derived anew, and a run could not change to this document.
                put = {"activityID": step.id, "factory-gsh" if is_factory else "instance-gsh": url}
                edits[step.order] = markup.Edit(("service", "labels", "replicas"), put)
    for term in within(network.document, Alternative):
        if term.target not in network.workflows and (url := url_of(term.target)):
            edits[term.order] = markup.Edit(text=url)
    return markup.edited(network.source, edits)
