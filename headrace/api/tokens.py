"""Who may do what. Only the hash of a token is stored."""

import hashlib
import secrets
import time
from typing import Annotated, Any, Final, Literal, get_args

from msgspec import Meta, Struct

from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.storage.state_tree import StateTree

Scope = Literal["read", "publish", "register", "signal", "operate", "admin"]
SIGN_IN: Final = "sign-in"
"""The one scope of a link's code."""
_LINK_S, _SESSION_S = 3600, 30 * 86_400
_IMPLIED: dict[str, set[str]] = {
    "admin": {*get_args(Scope)},
    "operate": {"operate", "read", "signal"},
}


class Grant(Struct, forbid_unknown_fields=True):
    scopes: Annotated[list[Scope], Meta(min_length=1, max_length=20)]
    name: Annotated[str, Meta(max_length=200)] = ""


class _Kept(Grant):
    until: float | None = None
    """For a console's session."""


def _hash(token: str) -> str:
    # A token is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class Tokens:
    def __init__(self, tree: StateTree, admin: str) -> None:
        self._tree, self._admin = tree, _hash(admin)
        self._links: dict[str, _Kept] = {}

    def _grant(self, key: str) -> _Kept | None:
        grant = self._tree.get(key, _Kept)
        if grant and grant.until and grant.until < time.time():
            self._tree.drop(key)
            return None
        return grant

    def scopes(self, token: str) -> set[str] | None:
        """None for a token that is unknown, revoked or out of date."""
        if secrets.compare_digest(key := _hash(token), self._admin):
            return _IMPLIED["admin"]
        if grant := self._grant(key):
            return {allowed for scope in grant.scopes for allowed in _IMPLIED.get(scope, {scope})}
        link = self._links.get(key)
        return {SIGN_IN} if link and time.time() < (link.until or 0) else None

    def create(self, grant: Grant, until: float | None = None) -> dict[str, Any]:
        key = _hash(token := f"hr_{secrets.token_urlsafe(32)}")
        self._tree.set(key, _Kept(grant.scopes, grant.name, until))
        return {"id": key[:12], "name": grant.name, "scopes": grant.scopes, "token": token}

    def link(self, scopes: list[Scope]) -> str:
        """A path that signs in once. Its code is in the fragment, which a browser sends to no server."""
        code, now = secrets.token_urlsafe(32), time.time()
        self._links = {key: link for key, link in self._links.items() if now < (link.until or 0)}
        self._links[_hash(code)] = _Kept(scopes, "console", now + _LINK_S)
        return f"/#sign-in={code}"

    def sign_in(self, code: str) -> dict[str, Any]:
        self.listing()  # It drops the sessions that have run out.
        if not (link := self._links.pop(_hash(code), None)):
            raise UnknownError("that link has been used")
        return self.create(link, time.time() + _SESSION_S)

    def sign_out(self, token: str) -> None:
        """A token that was pasted stays valid."""
        if (grant := self._grant(key := _hash(token))) and grant.until:
            self._tree.drop(key)

    def listing(self) -> list[dict[str, Any]]:
        grants = [(key, self._grant(key)) for key in list(self._tree.values)]
        return [
            {"id": key[:12], "name": grant.name, "scopes": grant.scopes}
            for key, grant in grants
            if grant
        ]

    def revoke(self, token_id: str) -> None:
        if not (key := next((key for key in self._tree.values if key[:12] == token_id), None)):
            # The id is not quoted, as it is an easy mistake to give the token itself.
            raise UnknownError("no token has that id; `headrace token list` shows the ids")
        self._tree.drop(key)
