"""`headrace.toml`: what the operator has named."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec import Struct

from headrace.language import UsageError
from headrace_broker.config import Placement, PoolConfig, Secret, ServiceConfig
from headrace_broker.registry import Registry
from headrace_broker.signatures import no_such
from headrace_dscl.elements.document import Stream
from headrace_dscl.errors import InvalidError, Problem, suggest
from headrace_dscl.network import Network
from headrace_services.alerting.config import ChannelConfig, OwnAlerts
from headrace_services.connectors.kinds import Connector, ConnectorConfig
from headrace_services.warehouse.messages import Limits

if TYPE_CHECKING:
    from headrace_broker.provision import Provision
    from headrace_services.alerting.channels import Channel

T = TypeVar("T", bound=Struct)
USUAL = Path("headrace.toml")


class _Sections(Struct, forbid_unknown_fields=True):
    allow: list[str] = []
    services: dict[str, Any] = {}
    connectors: dict[str, Any] = {}
    tables: dict[str, Any] = {}
    query: Limits = Limits()
    channels: dict[str, Any] = {}
    alerts: OwnAlerts = OwnAlerts()


class TableConfig(Struct, forbid_unknown_fields=True):
    url: str | Secret
    table: str = ""


class Config(Struct, frozen=True):
    path: Path = USUAL
    allow: list[str] = []
    services: dict[str, ServiceConfig] = {}
    connectors: dict[str, ConnectorConfig] = {}
    tables: dict[str, TableConfig] = {}
    query: Limits = Limits()
    channels: dict[str, ChannelConfig] = {}
    alerts: OwnAlerts = OwnAlerts()

    @property
    def folder(self) -> Path:
        return self.path.resolve().parent

    @contextmanager
    def _blaming(self, section: str, name: str) -> Iterator[None]:
        try:
            yield
        except InvalidError as error:
            raise UsageError(f"{self.path}: {section}.{name}: {error}; {error.hint}") from None

    def provisions(self, registry: Registry, names: Collection[str]) -> "list[Provision]":
        """Those of these services that it declares, with their secrets read."""
        given = [
            v for s in self.services.values() for v in (s.url, *s.headers.values(), *s.env.values())
        ]
        given += [
            v
            for c in self.connectors.values()
            for v in (c.url, *c.options.values())
            if isinstance(v, Secret)
        ]
        given += [table.url for table in self.tables.values()]
        given += [v for c in self.channels.values() for v in (c.url, *c.keys, *c.headers.values())]
        withheld = {
            "HEADRACE_TOKEN",
            "HEADRACE_STORE",
            *(v.env for v in given if isinstance(v, Secret) and v.secret),
        }
        found = []
        for name in (name for name in self.services if name in names):
            from headrace_broker.provision import Provision  # It imports aiohttp.

            with self._blaming("services", name):
                found.append(Provision(registry, name, self.services[name], self.folder, withheld))
        return found

    def opened_connectors(self, names: Collection[str]) -> dict[str, Connector]:
        """Likewise."""
        found = {}
        for name in (name for name in self.connectors if name in names):
            with self._blaming("connectors", name):
                found[name] = Connector(self.connectors[name], self.folder)
        return found

    def opened_channels(self, names: Collection[str]) -> "dict[str, Channel]":
        found = {}
        for name in (name for name in self.channels if name in names):
            from headrace_services.alerting.channels import open_channel

            with self._blaming("channels", name):
                found[name] = open_channel(self.channels[name], self.folder)
        return found

    def unknown_channels(self, network: Network) -> list[Problem]:
        known = {*network.channels, *self.channels}
        hint = "declare it in <channels>, or in headrace.toml"
        return [
            Problem(line, f"no channel is named {name!r}", suggest(name, known, hint))
            for line, name in network.channels_named
            if name not in known
        ]

    def problems(self, network: Network) -> list[Problem]:
        """The names that it lacks, as far as that shows with no secret read and no service asked."""
        found = self.unknown_channels(network)
        for stream in network.streams.values():
            for name in {stream.source, stream.sink} - {"", *self.connectors}:
                hint = suggest(name, self.connectors, f"declare [connectors.{name}] in {self.path}")
                found.append(Problem(stream.line, f"no connector is named {name!r}", hint))
        for step in network.steps.values():
            service, name = (
                self.services.get(getattr(step, "service", "")),
                getattr(step, "operation", ""),
            )
            if name and service and service.operations and name not in service.operations:
                error = no_such("operation", name, service.operations)
                found.append(Problem(step.line, error.message, error.hint))
        return found

    def opened_tables(
        self, names: Collection[str], may_come_later: bool = False
    ) -> dict[str, Callable[[Stream | None], Any]]:
        """With `may_come_later`, a table's file need not be there yet, but its folder must."""
        found = {}
        for name in (name for name in self.tables if name in names):
            with self._blaming("tables", name):
                found[name] = self._table(name, self.tables[name], may_come_later)
        return found

    def _table(
        self, name: str, given: TableConfig, may_come_later: bool
    ) -> Callable[[Stream | None], Any]:
        from headrace_services.connectors import (
            database_table,
            file_table,  # They import Arrow.
        )

        connector, inner = Connector(ConnectorConfig(given.url), self.folder), given.table or name
        if connector.kind.sink == "postgres":
            return database_table.DatabaseTable(
                name, partial(database_table.from_postgres, connector, inner), 60
            )
        path = Path(connector.url)
        if not (path.is_file() or (may_come_later and path.parent.is_dir() and not path.exists())):
            hint = "give a CSV, JSON, Parquet or SQLite file, or a postgresql:// URL"
            raise InvalidError("its url names no file", hint)
        if given.table or path.suffix.lower() in (".db", ".sqlite", ".sqlite3"):
            return database_table.DatabaseTable(
                name, partial(database_table.from_sqlite, path, inner), 5
            )
        return file_table.FileTable(name, path)


def chosen(given: Path | None) -> Path | None:
    """The file that a command uses."""
    return given or (USUAL if USUAL.exists() else None)


def read(path: Path | None) -> Config:
    if path is None:
        return Config()
    try:
        sections = msgspec.toml.decode(path.read_text("utf-8-sig"), type=_Sections)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None

    def section(title: str, kind: type[T]) -> dict[str, T]:
        found = {}
        for name, given in getattr(sections, title).items():
            try:
                found[name] = msgspec.convert(given, kind)
            except ValueError as error:
                raise UsageError(f"{path}: {title}.{name}: {_explained(error, kind)}") from None
        return found

    for name in {*sections.alerts.channels} - sections.channels.keys():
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
    """msgspec's message, with what to write instead."""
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
    return message + "; use fixed, slot, load or idle" * message.endswith("policy`")
