"""The routes."""

from headrace.web.declare import ROUTES
from headrace.web.routes import admin, alerts, backup, runs, services, streams

__all__ = ["ROUTES", "admin", "alerts", "backup", "runs", "services", "streams"]
