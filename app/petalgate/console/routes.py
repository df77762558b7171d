"""`GET /`, the files that it loads, and the routes that only the console calls."""

import asyncio
import functools
import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, Field

from petalgate.console.markdown import MAX_CHARACTERS, RenderedMarkdown, render
from petalgate.pool.errors import OverloadedError
from petalgate.server.http.body import JsonRoute
from petalgate.server.http.dependencies import CallerDep, RunnerDep
from petalgate.server.http.errors import NotFoundError
from petalgate.server.http.response_tags import tagged_prefix

router = APIRouter(route_class=JsonRoute, include_in_schema=False)

MAX_WAITING_RENDERS = 32

# Not `mimetypes`: a machine's own table can call a script plain text, and browsers then refuse it.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    "require-trusted-types-for 'script'",
    "trusted-types markdown",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


class _MarkdownRequest(BaseModel):
    text: str = Field(max_length=MAX_CHARACTERS)


class _TagRequest(BaseModel):
    tag: str = Field(max_length=128)


class _Renderer:
    """Renders on a thread of its own, so that Markdown blocks neither the event loop nor its thread pool."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "markdown")
        self._slots = asyncio.Semaphore(MAX_WAITING_RENDERS)

    async def render(self, text: str) -> RenderedMarkdown:
        if self._slots.locked():
            raise OverloadedError(f"{MAX_WAITING_RENDERS} texts are already waiting to be rendered")
        async with self._slots:
            return await asyncio.wrap_future(self._thread.submit(render, text))


@router.api_route("/", methods=["GET", "HEAD"])
async def page(request: Request) -> Response:
    return await asset("index.html", request)


@router.get("/console/{name:path}")
async def asset(name: str, request: Request) -> Response:
    if name not in _files():
        # A file also answers to its name without its folder.
        if path := next((path for path in _files() if path.endswith(f"/{name}")), None):
            return RedirectResponse(path, 308)
        raise NotFoundError(f"the console has no file {name[:100]!r}")
    data, tag = _files()[name]
    headers = {**_HEADERS, "ETag": tag}
    if tag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(data, headers=headers, media_type=_TYPES[Path(name).suffix])


@router.post("/console/markdown")
async def markdown(body: _MarkdownRequest, request: Request) -> RenderedMarkdown:
    if not hasattr(request.app.state, "renderer"):
        request.app.state.renderer = _Renderer()
    renderer: _Renderer = request.app.state.renderer
    return await renderer.render(body.text)


@router.post("/console/responses")
async def tagged_responses(body: _TagRequest, runner: RunnerDep, caller: CallerDep) -> dict[str, list[str]]:
    """The caller's stored responses with this tag, oldest first. A GET under /console would need no key."""
    return {"ids": await runner.store.ids_with_prefix(tagged_prefix(caller.owner, body.tag))}


@functools.cache
def _files() -> dict[str, tuple[bytes, str]]:
    folder = Path(__file__).with_name("static")
    paths = [path for path in folder.rglob("*") if path.suffix in _TYPES]
    found = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    return {name: (data, f'"{hashlib.sha256(data).hexdigest()[:32]}"') for name, data in found.items()}
