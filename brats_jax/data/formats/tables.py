"""Reads CSV files as spreadsheets save them and as people type them.

Error messages name the file and the line, and never quote a cell, which may be a patient's name.
"""

import csv
import dataclasses
import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from brats_jax.errors import UserError

DELIMITERS = ",;\t|"


class TableRow(NamedTuple):
    """One record: the line of the file on which it starts (from 1), and its cells by column."""

    line_number: int
    cells: dict[str, str]


@dataclasses.dataclass(frozen=True)
class CsvTable:
    """The named columns of a CSV file, and its non-empty rows below the header."""

    columns: list[str]
    rows: list[TableRow]
    delimiter: str  # Spreadsheets that write ";" also write decimal commas.
    titles: list[str]  # All cells of the header, as they are written.


class _Record(NamedTuple):
    line_number: int
    cells: list[str]
    lines: list[str]  # The source text. A quoted cell can span several lines.


def normalise_titles(titles: list[str]) -> list[str | None]:
    """Returns each of `titles` in lower case with `_` for spaces, or None if it is empty."""
    return ["_".join(title.lower().split()) or None for title in titles]


def read_table(
    path: Path,
    required_columns: Sequence[str],
    *,
    name_columns: Callable[[list[str]], list[str | None]] = normalise_titles,
) -> CsvTable:
    """Returns the table in the UTF-8 file `path`, with whitespace stripped from every cell.

    Rows above the header, empty rows and repeats of the header are skipped. Every row has every
    column: a short row is padded with "".

    Args:
        path: A file whose delimiter is one of `DELIMITERS`.
        required_columns: The header is the first row that has all of these.
        name_columns: Maps a row's cells to column names. A column named None is dropped.

    Raises:
        UserError: If there is no header, a column is repeated, a row has more cells than the
            header, or a quote is not closed.
    """
    try:
        lines = io.StringIO(path.read_text("utf-8-sig") + "\n").readlines()
    except UnicodeDecodeError as error:
        raise UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    syntax_errors = []
    for delimiter in DELIMITERS:
        records = _parse_records(path, lines, delimiter)
        try:
            for header in records:
                columns = name_columns(header.cells)
                if set(columns).issuperset(required_columns):
                    break
            else:
                continue
        except UserError as error:
            syntax_errors.append(error)  # The delimiter may be the wrong one.
            continue
        return _build_table(path, header, columns, list(records), delimiter)
    if len(syntax_errors) == len(DELIMITERS):
        raise syntax_errors[0]
    raise UserError(f"{path} needs a header row with the columns {', '.join(required_columns)}.")


def _parse_records(path: Path, lines: list[str], delimiter: str) -> Iterator[_Record]:
    """Yields the records in `lines` that have a non-empty cell."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 0
    try:
        for cells in reader:
            source = lines[start : reader.line_num]
            if any("\n" in cell for cell in cells):
                # The lenient parser ends an open quote at any later quote, or at the file's end.
                next(csv.reader(source, reader.dialect, strict=True))
            if any(cells := [cell.strip() for cell in cells]):
                yield _Record(start + 1, cells, source)
            start = reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}, line {start + 1} has a quote that is not closed, or a cell of over "
            f"{csv.field_size_limit()} characters. Close or delete the quote, or shorten the cell."
        ) from error


def _build_table(
    path: Path, header: _Record, columns: list[str | None], records: list[_Record], delimiter: str
) -> CsvTable:
    names = [column for column in columns if column]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(
            f"{path}, line {header.line_number} has several columns for {repeated[0]}. Keep one."
        )
    min_cell_count = min(
        len(r.cells) for r in [header, *records] if len(r.cells) > 1 or r is header
    )
    rows = []
    for line_number, cells, lines in records:
        # Two stray quotes, such as ditto or inch marks, are valid CSV that merges whole rows.
        if sum(line.count(delimiter) >= min_cell_count - 1 for line in lines) > 1:
            raise UserError(
                f"{path}, line {line_number} has a quote that is not closed until line "
                f"{line_number + len(lines) - 1}, which merges the rows. Close or delete the quote."
            )
        if any(cells[len(columns) :]):
            raise UserError(
                f"{path}, line {line_number} has {len(cells)} cells, but the header has "
                f"{len(columns)}. Put quotes around each cell that contains {delimiter!r}."
            )
        if cells != header.cells:
            named_cells = {c: cell for c, cell in zip(columns, cells, strict=False) if c}
            rows.append(TableRow(line_number, dict.fromkeys(names, "") | named_cells))
    return CsvTable(names, rows, delimiter, header.cells)
