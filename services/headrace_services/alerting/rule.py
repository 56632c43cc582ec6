"""What the operators of `<alert>` and `<start>` need to know of their declarations.

The declarations in `element.py` import the operators, so the operators take these records instead.
This module imports no Arrow.
"""

from msgspec import Struct

from headrace_dscl.elements.parameters import Parameters
from headrace_dscl.expressions import Expression


class Source(Struct, frozen=True, omit_defaults=True):
    """Where an alert comes from and where it goes. Each event carries this in a hidden column."""

    document: str = ""
    activity: str = ""
    to: tuple[str, ...] = ()
    """The destinations: a channel's name, with a newline and a URL if the document gives the URL."""
    inhibits: tuple[str, ...] = ()
    heritable: bool = False
    """Whether the next run of the document takes the alert over, as with `start="last-run"`."""


class AlertRule(Struct, frozen=True, kw_only=True):
    """A linked `<alert>`. The fields are explained on the `Alert` declaration."""

    name: str
    when: Expression | None
    clear: Expression | None
    held_s: float
    """The `for` attribute, or 0."""
    absent_s: float
    """The `absent` attribute, or 0."""
    by: tuple[str, ...]
    time: str
    severity: str
    message: str
    source: Source
    remembered: frozenset[str]


class StartRule(Struct, frozen=True, kw_only=True):
    """A linked `<start>`. The fields are explained on the `Start` declaration."""

    workflow: str
    key: tuple[Expression, ...]
    parameters: Parameters
    types: dict[str, str]
