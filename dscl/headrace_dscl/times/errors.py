"""The error of the reader of times."""


class UnreadableTimeError(ValueError):
    """A value is no time, or may be several. The message gives the cause, and leaves out the value."""
