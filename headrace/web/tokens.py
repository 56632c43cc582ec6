"""Who may do what. Only the hash of a token is stored."""

import hashlib
import secrets
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from headrace_engine.place import Place
from headrace_engine.runs import UnknownError

Scope = Literal["read", "publish", "register", "signal", "operate", "admin"]
_IMPLIED: dict[str, set[str]] = {
    "admin": {*get_args(Scope)},
    "operate": {"operate", "read", "signal"},
}


class Grant(Struct, forbid_unknown_fields=True):
    scopes: Annotated[list[Scope], Meta(min_length=1, max_length=20)]
    name: Annotated[str, Meta(max_length=200)] = ""


def _hash(token: str) -> str:
    # A token is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class Tokens:
    def __init__(self, place: Place, admin: str) -> None:
        self._place, self._admin = place, _hash(admin)

    def scopes(self, token: str) -> set[str] | None:
        """None for a token that is unknown or revoked."""
        if secrets.compare_digest(key := _hash(token), self._admin):
            return _IMPLIED["admin"]
        grant = self._place.get(key, Grant)
        return (
            {allowed for scope in grant.scopes for allowed in _IMPLIED.get(scope, {scope})}
            if grant
            else None
        )

    def create(self, grant: Grant) -> dict[str, Any]:
        self._place.set(key := _hash(token := f"hr_{secrets.token_urlsafe(32)}"), grant)
        return {"id": key[:12], "name": grant.name, "scopes": grant.scopes, "token": token}

    def listing(self) -> list[dict[str, Any]]:
        grants = ((key, self._place.get(key, Grant)) for key in self._place.values)
        return [
            {"id": key[:12], "name": grant.name, "scopes": grant.scopes}
            for key, grant in grants
            if grant
        ]

    def revoke(self, token_id: str) -> None:
        if not (key := next((key for key in self._place.values if key[:12] == token_id), None)):
            raise UnknownError(f"no token has the id {token_id!r}")
        self._place.drop(key)
