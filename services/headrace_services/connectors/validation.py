"""Checks a document's connector bindings against the operator's connectors and other bindings."""

import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path

from headrace_dscl.errors import Problem, suggest
from headrace_dscl.network import Network
from headrace_engine.runtime.declarations import ConnectorBinding
from headrace_engine.stages import BUILT_IN
from headrace_services.connectors.kinds import FILES, Connector

_Complaint = tuple[str, str]
"""A message and a hint."""


def binding_problems(
    network: Network,
    bindings: Sequence[ConnectorBinding],
    connectors: Mapping[str, Connector],
    of_other_documents: Sequence[ConnectorBinding] = (),
) -> Iterator[Problem]:
    for binding in bindings:
        line = network.streams[binding.stream].line
        name = binding.connector
        if name not in connectors:
            hint = suggest(name, connectors, f"declare [connectors.{name}] in headrace.toml")
            yield Problem(line, f"the operator has named no connector {name!r}", hint)
            continue
        others = [other for other in (*bindings, *of_other_documents) if other != binding]
        if binding.direction == "source":
            complaints = _check_source(binding, connectors[name], others)
        else:
            complaints = _check_sink(network, binding, connectors, others)
        for message, hint in complaints:
            yield Problem(line, message, hint)


def _check_source(
    source: ConnectorBinding, connector: Connector, others: Sequence[ConnectorBinding]
) -> Iterator[_Complaint]:
    if source.stream in BUILT_IN or not connector.kind.source:
        yield f"{source.connector!r} cannot be this stream's source", "make it a sink"
        return
    has_fixed_client_id = "{stream}" not in str(connector.options.get("client_id", "{stream}"))
    in_use = {other.connector for other in others if other.direction == "source"}
    if has_fixed_client_id and source.connector in in_use:
        yield f"two sources would share the client_id of {source.connector!r}", "put {stream} in it"


def _check_sink(
    network: Network,
    sink: ConnectorBinding,
    connectors: Mapping[str, Connector],
    others: Sequence[ConnectorBinding],
) -> Iterator[_Complaint]:
    connector = connectors[sink.connector]
    for other in others:
        if other.connector not in connectors:
            continue
        if not _covers(connectors[other.connector], other, connector, sink):
            continue
        if other.direction == "sink" and connector.kind is FILES:
            message = f"the stream {other.stream!r} is written to the same files"
            yield message, "give each a connector of its own"
        elif other.direction == "source" and sink.stream in _downstream(network, other.stream):
            message = (
                f"the source of {other.stream!r} would read what this sink writes, without end"
            )
            yield message, "give the sink another topic or folder"


def _covers(
    connector: Connector,
    binding: ConnectorBinding,
    sink_connector: Connector,
    sink: ConnectorBinding,
) -> bool:
    """Whether a binding's pattern of files or topics matches what a sink writes."""
    if connector.kind is FILES and sink_connector.kind is FILES:
        written = sink_connector.url
        return fnmatch(written, connector.url) or str(Path(written).parent) == connector.url
    pattern = re.escape(binding.target)
    pattern = re.sub(r"\\#|>", ".*", pattern)  # The wildcards for any number of levels.
    pattern = re.sub(r"\\[+*]", "[^/.]*", pattern)  # The wildcards for one level.
    return connector.url == sink_connector.url and bool(re.fullmatch(pattern, sink.target))


def _downstream(network: Network, stream: str) -> list[str]:
    """Return a stream, and all streams that the document's pipelines feed from it."""
    found = [stream]
    for name in found:  # The list grows as it is read.
        for pipeline in network.pipelines:
            if name in pipeline.streams_read():
                found += [
                    fed for fed in network.output_streams.get(pipeline.id, ()) if fed not in found
                ]
    return found
