"""Turns a service that is declared in `headrace.toml` into endpoints or a pool."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qsl

from headrace_broker.calls import Endpoint
from headrace_broker.config import Secret, ServiceConfig
from headrace_broker.endpoint_state import EndpointState
from headrace_broker.faults import FailedError, NeverSentError
from headrace_broker.launching import PLACEHOLDERS
from headrace_broker.pools import Pool
from headrace_broker.registry import Registry
from headrace_broker.restarting import restarting
from headrace_broker.secrets import Secrets, names_a_secret
from headrace_broker.transports import templates
from headrace_broker.transports.command import CommandEndpoint
from headrace_broker.transports.http import HttpEndpoint, Site, parse
from headrace_broker.transports.plain import PlainEndpoint
from headrace_broker.transports.rest import RestEndpoint
from headrace_dscl.errors import InvalidError

_SECRET_SEGMENT_CHARS = 16
"""In a URL that is a secret, a part of the path this long is taken for the key."""
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Provision:
    """One declared service, validated and with its secrets read, ready to be started.

    Construction registers nothing, so a whole configuration can be checked before any of it takes
    effect.
    """

    def __init__(
        self,
        registry: Registry,
        name: str,
        config: ServiceConfig,
        folder: Path,
        withheld: Collection[str],
    ) -> None:
        """Raise `InvalidError` if the declaration cannot be used.

        Relative paths start from `folder`. No child process inherits the environment variables in
        `withheld`.
        """
        self._registry = registry
        self._name = name
        self._config = config
        self._folder = folder
        self._secrets: list[str] = []
        self._secret_names: list[str] = []
        self._headers = self._resolved(config.headers)
        for header, value in self._headers.items():
            if not (_HEADER_NAME.fullmatch(header) and value.isprintable() and value.isascii()):
                hint = "its name must be one word, and its value one line of ASCII"
                raise InvalidError(f"the header {header!r} cannot be sent", hint)
        for route in config.routes.values():
            for key, text in parse_qsl(route.partition("?")[2]):
                if names_a_secret(key) and not templates.names(text):
                    self._secrets.append(text)
                    self._secret_names.append(key)
        self._inherited = {key: value for key, value in os.environ.items() if key not in withheld}
        self._env = self._resolved(config.env)
        self._endpoints = list(self._make_endpoints())
        if config.pool:
            self._http_endpoint("http://127.0.0.1")  # Only to validate the routes and `health`.
            used = {slot for word in config.pool.command for slot in templates.names(word)}
            if used - PLACEHOLDERS:
                raise InvalidError(
                    "a pool's command has only {host} and {port}", "write other braces twice"
                )

    def start(self, now: Callable[[], float], probing: bool = True) -> None:
        """Register the endpoints and start the pool.

        With `probing`, also start the health checks and prepare the endpoints.
        """
        registry, name, config = self._registry, self._name, self._config
        for number, endpoint in enumerate(self._endpoints, 1):
            state = EndpointState(
                f"config-{number}", endpoint, "configured", config.labels, config.capacity
            )
            registry.add(name, state)
            if config.health and probing:
                registry.probe(name, state, config.health)
            if probing:
                registry.spawn(_prepare(endpoint))
        if config.pool:
            pool = Pool(
                registry,
                name,
                config,
                self._http_endpoint,
                self._folder,
                self._inherited,
                self._env,
                self._known_secrets(),
                now,
            )
            registry.spawn(restarting(pool.run))

    def _resolved(self, given: Mapping[str, str | Secret]) -> dict[str, str]:
        """Return the values of headers or variables, and remember which of them are secrets."""
        found = {}
        for name, value in given.items():
            if isinstance(value, Secret):
                text = value.reveal(self._folder)
                found[name] = value.prefix + text
                is_secret = value.secret
            else:
                text = value
                found[name] = text
                is_secret = names_a_secret(name)
            if is_secret:
                # A service may echo a token without its scheme.
                self._secrets += [text, re.sub(r"^[A-Za-z]+ ", "", text)]
                self._secret_names.append(name)
        return found

    def _urls(self) -> list[str]:
        """Return the service's URLs, and remember the keys in a URL that is a secret."""
        url = self._config.url
        if isinstance(url, str):
            return [url]
        if not isinstance(url, Secret):
            return url or []
        text = url.prefix + url.reveal(self._folder)
        parsed = parse(text)
        if url.secret:
            parts = *parsed.parts, *parsed.query.values()
            self._secrets += [part for part in parts if len(part) >= _SECRET_SEGMENT_CHARS]
        return [text]

    def _known_secrets(self) -> Secrets:
        return Secrets(self._secrets, self._secret_names)

    def _site(self, url: str) -> Site:
        is_direct = self._config.pool is not None
        site = Site(self._registry.http, url, self._headers, self._known_secrets(), is_direct)
        if self._config.health:
            site.health_url(self._config.health)  # Raises if it is neither a path nor a URL.
        return site

    def _http_endpoint(self, url: str) -> HttpEndpoint:
        routes = self._config.routes
        return RestEndpoint(self._site(url), routes) if routes else PlainEndpoint(self._site(url))

    def _make_endpoints(self) -> Iterator[Endpoint]:
        config, registry = self._config, self._registry
        if config.commands:
            yield CommandEndpoint(
                self._name,
                config.commands,
                lambda: registry.processes,
                registry.replies,
                self._folder,
                self._inherited | self._env,
                self._known_secrets(),
            )
        elif config.wsdl:
            yield from self._soap_endpoints()
        else:
            yield from map(self._http_endpoint, self._urls())

    def _soap_endpoints(self) -> Iterator[Endpoint]:
        try:
            from headrace_broker.transports.soap import SoapEndpoint
        except ModuleNotFoundError:
            raise InvalidError("SOAP needs zeep", "pip install 'headrace[soap]'") from None
        wsdl, urls = self._config.wsdl, self._urls()
        source: Site | Path = self._site(wsdl) if "://" in wsdl else self._folder / wsdl
        if isinstance(source, Path) and not source.is_file():
            raise InvalidError(f"there is no file {wsdl}", "give the path or the URL of a WSDL")
        if isinstance(source, Path) and self._headers and not urls:
            raise InvalidError("its headers have no URL to go to", "give the service a url")
        for url in urls or [""]:
            yield SoapEndpoint(
                self._name, source, self._site(url) if url else None, self._registry.http
            )


async def _prepare(endpoint: Endpoint) -> None:
    with suppress(FailedError, NeverSentError):  # The first call will try again, and say why.
        await endpoint.prepare()
