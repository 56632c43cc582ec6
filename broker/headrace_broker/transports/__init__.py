"""The protocols by which a service can be called. Each is a subclass of `Endpoint`."""
