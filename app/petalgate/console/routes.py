"""`GET /`, the files that it loads, and `POST /console/markdown`."""

import asyncio
import functools
import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from petalgate.api.body import JsonRoute
from petalgate.api.errors import NotFoundError
from petalgate.console.markdown import MAX_CHARACTERS, Rendered, render
from petalgate.pool.errors import OverloadedError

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


class _Source(BaseModel):
    text: str = Field(max_length=MAX_CHARACTERS)


class _Renderer:
    """One thread of its own, so that Markdown keeps neither the streams nor the shared threads waiting."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "markdown")
        self._places = asyncio.Semaphore(MAX_WAITING_RENDERS)

    async def render(self, text: str) -> Rendered:
        if self._places.locked():
            raise OverloadedError(f"{MAX_WAITING_RENDERS} texts are already waiting to be rendered")
        async with self._places:
            return await asyncio.wrap_future(self._thread.submit(render, text))


@router.api_route("/", methods=["GET", "HEAD"])
async def page(request: Request) -> Response:
    return await asset("index.html", request)


@router.get("/console/{name}")
async def asset(name: str, request: Request) -> Response:
    if name not in _files():
        raise NotFoundError(f"the console has no file {name[:100]!r}")
    data, tag = _files()[name]
    headers = {**_HEADERS, "ETag": tag}
    if tag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(data, headers=headers, media_type=_TYPES[Path(name).suffix])


@router.post("/console/markdown")
async def markdown(body: _Source, request: Request) -> Rendered:
    if not hasattr(request.app.state, "renderer"):
        request.app.state.renderer = _Renderer()
    renderer: _Renderer = request.app.state.renderer
    return await renderer.render(body.text)


@functools.cache
def _files() -> dict[str, tuple[bytes, str]]:
    folder = Path(__file__).with_name("static")
    found = {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix in _TYPES}
    return {name: (data, f'"{hashlib.sha256(data).hexdigest()[:32]}"') for name, data in found.items()}
