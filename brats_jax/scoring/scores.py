"""Computes the metrics of one case that need only its labels."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, UInt8

from brats_jax.data.grids import Box, find_bounding_box
from brats_jax.errors import make_unknown_name_error
from brats_jax.labels import BACKGROUND, IGNORE_INDEX, Release
from brats_jax.scoring import by_dilation, one_to_one, surfaces
from brats_jax.scoring.lesions import Lesions
from brats_jax.scoring.metrics import COUNTS, METRICS
from brats_jax.scoring.overlap import Mask, compute_overlap_scores
from brats_jax.scoring.pairs import LesionMatches, LesionRecord, RegionPair
from brats_jax.scoring.rules import RegionRules, Rules, get_rules
from brats_jax.scoring.surfaces import Spacing

Labels = UInt8[np.ndarray, "depth height width"]
Scores = dict[str, float]
NSD_TOLERANCE_MM = 1 + 1e-6  # Spacings are stored in single precision.


class RegionScores(NamedTuple):
    """All `METRICS` of a region and then its `leaderboard_` columns, and the lesions they count."""

    scores: Scores
    lesions: list[LesionRecord]


def score_regions(
    predicted: Labels | None,
    ground_truth: Labels,
    tissues: Sequence[str],
    spacing: Sequence[float],
    rules: Rules,
) -> dict[str, RegionScores]:
    """Returns the scores and the lesions of each region of `rules`.

    Args:
      predicted: Indices into `tissues`, in the file's own voxel order, on which the organisers'
        scores depend. None is a miss in every region.
      ground_truth: The ground truth, in the same form. Voxels of `IGNORE_INDEX` are not scored.
      tissues: The name of each label.
      spacing: The voxel size in millimetres.
      rules: The regions and the definition of a lesion.
    """
    if predicted is None:
        empty = score_regions(np.zeros_like(ground_truth), ground_truth, tissues, spacing, rules)
        diagonal = _compute_diagonal(ground_truth.shape, spacing)
        penalty = rules.get_penalty(ground_truth.shape)
        return {
            name: RegionScores(_convert_to_miss(scores, diagonal, penalty), lesions)
            for name, (scores, lesions) in empty.items()
        }

    voxel_count = ground_truth.size
    if has_ignored_voxels(ground_truth):
        voxel_count -= int(np.count_nonzero(ground_truth == IGNORE_INDEX))
    results = {}
    for name, pair, _ in make_region_pairs(predicted, ground_truth, tissues, spacing, rules):
        region = rules.regions[name]
        scores = _compute_region_scores(pair, voxel_count)
        scores |= _compute_challenge_scores(pair, region, rules)
        lesions = pair.list_lesions(match_lesions(pair, region, rules))
        results[name] = RegionScores(_order_scores(scores), lesions)
    return results


def score_labels(
    predicted: Labels | None,
    ground_truth: Labels,
    tissues: Sequence[str],
    spacing: Sequence[float],
    rules: Rules,
) -> dict[str, Scores]:
    """Returns each region's scores from `score_regions`, which has the same parameters."""
    regions = score_regions(predicted, ground_truth, tissues, spacing, rules)
    return {name: region.scores for name, region in regions.items()}


def has_ignored_voxels(labels: Labels) -> bool:
    """Returns whether any of `labels` is `IGNORE_INDEX`, the largest value of their type."""
    return labels.max(initial=0) == IGNORE_INDEX


def clear_ignored_voxels(labels: Labels, ground_truth: Labels) -> Labels:
    """Returns `labels` with background wherever they or `ground_truth` are `IGNORE_INDEX`."""
    if not (has_ignored_voxels(ground_truth) or has_ignored_voxels(labels)):
        return labels
    return labels * (np.maximum(labels, ground_truth) != IGNORE_INDEX)


def get_tissue_mask(
    labels: UInt8[np.ndarray, "*voxel"], tissues: Sequence[str], selected: Sequence[str]
) -> Bool[np.ndarray, "*voxel"]:
    """Returns where `labels`, which index `tissues`, are any of the `selected` tissues."""
    mask = np.zeros_like(labels, bool)
    for tissue in selected:
        mask |= labels == tissues.index(tissue)
    return mask


def make_region_pairs(
    predicted: Labels,
    ground_truth: Labels,
    tissues: Sequence[str],
    spacing: Sequence[float],
    rules: Rules,
) -> Iterator[tuple[str, RegionPair, Box]]:
    """Yields each region's name, its lesions and their crop. `score_regions` has the inputs."""
    predicted, ground_truth = (
        clear_ignored_voxels(labels, ground_truth) for labels in (predicted, ground_truth)
    )
    grid_shape, spacing = ground_truth.shape, _round_spacing(spacing)
    margin = max(region.dilation for region in rules.regions.values())
    box = find_bounding_box(predicted | ground_truth, margin)
    find_predicted, find_true = (
        _make_lesion_finder(labels[box], tissues, rules) for labels in (predicted, ground_truth)
    )

    def get_predicted_lesions(region: RegionRules) -> Lesions:
        if not _removes_small_lesions(rules):
            return find_predicted(region.tissues, 0)
        # Here the organisers count voxels, and cubic millimetres only for radiotherapy.
        max_voxel_count = region.min_size / (math.prod(spacing) if rules.task == "men-rt" else 1)
        return find_predicted(region.tissues, region.dilation).remove_small_lesions(max_voxel_count)

    def get_true_lesions(region: RegionRules) -> Lesions:
        return find_true(region.tissues, region.dilation)

    for name, region in rules.regions.items():
        lesions = (
            _merge_lesions(region, get_predicted_lesions),
            _merge_lesions(region, get_true_lesions),
        )
        yield name, RegionPair(*lesions, spacing, grid_shape, rules.get_penalty(grid_shape)), box


