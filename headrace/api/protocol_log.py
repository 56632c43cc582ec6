"""The log of aiohttp's HTTP server, in Headrace's format and with no text of any request."""

import logging

import structlog
from aiohttp.http_exceptions import HttpProcessingError

_log = structlog.get_logger()


class _Forwarder(logging.Handler):
    """Passes aiohttp's log records on to structlog."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if isinstance(error, HttpProcessingError):
            # Its message quotes the faulty line, which may be the Authorization header.
            _log.warning("malformed request", reason=type(error).__name__)
        else:
            _log.error("request failed", reason=record.getMessage(), exc_info=error)


def protocol_logger() -> logging.Logger:
    """Return a logger to give to an aiohttp server as `logger`."""
    logger = logging.Logger("headrace.http", logging.WARNING)
    logger.addHandler(_Forwarder())
    return logger
