"""The ways to reach a service. Each is an `Endpoint`."""
