"""Sources and sinks. Each kind is a module with a coroutine `source`, `sink` or both, which takes a `Link`."""
