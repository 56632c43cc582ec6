"""The routes, by topic. Importing a module here adds its routes to `ROUTES`."""

from headrace.api.declare import ROUTES
from headrace.api.routes import admin, alerts, backup, runs, services, streams

__all__ = ["ROUTES", "admin", "alerts", "backup", "runs", "services", "streams"]
