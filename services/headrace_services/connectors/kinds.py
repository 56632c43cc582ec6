"""The connectors that the operator declares, and which module serves each."""

import importlib.util
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from headrace_broker.config import Secret
from headrace_broker.secrets import Secrets, names_a_secret
from headrace_dscl.errors import InvalidError


class ConnectorConfig(Struct, forbid_unknown_fields=True):
    url: str | Secret
    options: dict[str, str | int | float | bool | Secret] = {}


class Kind(NamedTuple):
    source: str | None
    sink: str
    extra: str = ""
    library: str = ""


_MQTT, _NATS = Kind("mqtt", "mqtt", "mqtt", "paho"), Kind("nats", "nats", "nats", "nats")
_POSTGRES, FILES = Kind(None, "postgres", "postgres", "asyncpg"), Kind("follow", "files")
_KINDS = {
    "mqtt": _MQTT, "mqtts": _MQTT, "nats": _NATS, "tls": _NATS, "postgresql": _POSTGRES,
    "postgres": _POSTGRES, "kafka": Kind("kafka", "kafka", "kafka", "confluent_kafka"),
}  # fmt: skip


class Connector:
    def __init__(self, config: ConnectorConfig, folder: Path) -> None:
        """Raises `InvalidError`. Paths start from `folder`."""
        given = config.url
        self.url = given.prefix + given.reveal(folder) if isinstance(given, Secret) else given
        self.options, hidden = dict[str, str | int | float | bool](), list[str]()
        for name, value in config.options.items():
            self.options[name] = (
                value.prefix + value.reveal(folder) if isinstance(value, Secret) else value
            )
            if (
                value.secret
                if isinstance(value, Secret)
                else names_a_secret(name.replace(".", "-"))
            ):
                hidden.append(str(self.options[name]))
        scheme, has_scheme, rest = self.url.partition("://")
        if not has_scheme or scheme == "file":
            self.kind, self.url = FILES, str(folder / Path(rest or self.url).expanduser())
        elif scheme in _KINDS:
            self.kind = _KINDS[scheme]
            try:
                parts = urlsplit(self.url)
            except ValueError:
                raise InvalidError(
                    "that is not a URL", f"write it like {scheme}://localhost"
                ) from None
            # NATS takes a token in the place of the user.
            hidden.append(unquote(parts.password or (self.kind is _NATS and parts.username) or ""))
            pairs = (pair.partition("=") for pair in parts.query.split("&"))
            hidden += [unquote(value) for name, _, value in pairs if names_a_secret(name)]
        else:
            raise InvalidError(
                f"no connector speaks {scheme}", f"use a path, or one of {', '.join(_KINDS)}"
            )
        if self.kind.library and not importlib.util.find_spec(self.kind.library):
            raise InvalidError(
                f"{scheme} needs an extra", f"pip install 'headrace[{self.kind.extra}]'"
            )
        self.secrets = Secrets(hidden)
