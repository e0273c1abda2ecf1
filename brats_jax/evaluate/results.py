"""Reads and writes an evaluation's `cases.csv` and `summary.json`.

Format 2 identifies a patient by their first case id. Format 1 has no "format_version", and has
patients' names, which reading replaces.
"""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from brats_jax.data.cases import normalise_name, parse_patient
from brats_jax.data.formats.tables import read_table
from brats_jax.errors import UserError
from brats_jax.reporting import caveats
from brats_jax.reporting.caveats import ScoreRow
from brats_jax.reporting.tables import Table, unescape_cell
from brats_jax.runtime.output_kinds import EVALUATION
from brats_jax.runtime.storage import read_json, write_json
from brats_jax.scoring.metrics import (
    BUILT_IN_METRICS,
    LEADERBOARD_PREFIX,
    METRICS,
    CustomMetricRecords,
    MetricProperties,
    describe_metric,
)

FORMAT_VERSION = 2
SCORES_NAME, SUMMARY_NAME, PREDICTIONS_NAME = "cases.csv", "summary.json", "predictions"
# The earliest evaluations have only these metrics, and no "rules" column.
_REQUIRED_METRICS = METRICS[: METRICS.index("lesion_nsd")]
_DEFAULT_RULES = "2023"


@dataclasses.dataclass(frozen=True)
class SourcePaths:
    """The locations of an evaluation's inputs, from which `compare` renders images."""

    data: str | None = None  # Absolute. None inside a run directory, as those get shared.
    release: str | None = None
    predictions: str = PREDICTIONS_NAME  # Relative to the evaluation.
    predictions_release: str | None = None


@dataclasses.dataclass(frozen=True)
class ModelRecord:
    """The evaluated networks' parameters, and the FLOPs of their forward pass on one `patch`."""

    parameter_count: int
    forward_flops: int
    patch: Sequence[int]


@dataclasses.dataclass(frozen=True)
class EvaluationSummary:
    """The content of `summary.json`. The field names are its keys; docs/scores.md lists them."""

    cases: int = 0
    mean_dice: float = math.nan
    format_version: int = 1
    rules: str = _DEFAULT_RULES
    notes: Sequence[str] = ()
    regions: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    table: Sequence[Any] = ()
    missing_predictions: Sequence[str] = ()
    missing_sequences: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    in_training_set: Sequence[str] = ()
    perhaps_in_training_set: Sequence[str] = ()
    skipped: Mapping[str, str] | Sequence[str] = ()
    phantoms: Sequence[str] = ()
    problems: Sequence[str] = ()
    patients: Mapping[str, str] = dataclasses.field(default_factory=dict)
    files: SourcePaths = SourcePaths()
    custom_metrics: CustomMetricRecords = dataclasses.field(default_factory=dict)
    failure_ranking: Mapping[str, Mapping[str, float]] = dataclasses.field(default_factory=dict)
    model: ModelRecord | None = None


def has_scores(directory: Path) -> bool:
    """Returns whether `directory` holds a `cases.csv`."""
    return (directory / SCORES_NAME).is_file()


def has_summary(directory: Path) -> bool:
    """Returns whether `directory` holds a `summary.json`, which an evaluation writes last."""
    return (directory / SUMMARY_NAME).is_file()


def list_score_columns(rows: Iterable[ScoreRow], custom: Collection[str] = ()) -> list[str]:
    """Returns the built-in, the leaderboard and the `custom` metrics that any of `rows` has."""
    names = dict.fromkeys(name for row in rows for name in row)
    leaderboard = [name for name in names if name.startswith(LEADERBOARD_PREFIX)]
    return [name for name in [*BUILT_IN_METRICS, *leaderboard, *custom] if name in names]


def make_score_table(rows: Sequence[ScoreRow], custom: Collection[str] = ()) -> Table:
    """Returns `rows` as in `cases.csv`, with the `custom` metrics. NaN is left blank."""
    columns = ["case", "region", *list_score_columns(rows, custom), "rules", "caveats"]
    records = ({**row, "caveats": caveats.SEPARATOR.join(row["caveats"])} for row in rows)
    return Table.from_records(columns, records)


def write_scores(directory: Path, rows: Sequence[ScoreRow], custom: Collection[str] = ()) -> None:
    """Writes `make_score_table` of `rows` and `custom` to `cases.csv` in `directory`."""
    with EVALUATION.write_file(directory / SCORES_NAME) as temporary_path:
        make_score_table(rows, custom).write_csv(temporary_path)


def write_summary(directory: Path, summary: EvaluationSummary) -> None:
    """Writes `summary` to `directory` in the current format, which holds no patient's name."""
    patients = _anonymise_patients(summary.patients)
    summary = dataclasses.replace(summary, format_version=FORMAT_VERSION, patients=patients)
    with EVALUATION.write_file(directory / SUMMARY_NAME) as temporary_path:
        write_json(temporary_path, dataclasses.asdict(summary))


