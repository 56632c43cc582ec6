"""The signatures that endpoints declare, and the check of a document's calls against them."""

from collections.abc import Callable, Collection, Iterator

from msgspec import Struct

from headrace_dscl.elements.activities import CreateService, Invoke
from headrace_dscl.elements.common import Labels
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.errors import InvalidError, suggest
from headrace_dscl.network import Network

Calling = CreateService | Invoke | InvokeStage


class Signature(Struct, frozen=True, omit_defaults=True):
    """The parameters that an operation takes."""

    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    takes_any: bool = False
    arrow: bool = False
    """Whether it takes `rows` as a data frame, which is then sent as Arrow."""

    def __str__(self) -> str:
        names = [*self.required, *(f"{name}?" for name in self.optional)]
        if self.takes_any:
            names.append("…")
        return f"({', '.join(names)})"

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.required or name in self.optional

    def mismatch(
        self, operation: str, given: Collection[str], more_to_come: bool = False
    ) -> InvalidError | None:
        """Return the error in calling the operation with the parameters `given`, or None.

        With `more_to_come`, a row's columns will be added, so no parameter counts as missing.
        """
        unknown = [name for name in given if not self.takes(name)]
        missing = [name for name in self.required if name not in given and not more_to_come]
        if not (unknown or missing):
            return None
        if not unknown:
            hint = f"add the parameter {missing[0]!r}"
        elif unknown[0] == "rows":
            hint = 'name its parameter rows, as in def f(rows: pd.DataFrame); or use each="row"'
        else:
            known = (*self.required, *self.optional)
            hint = suggest(unknown[0], known, f"leave out {unknown[0]!r}")
        return InvalidError(f"{operation} takes {self} but is given ({', '.join(given)})", hint)


class Offer(Struct, frozen=True, omit_defaults=True):
    """The interface of an endpoint: its operations, and its factory of instances if it has one."""

    operations: dict[str, Signature] = {}
    factory: Signature | None = None
    methods: dict[str, Signature] | None = None
    """The operations of its instances, if they are known."""


def no_such(what: str, name: str, known: Collection[str]) -> InvalidError:
    """Build the error for an unknown name, with a hint drawn from the known names."""
    hint = suggest(name, known, f"it has {', '.join(sorted(known)) or 'none'}")
    return InvalidError(f"there is no {what} {name!r}", hint)


def mismatches(
    network: Network, offers: Callable[[str, Labels], Collection[Offer | None]]
) -> Iterator[tuple[Calling, InvalidError]]:
    """Yield each call that no endpoint of its service would accept, with the reason.

    An endpoint with no offer might accept any call, and so might a service with no endpoints.
    """
    calls = [step for step in network.steps.values() if isinstance(step, Calling)]
    makers: dict[str, list[CreateService]] = {}
    for step in calls:
        if isinstance(step, CreateService):
            makers.setdefault(step.instance_name, []).append(step)
    for step in calls:
        by_name = step.instance_name and not isinstance(step, CreateService)
        origins: list[Calling] = [*makers.get(step.instance_name, ())] if by_name else [step]
        found: list[Offer | None] = []
        for origin in origins:
            known = offers(origin.service, origin.labels) if origin.service else ()
            found += known or [None]
        errors = (_mismatch(step, offer) if offer else None for offer in found)
        error = next(errors, None)
        if error and all(errors):
            yield step, InvalidError(f"in {origins[0].service!r}, {error.message}", error.hint)


def _mismatch(step: Calling, offer: Offer) -> InvalidError | None:
    given = [parameter.key for parameter in step.parameters]
    if isinstance(step, CreateService):
        if offer.factory is None:
            return InvalidError("there is no factory", "call it with <invoke service=…>")
        return offer.factory.mismatch("the factory", given)
    known = offer.operations if step.service else offer.methods
    if known is None:
        return None
    if step.operation not in known:
        return no_such("operation", step.operation, known)
    each = step.each if isinstance(step, InvokeStage) else ""
    if each in ("batch", "all"):
        given.append("rows")
    return known[step.operation].mismatch(step.operation, given, more_to_come=each == "row")
