"""Durable workflows over event streams and over services that come and go."""

from headrace_broker.kit import Rejected, Service, Unavailable

__all__ = ["Rejected", "Service", "Unavailable"]
