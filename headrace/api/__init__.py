"""The HTTP API. To add a route, see `declare`, and put it in its topic's module in `routes`."""
