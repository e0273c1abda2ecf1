"""Writes `report.html` for a directory of prepared cases, the least certain first."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from brats_jax.errors import UserError
from brats_jax.prepare.prepared_directory import QC_IMAGE_NAME, CaseDirectory, CaseRecord
from brats_jax.prepare.qc_image import LEGEND
from brats_jax.prepare.registration import GOOD_SIMILARITY
from brats_jax.reporting.pages import ReportSection, write_report
from brats_jax.reporting.tables import Table
from brats_jax.runtime.output_kinds import PREPARATION

REPORT_NAME = "report.html"
MAX_IMAGE_COUNT = 100
FULL_COVERAGE = 0.95
LARGE_CUT_CM2 = 70  # About half of the largest axial section.
_SIMILARITY_SCALE = (
    "Agreement measures how well the fine detail of two registered sequences matches, from 0 to 1. "
    f"{GOOD_SIMILARITY} or more is good: correct registrations reach 0.08 to 0.60, and another "
    "patient's scan stays under 0.05. Noise and thick slices lower it, so a lower value is weak, "
    "and passes only if each part of the brain confirms the registration."
)


class RefusedCase(NamedTuple):
    """A case that was not prepared. `qc_image` is a PNG file, or empty."""

    id: str
    errors: Sequence[str]
    qc_image: bytes


def read_records(directory: Path) -> dict[str, CaseRecord]:
    """Returns the record of each prepared case in `directory`, by case ID."""
    records = {}
    for path in sorted(directory.glob("[!.]*/")):
        with contextlib.suppress(UserError):  # It is not a prepared case, or is listed as refused.
            if record := CaseDirectory(path).read_record():
                records[path.name] = record
    return records


def write_preparation_report(
    directory: Path, records: Mapping[str, CaseRecord], refused: Sequence[RefusedCase]
) -> None:
    """Writes the report in `directory` for the prepared cases' `records` and those `refused`."""

    def get_rank(case_id: str) -> tuple[bool, float]:
        return not list_warnings(records[case_id]), _get_min_similarity(records[case_id])

    case_ids = sorted(records, key=get_rank)
    notes = [f"{len(records)} prepared, {len(refused)} refused. For research only."]
    if len(case_ids) > MAX_IMAGE_COUNT:
        notes.append(
            f"The {MAX_IMAGE_COUNT} least certain are shown. Each case has its {QC_IMAGE_NAME}."
        )
    notes += [LEGEND, _SIMILARITY_SCALE]
    header = ["case", "mask", "brain (ml)", "most moved (mm)", "least agreement", "least covered"]
    rows = [[case_id, *_make_cells(records[case_id])] for case_id in case_ids]
    sections = [ReportSection("Cases", notes, Table(header, rows) if rows else None)]
    for index, case in enumerate(refused):
        lines = [line.strip() for error in case.errors for line in error.splitlines()]
        image = case.qc_image if index < MAX_IMAGE_COUNT else b""
        sections.append(ReportSection(f"{case.id}: refused", lines, figure=image or None))
    for case_id in case_ids[:MAX_IMAGE_COUNT]:
        path = directory / case_id / QC_IMAGE_NAME
        image = path.read_bytes() if path.is_file() else b""
        sections.append(
            ReportSection(case_id, _describe_case(records[case_id]), figure=image or None)
        )
    write_report(directory, "Prepared scans", sections, PREPARATION)


def list_warnings(record: CaseRecord) -> list[str]:
    """Returns a sentence for each QC metric in `record` that deserves a look at the QC image."""
    metrics = record["figures"]
    warnings = [f"Accepted, though {failure}." for failure in metrics["accepted_despite"]]
    warnings += [
        f"The {name} covers only {fraction:.0%} of the brain."
        for name, fraction in _get_coverage(record).items()
        if fraction < FULL_COVERAGE
    ]
    warnings += [
        f"The {name} agrees only weakly with the {metrics['reference']}, so look at its QC image."
        for name, values in metrics["sequences"].items()
        if values["agreement"] < GOOD_SIMILARITY
    ]
    if metrics["cut_off_cm2"] > LARGE_CUT_CM2:
        warnings.append(f"The {metrics['reference']} lacks a part of the brain, which is left out.")
    if metrics.get("truth_outside", 0) > 0.01:
        warnings.append(f"{metrics['truth_outside']:.0%} of the truth lies outside the mask.")
    return warnings


def _describe_case(record: CaseRecord) -> list[str]:
    metrics = record["figures"]
    sentences = [
        f"The {name} moved {values['moved_mm']} mm, with agreement "
        f"{_format_similarity(values['agreement'])}."
        for name, values in metrics["sequences"].items()
    ]
    sentences += [f"The {name} is series {number}." for name, number in metrics["series"].items()]
    if metrics["mask"] == "skull kept":
        sentences.append("The skull is kept, and the mask outlines only what was registered.")
    if "truth_on" in metrics:
        sentences.append(f"The truth moved with the {metrics['truth_on']}.")
    return [*list_warnings(record), " ".join(sentences)]


def _format_similarity(similarity: float) -> str:
    return f"{similarity:.3f} ({'good' if similarity >= GOOD_SIMILARITY else 'weak'})"


def _get_coverage(record: CaseRecord) -> dict[str, float]:
    metrics = record["figures"]
    coverage = {name: values["covered"] for name, values in metrics["sequences"].items()}
    return {metrics["reference"]: metrics.get("reference_covered", 1.0), **coverage}


def _get_min_similarity(record: CaseRecord) -> float:
    sequences = record["figures"]["sequences"].values()
    return min((values["agreement"] for values in sequences), default=1.0)


def _make_cells(record: CaseRecord) -> list[str | float]:
    metrics = record["figures"]
    cells = [metrics["mask"], metrics["brain_ml"] or ""]
    if not metrics["sequences"]:
        return [*cells, "", "", ""]
    displacement_mm = max(values["moved_mm"] for values in metrics["sequences"].values())
    similarity = _format_similarity(_get_min_similarity(record))
    min_coverage = min(_get_coverage(record).values())
    return [*cells, f"{displacement_mm:.1f}", similarity, f"{min_coverage:.0%}"]
