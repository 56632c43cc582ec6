"""The registry of connector kinds, and the connectors that the operator declares.

The scheme of a connector's URL selects its `Kind`, which names the modules that implement it. A
module is imported only when a binding needs it, so each client library is optional.

To add a kind, define a `Kind` below and list its URL schemes in `_KINDS`. If more of the URL than
its hosts says where the data is, extend `_location`. If the URL or the options hold credentials in
an unusual place, extend `_credentials` or `_SECRET_OPTION`, so that messages hide them. The
docstring of this package says how to write the modules.
"""

import importlib.util
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from headrace_broker.config import Secret
from headrace_broker.secrets import Secrets, names_a_secret
from headrace_dscl.errors import InvalidError
from headrace_dscl.network import digest


class ConnectorConfig(Struct, forbid_unknown_fields=True):
    """A `[connectors.NAME]` table of headrace.toml."""

    url: str | Secret
    options: dict[str, str | int | float | bool | Secret] = {}


class Kind(NamedTuple):
    """A type of external system, and the modules in this package that implement it."""

    stored_name: str
    """Identifies the kind in `Connector.address`. It is stored, so it must never change."""
    source: str | None
    """The module with the coroutine `source`, or None if the kind can only be a sink."""
    sink: str
    """The module with the coroutine `sink`."""
    extra: str = ""
    """The extra of the `headrace` package that installs the client library."""
    library: str = ""
    """The name under which the client library is imported."""
    has_release: bool = False
    """Whether the source module has a coroutine `release`, to call when a binding has ended."""


_MQTT = Kind("mqtt_sink", source="mqtt.source", sink="mqtt.sink", extra="mqtt", library="paho")
_NATS = Kind(
    "nats_sink",
    source="nats.source",
    sink="nats.sink",
    extra="nats",
    library="nats",
    has_release=True,
)
_KAFKA = Kind(
    "kafka_sink", source="kafka.source", sink="kafka.sink", extra="kafka", library="confluent_kafka"
)
_POSTGRES = Kind("postgres", source=None, sink="postgres.sink", extra="postgres", library="asyncpg")
FILES = Kind("files", source="files.source", sink="files.sink")
_KINDS = {
    "mqtt": _MQTT,
    "mqtts": _MQTT,
    "nats": _NATS,
    "tls": _NATS,
    "postgresql": _POSTGRES,
    "postgres": _POSTGRES,
    "kafka": _KAFKA,
}
"""The kind of each URL scheme. A plain path and `file://` are `FILES`."""

TLS_FILES = ("ca_file", "cert_file", "key_file")
_PATH_OPTIONS = {
    *TLS_FILES,
    "user_credentials",
    "nkeys_seed",
    *(f"ssl.{name}.location" for name in ("ca", "certificate", "key", "keystore", "crl")),
}
_SECRET_OPTION = re.compile(r".*(key\.pem|passphrase|seed_str|(jaas|oauthbearer)\.config)")
"""Matches client library options that are credentials, but that `names_a_secret` misses."""
_PG_LOCATION = {"host", "port", "dbname", "database", "user", "service", "options", "search_path"}
_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*)(:\d*)?")


class Connector:
    """An external system that the operator has declared, with its secrets resolved."""

    def __init__(self, config: ConnectorConfig, folder: Path) -> None:
        """Validate the declaration, or raise `InvalidError`. Paths are relative to `folder`."""
        given = config.url
        self.url = given.prefix + given.reveal(folder) if isinstance(given, Secret) else given
        self.options: dict[str, str | int | float | bool] = {}
        hidden: list[str] = []
        for name, value in config.options.items():
            if isinstance(value, Secret):
                is_secret = value.secret
                value = value.prefix + value.reveal(folder)
            else:
                is_secret = names_a_secret(name.replace(".", "-"))
                is_secret |= bool(_SECRET_OPTION.fullmatch(name))
            if is_secret:
                hidden.append(str(value))
            # librdkafka takes "probe" for wherever the system keeps its CA certificates.
            if name in _PATH_OPTIONS and value not in ("", "probe"):
                value = str(folder / Path(str(value)).expanduser())
            self.options[name] = value
        scheme, has_scheme, rest = self.url.partition("://")
        if not has_scheme or scheme == "file":
            self.kind = FILES
            self.url = str(folder / Path(rest or self.url).expanduser())
        elif scheme in _KINDS:
            self.kind = _KINDS[scheme]
            urls = nats_servers(self.url) if self.kind is _NATS else [self.url]
            for url in urls:
                hidden += _credentials(url, self.kind)
        else:
            raise InvalidError(
                f"no connector speaks {scheme}", f"use a path, or one of {', '.join(_KINDS)}"
            )
        if self.kind.library and not importlib.util.find_spec(self.kind.library):
            raise InvalidError(
                f"{scheme} needs an extra", f"pip install 'headrace[{self.kind.extra}]'"
            )
        self.secrets = Secrets(hidden)

    @property
    def address(self) -> str:
        """The kind and a digest of the URL without its credentials, which is safe to store."""
        return f"{self.kind.stored_name} {digest(_location(self.url, self.kind).encode())}"


def _location(url: str, kind: Kind) -> str:
    """Return the parts of a URL that say where the data is."""
    if kind is FILES:
        return url
    if kind is _NATS:
        return ",".join(server.rpartition("@")[2].split("://")[-1] for server in nats_servers(url))
    parts = urlsplit(url)
    hosts = parts.netloc.rpartition("@")[2]
    if kind is not _POSTGRES:
        return hosts
    # The role decides the default database and schema.
    settings = [pair for pair in parts.query.split("&") if pair.partition("=")[0] in _PG_LOCATION]
    return f"{parts.username or ''}@{hosts}{parts.path}?{'&'.join(sorted(settings))}"


def nats_servers(url: str) -> list[str]:
    """Split a list of servers into URLs. A bare host inherits the previous scheme and user."""
    servers = []
    for part in re.split(r",\s*(?=(?:nats|tls)://)", url):
        scheme, _, rest = part.partition("://")
        user, at, hosts = rest.rpartition("@")
        servers += [f"{scheme}://{user}{at}{host.strip()}" for host in hosts.split(",")]
    return servers


def _credentials(url: str, kind: Kind) -> list[str]:
    """Return the secrets in a URL.

    Raises `InvalidError` if a client library would mistake part of a password for a host or a port,
    because the library would then look that part up, or quote it in an error.
    """
    malformed = InvalidError(
        "that is not a URL",
        f"write it like {url.partition('://')[0]}://localhost, and percent-encode a password",
    )
    try:
        parts = urlsplit(url)
    except ValueError:
        raise malformed from None
    if kind is _KAFKA:
        if "@" in url:
            raise InvalidError(
                "a Kafka URL has no user", 'give the options "sasl.username" and "sasl.password"'
            )
        return []
    hosts = parts.netloc.rpartition("@")[2].split(",")
    if not all(map(_HOST_AND_PORT.fullmatch, hosts)):
        raise malformed
    if kind is not _POSTGRES and "@" in parts.path + parts.query + parts.fragment:
        raise malformed
    found = [parts.password or ""]
    if kind is _NATS and not parts.password:
        found = [parts.username or ""]  # NATS accepts a token instead of a user.
    for pair in parts.query.split("&"):
        name, _, value = pair.partition("=")
        if names_a_secret(name):
            found.append(value)
    return [unquote(secret) for secret in found]
