"""The routes for services and their endpoints."""

from typing import Any

from headrace.api import answers
from headrace.api.declare import Call, NoQuery, Waited, route
from headrace.node.endpoints import Registration


class Named(NoQuery):
    name: str | None = None


@route("GET", "/v1/services", "read", query=Named, returns=answers.ServiceList)
async def list_services(call: Call) -> Any:
    """Services and their endpoints, with why each is or is not being chosen."""
    return call.node.endpoints.listing(call.query.name)


@route(
    "PUT",
    "/v1/services/{name}/endpoints/{id}",
    "register",
    body=Registration,
    returns=answers.Registered,
)
async def register_endpoint(call: Call) -> Any:
    """Register an endpoint, or renew its lease."""
    call.node.endpoints.register(call.path["name"], call.path["id"], call.body)
    return {"service": call.path["name"], "id": call.path["id"]}


@route("DELETE", "/v1/services/{name}/endpoints/{id}", "register", query=Waited, status=204)
async def remove_endpoint(call: Call) -> Any:
    """Remove an endpoint. Its calls under way may finish."""
    await call.node.endpoints.remove(call.path["name"], call.path["id"], call.query.wait_s)


@route(
    "PUT",
    "/v1/services/{name}/endpoints/{id}/drain",
    "operate",
    query=Waited,
    returns=answers.Drained,
)
async def drain_endpoint(call: Call) -> Any:
    """Give an endpoint no new calls, whatever it registers."""
    return await call.node.endpoints.drain(call.path["name"], call.path["id"], call.query.wait_s)


@route("DELETE", "/v1/services/{name}/endpoints/{id}/drain", "operate", status=204)
async def undrain_endpoint(call: Call) -> Any:
    """Let an endpoint have calls again."""
    call.node.endpoints.undrain(call.path["name"], call.path["id"])
