"""Reads every case as training does, and summarises the data set."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from brats_jax.data.cases import Case
from brats_jax.data.checks.skull import ANATOMY_DESCRIPTIONS, list_anatomy_outliers
from brats_jax.data.layouts.releases import is_released_skull_stripped
from brats_jax.data.parallel import read_unique_cases
from brats_jax.data.scans import read_scan
from brats_jax.data.volumes import compute_digest, find_foreground, preprocess_scan
from brats_jax.errors import UserError, make_list_error
from brats_jax.labels import IGNORE_INDEX, Anatomy

_MAX_LISTED_VALUES = 4


class _CaseSummary(NamedTuple):
    id: str
    anatomy: Anatomy | None
    grid_description: str
    image_digest: str
    volumes_ml: dict[str, float]
    ignored_fraction: float | None  # Of the scan's non-zero voxels. None without a ground truth.


def check_dataset(cases: Sequence[Case]) -> str:
    """Returns a text summary of `cases`, or raises one `UserError` that lists every error."""
    summaries, errors = read_unique_cases(_summarise_case, cases, "Checking")
    errors += list_anatomy_outliers({summary.id: summary.anatomy for summary in summaries})
    if errors:
        raise make_list_error(f"Found {len(errors)} problems in {len(cases)} cases:", errors)

    patient_count = len({case.patient for case in cases})
    labelled_count = sum(bool(case.ground_truth) for case in cases)
    lines = [
        f"No problems in {len(cases)} cases from {patient_count} patients; "
        f"{labelled_count} are labelled.",
        "Grids: " + _format_counts(summary.grid_description for summary in summaries),
        "Anatomy: "
        + _format_counts(ANATOMY_DESCRIPTIONS[summary.anatomy] for summary in summaries),
    ]
    for release, count in Counter(case.release for case in cases).items():
        lines.append(
            f"Release {release.name} ({count}): {', '.join(release.channel_order)}; labels "
            + release.format_labels()
        )
    lines += _describe_ignored_voxels(summaries)
    for region in dict.fromkeys(name for summary in summaries for name in summary.volumes_ml):
        volumes = [s.volumes_ml[region] for s in summaries if region in s.volumes_ml]
        lines.append(
            f"{region}: median {np.median(volumes):.1f} ml, from {min(volumes):.1f} to "
            f"{max(volumes):.1f}; absent in {volumes.count(0)}"
        )
    return "\n".join(lines)


def _summarise_case(case: Case) -> _CaseSummary:
    schema = case.release.scheme
    scan = read_scan(case, schema.sequences, with_ground_truth=True)
    if scan.anatomy == "head" and is_released_skull_stripped(case):
        raise UserError(
            f"{case.files[0].parent} has a skull or a noisy background, but release "
            f"{case.release.name} is skull-stripped; strip it with prepare, or correct --release"
        )
    # At the scan's own spacing, so that the time follows its voxel count.
    image, transform = preprocess_scan(scan, schema.sequences, scan.grid.spacing)
    shape, spacing = scan.grid.shape[:3], scan.grid.file_spacing
    grid = f"{'x'.join(map(str, shape))} at {'x'.join(f'{mm:.2g}' for mm in spacing)} mm"
    summary = _CaseSummary(case.id, scan.anatomy, grid, compute_digest(image), {}, None)
    if scan.ground_truth is None:
        return summary
    is_ignored = scan.ground_truth[transform.box] == IGNORE_INDEX
    return summary._replace(
        volumes_ml=schema.compute_volumes_ml(scan.ground_truth, spacing),
        ignored_fraction=float(is_ignored[find_foreground(image)].mean())
        if is_ignored.any()
        else 0,
    )


def _describe_ignored_voxels(summaries: Sequence[_CaseSummary]) -> list[str]:
    """Returns a line on the partly labelled cases among `summaries`, and one on empty ones."""
    fractions = {s.id: s.ignored_fraction for s in summaries if s.ignored_fraction}
    lines = []
    if fractions:
        lines.append(
            f"Partly labelled: {len(fractions)} cases, with {min(fractions.values()):.0%} to "
            f"{max(fractions.values()):.0%} of their voxels ignored. Volumes leave those out."
        )
    if unannotated := [case_id for case_id, fraction in fractions.items() if fraction == 1]:
        lines.append(f"Every voxel is ignored in: {', '.join(unannotated)}")
    return lines


def _format_counts(values: Iterable[str]) -> str:
    counts = Counter(values)
    items = [f"{value} ({count})" for value, count in counts.most_common(_MAX_LISTED_VALUES)]
    if len(counts) > len(items):
        items.append(f"and {len(counts) - len(items)} more")
    return ", ".join(items)
