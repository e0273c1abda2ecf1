"""Reads a case again to render it, so that scoring does not have to keep volumes in memory."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from brats_jax.data.cases import Case
from brats_jax.data.checks.skull import classify_anatomy
from brats_jax.data.grids import Grid
from brats_jax.data.label_mappings import translate_labels
from brats_jax.data.scans import Labels, Scan, read_ground_truth, read_labels, read_scan
from brats_jax.errors import UserError
from brats_jax.labels import LabelSchema, Release
from brats_jax.reporting import overlays
from brats_jax.reporting.background_slices import DEFACING_NOTE, BackgroundSlices
from brats_jax.reporting.case_selection import RenderError
from brats_jax.reporting.case_views import RegionResult, encode_case
from brats_jax.reporting.caveats import ScoreRow
from brats_jax.reporting.pages import JsonObject
from brats_jax.runtime.storage import decode_filename
from brats_jax.scoring.failures import find_lesion_errors
from brats_jax.scoring.overlap import Mask, compute_overlap_scores
from brats_jax.scoring.rules import get_rules
from brats_jax.scoring.scores import clear_ignored_voxels, get_tissue_mask, has_ignored_voxels

_IGNORED_NOTE = "Neither mask is drawn where the ground truth has the ignore label."
_ONE_TO_ONE_NOTE = (
    "These rules match lesions one to one. Where a lesion overlaps two on the other side, the "
    "second of those is false or missed."
)


class ScoredPrediction(NamedTuple):
    """A prediction's file, and its scores by region."""

    path: Path | None  # None if it was scored as a miss.
    label_mapping: Release | None  # None if it is that of the ground truth.
    scores: Mapping[str, ScoreRow]


def render_scored_case(
    case: Case, predictions: Mapping[str, ScoredPrediction], year: str | None
) -> JsonObject:
    """Returns the viewer's data for `case` and each method's prediction, by the rules of `year`."""
    scan, schema, rules = (
        read_ground_truth(case),
        case.release.scheme,
        get_rules(case.release, year),
    )
    if (ground_truth := scan.ground_truth) is None:
        raise RenderError("--data has no ground truth for them.")
    labels = {
        name: clear_ignored_voxels(_read_prediction(case, prediction, scan.grid), ground_truth)
        for name, prediction in predictions.items()
    }
    notes = [_IGNORED_NOTE] if has_ignored_voxels(ground_truth) else []
    ground_truth = clear_ignored_voxels(ground_truth, ground_truth)
    lesions = functools.reduce(np.bitwise_or, labels.values(), ground_truth) > 0
    try:
        scan = _read_images(case)
    except UserError:  # Scores need no images. The message has paths, which can name the patient.
        notes.append("The images could not be read. `brats-jax check` gives the cause.")
    background = _make_background(scan, lesions)
    scored_regions = next(iter(predictions.values())).scores

    def get_region_masks(volume: Labels) -> dict[str, Mask]:
        return {
            name: get_tissue_mask(volume[background.box], schema.tissues, region.tissues)
            for name, region in rules.regions.items()
            if name in scored_regions
        }

    truth_masks, results = get_region_masks(ground_truth), {}
    for name, prediction in predictions.items():
        masks = get_region_masks(labels[name])
        _check_scores_match(name, prediction, masks, truth_masks)
        errors = find_lesion_errors(labels[name], ground_truth, schema.tissues, scan.grid, rules)
        results[name] = {r: RegionResult(masks[r], errors[r], prediction.scores[r]) for r in masks}
        if not prediction.path:
            notes.append(f"{name}: no usable file.")
    if background.is_defaced:
        notes.append(DEFACING_NOTE)
    if rules.year == "2026":
        notes.append(_ONE_TO_ONE_NOTE)
    if not case.images:
        notes.append("The data has no images, so there are only labels.")
    return encode_case(background, truth_masks, results) | {"notes": notes}


def render_prediction(
    case: Case, labels: Labels, schema: LabelSchema, volumes_ml: Mapping[str, float]
) -> bytes:
    """Returns a PNG of `labels` over the images of `case`, with each region's volume.

    `labels` are tissue indices of `schema`, on the scan's oriented grid.
    """
    background = _make_background(_read_images(case, schema), labels > 0)
    regions = {region: schema.get_mask(labels, region) for region in schema.region_names}
    legend = [f"{region} {volume:.2f} ml" for region, volume in volumes_ml.items()]
    title = decode_filename(case.id)
    if background.is_defaced:
        title += " (only near lesions, so that no face is visible)"
    return overlays.render_case(background, regions, title, legend)


def _read_images(case: Case, schema: LabelSchema | None = None) -> Scan:
    sequences = [name for name in case.images if not schema or name in schema.sequences]
    return read_scan(
        dataclasses.replace(case, trust_names=True), sorted(sequences), with_ground_truth=False
    )


def _make_background(scan: Scan, lesions: Mask) -> BackgroundSlices:
    # `read_scan` sets the anatomy only where the labels are known to be of the head.
    anatomy = scan.anatomy or classify_anatomy(scan.images.values(), scan.grid.spacing)
    return BackgroundSlices(scan.images, lesions, scan.grid.spacing, is_stripped=anatomy == "brain")


def _read_prediction(case: Case, prediction: ScoredPrediction, grid: Grid) -> Labels:
    if not prediction.path:
        return np.zeros(grid.oriented_shape, np.uint8)
    label_mapping = prediction.label_mapping or case.release
    labels = read_labels(prediction.path, label_mapping, grid)
    return translate_labels(labels, label_mapping.scheme, case.release.scheme)


def _check_scores_match(
    method: str,
    prediction: ScoredPrediction,
    masks: Mapping[str, Mask],
    ground_truth: Mapping[str, Mask],
) -> None:
    """Raises `RenderError` unless `masks` and `ground_truth` reproduce the stored Dice."""

    def has_same_dice(region: str) -> bool:
        dice = compute_overlap_scores(masks[region], ground_truth[region])["dice"]
        stored_dice = prediction.scores[region]["dice"]
        return not prediction.path or math.isclose(dice, stored_dice, abs_tol=2e-6)

    if ground_truth.keys() != prediction.scores.keys() or not all(map(has_same_dice, ground_truth)):
        raise RenderError(
            f"The files no longer give the Dice of {method}: its predictions, the data or the "
            "release differ. Evaluate again."
        )
