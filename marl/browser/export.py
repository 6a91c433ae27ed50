"""Episodes with their player, as one HTML file that needs no server."""

import json
from pathlib import Path
from typing import Any

from marl.viz.report.markup import Markup, tag

PAGE = Path(__file__).with_name("page")
_SCRIPTS = ("dom.js", "agents.js", "player.js", "exported.js")
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def as_one_file(films: list[dict[str, Any]]) -> bytes:
    data = json.dumps(films, separators=(",", ":")).replace("<", "\\u003c")  # so that no name can end the script
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", ", ".join(film["name"] for film in films)),
        tag("style", _text_of("style.css")),
    ]
    body = [
        tag("main", tag("section", id="player")),
        tag("script", Markup(data), id="films", type="application/json"),
        *(tag("script", _text_of(name)) for name in _SCRIPTS),
    ]
    return ("<!doctype html>\n" + tag("html", tag("head", head), tag("body", body), lang="en")).encode()


def _text_of(name: str) -> Markup:
    return Markup((PAGE / name).read_text(encoding="utf-8"))
