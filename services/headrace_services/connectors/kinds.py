"""The connectors that the operator declares, and which module serves each."""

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
    url: str | Secret
    options: dict[str, str | int | float | bool | Secret] = {}


class Kind(NamedTuple):
    source: str | None
    sink: str
    extra: str = ""
    library: str = ""
    has_release: bool = False
    """Its source's module has `release`, which is called when a tie has ended."""


_MQTT = Kind("mqtt_source", "mqtt_sink", "mqtt", "paho")
_NATS = Kind("nats_source", "nats_sink", "nats", "nats", has_release=True)
_KAFKA = Kind("kafka_source", "kafka_sink", "kafka", "confluent_kafka")
_POSTGRES = Kind(None, "postgres", "postgres", "asyncpg")
FILES = Kind("follow", "files")
_KINDS = {
    "mqtt": _MQTT, "mqtts": _MQTT, "nats": _NATS, "tls": _NATS, "postgresql": _POSTGRES,
    "postgres": _POSTGRES, "kafka": _KAFKA,
}  # fmt: skip

TLS_FILES = ("ca_file", "cert_file", "key_file")
_PATH_OPTIONS = {
    *TLS_FILES,
    "user_credentials",
    "nkeys_seed",
    *(f"ssl.{name}.location" for name in ("ca", "certificate", "key", "keystore", "crl")),
}
_SECRET_OPTION = re.compile(r".*(key\.pem|passphrase|seed_str|(jaas|oauthbearer)\.config)")
"""The credentials among the client libraries' options whose names do not end like a secret's."""
_PG_LOCATION = {"host", "port", "dbname", "database", "user", "service", "options", "search_path"}
_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*)(:\d*)?")


class Connector:
    """An outside system as the operator has declared it, with its secrets read."""

    def __init__(self, config: ConnectorConfig, folder: Path) -> None:
        """Raises `InvalidError`. Paths start from `folder`."""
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
            # librdkafka takes "probe" for wherever the system keeps its authorities.
            if name in _PATH_OPTIONS and value not in ("", "probe"):
                value = str(folder / Path(str(value)).expanduser())
            self.options[name] = value
        scheme, has_scheme, rest = self.url.partition("://")
        if not has_scheme or scheme == "file":
            self.kind, self.url = FILES, str(folder / Path(rest or self.url).expanduser())
        elif scheme in _KINDS:
            self.kind = _KINDS[scheme]
            for url in nats_servers(self.url) if self.kind is _NATS else [self.url]:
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
        """Its kind, and a digest of its URL without the credentials. This may be stored."""
        return f"{self.kind.sink} {digest(_location(self.url, self.kind).encode())}"


def _location(url: str, kind: Kind) -> str:
    """The parts of a URL that say where the data is."""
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
    """A URL for each server of a list. A bare host has the scheme and the user of the one before."""
    servers = []
    for part in re.split(r",\s*(?=(?:nats|tls)://)", url):
        scheme, _, rest = part.partition("://")
        user, at, hosts = rest.rpartition("@")
        servers += [f"{scheme}://{user}{at}{host.strip()}" for host in hosts.split(",")]
    return servers


def _credentials(url: str, kind: Kind) -> list[str]:
    """The secrets in a URL.

    Refuses one in which a client library would take part of a password for a host or a port,
    which it would then look up, or quote in an error.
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
    # NATS takes a token in the place of the user.
    found = [parts.password or (kind is _NATS and parts.username) or ""]
    for pair in parts.query.split("&"):
        name, _, value = pair.partition("=")
        if names_a_secret(name):
            found.append(value)
    return [unquote(secret) for secret in found]
