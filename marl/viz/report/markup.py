"""A report's parts, and how they are written: the page as HTML, and its tables as CSV and LaTeX too.

Whatever a user has named is escaped, so it stays text in all three.
"""

import csv
import html
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from marl.viz.charts import Chart, colour

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}"}
_LATEX |= {"[": "{[}", "*": "{*}", "`": r"\textasciigrave{}"}  # after a row's end, the first two would be its options
_LATEX |= dict.fromkeys(map(chr, [*range(32), 127]), " ")

_STYLE = """
:root { color-scheme: light dark; --paper: #f6f8fa; --card: #fff; --ink: #1d2630; --faint: #617184; --line: #dde3ea }
@media (prefers-color-scheme: dark) {
  :root { --paper: #12181f; --card: #1b242e; --ink: #e8eef4; --faint: #97a7b9; --line: #303d4b } }
body { font: 15px/1.45 system-ui, sans-serif; background: var(--paper); color: var(--ink); overflow-wrap: anywhere;
       max-width: 1140px; margin: auto; padding: 24px }
h1 { margin: 0 } h2 { margin: 32px 0 10px; font-size: 19px } a { color: #3f82e0 }
p, small, figcaption, th { color: var(--faint) } p { margin: 4px 0 14px }
.grid { display: grid; gap: 12px; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)) }
.wide { grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)); margin-bottom: 12px }
.figures { grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)) } .figures b { display: block; font-size: 24px }
figure, .card { background: var(--card); border: 1px solid var(--line); border-radius: 8px; margin: 0; padding: 12px }
.card { overflow-x: auto } .card + .card { margin-top: 12px }
figcaption b { color: var(--ink); margin-right: 10px } figcaption span { margin-right: 10px; display: inline-block }
img, svg { width: 100%; display: block } img { border-radius: 4px; margin-bottom: 6px }
svg text { fill: var(--faint) !important; font-family: inherit !important }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; overflow-wrap: break-word }
th, td { text-align: left; padding: 4px 14px 4px 0; font-weight: normal; vertical-align: top }
tr + tr { border-top: 1px solid var(--line) }
.settings { columns: 300px; font: 13px/1.6 ui-monospace, monospace }
i { display: inline-block; width: 10px; height: 10px; border-radius: 2px; margin-right: 5px }
"""


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    rows: Sequence[Sequence[Any]]  # as people read them
    headings: Sequence[str] = ()  # without them, each row is a name and a value
    data: Sequence[Mapping[str, Any]] | None = None  # the same for programs, with nothing rounded

    def csv(self) -> str:
        data = self.data or [dict(zip(self.headings or ("name", "value"), row, strict=True)) for row in self.rows]
        flat = [dict(_flattened(row)) for row in data]
        text = io.StringIO()
        columns = list(dict.fromkeys(name for row in flat for name in row))
        lines: list[list] = [columns, *([row.get(name) for name in columns] for row in flat)]
        csv.writer(text).writerows([map(_for_a_spreadsheet, line) for line in lines])
        return text.getvalue()

    def latex(self) -> str:
        """Return the table as LaTeX, which needs the package booktabs."""
        lines = [" & ".join(map(_for_latex, row)) + r" \\" for row in (self.headings, *self.rows) if row]
        if self.headings:
            lines.insert(1, r"\midrule")
        begin = rf"\begin{{tabular}}{{{'l' * (len(self.headings) or 2)}}}"
        return "\n".join([begin, r"\toprule", *lines, r"\bottomrule", r"\end{tabular}", ""])


def _flattened(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a nested row's values under names joined by slashes. A list is an interval, and becomes low and high."""
    for name, value in row.items():
        if isinstance(value, list):
            value = dict(zip(("low", "high"), value, strict=True))
        yield from _flattened(value, f"{prefix}{name}/") if isinstance(value, Mapping) else [(prefix + name, value)]


def _for_a_spreadsheet(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def _for_latex(cell: Any) -> str:
    return str(cell).translate(str.maketrans(_LATEX)).replace("--", "-{}-")


class Markup(str):
    """Text that is safe to put in a page as it is."""


@dataclass(frozen=True)
class Shown:
    """A chart or a table that the page shows in another way."""

    exported: Chart | Table
    markup: Markup


@dataclass(frozen=True)
class Grid:
    charts: list[Any]
    wide: bool = True


@dataclass(frozen=True)
class Page:
    title: str
    parts: list[Any]  # markup, charts, tables, those above, and lists of them

    def html(self) -> str:
        viewport = tag("meta", name="viewport", content="width=device-width, initial-scale=1")
        head = [tag("meta", charset="utf-8"), viewport, tag("title", self.title), tag("style", Markup(_STYLE))]
        body = tag("body", tag("h1", self.title), self.parts)
        return "<!doctype html>\n" + tag("html", tag("head", head), body, lang="en")

    def exports(self) -> Iterator[Chart | Table]:
        return _exports(self.parts)


def _exports(part: Any) -> Iterator[Chart | Table]:
    match part:
        case list(inner) | Grid(inner):
            yield from (each for child in inner for each in _exports(child))
        case Shown(exported) | (Chart() | Table() as exported):
            yield exported


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """Return an HTML element with its children escaped. In an attribute's name, `_` stands for `-`."""
    written = "".join(f' {key.strip("_").replace("_", "-")}="{html.escape(str(v))}"' for key, v in attributes.items())
    return Markup(f"<{name}{written}>" + ("" if name in ("img", "meta") else f"{_html([*children])}</{name}>"))


def _html(part: Any) -> str:
    match part:
        case Markup():
            return part
        case list():
            return "".join(map(_html, part))
        case Shown():
            return part.markup
        case Grid():
            return tag("div", part.charts, class_="grid wide" if part.wide else "grid")
        case Table():
            head = [_row("th", part.headings)] if part.headings else []
            return tag("div", tag("table", head, [_row("td", row) for row in part.rows]), class_="card")
        case Chart():
            box = "0 0 {:g} {:g}".format(*(72 * inches for inches in part.size))
            picture = tag("svg", Markup(part.svg()), viewBox=box, role="img", aria_label=part.title)
            keys = [key(*each) for each in (part.legend or {}).items()]
            return tag("figure", tag("figcaption", tag("b", part.title), keys), picture)
    return html.escape(str(part))


def _row(kind: str, cells: Iterable[Any]) -> Markup:
    return tag("tr", [tag(kind, cell) for cell in cells])


def key(index: int, text: str) -> Markup:
    return tag("span", tag("i", style=f"background: {colour(index)}"), text)


def pictured(chart: Chart, path: Path, page_folder: Path, **attributes: Any) -> Shown:
    """Show a chart from the file that it was saved to, so that it is not drawn again at every refresh."""
    image = tag("img", src=address(path, page_folder), alt=chart.name, **attributes)
    return Shown(chart, tag("figure", image, tag("figcaption", chart.title)))


def address(path: Path, page_folder: Path) -> str:
    """Return a link to `path` that is relative, so that a folder can be moved.

    The leading dot keeps a name with a colon from being read as a scheme.
    """
    return "./" + quote(os.fsencode(Path(os.path.relpath(path.resolve(), page_folder.resolve())).as_posix()))
