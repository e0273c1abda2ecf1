"""Formats a table as text, Markdown, LaTeX or CSV, escaping its cells in each."""

import dataclasses
import html
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from brats_jax.runtime.output_directory import OutputKind
from brats_jax.runtime.storage import write_csv, write_text
from brats_jax.scoring.metrics import METRICS

TableCell = str | float | int
TABLE_SUFFIXES = ".md", ".csv", ".tex"
_LATEX_NAMES = {
    "\\": "backslash",
    "~": "asciitilde",
    "^": "asciicircum",
    "<": "less",
    ">": "greater",
    "|": "bar",
}


class PreciseFloat(float):
    """A cell that three decimals could round to 0, such as a calibration error."""


def make_score_cell(metric: str, value: float) -> TableCell:
    """Returns the cell for a `value` of `metric`. It is blank for NaN."""
    if math.isnan(value):
        return ""
    return value if metric in METRICS else PreciseFloat(value)


def count_decimals(value: float) -> int:
    """Returns how many decimals, from 3 to 6, give `value` three significant digits."""
    size = abs(round(value, 6))
    return min(6, max(3, 2 - math.floor(math.log10(size)))) if 0 < size < 1 else 3


def unescape_cell(text: str) -> str:
    """Removes the apostrophe that `write_csv` puts before `text` that looks like a formula."""
    return re.sub(r"^'(?=[=+@-])", "", text)


def escape_latex(text: str) -> str:
    """Returns the LaTeX source that typesets `text` literally."""

    def escape_character(match: re.Match[str]) -> str:
        if match[0] in "[]*":  # After a line break these would be read as its arguments.
            return f"{{{match[0]}}}"
        name = _LATEX_NAMES.get(match[0])
        return rf"\text{name}{{}}" if name else "\\" + match[0]

    return re.sub(r"[\\~^<>|&%$#_{}\[\]*]", escape_character, text)


def _format_cell(cell: TableCell) -> str:
    if isinstance(cell, float):
        return f"{cell:.{count_decimals(cell) if isinstance(cell, PreciseFloat) else 3}f}"
    return str(cell)


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """Column names, and rows with a value for each."""

    header: Sequence[str]
    rows: Sequence[Sequence[TableCell]]

    @classmethod
    def from_records(cls, header: Sequence[str], records: Iterable[Mapping[str, Any]]) -> Self:
        """Returns the columns `header` of `records`. A value that is absent or NaN is blank."""

        def get_cell(record: Mapping[str, Any], name: str) -> TableCell:
            value = record.get(name, "")
            return "" if isinstance(value, float) and math.isnan(value) else value

        return cls(header, [[get_cell(record, name) for name in header] for record in records])

    def __repr__(self) -> str:
        return self.format_text()

    def _repr_html_(self) -> str:
        """Returns the table as HTML, which a notebook displays."""

        def format_row(cells: Sequence[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        header, *rows = self.cells
        body = "".join(format_row(row, "td") for row in rows)
        return f"<table><thead>{format_row(header, 'th')}</thead><tbody>{body}</tbody></table>"

    @property
    def cells(self) -> list[list[str]]:
        """The header and the rows as text. A number has three decimals, unless it is precise."""
        return [list(map(_format_cell, row)) for row in [self.header, *self.rows]]

    @property
    def records(self) -> list[dict[str, TableCell]]:
        """Each row as a mapping from column names to values."""
        return [dict(zip(self.header, row, strict=True)) for row in self.rows]

    def format_text(self) -> str:
        """Returns the table as aligned plain text."""
        cells = self.cells
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

    def format_markdown(self) -> str:
        """Returns the table as Markdown."""
        header, *rows = (
            [re.sub(r"[\\|<>*`\[\]&]|\b_|_\b", r"\\\g<0>", c) for c in row] for row in self.cells
        )
        return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])

    def format_latex(self) -> str:
        """Returns the table as a LaTeX `tabular` environment."""
        header, *rows = (" & ".join(map(escape_latex, row)) + r" \\" for row in self.cells)
        begin = rf"\begin{{tabular}}{{{'l' * len(self.header)}}}"
        return "\n".join(
            [begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""]
        )

    def write_files(self, directory: Path, name: str, kind: OutputKind) -> None:
        """Writes `name` with each of `TABLE_SUFFIXES` to `directory`, as outputs of `kind`."""
        for suffix, text in [(".md", self.format_markdown()), (".tex", self.format_latex())]:
            with kind.write_file(directory / f"{name}{suffix}") as temporary_path:
                write_text(temporary_path, text)
        with kind.write_file(directory / f"{name}.csv") as temporary_path:
            self.write_csv(temporary_path)

    def write_csv(self, path: Path) -> None:
        """Writes the table to `path` as CSV, with six decimals."""
        write_csv(path, self.header, self.records)
