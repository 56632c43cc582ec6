"""Reading `headrace.toml`, where the operator names services, connectors, tables and channels.

A document refers to these by name, so it holds no address and no secret. `read` checks the file's
shape and returns a `Config`, without reading any secret. The `opened_` methods and `provisions`
then read the secrets of just the entries that are asked for. So `headrace run` needs only the
secrets that its document uses, and `headrace check` needs none.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from headrace.language import UsageError
from headrace_broker.config import Placement, PoolConfig, Secret, ServiceConfig
from headrace_broker.registry import Registry
from headrace_broker.signatures import no_such
from headrace_dscl.errors import InvalidError, Problem, suggest
from headrace_dscl.network import Network
from headrace_services.alerting.config import ChannelConfig, OwnAlerts
from headrace_services.connectors.kinds import Connector, ConnectorConfig
from headrace_services.warehouse.messages import Limits

if TYPE_CHECKING:
    from headrace_broker.provision import Provision
    from headrace_engine.engine import TableReader
    from headrace_services.alerting.channels import Channel

DEFAULT_PATH = Path("headrace.toml")


class _Sections(Struct, forbid_unknown_fields=True):
    """The file's top level. Entries are converted one by one, so that an error can name its entry."""

    allow: list[str] = []
    services: dict[str, Any] = {}
    connectors: dict[str, Any] = {}
    tables: dict[str, Any] = {}
    query: Limits = Limits()
    channels: dict[str, Any] = {}
    alerts: OwnAlerts = OwnAlerts()


class TableConfig(Struct, forbid_unknown_fields=True):
    """A `[tables.NAME]` entry. `table` is its name in the database, if that is not NAME."""

    url: str | Secret
    table: str = ""


class Config(Struct, frozen=True):
    """The contents of headrace.toml. `Config()` stands for having no such file."""

    path: Path = DEFAULT_PATH
    allow: list[str] = []
    services: dict[str, ServiceConfig] = {}
    connectors: dict[str, ConnectorConfig] = {}
    tables: dict[str, TableConfig] = {}
    query: Limits = Limits()
    channels: dict[str, ChannelConfig] = {}
    alerts: OwnAlerts = OwnAlerts()

    @property
    def folder(self) -> Path:
        """The folder to which the file's paths are relative."""
        return self.path.resolve().parent

    @contextmanager
    def _naming_entry(self, section: str, name: str) -> Iterator[None]:
        """Turn an `InvalidError` into a `UsageError` that names the entry at fault."""
        try:
            yield
        except InvalidError as error:
            raise UsageError(f"{self.path}: {section}.{name}: {error}; {error.hint}") from None

    def provisions(self, registry: Registry, names: Collection[str]) -> list[Provision]:
        """Return a provision, with its secrets read, for each of these services that is declared."""
        withheld = self._secret_variables()
        provisions = []
        for name, service in self.services.items():
            if name not in names:
                continue
            from headrace_broker.provision import Provision  # It imports aiohttp.

            with self._naming_entry("services", name):
                provisions.append(Provision(registry, name, service, self.folder, withheld))
        return provisions

    def _secret_variables(self) -> set[str]:
        """Return the environment variables that a service's processes must not inherit."""
        values: list[object] = []
        for service in self.services.values():
            values += [service.url, *service.headers.values(), *service.env.values()]
        for connector in self.connectors.values():
            values += [connector.url, *connector.options.values()]
        values += [table.url for table in self.tables.values()]
        for channel in self.channels.values():
            values += [channel.url, *channel.keys, *channel.headers.values()]
        secrets = {value.env for value in values if isinstance(value, Secret) and value.secret}
        return {"HEADRACE_TOKEN", "HEADRACE_STORE", *secrets}

    def opened_connectors(self, names: Collection[str]) -> dict[str, Connector]:
        """Return each of these connectors that is declared, with its secrets read."""
        connectors = {}
        for name, connector in self.connectors.items():
            if name in names:
                with self._naming_entry("connectors", name):
                    connectors[name] = Connector(connector, self.folder)
        return connectors

    def opened_channels(self, names: Collection[str]) -> dict[str, Channel]:
        """Return each of these channels that is declared, with its secrets read."""
        channels = {}
        for name, channel in self.channels.items():
            if name not in names:
                continue
            from headrace_services.alerting.channels import open_channel

            with self._naming_entry("channels", name):
                channels[name] = open_channel(channel, self.folder)
        return channels

    def unknown_channels(self, network: Network) -> list[Problem]:
        """Return a problem for each channel that neither the document nor this file declares."""
        known = {*network.channels, *self.channels}
        hint = "declare it in <channels>, or in headrace.toml"
        return [
            Problem(line, f"no channel is named {name!r}", suggest(name, known, hint))
            for line, name in network.channels_named
            if name not in known
        ]

    def problems(self, network: Network) -> list[Problem]:
        """Return a problem for each channel, connector or operation that a document uses in vain.

        No secret is read and no service is called, so only declared operations are checked.
        """
        found = self.unknown_channels(network)
        for stream in network.streams.values():
            for name in {stream.source, stream.sink} - {"", *self.connectors}:
                hint = suggest(name, self.connectors, f"declare [connectors.{name}] in {self.path}")
                found.append(Problem(stream.line, f"no connector is named {name!r}", hint))
        for step in network.steps.values():
            service = self.services.get(getattr(step, "service", ""))
            name = getattr(step, "operation", "")
            if name and service and service.operations and name not in service.operations:
                error = no_such("operation", name, service.operations)
                found.append(Problem(step.line, error.message, error.hint))
        return found

    def opened_tables(
        self, names: Collection[str], may_come_later: bool = False
    ) -> dict[str, TableReader]:
        """Return a loader for each of these tables that is declared.

        With `may_come_later`, a table's file need not exist yet, but its folder must.
        """
        tables = {}
        for name, table in self.tables.items():
            if name in names:
                with self._naming_entry("tables", name):
                    tables[name] = self._table(name, table, may_come_later)
        return tables

    def _table(self, name: str, given: TableConfig, may_come_later: bool) -> TableReader:
        from headrace_services.connectors import database_table, file_table  # They import Arrow.

        connector = Connector(ConnectorConfig(given.url), self.folder)
        name_in_database = given.table or name
        if connector.kind.stored_name == "postgres":
            return database_table.DatabaseTable(
                name, partial(database_table.from_postgres, connector, name_in_database), 60
            )
        path = Path(connector.url)
        is_awaited = may_come_later and path.parent.is_dir() and not path.exists()
        if not (path.is_file() or is_awaited):
            hint = "give a CSV, JSON, Parquet or SQLite file, or a postgresql:// URL"
            raise InvalidError("its url names no file", hint)
        if given.table or path.suffix.lower() in (".db", ".sqlite", ".sqlite3"):
            return database_table.DatabaseTable(
                name, partial(database_table.from_sqlite, path, name_in_database), 5
            )
        return file_table.FileTable(name, path)


