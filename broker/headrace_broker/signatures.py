"""What endpoints say that they can do, and where a document asks for something else."""

from collections.abc import Callable, Collection, Iterator

from msgspec import Struct

from headrace_dscl.elements.activities import CreateService, Invoke
from headrace_dscl.elements.common import Labels
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.errors import InvalidError, suggest
from headrace_dscl.network import Network

Calling = CreateService | Invoke | InvokeStage


class Signature(Struct, frozen=True, omit_defaults=True):
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    takes_any: bool = False
    arrow: bool = False
    """It wants `rows` as a frame."""

    def __str__(self) -> str:
        names = [*self.required, *(f"{name}?" for name in self.optional), *["…"] * self.takes_any]
        return f"({', '.join(names)})"

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.required or name in self.optional

    def mismatch(
        self, operation: str, given: Collection[str], more_to_come: bool = False
    ) -> InvalidError | None:
        unknown = [name for name in given if not self.takes(name)]
        missing = [name for name in self.required if name not in given and not more_to_come]
        if not (unknown or missing):
            return None
        hint = (
            suggest(unknown[0], (*self.required, *self.optional), f"leave out {unknown[0]!r}")
            if unknown
            else f"add the parameter {missing[0]!r}"
        )
        if unknown[:1] == ["rows"]:
            hint = 'name its parameter rows, as in def f(rows: pd.DataFrame); or use each="row"'
        return InvalidError(f"{operation} takes {self} but is given ({', '.join(given)})", hint)


class Offer(Struct, frozen=True, omit_defaults=True):
    operations: dict[str, Signature] = {}
    factory: Signature | None = None
    methods: dict[str, Signature] | None = None
    """The operations of its instances, if they are known."""


def no_such(what: str, name: str, known: Collection[str]) -> InvalidError:
    hint = suggest(name, known, f"it has {', '.join(sorted(known)) or 'none'}")
    return InvalidError(f"there is no {what} {name!r}", hint)


def mismatches(
    network: Network, offers: Callable[[str, Labels], Collection[Offer | None]]
) -> Iterator[tuple[Calling, InvalidError]]:
    """The calls that no endpoint of their service would take. One that says nothing might take any."""
    calls = [step for step in network.steps.values() if isinstance(step, Calling)]
    makers: dict[str, list[CreateService]] = {}
    for step in calls:
        if isinstance(step, CreateService):
            makers.setdefault(step.instance_name, []).append(step)
    for step in calls:
        by_name = step.instance_name and not isinstance(step, CreateService)
        origins: list[Calling] = [*makers.get(step.instance_name, ())] if by_name else [step]
        found = [
            offer
            for origin in origins
            for offer in (offers(origin.service, origin.labels) if origin.service else ()) or [None]
        ]
        errors = (_mismatch(step, offer) if offer else None for offer in found)
        if (error := next(errors, None)) and all(errors):
            yield step, InvalidError(f"in {origins[0].service!r}, {error.message}", error.hint)


def _mismatch(step: Calling, offer: Offer) -> InvalidError | None:
    given = [parameter.key for parameter in step.parameters]
    if isinstance(step, CreateService):
        if offer.factory is None:
            return InvalidError("there is no factory", "call it with <invoke service=…>")
        return offer.factory.mismatch("the factory", given)
    if (known := offer.operations if step.service else offer.methods) is None:
        return None
    if step.operation not in known:
        return no_such("operation", step.operation, known)
    each = step.each if isinstance(step, InvokeStage) else ""
    given += ["rows"] * (each in ("batch", "all"))
    return known[step.operation].mismatch(step.operation, given, more_to_come=each == "row")
