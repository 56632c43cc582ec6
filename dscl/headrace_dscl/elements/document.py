"""A document's outline: variables, streams and workflows."""

from datetime import UTC, datetime
from typing import Annotated

from headrace_dscl.declare import (
    NAME,
    NAMES,
    TYPE,
    Attribute,
    Children,
    Element,
    Form,
    choice,
    count,
)
from headrace_dscl.elements.activities import Sequence
from headrace_dscl.elements.handlers import Handler
from headrace_dscl.errors import InvalidError, suggest
from headrace_dscl.values import Value


def _cron(text: str) -> str:
    from cronsim import CronSim, CronSimError

    try:
        next(CronSim(text, datetime(2000, 1, 1, tzinfo=UTC)))
    except (CronSimError, StopIteration) as error:
        hint = "write minute, hour, day, month and weekday, as in '30 6 * * mon-fri'"
        raise InvalidError(
            f"{text!r} is no schedule ({str(error) or 'it never comes'})", hint
        ) from None
    return text


def _zone(text: str) -> str:
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(text).key
    except (KeyError, ValueError, OSError):
        hint = suggest(text, zoneinfo.available_timezones(), "write it like Europe/Oslo")
        raise InvalidError(f"no time zone is named {text!r}", hint) from None


CRON, ZONE = Form("cron", _cron, ""), Form("zone", _zone, "UTC")


class Variable(Element, kw_only=True, tag="variable"):
    """A variable. Without a `<value>` it holds any JSON value, and starts as null."""

    name: Annotated[str, Attribute(NAME, "Its name.")]
    initial: Annotated[Value, Children(Value, one=True)] = Value("json", None)


class Variables(Element, kw_only=True, tag="variables"):
    """The variables of a document or a workflow."""

    declared: Annotated[tuple[Variable, ...], Children(Variable)] = ()


class Field(Element, kw_only=True, tag="field"):
    """Fixes the type of a field. Text is read as that type; a record that does not fit is a dead letter."""

    name: Annotated[str, Attribute(NAME, "The field.")]
    type: Annotated[str, Attribute(TYPE, "Its type.")]


class Stream(Element, kw_only=True, tag="stream"):
    """Says how to read a stream's records. A stream needs no declaration."""

    name: Annotated[str, Attribute(NAME, "The stream.")]
    missing: Annotated[
        tuple[str, ...],
        Attribute(NAMES, "More marks that mean NULL in a CSV column of numbers or times."),
    ] = ()
    fields: Annotated[tuple[Field, ...], Children(Field)] = ()


class Streams(Element, kw_only=True, tag="streams"):
    """The declared streams."""

    declared: Annotated[tuple[Stream, ...], Children(Stream)] = ()


class Composition(Sequence, kw_only=True, tag="composition"):
    """The activities, which run in order."""


class Flow(Element, kw_only=True):
    variables: Annotated[Variables | None, Children(Variables, one=True)] = None
    composition: Annotated[Composition, Children(Composition, one=True)]
    handlers: Annotated[tuple[Handler, ...], Children(Handler)] = ()

    @property
    def declared(self) -> dict[str, Value]:
        return {v.name: v.initial for v in (self.variables.declared if self.variables else ())}


class Workflow(Flow, kw_only=True, tag="workflow"):
    """A named part with variables and handlers of its own, for `<call>` and `<alternative>`."""

    name: Annotated[str, Attribute(NAME, "Its name.")]


class Document(Flow, kw_only=True, tag="dscl"):
    """The whole document."""

    name: Annotated[str, Attribute(NAME, "The file's name, if left out.")] = ""
    priority: Annotated[
        int, Attribute(count(-1000, 1000), "When endpoints are full, the higher goes first.")
    ] = 0
    schedule: Annotated[str, Attribute(CRON, "When an applied document runs.")] = ""
    timezone: Annotated[str, Attribute(ZONE, "The schedule's time zone.")] = "UTC"
    overlap: Annotated[
        str,
        Attribute(
            choice("skip", "queue", "allow"),
            "What becomes of a turn while the last run is still going.",
        ),
    ] = "skip"
    missed: Annotated[
        str,
        Attribute(
            choice("once", "skip", "all"), "How many of the turns that were missed are made up for."
        ),
    ] = "once"
    streams: Annotated[Streams | None, Children(Streams, one=True)] = None
    workflows: Annotated[tuple[Workflow, ...], Children(Workflow)] = ()
