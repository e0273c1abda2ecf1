"""Predictions for a challenge: the archive for its portal, and the output of its container.

A portal silently drops a case that it cannot score, so the archive is written only if every case
passes the portal's checks.
"""

import logging
import re
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from brats_jax.data.cases import Case
from brats_jax.data.formats import files
from brats_jax.data.grids import GRID_TOLERANCE_MM
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.data.parallel import CaseError, map_cases
from brats_jax.errors import UserError, make_list_error
from brats_jax.labels import RELEASES, Release
from brats_jax.predict.output_kinds import SUBMISSION
from brats_jax.predict.outputs import PredictionWriter
from brats_jax.predict.run import predict_cases
from brats_jax.runtime import distributed

if TYPE_CHECKING:
    from brats_jax.inference.ensemble import Ensemble

logger = logging.getLogger(__name__)


def predict_challenge_cases(
    ensemble: Ensemble, input_directory: Path, output_directory: Path, release: str | None
) -> None:
    """Writes only a label file to `output_directory` for each case in `input_directory`.

    `release` names the label mapping. If it is None, the mapping that the file names imply must
    have every tissue of `ensemble`.
    """
    # The organisers named the files, and nobody could override a false positive of the swap check.
    cases = find_cases(input_directory, release, trust_names=True)
    for inferred in () if release else {case.release for case in cases}:
        if missing_tissues := set(ensemble.schema.tissues) - set(inferred.scheme.tissues):
            raise UserError(
                f"The cases are named like those of {inferred.name}, which has no label for the "
                f"model's {min(missing_tissues)}. Name the challenge's release in BRATS_RELEASE "
                "or --release."
            )
    predict_cases(ensemble, cases, PredictionWriter(output_directory, labels_only=True))


def mark_archive_stale(archive: Path) -> None:
    """Renames any earlier submission at `archive` to `.stale`, until a new one is written."""
    if archive.suffix.lower() != ".zip" or archive.is_dir():
        raise UserError(f"--submission must name a .zip file to write; got {archive}.")
    if distributed.is_primary():
        SUBMISSION.clear_paths([archive])


def create_submission(
    ensemble: Ensemble, cases: Sequence[Case], outputs: PredictionWriter, archive: Path
) -> None:
    """Predicts `cases` with `ensemble` into `outputs`, and zips the label files to `archive`."""
    mark_archive_stale(archive)
    release = _get_portal_release(cases)
    _validate_file_names(cases, release)
    try:
        predict_cases(ensemble, cases, outputs)
    except UserError as error:
        raise UserError(f"{archive} was not written. {error}") from error
    if distributed.is_primary():
        write_archive(cases, outputs, archive)
    logger.info(
        f"Wrote {len(cases)} cases to {archive}, for the portal of release {release.name}. "
        "Compare that count with the portal's."
    )


def write_archive(cases: Sequence[Case], outputs: PredictionWriter, archive: Path) -> None:
    """Validates the label files of `cases` in `outputs`, and zips them to `archive`."""

    def validate_case(case: Case) -> None:
        _validate_prediction(case, outputs.get_labels_path(case))

    results = (result for _, result in map_cases(validate_case, cases, "Checking"))
    if errors := [line for r in results if isinstance(r, CaseError) for line in r.lines]:
        raise make_list_error(f"{archive} was not written, as the portal would drop cases:", errors)
    with SUBMISSION.write_file(archive) as path, zipfile.ZipFile(path, "w") as zip_file:
        for case in cases:
            zip_file.write(outputs.get_labels_path(case), case.submission_name)


def _get_portal_release(cases: Sequence[Case]) -> Release:
    names = sorted({case.release.name for case in cases})
    # 2025's glioma portal takes the cases of 2023 and 2024 together, and labels 1 to 3 agree.
    if len(names) > 1 and set(names) <= {"2023-gli", "2024-gli", "2025-gli"}:
        return RELEASES["2025-gli"]
    if len(names) > 1:
        raise UserError(
            f"A portal takes one release, and these cases are of {names[0]} and {names[1]}. "
            "Name one download as --data, or give --release."
        )
    if names[0] not in RELEASES or names[0] == "decathlon":
        raise UserError(f"No BraTS portal takes the labels of {names[0]}. Use --output.")
    return RELEASES[names[0]]


def _get_file_name_rule(release: Release) -> tuple[str, str]:
    """Returns a pattern whose group is the portal's case id, and an example of a file name."""
    year = int(release.name[:4])
    if year <= 2015:
        return r"VSD\.[\w-]+\.(\d+)\.mha", "VSD.name.54512.mha"
    if year <= 2021:
        return r"([^\W_][\w-]*)\.nii\.gz", "BraTS2021_00001.nii.gz"
    if release.name.endswith("-men-rt"):
        return r"[^\W_][\w-]*(\d{4}-\d)\.nii\.gz", "BraTS-MEN-RT-0001-1.nii.gz"
    return r"(?!_)[\w-]*?(\d{5}(?:-\d{3})?)\.nii\.gz", "BraTS-GLI-00001-000.nii.gz"


def _validate_file_names(cases: Sequence[Case], release: Release) -> None:
    pattern, example = _get_file_name_rule(release)
    matches = [re.fullmatch(pattern, case.submission_name, re.ASCII) for case in cases]
    id_counts = Counter(match[1] for match in matches if match)
    errors = []
    for case, match in zip(cases, matches, strict=True):
        if not match:
            errors.append(f"{case.id}: {case.submission_name} is not named like {example}")
        elif id_counts[match[1]] > 1:
            errors.append(f"{case.id}: another case is also known as {match[1]}")
    if errors:
        raise make_list_error(
            f"The portal of release {release.name} would refuse these names. "
            "Keep the file names of its download:",
            errors,
        )


def _validate_prediction(case: Case, path: Path) -> None:
    values, grid = files.read_volume(path)
    if len(grid.shape) != 3:
        raise UserError(f"{path} has the shape {grid.shape}, which is not three-dimensional")
    if unknown_values := set(np.unique(values[values != 0]).tolist()) - set(case.release.numbers):
        raise UserError(
            f"{path} has the label {min(unknown_values)}, which {case.release.name} lacks"
        )
    actual, expected = files.read_geometry(path), files.read_geometry(case.files[0])
    if fields := [
        f for f in expected if not np.array_equal(actual[f], expected[f], equal_nan=True)
    ]:
        raise UserError(f"{path} differs from {case.files[0]} in its {', '.join(fields)}")
    # A portal compares voxel by voxel with a ground truth in the download's own voxel order.
    for other_path in case.files[1:]:
        other_grid = files.read_grid(other_path).inherit_position(grid)
        affines = other_grid.affine, grid.inherit_position(other_grid).affine
        if other_grid.shape[:3] != grid.shape or not np.allclose(*affines, atol=GRID_TOLERANCE_MM):
            raise UserError(
                f"{case.files[0]} and {other_path} are on different grids, so the portal's is "
                "unknown; use the files as they were downloaded"
            )
