"""A document's outline: variables, streams and workflows."""

import codecs
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated
from zoneinfo import ZoneInfo

from headrace_dscl.declare import (
    NAME,
    NAMES,
    SPAN,
    TYPE,
    URL,
    ZONE,
    Attribute,
    Children,
    Element,
    Form,
    choice,
    count,
)
from headrace_dscl.durations import COUNTED
from headrace_dscl.elements.activities import Sequence
from headrace_dscl.elements.common import Guarded
from headrace_dscl.elements.warehouse import Cube, View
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


def next_scheduled_time(schedule: str, timezone: str, moment: float) -> float | None:
    """Return the first time of a cron schedule after `moment`, in epoch seconds, or None."""
    from cronsim import CronSim

    # In the second pass of an hour that the clocks repeat, CronSim gives times of the first.
    times = CronSim(schedule, datetime.fromtimestamp(moment, ZoneInfo(timezone)))
    return next((time.timestamp() for time in times if time.timestamp() > moment), None)


def _codec(text: str) -> str:
    try:
        "a".encode(text)
    except LookupError, ValueError:
        hint = "name one of Python's, such as cp1252, latin-1 or utf-16"
        raise InvalidError(f"no text encoding is named {text!r}", hint) from None
    return codecs.lookup(text).name


def _separator(text: str) -> str:
    found = "\t" if text.lower() in ("tab", "\\t") else text
    if found not in {*"\t ,;|:^~#!"}:
        raise InvalidError(f"{text!r} is no separator", 'give one sign, such as ";", or tab')
    return found


_STRPTIME = re.compile(r"[^%]*(%-?[aAbBcdfgGhHIjmMnpSTuUVwWxXyYzZ%][^%]*)+")
CRON = Form("cron", _cron, "")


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
    format: Annotated[
        str,
        Attribute(
            NAME,
            "For a dateTime or a date: a `strptime` format, `epoch-s`, `-ms`, `-us`, `-ns`, or `spreadsheet`.",
        ),
    ] = ""

    def problems(self) -> Iterator[InvalidError]:
        if self.format and self.type not in ("dateTime", "date"):
            yield InvalidError("only a time has a format", 'use type="dateTime" or type="date"')
        elif self.format and self.format not in COUNTED and not _STRPTIME.fullmatch(self.format):
            hint = suggest(self.format, COUNTED, 'write it like "%d/%m/%Y %H:%M", or epoch-ms')
            yield InvalidError(f"{self.format!r} is no format of a time", hint)


class Stream(Element, kw_only=True, tag="stream"):
    """Says how to read a stream's records, and where they come from and go. A stream needs no declaration."""

    name: Annotated[str, Attribute(NAME, "The stream.")]
    missing: Annotated[
        tuple[str, ...],
        Attribute(NAMES, "More marks that mean NULL in a CSV column of numbers or times."),
    ] = ()
    separator: Annotated[
        str,
        Attribute(Form("character", _separator, ""), "The character between CSV cells, or `tab`."),
    ] = ""
    decimal: Annotated[str, Attribute(choice(".", ","), "The decimal mark in CSV.")] = ""
    dates: Annotated[
        str,
        Attribute(
            choice("day-first", "month-first"), "What 01/02/2026 is, in CSV or in a declared field."
        ),
    ] = ""
    unnamed: Annotated[
        str,
        Attribute(
            choice("first", "last"),
            "The column that a CSV header leaves out, if it is one name short.",
        ),
    ] = ""
    skip: Annotated[
        int | None, Attribute(count(0, 10_000), "How many lines stand above the CSV header.")
    ] = None
    encoding: Annotated[
        str, Attribute(Form("codec", _codec, ""), "The codec of its text, if that is not UTF-8.")
    ] = ""
    timezone: Annotated[
        str, Attribute(ZONE, "The zone of its times that have none, if that is not UTC.")
    ] = ""
    source: Annotated[str, Attribute(NAME, "The operator's connector that feeds it.")] = ""
    sink: Annotated[str, Attribute(NAME, "The operator's connector that gets its events.")] = ""
    topic: Annotated[
        str, Attribute(NAME, "For MQTT, NATS and Kafka. The stream's name, if left out.")
    ] = ""
    table: Annotated[str, Attribute(NAME, "For PostgreSQL. The stream's name, if left out.")] = ""
    retain: Annotated[
        float | None, Attribute(SPAN, "A server forgets events this long after it has stored them.")
    ] = None
    partitions: Annotated[
        int,
        Attribute(
            count(1, 256),
            "Splits each keyed stage that reads the stream into this many partitions, which run on threads.",
        ),
    ] = 1
    key: Annotated[str, Attribute(NAME, "Has no effect. A stage is split by its own key.")] = ""
    fields: Annotated[tuple[Field, ...], Children(Field)] = ()

    def problems(self) -> Iterator[InvalidError]:
        if (self.topic and not (self.source or self.sink)) or (self.table and not self.sink):
            yield InvalidError("a topic or a table needs a connector", 'add source="…" or sink="…"')


class Streams(Element, kw_only=True, tag="streams"):
    """The declared streams, views and cubes."""

    declared: Annotated[tuple[Stream, ...], Children(Stream)] = ()
    views: Annotated[tuple[View, ...], Children(View)] = ()
    cubes: Annotated[tuple[Cube, ...], Children(Cube)] = ()


class Channel(Element, kw_only=True, tag="channel"):
    """A webhook. One whose URL is a secret belongs in headrace.toml."""

    name: Annotated[str, Attribute(NAME, "Its name.")]
    url: Annotated[str, Attribute(URL, "Each alert is posted here.")]


class Channels(Element, kw_only=True, tag="channels"):
    """The document's own channels."""

    declared: Annotated[tuple[Channel, ...], Children(Channel)] = ()


class Composition(Sequence, kw_only=True, tag="composition"):
    """The activities, which run in order."""


class Flow(Guarded, kw_only=True):
    """The base class of a document and a workflow, which both have variables and a composition."""

    variables: Annotated[Variables | None, Children(Variables, one=True)] = None
    composition: Annotated[Composition, Children(Composition, one=True)]

    @property
    def declared(self) -> dict[str, Value]:
        """The initial value and the type of each variable, by name."""
        if self.variables is None:
            return {}
        return {variable.name: variable.initial for variable in self.variables.declared}


class Workflow(Flow, kw_only=True, tag="workflow"):
    """A named part with variables and handlers of its own, for `<call>`, `<start>` and `<alternative>`."""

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
            "What happens if a scheduled run is due while the last run is still going.",
        ),
    ] = "skip"
    missed: Annotated[
        str,
        Attribute(
            choice("once", "skip", "all"),
            "How many of the scheduled runs that were missed are made up for.",
        ),
    ] = "once"
    streams: Annotated[Streams | None, Children(Streams, one=True)] = None
    channels: Annotated[Channels | None, Children(Channels, one=True)] = None
    workflows: Annotated[tuple[Workflow, ...], Children(Workflow)] = ()
