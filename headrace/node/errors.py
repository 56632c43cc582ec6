"""The errors of a request that the node raises. `api/problems.py` gives each its status and code."""

_NAME_CHARS_MAX = 200


class RequestError(ValueError):
    """The request itself is wrong."""


class NoRoomError(Exception):
    """The disk is down to its reserve."""


def validate_name(what: str, name: str) -> str:
    """Return the name, or raise `RequestError`. `what` says what it names, such as "stream"."""
    if not (0 < len(name) <= _NAME_CHARS_MAX and name.isprintable() and name == name.strip()):
        raise RequestError(
            f"the name of a {what} must be 1 to {_NAME_CHARS_MAX} printable characters"
        )
    return name