def chosen(given: Path | None) -> Path | None:
    """Return the file that `--config` names, or else ./headrace.toml if that exists."""
    if given:
        return given
    return DEFAULT_PATH if DEFAULT_PATH.exists() else None


def read(path: Path | None) -> Config:
    """Read and check a configuration file. With no path, return an empty configuration."""
    if path is None:
        return Config()
    try:
        sections = msgspec.toml.decode(path.read_text("utf-8-sig"), type=_Sections)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None

    def section[T: Struct](title: str, kind: type[T]) -> dict[str, T]:
        found = {}
        for name, given in getattr(sections, title).items():
            try:
                found[name] = msgspec.convert(given, kind)
            except ValueError as error:
                raise UsageError(f"{path}: {title}.{name}: {_explained(error, kind)}") from None
        return found

    undeclared = [name for name in sections.alerts.channels if name not in sections.channels]
    if undeclared:
        name = undeclared[0]
        hint = suggest(name, sections.channels, f"add [channels.{name}]")
        raise UsageError(f"{path}: alerts.to: no channel is named {name!r}; {hint}")
    return Config(
        path,
        sections.allow,
        section("services", ServiceConfig),
        section("connectors", ConnectorConfig),
        section("tables", TableConfig),
        sections.query,
        section("channels", ChannelConfig),
        sections.alerts,
    )


def _explained(error: ValueError, kind: type[Struct]) -> str:
    """Return msgspec's message, with a hint on what to write instead.

    msgspec's errors have no fields, so only the message says which key is at fault.
    """
    message = str(error).replace("`$.", "`")
    if unknown := re.search(r"unknown field `(.*?)`(?: - at `(.*)`)?", message):
        inner: dict[str | None, type[Struct]] = {
            "pool": PoolConfig,
            "pool.ray": Placement,
            None: kind,
        }
        known = inner.get(unknown[2], Secret).__struct_fields__
        return f"{message}; {suggest(unknown[1], known, 'it takes ' + ', '.join(known))}"
    if message.endswith(("idle`", "start_within`")):
        return f'{message}; write it like "60s"'
    if message.endswith("policy`"):
        return f"{message}; use fixed, slot, load or idle"
    return message
