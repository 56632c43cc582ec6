"""Access tokens and their scopes.

There are four kinds of token. The admin token comes from the environment or is made at start-up,
and is never stored. A token that an admin creates is stored as a hash, and lasts until it is
revoked. The code in a sign-in link is kept in memory for an hour, and can only be traded, once,
for the fourth kind: the token of a console session, which is stored and lasts thirty days.
"""

import hashlib
import secrets
import time
from typing import Annotated, Final, get_args

from msgspec import Meta, Struct

from headrace.schemas.server import NewToken, Scope, Token
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.storage.state_tree import StateTree

SIGN_IN: Final = "sign-in"
"""The only scope of a sign-in link's code."""

_LINK_LIFETIME_S = 3600
_SESSION_LIFETIME_S = 30 * 86_400
_ID_CHARS = 12
"""A token's id is this much of its hash."""
_IMPLIED: dict[str, set[str]] = {
    "admin": {*get_args(Scope)},
    "operate": {"operate", "read", "signal"},
}


class Grant(Struct, forbid_unknown_fields=True):
    """What a token may do, and a name by which people recognise it."""

    scopes: Annotated[list[Scope], Meta(min_length=1, max_length=20)]
    name: Annotated[str, Meta(max_length=200)] = ""


class _IssuedGrant(Grant):
    """A grant as it is kept. `until` is when a link or a session expires."""

    until: float | None = None

    def has_expired(self) -> bool:
        return self.until is not None and self.until <= time.time()


def _hash(token: str) -> str:
    # A token is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class Tokens:
    """Issues, checks and revokes a server's tokens. `tree` holds the grants, by token hash."""

    def __init__(self, tree: StateTree, admin: str) -> None:
        self._tree = tree
        self._admin_hash = _hash(admin)
        self._links: dict[str, _IssuedGrant] = {}

    def scopes(self, token: str) -> set[str] | None:
        """Return what a token may do, or None if the token is unknown, revoked or expired."""
        key = _hash(token)
        if secrets.compare_digest(key, self._admin_hash):
            return _IMPLIED["admin"]
        grant = self._valid_grant(key)
        if grant:
            return {allowed for scope in grant.scopes for allowed in _IMPLIED.get(scope, {scope})}
        link = self._links.get(key)
        if link and not link.has_expired():
            return {SIGN_IN}
        return None

    def create(self, grant: Grant, until: float | None = None) -> NewToken:
        token = f"hr_{secrets.token_urlsafe(32)}"
        key = _hash(token)
        self._tree.set(key, _IssuedGrant(grant.scopes, grant.name, until))
        return {"id": key[:_ID_CHARS], "name": grant.name, "scopes": grant.scopes, "token": token}

    def link(self, scopes: list[Scope]) -> str:
        """Return a path that signs in once. Its code is in the fragment, which browsers do not send."""
        self._links = {key: link for key, link in self._links.items() if not link.has_expired()}
        code = secrets.token_urlsafe(32)
        self._links[_hash(code)] = _IssuedGrant(scopes, "console", time.time() + _LINK_LIFETIME_S)
        return f"/#sign-in={code}"

    def sign_in(self, code: str) -> NewToken:
        """Trade a link's code for the token of a session."""
        self._valid_grants()  # This drops the sessions that have expired.
        link = self._links.pop(_hash(code), None)
        if not link:
            raise UnknownError("that link has been used")
        return self.create(link, time.time() + _SESSION_LIFETIME_S)

    def sign_out(self, token: str) -> None:
        """Revoke a session's token. Any other token that was pasted into the console stays valid."""
        key = _hash(token)
        grant = self._valid_grant(key)
        if grant and grant.until:
            self._tree.drop(key)

    def listing(self) -> list[Token]:
        return [
            {"id": key[:_ID_CHARS], "name": grant.name, "scopes": grant.scopes}
            for key, grant in self._valid_grants().items()
        ]

    def revoke(self, token_id: str) -> None:
        key = next((key for key in self._tree.values if key[:_ID_CHARS] == token_id), None)
        if not key:
            # The id is not quoted, as it is an easy mistake to give the token itself.
            raise UnknownError("no token has that id; `headrace token list` shows the ids")
        self._tree.drop(key)

    def _valid_grant(self, key: str) -> _IssuedGrant | None:
        """Return the stored grant of a token hash. If it has expired, drop it and return None."""
        grant = self._tree.get(key, _IssuedGrant)
        if grant and grant.has_expired():
            self._tree.drop(key)
            return None
        return grant

    def _valid_grants(self) -> dict[str, _IssuedGrant]:
        grants = {key: self._valid_grant(key) for key in list(self._tree.values)}
        return {key: grant for key, grant in grants.items() if grant}