def read_summary(directory: Path) -> EvaluationSummary:
    """Returns the summary in `directory`, of any format, or the defaults if there is none."""
    path = directory / SUMMARY_NAME
    content = read_json(path) if has_summary(directory) else {}
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format_version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade brats-jax."
        )
    try:
        return pydantic.TypeAdapter(EvaluationSummary).validate_python(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = first["loc"][0] if first["loc"] else "content"
        raise UserError(f"{path} has an invalid {key}: {first['msg']}. Evaluate again.") from error


def read_scores(directory: Path) -> list[ScoreRow]:
    """Returns the rows of the evaluation in `directory`, sorted by case.

    A row has "case", "region", "rules", "caveats" (a list), "patient" (the patient's first case
    id), and each built-in or custom metric that the file has, as a float. Any but `METRICS` may be
    blank, and is then NaN.

    Raises:
      UserError: If a row is repeated or incomplete, or a score is out of range.
    """
    path, summary = directory / SCORES_NAME, read_summary(directory)
    table = read_table(path, ["case", "region", *_REQUIRED_METRICS])
    metrics = {
        name: describe_metric(name, summary.custom_metrics)
        for name in [*BUILT_IN_METRICS, *summary.custom_metrics]
        if name in table.columns
    }
    spellings: dict[str, str | None] = {}
    for case_id in summary.patients:
        key = normalise_id(case_id)
        spellings[key] = None if key in spellings else case_id
    region_spellings = {normalise_name(region): region for region in summary.regions}
    # For a table without the column of caveats.
    cases_by_caveat = {
        caveats.TRAINED_ON: set(summary.in_training_set),
        caveats.MAYBE_TRAINED_ON: set(summary.perhaps_in_training_set),
        caveats.NO_PREDICTION: set(summary.missing_predictions),
    }
    rows: list[dict[str, Any]] = []
    first_lines: dict[tuple[str, str], int] = {}
    for line_number, cells in table.rows:
        location = f"{path}, line {line_number}"
        cells = {"rules": summary.rules, "caveats": ""} | cells
        row: dict[str, Any] = {n: unescape_cell(cells[n]) for n in ("case", "region", "rules")}
        if empty := [name for name, text in row.items() if not text]:
            raise UserError(f"{location} has no {empty[0]}. Delete the row, or evaluate again.")
        row["case"] = spellings.get(normalise_id(row["case"])) or row["case"]
        row["region"] = region_spellings.get(normalise_name(row["region"]), row["region"])
        row["rules"] = " ".join(row["rules"].upper().split())
        first_line = first_lines.setdefault(
            (row["case"], normalise_name(row["region"])), line_number
        )
        if first_line != line_number:
            raise UserError(
                f"{location} is a duplicate of line {first_line}: both have case {row['case']!r} "
                f"and region {row['region']!r}. Delete one, or evaluate again."
            )
        listed = filter(None, map(str.strip, cells["caveats"].split(caveats.SEPARATOR.strip())))
        row["caveats"] = [
            *dict.fromkeys([*caveats.get_case_caveats(row["case"], cases_by_caveat), *listed])
        ]
        for name, properties in metrics.items():
            is_undefined = not cells[name] and name not in METRICS
            row[name] = (
                math.nan if is_undefined else parse_number(cells, name, properties, location)
            )
        rows.append(row)
    if not rows:
        raise UserError(f"{path} has no rows of scores. Evaluate again.")

    case_ids = {row["case"] for row in rows}
    patients = _anonymise_patients({c: summary.patients.get(c, parse_patient(c)) for c in case_ids})
    region_order = {region: index for index, region in enumerate(summary.regions)}
    rows.sort(key=lambda row: (row["case"], region_order.get(row["region"], len(region_order))))
    return [row | {"patient": patients[row["case"]]} for row in rows]


def _anonymise_patients(patients: Mapping[str, str]) -> dict[str, str]:
    """Replaces each case's patient by their first case id. A name's digest could be guessed."""
    first_ids: dict[str, str] = {}
    return {case: first_ids.setdefault(patients[case], case) for case in sorted(patients)}


def normalise_id(case_id: str) -> str:
    """Returns `case_id` without what a spreadsheet changes, such as a number's leading zeros."""
    return re.sub(r"^0+(?=\d+$)", "", normalise_name(case_id))


def parse_number(
    cells: Mapping[str, str], column: str, properties: MetricProperties, location: str
) -> float:
    """Returns the number in `column` of `cells`, within the range of `properties`.

    Error messages start with `location`.
    """
    text, (_, min_value, max_value, is_count) = cells[column], properties
    # The separator in a count such as 1,200 may be for thousands or for decimals.
    is_ambiguous = is_count and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text)
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if is_ambiguous or not (math.isfinite(value) and min_value <= value <= max_value):
        expected = "a count without separators" if is_count else f"from {min_value} to {max_value}"
        if max_value == 1:
            expected += ", as a fraction and not in percent"
        raise UserError(
            f"{location}: {column} must be {expected}; got {text[:20]!r}. "
            "Correct it, or evaluate again."
        )
    return value
