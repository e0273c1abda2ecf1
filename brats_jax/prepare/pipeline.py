"""Prepares one case: registration, skull stripping, resampling and quality control (QC)."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import SimpleITK as sitk

from brats_jax.data.checks.skull import classify_anatomy
from brats_jax.data.grids import Grid, find_bounding_box
from brats_jax.data.scans import Scan, examine_scan
from brats_jax.errors import UserError
from brats_jax.prepare import brain_mask, coverage, images, inputs, masks, qc_image
from brats_jax.prepare.alignment import MARGIN_MM, AlignedCase, align_scans
from brats_jax.prepare.brain_mask import Mask, Values
from brats_jax.prepare.defacing import deface_case
from brats_jax.prepare.raw_cases import REFERENCE_ORDER, RawCase
from brats_jax.runtime import threads

MAX_TRUTH_OUTSIDE = 0.05


@dataclasses.dataclass(frozen=True)
class PreparationOptions:
    """Settings that change the result. The field names are keys of `prepared.json`."""

    keep_skull: bool = False
    truth_on: str | None = None  # The sequence that ground truths were drawn on.


@dataclasses.dataclass(frozen=True)
class PreparedCase:
    """The result for one case. Arrays are (x, y, z) on `grid`, in the space of the reference.

    Attributes:
      original_grid: The reference's grid as it was scanned.
      ground_truth: The label values of the case's release.
      metrics: The QC metrics, as stored under "figures" in `prepared.json`.
      qc_image: A PNG file.
      failures: The QC checks that failed. Each is a reason to refuse the case.
    """

    grid: Grid
    original_grid: Grid
    images: Mapping[str, Values]
    ground_truth: np.ndarray | None
    mask: Mask | None
    transforms: Mapping[str, sitk.Transform]
    metrics: Mapping[str, Any]
    qc_image: bytes
    failures: list[str]

    @property
    def is_usable(self) -> bool:
        """Whether every sequence has nonzero voxels."""
        return all(values.any() for values in self.images.values())


def prepare_case(case: RawCase, options: PreparationOptions) -> PreparedCase:
    """Returns the prepared `case`, even if QC fails. Raises a UserError for an unusable input."""
    names = [name for name in REFERENCE_ORDER if name in case.images]
    scans = threads.prefetch_map(lambda name: inputs.read_image(case, name), names)
    aligned = align_scans(dict(zip(names, scans, strict=True)))
    mask, mask_source, mask_failures = _find_mask(case, aligned, keep_skull=options.keep_skull)
    foreground = aligned.view_mask if options.keep_skull else mask
    fractions = coverage.measure_coverage(aligned, mask)
    cut_area_cm2 = coverage.measure_cut_area(mask, aligned.view_mask)
    failures = [
        f"the registration of its {name} to its {case.reference} has failed: {result.failure}"
        for name, result in aligned.registrations.items()
        if result.failure
    ]
    failures += [f"its brain mask ({mask_source}) has failed: {text}" for text in mask_failures]
    failures += _find_coverage_failures(case, aligned, mask, fractions, cut_area_cm2)
    metrics: dict[str, Any] = {
        "reference": case.reference,
        "series": {name: series.number for name, series in case.series.items()},
        "mask": mask_source,
        "brain_ml": None
        if options.keep_skull
        else round(images.measure_volume_ml(mask, aligned.grid)),
        "cut_off_cm2": cut_area_cm2,
        "reference_covered": round(fractions[case.reference], 3),
        "sequences": {
            name: {
                "moved_mm": round(result.displacement_mm, 1),
                "agreement": round(result.similarity, 3),
                "covered": round(fractions[name], 3),
            }
            for name, result in aligned.registrations.items()
        },
    }

    ground_truth = None
    if case.ground_truth:
        labels, truth_grid, sequence = inputs.read_truth(case, aligned.scan_grids, options.truth_on)
        transform = aligned.get_transform(sequence)
        ground_truth = masks.resample_labels(labels, truth_grid, aligned.grid, transform)
        outside = masks.measure_fraction_outside(
            labels, truth_grid, foreground, aligned.grid, transform
        )
        metrics |= {"truth_on": sequence, "truth_outside": round(outside, 4)}
        if outside > MAX_TRUTH_OUTSIDE:
            failures.append(
                f"{outside:.0%} of its truth lies outside its brain mask ({mask_source})"
            )

    box = find_bounding_box(
        foreground if ground_truth is None else foreground | (ground_truth > 0), MARGIN_MM
    )
    grid = images.crop_grid(aligned.grid, box)
    values = {name: np.where(foreground[box], v[box], 0) for name, v in aligned.values.items()}
    valid_mask = None if mask_failures or options.keep_skull else mask
    return PreparedCase(
        grid=grid,
        original_grid=aligned.scan_grids[case.reference],
        images=values,
        ground_truth=None if ground_truth is None else ground_truth[box],
        mask=None if options.keep_skull else mask[box],
        transforms={name: aligned.get_transform(name) for name in values},
        metrics=metrics,
        qc_image=qc_image.render_qc_image(*deface_case(aligned, valid_mask), mask, ground_truth),
        failures=failures or _check_result(case, values, grid, keep_skull=options.keep_skull),
    )


def _find_mask(
    case: RawCase, aligned: AlignedCase, *, keep_skull: bool
) -> tuple[Mask, str, list[str]]:
    """Returns the brain mask, its source, and its QC failures."""
    if aligned.is_stripped and (keep_skull or not case.mask):
        return aligned.rough_brain_mask, "already stripped", []
    if keep_skull:
        return aligned.rough_brain_mask, "skull kept", []
    if case.mask:
        mask = aligned.resample_mask(*inputs.read_brain_mask(case, aligned.scan_grids))
        source, failures = "your own", list[str]()
    else:
        usable = {n: v for n, v in aligned.values.items() if n not in aligned.failed_sequences}
        (mask, failures), source = brain_mask.extract_brain_mask(usable, aligned.grid), "deepbet"
    mask = mask & aligned.view_mask
    t1ce = None if aligned.is_stripped else aligned.values.get("t1ce")
    return mask, source, brain_mask.find_qc_failures(mask, aligned.grid, t1ce) or failures


def _find_coverage_failures(
    case: RawCase,
    aligned: AlignedCase,
    mask: Mask,
    fractions: Mapping[str, float],
    cut_area_cm2: int,
) -> list[str]:
    failures = []
    for name, fraction in fractions.items():
        is_reference = name == case.reference
        is_cut = cut_area_cm2 > 0 if is_reference else fraction < 0.99
        if is_cut and name in case.series and case.series[name].corrupt_file_count:
            failures.append(f"its {name} lacks a part of the brain; export it again")
        elif fraction < coverage.MIN_COVERAGE and name not in aligned.failed_sequences:
            failures.append(f"its {name} covers only {fraction:.0%} of the brain")
        elif is_reference and coverage.is_cut_near_centre(mask, aligned.view_mask):
            failures.append(f"its {name} covers under {coverage.MIN_COVERAGE:.0%} of the brain")
    return failures


def _check_result(
    case: RawCase, values: Mapping[str, Values], grid: Grid, *, keep_skull: bool
) -> list[str]:
    """Returns the errors for which the other commands would refuse the prepared case."""
    oriented = {name: grid.orient_array(array) for name, array in values.items()}
    if not keep_skull and classify_anatomy(oriented.values(), grid.spacing) == "head":
        return ["its brain mask has failed: it leaves the skull"]
    scan, origins = Scan(grid, oriented, None), {name: f"its {name}" for name in values}
    try:
        examine_scan(scan, case.release.scheme, trust_names=case.trust_names, paths=origins)
    except UserError as error:
        return [str(error)]
    return []
