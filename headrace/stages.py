"""What a stage of your own is made of. See docs/how-to/write-a-stage.md. Nothing here imports Arrow."""

from headrace_dscl.declare import (
    DURATION,
    NAME,
    NAMES,
    ROW,
    STRING,
    Attribute,
    Form,
    Text,
    choice,
    count,
)
from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import Expression
from headrace_engine.stages import (
    Batch,
    Fragment,
    Machine,
    Moment,
    Outcome,
    SqlStage,
    State,
    StatefulStage,
)
from headrace_services.mining.model import Model, Point

__all__ = [
    "DURATION", "NAME", "NAMES", "ROW", "STRING", "Attribute", "Batch", "Expression", "Form", "Fragment",
    "InvalidError", "Machine", "Model", "Moment", "Outcome", "Point", "SqlStage", "State", "StatefulStage", "Text", "choice", "count",
]  # fmt: skip
