"""A table, as CSV and as LaTeX. Whatever a user has named stays text in both."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}"}
_LATEX |= {"[": "{[}", "*": "{*}", "`": r"\textasciigrave{}"}  # after a row's end, the first two would be its options
_LATEX |= dict.fromkeys(map(chr, [*range(32), 127]), " ")


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    rows: Sequence[Sequence[Any]]  # as people read them
    headings: Sequence[str] = ()  # without them, each row is a name and a value
    data: Sequence[Mapping[str, Any]] | None = None  # the same for programs, with nothing rounded

    def csv(self) -> str:
        data = self.data or [dict(zip(self.headings or ("name", "value"), row, strict=True)) for row in self.rows]
        flat, text = [dict(_flattened(row)) for row in data], io.StringIO()
        columns = list(dict.fromkeys(name for row in flat for name in row))
        lines: list[list] = [columns, *([row.get(name) for name in columns] for row in flat)]
        csv.writer(text).writerows([map(_for_a_spreadsheet, line) for line in lines])
        return text.getvalue()

    def latex(self) -> str:
        """It needs the package booktabs."""
        lines = [" & ".join(map(_for_latex, row)) + r" \\" for row in (self.headings, *self.rows) if row]
        if self.headings:
            lines.insert(1, r"\midrule")
        begin = rf"\begin{{tabular}}{{{'l' * (len(self.headings) or 2)}}}"
        return "\n".join([begin, r"\toprule", *lines, r"\bottomrule", r"\end{tabular}", ""])


def _flattened(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A list is an interval."""
    for name, value in row.items():
        if isinstance(value, list):
            value = dict(zip(("low", "high"), value, strict=True))
        yield from _flattened(value, f"{prefix}{name}/") if isinstance(value, Mapping) else [(prefix + name, value)]


def _for_a_spreadsheet(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def _for_latex(cell: Any) -> str:
    return str(cell).translate(str.maketrans(_LATEX)).replace("--", "-{}-")