def match_lesions(pair: RegionPair, region: RegionRules, rules: Rules) -> LesionMatches:
    """Returns the matches that the lesion counts of `pair` come from, for `region` of `rules`."""
    if rules.year == "2026":
        return one_to_one.match_lesions(pair)
    return by_dilation.match_lesions(pair, region.min_size)


def score_masks(
    predicted: Mask | None,
    ground_truth: Mask,
    spacing: Sequence[float],
    release: Release,
    year: str | None = None,
    region: str | None = None,
) -> Scores:
    """Returns the scores of the mask `predicted` against `ground_truth`, with `spacing` in mm.

    The masks are scored as `region` (by default the whole tumour) of `release`, by the rules of
    `year`.
    """
    rules = get_rules(release, year)
    name = region or next(iter(rules.regions))
    if name not in rules.regions:
        raise make_unknown_name_error("region", name, rules.regions)
    single_region = dataclasses.replace(rules.regions[name], tissues=(name,), merged_through=())
    rules = dataclasses.replace(rules, regions={name: single_region})
    labels = None if predicted is None else predicted.astype(np.uint8)
    return score_labels(labels, ground_truth.astype(np.uint8), (BACKGROUND, name), spacing, rules)[
        name
    ]


def _make_lesion_finder(
    labels: Labels, tissues: Sequence[str], rules: Rules
) -> Callable[[tuple[str, ...], int], Lesions]:
    """Returns a cached function from a region's tissues and dilation to its lesions."""
    labels = np.ascontiguousarray(labels)

    @functools.cache
    def find_lesions(region_tissues: tuple[str, ...], dilation: int) -> Lesions:
        mask = get_tissue_mask(labels, tissues, region_tissues)
        return Lesions.from_mask(mask, dilation, last_axis_first=rules.year == "2026")

    return find_lesions


def _removes_small_lesions(rules: Rules) -> bool:
    """The organisers' 2024 code still scores pre-operative meningiomas as in 2023."""
    return rules.year == "2024" and rules.task != "men"


def _merge_lesions(region: RegionRules, get_lesions: Callable[[RegionRules], Lesions]) -> Lesions:
    lesions = get_lesions(region)
    for partner in region.merged_through:
        lesions = lesions.merge_through(get_lesions(partner))
    return lesions


def _compute_region_scores(pair: RegionPair, voxel_count: int) -> Scores:
    """Returns the whole-region scores by their standard definitions, under any rules."""
    predicted, ground_truth = pair.predicted.mask, pair.ground_truth.mask
    scores = compute_overlap_scores(predicted, ground_truth, voxel_count)
    if predicted.any() and ground_truth.any():
        forward, backward = pair.voxel_distances.get_region_distances()
        return scores | {
            "hd95": surfaces.compute_pooled_hd95(forward, backward),
            "hd95_area": pair.corner_distances.compute_region_area_hd95(),
            "nsd": surfaces.compute_surface_dice(forward, backward, NSD_TOLERANCE_MM),
        }
    if predicted.any() or ground_truth.any():
        diagonal = _compute_diagonal(pair.grid_shape, pair.spacing)
        return scores | {"hd95": diagonal, "hd95_area": pair.penalty, "nsd": 0.0}
    return scores | {"hd95": 0.0, "hd95_area": 0.0, "nsd": 1.0}


def _compute_challenge_scores(pair: RegionPair, region: RegionRules, rules: Rules) -> Scores:
    if rules.year == "2026":
        return one_to_one.compute_lesion_scores(
            pair, region.min_size, metastases=rules.task == "met"
        )
    penalise = (rules.year, rules.task) != ("2024", "men-rt")
    scores = by_dilation.compute_lesion_scores(
        pair, region.min_size, penalise_false_positives=penalise
    )
    if _removes_small_lesions(rules):
        return scores | by_dilation.compute_leaderboard_scores(pair)
    return {name: value for name, value in scores.items() if name in METRICS}


def _order_scores(scores: Scores) -> Scores:
    """Returns `scores` in column order, as Python numbers that JSON can hold."""
    names = dict.fromkeys([*METRICS, *scores])
    return {name: np.asarray(scores[name]).item() for name in names}


def _convert_to_miss(empty_scores: Scores, diagonal: float, penalty: float) -> Scores:
    """An empty prediction is right where the truth is empty too. A missing one never is."""
    miss = {name: penalty if "hd95" in name else 0.0 for name in empty_scores}
    counts = {name: empty_scores[name] for name in COUNTS}
    return miss | counts | {"hd95": diagonal, "specificity": 1.0}


def _compute_diagonal(shape: Sequence[int], spacing: Sequence[float]) -> float:
    return math.hypot(*np.multiply(shape, spacing))


def _round_spacing(spacing: Sequence[float]) -> Spacing:
    """A rotated grid's 1 mm comes out as 1.0000001, which would move lesions over a threshold."""
    rounded = np.round(spacing, 4)
    snapped = np.where(np.isclose(spacing, rounded, rtol=3e-7, atol=0), rounded, spacing)
    return tuple(snapped.astype(np.float32).tolist())
