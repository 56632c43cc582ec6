"""Which elements may stand where.

A `Children` field names a family: a base class, such as `Activity` or `Stage`, or a single element.
The same XML name can mean a different class in each family, as `<sequence>` does. A new activity
must be listed here. A new term goes into `AnyTerm`, and stages can come from plug-ins.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import get_args

from headrace_dscl.declare import Children, Element, Vocabulary, slots
from headrace_dscl.elements import activities as a
from headrace_dscl.elements import stages as s
from headrace_dscl.elements.common import Undoing
from headrace_dscl.elements.document import Document
from headrace_dscl.elements.handlers import AnyTerm, Term
from headrace_dscl.values import Value

_FAMILIES: dict[type, tuple[type[Element], ...]] = {
    a.Activity: (
        a.Sequence, a.Parallel, a.Condition, a.Loop, a.Invoke, a.CreateService, a.QuerySde,
        a.DestroyService, a.Assign, a.Query, a.Wait, a.Call, a.Fail, a.Pipeline, a.Rules, a.Checkpoint,
    ),
    s.Stage: (s.InvokeStage, s.StageSequence, s.StageParallel, s.StageCondition, s.Emit),
    Term: get_args(AnyTerm),
    Undoing: (a.Compensation,),
    a.AnyRule: (a.Rule,),
}  # fmt: skip
FAMILY_NAMES: dict[type, str] = {a.Activity: "activities", s.Stage: "stages", Term: "terms"}


def vocabulary(more_stages: Callable[[], Iterable[type[s.Stage]]]) -> Vocabulary:
    """Return the built-in vocabulary, extended by the stages that `more_stages` returns.

    `more_stages` is not called until the stages are needed, so plain control flow loads no plug-in.
    """

    @cache
    def members(family: type) -> Mapping[str, type]:
        if not issubclass(family, Element):
            return {"value": Value}
        found: list[type[Element]] = []
        if family is s.Stage:
            found += more_stages()
        found += _FAMILIES.get(family, [family])
        return {element.xml_name().lower(): element for element in found}

    return members


def every_element(members: Vocabulary) -> Iterator[type[Element]]:
    """Yield each element class that a document can hold, outermost first."""
    found: list[type[Element]] = [Document]
    for element in found:
        yield element
        for slot in slots(element):
            if isinstance(slot.source, Children):
                inner = members(slot.source.family).values()
                found += [e for e in inner if issubclass(e, Element) and e not in found]
