"""The routes for services and their endpoints."""

from headrace.api.declare import Call, Query, WaitQuery, route
from headrace.node.endpoints import Registration
from headrace.schemas.services import Drained, Registered, ServiceList


class ServicesQuery(Query):
    """Which service to list. With no name, all are listed."""

    name: str | None = None


@route("GET", "/v1/services", "read", query=ServicesQuery)
async def list_services(call: Call) -> ServiceList:
    """Services and their endpoints, with why each is or is not being chosen."""
    return call.node.endpoints.listing(call.query.name)


@route("PUT", "/v1/services/{name}/endpoints/{id}", "register", body=Registration)
async def register_endpoint(call: Call) -> Registered:
    """Register an endpoint, or renew its lease."""
    call.node.endpoints.register(call.path["name"], call.path["id"], call.body)
    return {"service": call.path["name"], "id": call.path["id"]}


@route("DELETE", "/v1/services/{name}/endpoints/{id}", "register", query=WaitQuery, status=204)
async def remove_endpoint(call: Call) -> None:
    """Remove an endpoint. Its calls in flight may finish."""
    await call.node.endpoints.remove(call.path["name"], call.path["id"], call.query.wait_s)


@route("PUT", "/v1/services/{name}/endpoints/{id}/drain", "operate", query=WaitQuery)
async def drain_endpoint(call: Call) -> Drained:
    """Give an endpoint no new calls, even if it registers again."""
    return await call.node.endpoints.drain(call.path["name"], call.path["id"], call.query.wait_s)


@route("DELETE", "/v1/services/{name}/endpoints/{id}/drain", "operate", status=204)
async def undrain_endpoint(call: Call) -> None:
    """Let an endpoint have calls again."""
    call.node.endpoints.undrain(call.path["name"], call.path["id"])
