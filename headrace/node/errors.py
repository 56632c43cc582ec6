"""What can be wrong with a request, beside a bad document, an unknown name and a conflict."""


class RequestError(ValueError):
    """The request itself is wrong."""


class NoRoomError(Exception):
    """The disk is down to its reserve."""


def validate_name(what: str, name: str) -> str:
    if not (0 < len(name) <= 200 and name.isprintable() and name == name.strip()):
        raise RequestError(f"the name of a {what} must be 1 to 200 printable characters")
    return name
