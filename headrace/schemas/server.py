"""The responses about the server as a whole, and about who may use it."""

from typing import Annotated, Literal, TypedDict

from msgspec import Meta

Scope = Literal["read", "publish", "register", "signal", "operate", "admin"]


class Health(TypedDict):
    """The server is up."""

    status: Literal["ok"]


class Nodes(TypedDict):
    """The URLs of a shared store's nodes. A server that is alone has no leader."""

    leader: str | None
    helpers: list[str]


class Token(TypedDict):
    """What is known of a token. The token itself is not stored."""

    id: str
    name: str
    scopes: list[Scope]


class NewToken(Token):
    """A token that has just been made. No other response contains the token itself."""

    token: str


class TokenList(TypedDict):
    """The tokens that are valid, including those of console sessions."""

    tokens: list[Token]


class SignInLink(TypedDict):
    """The path of a link that signs in to the console."""

    path: str


class Session(TypedDict):
    """What the request's token may do, including the scopes that its own scopes imply."""

    scopes: list[Scope]


class PipelineLag(TypedDict):
    """How many events a running pipeline has committed, and how many it has yet to commit."""

    run: str
    document: str
    id: str
    stream: str
    read: int
    lag: int


class Overview(TypedDict):
    """The counts that the console's first page shows."""

    runs: Annotated[dict[str, int], Meta(description="How many runs there are, by state.")]
    dead_letters: int
    pipelines: list[PipelineLag]
