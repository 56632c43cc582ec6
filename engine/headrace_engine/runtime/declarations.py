"""What one document declares about streams: its entry in the catalog."""

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct, convert, field
from msgspec.structs import asdict, replace

from headrace_dscl.declare import Element, within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.document import Field, Stream
from headrace_dscl.elements.stages import Stage
from headrace_dscl.elements.warehouse import Cube
from headrace_dscl.network import Network
from headrace_engine.storage.keys import binding_key, inherited_state_owner


class ConnectorBinding(Struct, frozen=True):
    """A stream's binding to a connector, as its source or its sink."""

    stream: str
    direction: Literal["source", "sink"] = field(name="way")
    connector: str
    target: str
    """The topic, subject or table in the external system."""

    @property
    def key(self) -> str:
        return binding_key(self.stream, self.direction, self.connector, self.target)


class FieldType(Struct, frozen=True, omit_defaults=True):
    """A `<field>` as plain data."""

    name: str
    type: str
    format: str = ""


class RecordFormat(Struct, frozen=True, omit_defaults=True):
    """The attributes of a `<stream>` that say how to read and split its records, as plain data."""

    missing: tuple[str, ...] = ()
    separator: str = ""
    decimal: str = ""
    dates: str = ""
    unnamed: str = ""
    skip: int | None = None
    encoding: str = ""
    timezone: str = ""
    partitions: int = 1
    key: str = ""
    fields: tuple[FieldType, ...] = ()

    @classmethod
    def of(cls, stream: Stream) -> RecordFormat:
        return convert(stream, cls, from_attributes=True)

    def as_element(self, name: str) -> Stream:
        attributes = asdict(self)
        attributes["fields"] = tuple(Field(**asdict(one)) for one in self.fields)
        return Stream(name=name, **attributes)

    def updated(self, newer: RecordFormat) -> RecordFormat:
        """Return this format with a later declaration applied. What that leaves out stays."""
        defaults = asdict(RecordFormat())
        stated = {name: value for name, value in asdict(newer).items() if value != defaults[name]}
        by_name = {one.name: one for one in (*self.fields, *newer.fields)}
        stated["fields"] = tuple(by_name.values())
        return replace(self, **stated)


class CubeDefinition(Struct, frozen=True):
    """A `<cube>` as plain data."""

    source: str
    columns: tuple[str, ...]
    times: tuple[tuple[str, str, str], ...]
    """Each column of times, with its zone and its prefix."""
    measures: tuple[tuple[str, str], ...]
    """Each measure's name and expression."""
    levels: tuple[str, ...]

    @classmethod
    def of(cls, cube: Cube) -> CubeDefinition:
        return cls(
            cube.source,
            tuple(name for dimension in cube.dimensions for name in dimension.levels),
            tuple((d.time, d.timezone, d.prefix) for d in cube.dimensions if d.time),
            tuple((measure.name, measure.value.source) for measure in cube.measures),
            tuple(cube.levels),
        )


class StreamInput(Struct, frozen=True):
    """A stream that a pipeline reads: its own, or the other side of one of its stages."""

    stream: str
    activity: str
    """The id of the pipeline or the stage."""
    state_owner: str
    """The owner of the state that has the offset."""
    is_other_side: bool = False


class Declarations(Struct, frozen=True, omit_defaults=True):
    """All that one document has to say about streams."""

    streams: dict[str, RecordFormat] = {}
    retain_s: dict[str, float] = {}
    bindings: list[ConnectorBinding] = []
    views: dict[str, str] = {}
    cubes: dict[str, CubeDefinition] = {}
    inherited_inputs: list[StreamInput] = []
    """The inputs of its pipelines with start="last-run", which its next run will go on reading."""
    reads: list[str] = []
    writes: list[str] = []

    @classmethod
    def of(cls, network: Network) -> Declarations:
        """Return the declarations of a whole document, not of one workflow in it."""
        if not (network.document.streams or network.pipelines or network.output_streams):
            return NOTHING
        declared = network.streams
        return cls(
            streams={name: RecordFormat.of(stream) for name, stream in declared.items()},
            retain_s={name: stream.retain for name, stream in declared.items() if stream.retain},
            bindings=bindings_of(network),
            views=network.views,
            cubes=cubes_of(network),
            inherited_inputs=list(_inherited_inputs(network)),
            reads=sorted({name for p in network.pipelines for name in p.streams_read()}),
            writes=sorted(network.output_streams.get(network.document.composition.id, ())),
        )

    def uses(self, stream: str) -> bool:
        names = {*self.streams, *self.retain_s, *self.reads, *self.writes}
        names.update(binding.stream for binding in self.bindings)
        names.update(cube.source for cube in self.cubes.values())
        return stream in names or any(may_read(sql, stream) for sql in self.views.values())

    @property
    def defines_anything(self) -> bool:
        """Whether it has a binding, a view or a cube."""
        return bool(self.bindings or self.views or self.cubes)

    def declares_same(self, other: Declarations) -> bool:
        """Whether the two differ at most in which streams their pipelines read and write."""
        return replace(self, reads=other.reads, writes=other.writes) == other


NOTHING = Declarations()


def may_read(sql: str, stream: str) -> bool:
    """Whether a stream's name occurs in some SQL. Only a query worker can parse it to be sure."""
    return bool(re.search(rf"(?i)(?<!\w){re.escape(stream)}(?!\w)", sql))


def bindings_of(network: Network) -> list[ConnectorBinding]:
    bindings = []
    for name, stream in network.streams.items():
        if stream.source:
            bindings.append(ConnectorBinding(name, "source", stream.source, stream.topic or name))
        if stream.sink:
            target = stream.table or stream.topic or name
            bindings.append(ConnectorBinding(name, "sink", stream.sink, target))
    return bindings


def cubes_of(network: Network) -> dict[str, CubeDefinition]:
    cubes = network.document.streams.cubes if network.document.streams else ()
    return {cube.name: CubeDefinition.of(cube) for cube in cubes}


def reachable_pipelines(network: Network, element: Element) -> Iterator[tuple[str, Pipeline]]:
    """Yield the pipelines that an element can run, each after the name of the run that runs it.

    That is a child's name for the pipelines of a workflow that a `<start>` stage names.
    """
    roots = [(network.name, element)]
    for part in network.reach(element):
        workflow = getattr(part, "workflow", "")
        if isinstance(part, Stage) and workflow in network.workflows:
            roots.append((network.rooted(workflow).name, network.workflows[workflow].composition))
    for name, root in roots:
        for part in network.reach(root, started=False):
            if isinstance(part, Pipeline):
                yield name, part


def inputs_of(pipeline: Pipeline, owner: str) -> Iterator[StreamInput]:
    """Yield the inputs of a pipeline whose state has that owner."""
    from headrace_engine.streaming.operator_chain import keyed_state_owner  # It imports Arrow.

    yield StreamInput(pipeline.source, pipeline.id, owner)
    for stage in within(pipeline, Stage):
        for stream in stage.streams_read():
            yield StreamInput(stream, stage.id, keyed_state_owner(stage, owner), is_other_side=True)


def _inherited_inputs(network: Network) -> Iterator[StreamInput]:
    for name, pipeline in reachable_pipelines(network, network.document.composition):
        if pipeline.start == "last-run":
            yield from inputs_of(pipeline, inherited_state_owner(name, pipeline.id))
