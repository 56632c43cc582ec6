"""Explains to a user why DuckDB or Arrow could not answer a query."""

import re

import pyarrow as pa

from headrace_broker.memory.failures import is_lack_of_memory
from headrace_dscl.expressions.operands import FAILURE
from headrace_engine.rows import time_functions
from headrace_services.warehouse.messages import (
    Refusal,
)
from headrace_services.warehouse.twins import unmarked


def explained(error: BaseException) -> Refusal:
    """Turn an error of DuckDB or Arrow into a message and a hint.

    This matches on the error's text, as those libraries give the details in no other form.
    """
    if refusal := time_functions.refusal_in(str(error)):
        return Refusal(refusal, "try_cast gives NULL for such a value")
    if failure := re.search(rf"'{FAILURE}(.*)' to INT32", str(error)):
        return Refusal(failure[1], "leave such rows out with where")
    text = re.sub(r"^[A-Z][\w ]* Error: ", "", unmarked(str(error)).partition("\n\nLINE ")[0])
    if re.search(
        "failed to offload data block|Failed to create directory|No space left", str(error)
    ):
        return Refusal(text, "", "disk")
    if is_lack_of_memory(error):
        return Refusal(text, "", "memory")
    if isinstance(error, RecursionError):
        return Refusal("the query is nested too deeply", "make it flatter")
    message, _, more = text.strip().partition("\n")
    if found := re.search(r"Candidate bindings: (.*)|Did you mean (.*)\?", more):
        return Refusal(message, f"did you mean {found[1] or found[2]}?")
    if "VARCHAR" in message:
        return Refusal(message, "text stays text, so cast it, as in ts::timestamptz or n::double")
    if isinstance(error, pa.ArrowException):
        return Refusal(message, "cast that column to text")
    return Refusal(message, "DESCRIBE shows a stream's columns and their types")
