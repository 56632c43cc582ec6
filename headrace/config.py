"""`headrace.toml`: what the operator has named."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from headrace.language import UsageError
from headrace_broker.config import PoolConfig, Secret, ServiceConfig
from headrace_broker.registry import Registry
from headrace_dscl.errors import InvalidError, suggest

if TYPE_CHECKING:
    from headrace_broker.provision import Provision

USUAL = Path("headrace.toml")


class _Sections(Struct, forbid_unknown_fields=True):
    allow: list[str] = []
    services: dict[str, Any] = {}


class Config(Struct, frozen=True):
    path: Path = USUAL
    allow: list[str] = []
    services: dict[str, ServiceConfig] = {}

    def provisions(self, registry: Registry, names: Collection[str]) -> "list[Provision]":
        """Those of these services that it declares, with their secrets read."""
        withheld = {
            "HEADRACE_TOKEN",
            *(v for s in self.services.values() for v in s.secret_variables),
        }
        folder, found = self.path.resolve().parent, []
        for name in (name for name in self.services if name in names):
            from headrace_broker.provision import Provision  # It imports aiohttp.

            try:
                found.append(Provision(registry, name, self.services[name], folder, withheld))
            except InvalidError as error:
                raise UsageError(f"{self.path}: services.{name}: {error}; {error.hint}") from None
        return found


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
    services = {}
    for name, section in sections.services.items():
        try:
            services[name] = msgspec.convert(section, ServiceConfig)
        except ValueError as error:
            raise UsageError(f"{path}: services.{name}: {_explained(error)}") from None
    return Config(path, sections.allow, services)


def _explained(error: ValueError) -> str:
    """msgspec's message, with what to write instead."""
    message = str(error).replace("`$.", "`")
    if unknown := re.search(r"unknown field `(.*?)`(?: - at `(.*)`)?", message):
        inner = {None: ServiceConfig, "pool": PoolConfig}.get(unknown[2], Secret)
        known = inner.__struct_fields__
        return f"{message}; {suggest(unknown[1], known, 'it takes ' + ', '.join(known))}"
    if message.endswith(("idle`", "start_within`")):
        return f'{message}; write it like "60s"'
    return message + "; use fixed, slot, load or idle" * message.endswith("policy`")
