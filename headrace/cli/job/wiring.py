"""From the plan of a job to the options of its runtime."""

from collections.abc import Callable

from msgspec import Struct

from headrace.cli.job.options import Plan
from headrace.runtime import RuntimeOptions
from headrace_dscl.errors import DocumentError
from headrace_engine.engine import EngineOptions
from headrace_engine.inputs import Inputs
from headrace_engine.runtime.declarations import ConnectorBinding, bindings_of
from headrace_engine.storage.spilling import SpillSpace
from headrace_services.connectors import kinds
from headrace_services.connectors.validation import binding_problems


class Wiring(Struct, frozen=True):
    """What a job's document is connected to, beside the files on the command line."""

    options: RuntimeOptions
    bindings: list[ConnectorBinding]
    """The document's sources and sinks, but for those that `--input` and `--output` replace."""


def wire(plan: Plan, now: Callable[[], float], spill_space: SpillSpace | None) -> Wiring:
    """Open only what the document names, so that an unused part of headrace.toml costs nothing."""
    network = plan.network
    bindings, connectors = _bindings(plan)
    sources = [binding for binding in bindings if binding.direction == "source"]
    endless = {s.stream for s in sources if connectors[s.connector].kind is not kinds.FILES}
    fed = {*plan.inputs, *(source.stream for source in sources)}
    inputs = Inputs(
        is_live=bool(endless),
        bounded=fed - endless - plan.arrivals.keys(),
        replayed=plan.arrivals.keys() or None,
    )
    tables = plan.config.opened_tables(_possible_tables(plan))
    channels = {name for _, name in network.channels_named} - network.channels.keys()
    options = RuntimeOptions(
        engine=EngineOptions(now=now, inputs=inputs, tables=tables, spill_space=spill_space),
        connectors=connectors,
        channels=plan.config.opened_channels(channels),
        query_limits=plan.config.query,
        follows_files=False,
    )
    return Wiring(options, bindings)


def _possible_tables(plan: Plan) -> set[str]:
    names = {name for pipeline in plan.network.pipelines for name in pipeline.streams_read()}
    if plan.network.queries_warehouse:
        names |= plan.config.tables.keys()  # A query may read any.
    return names - plan.inputs.keys()


def _bindings(plan: Plan) -> tuple[list[ConnectorBinding], dict[str, kinds.Connector]]:
    network = plan.network
    if not any(stream.source or stream.sink for stream in network.streams.values()):
        return [], {}
    replaced = {"source": plan.inputs, "sink": dict(plan.outputs)}
    bindings = [b for b in bindings_of(network) if b.stream not in replaced[b.direction]]
    connectors = plan.config.opened_connectors([binding.connector for binding in bindings])
    if problems := list(binding_problems(network, bindings, connectors)):
        raise DocumentError(network.file, problems)
    return bindings, connectors
