"""The declaration of `<mine>`."""

from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import Annotated

from headrace_dscl.declare import NAME, NAMES, Attribute, count
from headrace_dscl.errors import InvalidError, suggest
from headrace_engine.stages import Machine, State, StatefulStage
from headrace_services.mining.model import Model


class Mine(StatefulStage, kw_only=True, tag="mine"):
    """Keeps a model for each key, which answers for each row and then learns from it."""

    takes_tags = True

    using: Annotated[
        str, Attribute(NAME, "`anomaly`, `scale`, `forecast`, `cluster`, `classify` or a plug-in.")
    ] = "anomaly"
    of: Annotated[tuple[str, ...], Attribute(NAMES, "The columns of numbers that it looks at.")]
    time: Annotated[
        str, Attribute(NAME, "The column with the event's time, which gives `forecast` its season.")
    ] = ""
    by: Annotated[tuple[str, ...], Attribute(NAMES, "The columns of the key.")] = ()
    target: Annotated[str, Attribute(NAME, "For `classify`: the column to predict.")] = ""
    clusters: Annotated[int, Attribute(count(2, 100), "For `cluster`: how many.")] = 3
    name: Annotated[str, Attribute(NAME, "The column to add.", "as")] = "score"

    @property
    def splits(self) -> bool:
        return bool(self.by)

    def label(self) -> str:
        return f"{self.using}-{self.name}"

    def state_layout(self) -> object:
        return self.using, self.of, self.time, self.by, self.target, self.clusters

    def _model(self) -> type[Model]:
        """Load the algorithm that `using` names from its entry point."""
        known = entry_points(group="headrace.models")
        if self.using not in known.names:
            hint = suggest(self.using, known.names, f"use one of {', '.join(sorted(known.names))}")
            raise InvalidError(f"no algorithm is named {self.using!r}", hint)
        try:
            model: type[Model] = known[self.using].load()
        except ModuleNotFoundError as error:
            message = f"{self.using} needs a package"
            raise InvalidError(message, f"pip install {error.name}") from None
        return model

    def problems(self) -> Iterator[InvalidError]:
        try:
            model = self._model()
        except InvalidError as error:
            yield error
            return
        if len(self.of) != 1 and not (self.of and model.takes_several):
            yield InvalidError(f"{self.using} looks at one column", "use a <mine> for each")
        if model.needs_target and not self.target:
            yield InvalidError(f"{self.using} needs a target", 'add target="…"')
        if self.target and not model.needs_target:
            yield InvalidError(f"{self.using} takes no target", "leave it out")

    def machine(self, state: State) -> Machine:
        from headrace_services.mining.machine import MineMachine

        return MineMachine(
            state,
            self._model(),
            using=self.using,
            of=self.of,
            time=self.time,
            by=self.by,
            target=self.target,
            clusters=self.clusters,
            name=self.name,
        )
