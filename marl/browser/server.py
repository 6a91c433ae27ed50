"""Serves the page and its data on loopback. A request names a run and an episode, and never a file."""

import contextlib
import json
import os
import socket
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from marl.browser.export import PAGE, as_one_file
from marl.browser.projector import Projector, Showing
from marl.browser.runs import BrowsedRun, by_name
from marl.config.commands import BrowseOptions
from marl.errors import UsageError
from marl.runs.folder import existing
from marl.viz.recordings import write_gif

HOST = "127.0.0.1"
SCENES_AT_ONCE = 100
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Site:
    """Each public method answers the requests to /api/ and its name."""

    def __init__(self, runs: dict[str, BrowsedRun], projector: Projector) -> None:
        self._runs = runs
        self._projector = projector

    def runs(self, request: Request) -> Response:
        return _json(list(self._runs))

    def overview(self, request: Request) -> Response:
        return _json(self._run(request.query_params.get("run", "")).overview())

    def episodes(self, request: Request) -> Response:
        query = request.query_params
        try:
            filters = json.loads(query.get("filters", "{}"))
        except ValueError as error:
            raise UsageError(f"The filters are not JSON: {error}.") from None
        order = query.get("sort", "episode"), query.get("order") == "descending"
        run = self._run(query.get("run", ""))
        return _json(run.episodes(query.get("kind", "training"), *order, filters, _first(request)))

    def scenes(self, request: Request) -> Response:
        first = _first(request)
        showing = self._showing(request.query_params.get("play", ""), is_starting=not first)
        return _json(showing.part(first, SCENES_AT_ONCE))

    def gif(self, request: Request) -> Response:
        run, episode = self._named(request.query_params.get("play", ""))

        def draw() -> bytes:
            with tempfile.TemporaryDirectory() as scratch:
                return write_gif(Path(scratch, "episode.gif"), run.rerun(episode).clip(has_strip=True)).read_bytes()

        return Response(self._projector.carry_out(draw), media_type="image/gif")

    def html(self, request: Request) -> Response:
        films = []
        for name in request.query_params.getlist("play"):
            showing = self._showing(name, is_starting=True)
            showing.is_awaited = True
            showing.is_over.wait()
            films.append({"name": name, **showing.part(0)})
        return Response(as_one_file(films), media_type="text/html", headers={"Content-Disposition": "attachment"})

    def _run(self, name: str) -> BrowsedRun:
        if name not in self._runs:
            raise UsageError(f"This page has no run called {name}.")
        return self._runs[name]

    def _named(self, name: str) -> tuple[BrowsedRun, str]:
        """From RUN/EPISODE."""
        run, _, episode = name.partition("/")
        return self._run(run), episode

    def _showing(self, name: str, is_starting: bool) -> Showing:
        run, episode = self._named(name)
        return self._projector.showing(name, lambda: run.rerun(episode), is_starting)


def _first(request: Request) -> int:
    text = request.query_params.get("first", "0")
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise UsageError(f"first must be a whole number, not {text!r}.")
    return int(text)


def _json(data: Any, status: int = 200) -> Response:
    return Response(json.dumps(data, separators=(",", ":")), status, media_type="application/json")


async def _guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
    """A page from elsewhere may link to this one, but may not set it to work."""
    if request.url.path.startswith("/api/") and request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        return _json({"error": "This server answers only its own page."}, 403)
    response = await answer(request)
    response.headers.update(_HEADERS)
    return response


def application(site: Site) -> Starlette:
    answers = site.runs, site.overview, site.episodes, site.scenes, site.gif, site.html
    return Starlette(
        routes=[
            *(Route(f"/api/{answer.__name__}", answer) for answer in answers),
            Mount("/", StaticFiles(directory=PAGE, html=True)),
        ],
        middleware=[
            Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"]),
            Middleware(BaseHTTPMiddleware, dispatch=_guard),
        ],
        exception_handlers={UsageError: lambda request, error: _json({"error": str(error)}, 400)},
    )


@contextlib.contextmanager
def serving(folders: Sequence[Path], projector: Projector, port: int = 0) -> Iterator[str]:
    """Yields the page's address. No episode plays unless the `projector` is at work."""
    runs = by_name(list(map(existing, folders)))
    if not runs:
        raise UsageError("That sweep has no runs yet.")
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise UsageError(f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Leave --port out.") from None
    settings = uvicorn.Config(application(Site(runs, projector)), log_level="warning", ws="none", lifespan="off")
    server = uvicorn.Server(settings)
    with listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://{HOST}:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = server.force_exit = True
            thread.join(2)


def browse(folders: Sequence[Path], options: BrowseOptions) -> None:
    projector = Projector()
    with serving(folders, projector, options.port) as address:
        print(f"{address}    Ctrl-C stops it.", flush=True)
        # Without a desktop, a text browser would take the terminal over.
        has_desktop = sys.platform != "linux" or bool(os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"})
        if options.open and has_desktop and sys.stdout.isatty():
            webbrowser.open(address)
        projector.work()
