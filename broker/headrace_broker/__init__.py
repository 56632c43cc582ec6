"""The service broker: it binds a service's logical name to a live endpoint and makes the call.

Start with `broker.py`, which makes one attempt at a call. `registry.py` knows the endpoints,
`load_balancer.py` chooses among them, and `transports/` speaks their protocols. `provision.py` and
`pools.py` create the endpoints that the operator declares, and `kit/` hosts services written in
Python. `memory/` and `pacing.py` bound memory and bursts, here and on every floor above.
"""
