"""Runs activity networks durably: control flow, pipelines, handlers, streams and the store."""
