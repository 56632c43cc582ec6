"""The routes."""

from headrace.web.declare import ROUTES
from headrace.web.routes import admin, alerts, runs, services, streams

__all__ = ["ROUTES", "admin", "alerts", "runs", "services", "streams"]
