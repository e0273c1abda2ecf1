"""Reads and writes `lesions.csv` and `calibration.csv`, which detail each row of `cases.csv`."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from brats_jax.data.cases import normalise_name
from brats_jax.data.formats.tables import read_table
from brats_jax.errors import UserError
from brats_jax.evaluate.results import normalise_id, parse_number
from brats_jax.reporting.caveats import ScoreRow
from brats_jax.reporting.tables import Table, unescape_cell
from brats_jax.runtime.output_kinds import EVALUATION
from brats_jax.scoring.calibration import BIN_COUNT
from brats_jax.scoring.metrics import MetricProperties
from brats_jax.scoring.pairs import LesionRecord

LESIONS_NAME, CALIBRATION_NAME = FILE_NAMES = "lesions.csv", "calibration.csv"
_LESION_COLUMNS = ("case", "region", *LesionRecord._fields)
_FRACTION, _SIZE = MetricProperties(), MetricProperties(max_value=math.inf)
_COUNT = _SIZE._replace(is_count=True)
_BIN_PROPERTIES = {
    "bin": MetricProperties(max_value=BIN_COUNT - 1),
    "voxel_count": _COUNT,
    "probability_sum": _SIZE,
    "true_count": _COUNT,
}
_BIN_COLUMNS = ("case", "region", *_BIN_PROPERTIES)
_STATUSES = ("tp", "fp", "fn")


def make_lesion_table(rows: Sequence[ScoreRow]) -> Table:
    """Returns the "lesions" of `rows`, as in `lesions.csv`."""
    lesions = [[row["case"], row["region"], *lesion] for row in rows for lesion in row["lesions"]]
    return Table(_LESION_COLUMNS, lesions)


def write_details(directory: Path, rows: Sequence[ScoreRow]) -> None:
    """Writes the "lesions" of `rows` to `directory`, and their "histogram" if they have one."""
    tables = {LESIONS_NAME: make_lesion_table(rows)}
    if bins := [
        [row["case"], row["region"], index, int(voxel_count), probability_sum, int(true_count)]
        for row in rows
        for index, (voxel_count, probability_sum, true_count) in enumerate(row.get("histogram", ()))
        if voxel_count
    ]:
        tables[CALIBRATION_NAME] = Table(_BIN_COLUMNS, bins)
    for name, table in tables.items():
        with EVALUATION.write_file(directory / name) as temporary_path:
            table.write_csv(temporary_path)


def add_details(directory: Path, rows: Sequence[ScoreRow]) -> list[ScoreRow]:
    """Returns the `rows` of `read_scores` with "lesions" and "histogram", if `directory` has them.

    Raises:
      UserError: If a value is invalid, or the lesions are not those that `rows` count.
    """
    detailed = [dict(row) for row in rows]
    if (path := directory / LESIONS_NAME).is_file():
        for row in detailed:
            row["lesions"] = []
        for row, cells, location in _match_records(path, _LESION_COLUMNS, detailed):
            if (status := cells["status"].lower()) not in _STATUSES:
                raise UserError(
                    f"{location}: status must be tp, fp or fn; got {status[:20]!r}. Correct it, or "
                    "evaluate again."
                )
            volume = parse_number(cells, "volume_mm3", _SIZE, location)
            dice = parse_number(cells, "dice", _FRACTION, location)
            row["lesions"].append(LesionRecord(volume, status, dice))
        for row in detailed:
            _check_lesion_count(path, row)
    if (path := directory / CALIBRATION_NAME).is_file():
        for row in detailed:
            row["histogram"] = np.zeros((BIN_COUNT, 3))
        for row, cells, location in _match_records(path, _BIN_COLUMNS, detailed):
            index, *sums = (
                parse_number(cells, *item, location) for item in _BIN_PROPERTIES.items()
            )
            row["histogram"][int(index)] = sums
    return list(detailed)


def _match_records(
    path: Path, columns: Sequence[str], rows: Sequence[dict[str, Any]]
) -> Iterator[tuple[dict[str, Any], dict[str, str], str]]:
    """Yields (row, cells, location) for each record in `path` that belongs to one of `rows`."""
    # Ids that differ only in their leading zeros must match exactly.
    index = {
        (case_id, normalise_name(row["region"])): row
        for spell in (normalise_id, str)
        for row in rows
        for case_id in [spell(row["case"])]
    }
    for line_number, cells in read_table(path, columns).rows:
        case_id, region = (
            unescape_cell(cells["case"]),
            normalise_name(unescape_cell(cells["region"])),
        )
        if row := index.get((case_id, region)) or index.get((normalise_id(case_id), region)):
            yield row, cells, f"{path}, line {line_number}"


def _check_lesion_count(path: Path, row: ScoreRow) -> None:
    expected = sum(row.get(f"lesion_{status}", math.nan) for status in _STATUSES)
    if not math.isnan(expected) and len(row["lesions"]) != expected:
        raise UserError(
            f"{path} has {len(row['lesions'])} lesions of {row['case']} ({row['region']}), and "
            f"cases.csv counts {expected:g}. Delete {path.name}, or evaluate again."
        )
