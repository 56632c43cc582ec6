"""The rewriter: a document with its logical names bound to the endpoints that are best just now."""

from functools import cache

from headrace_broker.registry import Registry
from headrace_broker.signatures import Calling
from headrace_broker.survey import favourite
from headrace_dscl import markup
from headrace_dscl.declare import within
from headrace_dscl.elements.activities import CreateService
from headrace_dscl.elements.common import Labels
from headrace_dscl.elements.handlers import Alternative
from headrace_dscl.network import Network


def physical(network: Network, registry: Registry, now: float) -> bytes:
    """A name stays if no URL leads to just its endpoint, as for a command or with none live."""

    @cache
    def url_of(service: str, labels: Labels = (), operation: str = "") -> str | None:
        balancer = registry.balancers.get(service)
        member = favourite(balancer, labels, now) if balancer else None
        if member is None or member.source == "pool":
            return None
        address = member.endpoint.address
        _, reached = registry.locate(address, operation) or (None, member)
        # Two declared services can share a URL and differ in their credentials.
        same = reached is member or "configured" not in (reached.source, member.source)
        return address if same and address.startswith(("http://", "https://")) else None

    edits: dict[int, markup.Edit] = {}
    for step in network.steps.values():
        if isinstance(step, Calling) and step.service:
            makes = isinstance(step, CreateService)
            if url := url_of(step.service, step.labels, getattr(step, "operation", "")):
                # Its id would otherwise be derived anew, and a run could not change to this document.
                put = {"activityID": step.id, "factory-gsh" if makes else "instance-gsh": url}
                edits[step.order] = markup.Edit(("service", "labels", "replicas"), put)
    for term in within(network.document, Alternative):
        if term.target not in network.workflows and (url := url_of(term.target)):
            edits[term.order] = markup.Edit(text=url)
    return markup.edited(network.source, edits)
