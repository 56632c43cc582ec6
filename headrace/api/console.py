"""The console's files. They hold no data, so they need no token."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web

_FOLDER = Path(__file__).parents[1] / "console"
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_console(app: web.Application) -> list[str]:
    """Add a route for each file, and return their paths."""

    def handler_for(file: Path) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        async def serve(request: web.Request) -> web.StreamResponse:
            return web.FileResponse(
                file, headers=_HEADERS | {"Content-Type": f"{_TYPES[file.suffix]}; charset=utf-8"}
            )

        return serve

    paths = []
    for file in _FOLDER.rglob("*"):
        if file.suffix not in _TYPES:
            continue
        path = "/" if file.name == "index.html" else f"/console/{file.relative_to(_FOLDER)}"
        app.router.add_get(path, handler_for(file))
        paths.append(path)
    return paths
