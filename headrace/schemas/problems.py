"""The response to a request that has failed."""

from typing import Annotated, NotRequired, TypedDict

from msgspec import Meta

from headrace_dscl.errors import Problem


class ProblemDetails(TypedDict):
    """An error, as in RFC 9457. It has `problems` if a document is faulty."""

    type: str
    title: str
    status: int
    code: Annotated[
        str, Meta(description="A stable name for the kind of error. Later versions may add codes.")
    ]
    detail: Annotated[str, Meta(description="A message for people. Its wording may change.")]
    problems: NotRequired[list[Problem]]
