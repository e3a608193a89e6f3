"""The chat page: its files, and the route that renders its Markdown."""

from importlib import resources

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from infermux.server.bodies import read_json
from infermux.server.events import Json
from infermux.server.page.markdown import MarkdownBody, render
from infermux.server.visit import visit_of

_FILES = {f"/page/{file.name}": file for file in (resources.files(__name__) / "static").iterdir()}
_FILES["/"] = _FILES.pop("/page/index.html")
#: These are the same for everybody, so they need no key.
PUBLIC_PATHS = frozenset(_FILES)
# Not from `mimetypes`: on Windows it reads the registry, where scripts may be plain text.
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types markdown"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_page_routes(app: FastAPI) -> None:
    """Only `/` is public API. The others change with the page."""

    @app.post("/page/markdown", include_in_schema=False)
    async def markdown(request: Request) -> Json:
        body = await read_json(visit := visit_of(request), MarkdownBody)
        return await visit.in_turn(lambda: render(body.text))

    @app.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        return _file("/")

    @app.get("/page/{name}", include_in_schema=False)
    async def page_file(name: str) -> Response:
        return _file(f"/page/{name}")


def is_own_traffic(route: str) -> bool:
    """What the page fetches for itself, several times a second, would drown the server's log."""
    return route.startswith("/page/")


def _file(path: str) -> Response:
    if (file := _FILES.get(path)) is None:
        raise HTTPException(404)
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_TYPES.get(file.name.rpartition(".")[2]))
