"""How the operator declares a service in `headrace.toml`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from headrace_broker.secrets import CHARS_MIN
from headrace_dscl.declare import SPAN, ZONE
from headrace_dscl.elements.document import CRON
from headrace_dscl.errors import InvalidError

Words = Annotated[list[str], Meta(min_length=1)]


class Secret(Struct, forbid_unknown_fields=True):
    """A value from an environment variable, a file or literal text.

    It is hidden in replies and logs unless `secret` is false.
    """

    env: Annotated[str, Meta(pattern=r"^\w*$")] = ""
    file: str = ""
    text: str = ""
    prefix: str = ""
    secret: bool = True

    def __post_init__(self) -> None:
        if sum(map(bool, (self.env, self.file, self.text))) != 1:
            raise ValueError("it needs one of env, file and text")

    def reveal(self, folder: Path) -> str:
        """Return the value, without the prefix. Raises `InvalidError`."""
        value = self._read(folder).strip()
        if self.secret and len(value) < CHARS_MIN:
            message = f"{self.env or self.file or 'a secret'} is too short to be hidden in replies"
            raise InvalidError(message, "if it is no secret, add secret = false")
        return value

    def _read(self, folder: Path) -> str:
        if self.text:
            return self.text
        if self.env:
            if not os.environ.get(self.env):
                raise InvalidError(f"the variable {self.env} is not set", "export it")
            return os.environ[self.env]
        try:
            return (folder / self.file).read_text()
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", "it is not text")
            raise InvalidError(f"cannot read {self.file}: {why}", "look at its path") from None


class Command(Struct, forbid_unknown_fields=True):
    """An operation that runs a program, and how to read the program's output."""

    command: Words
    output: Literal["text", "json"] = "text"


class Placement(Struct, forbid_unknown_fields=True):
    """The Ray cluster that runs a pool's processes, and the resources that each reserves."""

    cpus: Annotated[float, Meta(ge=0)] = 1
    gpus: Annotated[float, Meta(ge=0)] = 0
    address: str = "auto"

    def __post_init__(self) -> None:
        if self.address in ("", "local"):
            raise ValueError("address must be that of a Ray cluster that is running")
        if not find_spec("ray"):
            raise ValueError("this needs: pip install 'headrace[ray]'")


class PoolConfig(Struct, forbid_unknown_fields=True):
    """The command that starts a pool's processes, and the policy that says how many run."""

    command: Words
    policy: Literal["fixed", "slot", "load", "idle"] = "fixed"
    size: Annotated[int, Meta(ge=1, le=1000)] = 1
    min: Annotated[int, Meta(ge=0)] = 0
    idle: str = "1m"
    during: str = ""
    timezone: str = "UTC"
    start_within: str = "2m"
    ray: Placement | None = None

    def __post_init__(self) -> None:
        if bool(self.during) != (self.policy == "slot"):
            raise ValueError('during and policy = "slot" go together')
        if self.min > self.size:
            raise ValueError("min is above size")
        try:
            SPAN.parse(self.idle)
            SPAN.parse(self.start_within)
            ZONE.parse(self.timezone)
            CRON.parse(self.during or "* * * * *")
        except InvalidError as error:
            raise ValueError(f"{error.message}; {error.hint}") from None


class ServiceConfig(Struct, forbid_unknown_fields=True):
    """One service in `headrace.toml`: a set of commands, a WSDL, a pool, or some URLs."""

    url: str | Secret | Words | None = None
    wsdl: str = ""
    headers: dict[str, str | Secret] = {}
    operations: dict[str, str | Words | Command] = {}
    env: dict[str, str | Secret] = {}
    health: str | None = None
    labels: dict[str, str | int | float | bool] = {}
    capacity: Annotated[int, Meta(ge=1)] | None = None
    pool: PoolConfig | None = None

    def __post_init__(self) -> None:
        if self.commands:
            kind, allowed = "commands", {"operations", "env"}
        elif self.wsdl:
            kind, allowed = "a wsdl", {"wsdl", "url", "headers"}
        elif self.pool:
            kind, allowed = "a pool", {"pool", "headers", "operations", "env", "health"}
        elif self.url:
            kind, allowed = "a url", {"url", "headers", "operations", "health"}
        else:
            raise ValueError(
                "a service needs a url, a wsdl, a pool, or commands, which are lists of words"
            )
        for name in self.__struct_fields__:
            if getattr(self, name) and name not in {*allowed, "labels", "capacity"}:
                raise ValueError(f"a service with {kind} takes no {name}")
        if self.commands and self.routes:
            raise ValueError("a service has either commands or REST operations")

    @property
    def routes(self) -> dict[str, str]:
        """The REST operations, each as a method and a path."""
        return {name: text for name, text in self.operations.items() if isinstance(text, str)}

    @property
    def commands(self) -> dict[str, Command]:
        """The operations that run a program."""
        return {
            name: Command(known) if isinstance(known, list) else known
            for name, known in self.operations.items()
            if not isinstance(known, str)
        }
