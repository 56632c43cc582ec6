"""How the operator names channels, and routes Headrace's own alerts, in `headrace.toml`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from headrace_broker.config import Secret
from headrace_dscl.durations import parse_duration
from headrace_dscl.errors import InvalidError

Kind = Literal["webhook", "apprise", "alertmanager"]


def _validate(*durations: str | None) -> None:
    """Raise `ValueError`, to which msgspec adds the setting's path, for a malformed duration."""
    try:
        for text in filter(None, durations):
            parse_duration(text)
    except InvalidError as error:
        raise ValueError(f"{error.message}; {error.hint}") from None


class ChannelConfig(Struct, forbid_unknown_fields=True):
    """A `[channels.NAME]` table. The kind follows from the URL, and other defaults from the kind."""

    url: str | Secret
    kind: Kind | None = None
    secret: str | Secret | list[str | Secret] = []
    headers: dict[str, str | Secret] = {}
    group_by: list[str] = []
    wait: str | None = None
    every: str | None = None
    remind: str | None = None
    concurrency: Annotated[int, Meta(ge=1, le=1000)] | None = None

    def __post_init__(self) -> None:
        _validate(self.wait, self.every, self.remind)

    @property
    def keys(self) -> list[str | Secret]:
        """The secrets that a webhook is signed with."""
        return self.secret if isinstance(self.secret, list) else [self.secret]


class OwnAlerts(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[alerts]` table: when Headrace raises alerts about its own health, and where they go."""

    to: str | tuple[str, ...] = ()
    after: str = "30s"
    """How long a problem must last before its alert fires."""
    dead_letters: Annotated[int, Meta(ge=1)] = 100

    def __post_init__(self) -> None:
        _validate(self.after)

    @property
    def channels(self) -> tuple[str, ...]:
        return tuple(self.to.split()) if isinstance(self.to, str) else self.to
