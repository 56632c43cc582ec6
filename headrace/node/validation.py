"""Checks documents and values against what this server has: its services, connectors and channels."""

from collections.abc import Iterator, Mapping
from typing import Any

from headrace.config import Config
from headrace.language import VOCABULARY
from headrace.node.endpoints import Endpoints
from headrace.node.errors import RequestError, validate_name
from headrace.text import UnparsedValue
from headrace_broker.signatures import mismatches
from headrace_dscl.errors import DocumentError, InvalidError, Problem, suggest
from headrace_dscl.network import Network
from headrace_dscl.values import conform, from_setting
from headrace_engine.engine import Engine
from headrace_engine.runtime.catalog import Catalog
from headrace_engine.runtime.declarations import bindings_of
from headrace_engine.stages import ALERTS, BUILT_IN
from headrace_engine.workflow.run import Run
from headrace_services.connectors.kinds import Connector
from headrace_services.connectors.validation import binding_problems


class DocumentValidator:
    """Compiles documents, and raises `DocumentError` for those that this server cannot run."""

    def __init__(
        self,
        engine: Engine,
        catalog: Catalog,
        connectors: Mapping[str, Connector],
        endpoints: Endpoints,
        config: Config,
    ) -> None:
        self._engine = engine
        self._catalog = catalog
        self._connectors = connectors
        self._endpoints = endpoints
        self._config = config
        self._last_valid: tuple[Network, int] | None = None
        """A document is often submitted many times over. This has the registry's version too."""

    def compile(self, document: str | bytes, name: str) -> Network:
        """Compile and validate a document. `name` serves if it has none."""
        network = self.parse(document, name)
        self.validate(network, network.name)
        return network

    async def check(self, draft: bytes, name: str) -> Network:
        """Like `compile`, but on a worker thread, and without caching the draft."""
        network = await self._engine.work(Network, draft, name, VOCABULARY)
        self.validate(network, network.name)
        return network

    def parse(self, document: str | bytes, name: str) -> Network:
        """Compile a document by the rules of the language alone."""
        source = document.encode() if isinstance(document, str) else document
        return self._engine.compile(source, name)

    def parse_for(self, run: Run, document: str | bytes) -> Network:
        """Parse another version of a run's document. For a child too, return the whole document."""
        family = run.network.document_name
        network = self.parse(document, family)
        if network.name != family:
            raise RequestError(f"the document is named {network.name!r}, and the run's {family!r}")
        workflow = run.network.workflow
        if workflow and workflow not in network.workflows:
            raise RequestError(f"the document has no workflow {workflow!r}")
        return network

    def validate(self, network: Network, replaced_entry: str) -> None:
        """Validate a document that is to take the place of that entry of the catalog."""
        version = network, self._engine.broker.registry.version
        if self._last_valid == version and not network.streams:
            return
        validate_name("document", network.name)
        for stream in network.streams:
            validate_name("stream", stream)
        if problems := list(self._problems(network, replaced_entry)):
            raise DocumentError(network.file, problems)
        self._last_valid = version

    def _problems(self, network: Network, replaced_entry: str) -> Iterator[Problem]:
        for call, error in mismatches(network, self._engine.broker.registry.offers):
            yield Problem(call.line, error.message, error.hint)
        if bindings := bindings_of(network):
            others = self._catalog.bindings(apart_from=replaced_entry)
            yield from binding_problems(network, bindings, self._connectors, others)
        for line, url in network.urls:
            if not self._endpoints.allows(url):
                hint = "register it as an endpoint, or add it to allow in headrace.toml"
                yield Problem(line, "the operator has not allowed this URL", hint)
        yield from self._config.unknown_channels(network)
        for step in network.steps.values():
            for stream in step.streams_written():
                if stream in BUILT_IN and stream != ALERTS:
                    message = f"the stream {stream!r} is Headrace's own"
                    yield Problem(step.line, message, "write to another")


def conformed(network: Network, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those values with the types of the document's variables, or raise `RequestError`."""
    declared = network.document.declared
    found = {}
    for name, value in values.items():
        if name not in declared:
            hint = suggest(name, declared, "declare it first")
            raise RequestError(f"the document has no variable {name!r}; {hint}")
        try:
            if isinstance(value, UnparsedValue):
                found[name] = from_setting(str(value), declared[name].type)
            else:
                found[name] = conform(value, declared[name].type)
        except InvalidError as error:
            raise RequestError(f"cannot set {name!r}: {error.message}") from None
    return found
