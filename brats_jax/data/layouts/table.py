"""A CSV of cases: a row for each case, and a column of file paths for each sequence."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from brats_jax.data.cases import EXTENSION, TRUTH, Case, ImageSource, TableLine, parse_patient
from brats_jax.data.formats.tables import TableRow, read_table
from brats_jax.data.layouts import table_columns
from brats_jax.data.layouts.dataset_json import create_release, override_release
from brats_jax.data.layouts.releases import UNSTATED, infer_release
from brats_jax.errors import UserError
from brats_jax.labels import RELEASES, SEQUENCES, Release

logger = logging.getLogger(__name__)

RELEASE_NAME = "table"
_FILE_COLUMNS = (*SEQUENCES, TRUTH, "brain_mask")
_MISSING_VALUES = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}


def find_cases(
    table: Path, release: Release | None, model_release: Release | None = None
) -> list[Case]:
    """Returns a case for each row of the CSV file `table`.

    The label mapping is the first that exists of: the one in the `seg` column's title, `release`,
    the one that a case's id implies, and `model_release`.
    """
    content = read_table(table, ["case"], name_columns=table_columns.name_columns)
    titles = dict(zip(content.columns, table_columns.join_titles(content.titles), strict=True))
    own_columns = _find_own_sequences(table, titles, content.rows)
    sequences = (*(name for name in SEQUENCES if name in titles), *own_columns)
    _fill_merged_patients(table, content.rows)
    if legend := table_columns.parse_legend(table, titles.get(TRUTH, "")):
        described = create_release(RELEASE_NAME, sequences, legend, table)
        release = override_release(described, None if release == UNSTATED else release, table)

    def create_case(row: TableRow) -> Case:
        case_id, paths = _parse_row(table, row, own_columns)
        brain_mask = paths.pop("brain_mask", None)
        case_release = release or _infer_release(case_id, next(iter(paths.values())), model_release)
        return Case(
            id=case_id,
            patient=row.cells.get("patient", "").lower() or parse_patient(case_id),
            release=_restrict_sequences(case_release, sequences),
            images={name: ImageSource(paths[name]) for name in sequences if name in paths},
            ground_truth=paths.get(TRUTH),
            brain_mask=brain_mask,
            table_line=TableLine(table, row.line_number, sequences, TRUTH in titles),
        )

    cases = [create_case(row) for row in content.rows]
    if cases and not legend:
        _log_sequences(table, sequences, cases[0].release)
    return cases


def _find_own_sequences(
    table: Path, titles: Mapping[str, str], rows: Sequence[TableRow]
) -> dict[str, str]:
    """Returns the column of each sequence that BraTS lacks, sorted by the sequence's name."""
    columns: dict[str, str] = {}
    for column in filter(str.isdigit, titles):
        name = table_columns.parse_sequence_name(titles[column])
        has_volumes = any(_is_volume_path(row.cells[column]) for row in rows)
        if name and has_volumes and columns.setdefault(name, column) != column:
            raise UserError(f"{table} has several columns for {name}. Keep one.")
    return dict(sorted(columns.items()))


def _is_volume_path(cell: str) -> bool:
    return bool(re.search(EXTENSION, cell.lower()))


def _infer_release(case_id: str, file: Path, model_release: Release | None) -> Release:
    if model_release and not model_release.scheme.is_brats:
        return model_release
    try:
        return infer_release(case_id, file)
    except UserError as error:
        if model_release:
            return model_release
        raise UserError(
            f"{error} Or name the labels in the title of the ground truth's column, as in "
            f"{table_columns.LEGEND_EXAMPLE!r}."
        ) from error


def _restrict_sequences(release: Release, sequences: Sequence[str]) -> Release:
    """Returns `release` with the table's `sequences`, unless those include all of its own."""
    is_complete = not sequences or {*release.scheme.sequences} <= {*sequences}
    return release if is_complete or release == UNSTATED else release.replace_channels(sequences)


def _log_sequences(table: Path, sequences: Sequence[str], release: Release) -> None:
    """Reports where the table's `sequences` are not those of its public `release`."""
    public = RELEASES.get(release.name)
    if not (public and sequences):
        return
    if absent := [name for name in public.scheme.sequences if name not in sequences]:
        logger.warning(
            f"{table} has no column for {', '.join(absent)}, so its cases have the sequences "
            f"{', '.join(sequences)}."
        )
    elif unused := [name for name in sequences if name not in public.scheme.sequences]:
        logger.info(
            f"{table} has every sequence of release {release.name}, so training leaves out "
            f"{', '.join(unused)}. To use all columns, name the labels in the title of `seg`."
        )


def _fill_merged_patients(table: Path, rows: Sequence[TableRow]) -> None:
    """Fills empty patient cells from the row above. Spreadsheets save merged cells that way."""
    previous_patient, filled_lines = "", []
    for line_number, cells in rows:
        if previous_patient and not cells["patient"]:
            cells["patient"] = previous_patient
            filled_lines.append(line_number)
        previous_patient = cells.get("patient", "")
    if filled_lines:
        logger.info(
            f"{len(filled_lines)} rows of {table}, such as line {filled_lines[0]}, name no "
            "patient. Each is taken to be the patient above it, as in a merged cell."
        )


def _parse_row(
    table: Path, row: TableRow, own_columns: Mapping[str, str]
) -> tuple[str, dict[str, Path]]:
    """Returns the case id in `row`, and its paths by sequence, `TRUTH` and "brain_mask"."""
    # The errors quote no cell: in a row whose cells are shifted, any can be the patient's name.
    location, case_id = f"{table}, line {row.line_number}", row.cells["case"]
    if not re.fullmatch(r"[^./\\\0\n][^/\\\0\n]*", case_id):
        raise UserError(
            f"{location} needs a case id that can name a file: not empty, with no slash, "
            "line break or leading dot."
        )
    cells = {column: cell for column, cell in row.cells.items() if column in _FILE_COLUMNS}
    cells |= {n: row.cells[c] for n, c in own_columns.items() if _is_volume_path(row.cells[c])}
    paths = {}
    for name, cell in cells.items():
        if cell.lower() not in _MISSING_VALUES:
            paths[name] = table.parent / os.path.expanduser(cell.replace("\\", "/"))
            if not (re.search(r"[/\\]|\.\w+$", cell) or os.path.lexists(paths[name])):
                raise UserError(
                    f"{location} has no file path in the column for {name}. Correct the cell, "
                    "and put quotes around any cell that contains the delimiter."
                )
    if not paths.keys() - {"brain_mask"}:
        raise UserError(f"{location} names no image or segmentation. Add one, or delete the row.")
    return case_id, paths
