"""The lesion scores of 2023 and 2024: a true lesion matches all that overlaps its dilation."""

import math

import numpy as np

from brats_jax.scoring import surfaces
from brats_jax.scoring.lesions import Lesions
from brats_jax.scoring.octree import Octree
from brats_jax.scoring.pairs import LesionMatches, RegionPair
from brats_jax.scoring.surfaces import Surface

TOLERANCES_MM = (1.0, 0.5)


def match_lesions(pair: RegionPair, min_volume_mm3: float) -> LesionMatches:
    """Returns the matches of `pair`, without true lesions of at most `min_volume_mm3`."""
    predicted, ground_truth = pair.predicted, pair.ground_truth
    truth_ids, predicted_ids = pair.dilated_overlaps.T
    id_pairs, overlap_sizes = pair.overlaps
    intersection = np.bincount(id_pairs[:, 0], overlap_sizes, len(ground_truth.sizes))
    matched_sizes = np.bincount(truth_ids, predicted.sizes[predicted_ids], len(ground_truth.sizes))
    counted_ids = ground_truth.ids[pair.get_true_volumes(ground_truth.ids) > min_volume_mm3]
    matched_ids = np.intersect1d(counted_ids, truth_ids)
    dice = (
        2
        * intersection[matched_ids]
        / (ground_truth.sizes[matched_ids] + matched_sizes[matched_ids])
    )
    return LesionMatches(
        matched_ids,
        dice,
        np.setdiff1d(predicted.ids, predicted_ids),
        np.setdiff1d(counted_ids, truth_ids),
    )


def compute_lesion_scores(
    pair: RegionPair, min_volume_mm3: float, *, penalise_false_positives: bool = True
) -> dict[str, float]:
    """Returns the lesion-wise means and counts of `pair`.

    The means cover the true lesions above `min_volume_mm3`, and the false positives if
    `penalise_false_positives` is set.
    """
    matches, contacts = match_lesions(pair, min_volume_mm3), pair.dilated_overlaps
    first_match = np.searchsorted(contacts[:, 0], np.arange(len(pair.ground_truth.sizes) + 1))
    scores, scores_at_half_mm = [], []
    for lesion_id, dice in zip(matches.true_positives, matches.dice, strict=True):
        match = contacts[first_match[lesion_id] : first_match[lesion_id + 1], 1]
        lesion = np.array([lesion_id])
        hd95 = pair.corner_distances.compute_area_hd95(match, lesion)
        nsd, nsd_at_half_mm = pair.voxel_distances.compute_surface_dice(
            match, lesion, TOLERANCES_MM
        )
        scores.append((dice, hd95, nsd))
        scores_at_half_mm.append((dice, hd95, nsd_at_half_mm))

    failure_count = len(matches.false_negatives)
    if penalise_false_positives:
        failure_count += len(matches.false_positives)
    means = pair.average_lesion_scores(scores, failure_count)
    mean_nsd = pair.average_lesion_scores(scores_at_half_mm, failure_count)["lesion_nsd"]
    return means | matches.counts | {"leaderboard_lesion_nsd_05": mean_nsd}


def compute_leaderboard_scores(pair: RegionPair) -> dict[str, float]:
    """Returns the whole-region scores of `pair` as the organisers' 2024 code does, with its bugs.

    That code removes small predicted lesions first. It also passes lesion ids to functions that
    expect masks, so sensitivity, specificity and HD95 are wrong once an id exceeds 1.
    """
    predicted, ground_truth = pair.predicted, pair.ground_truth
    predicted_size, true_size = predicted.sizes.sum(), ground_truth.sizes.sum()
    id_pairs, overlap_sizes = pair.overlaps
    if predicted_size and true_size:
        dice = 2 * overlap_sizes.sum() / (predicted_size + true_size)
        hd95 = _compute_hd95_of_ids(pair)
        nsd = pair.voxel_distances.compute_surface_dice(
            predicted.ids, ground_truth.ids, TOLERANCES_MM
        )
    elif predicted_size or true_size:
        dice, hd95, nsd = 0.0, pair.penalty, [0.0, 0.0]
    else:
        dice, hd95, nsd = 1.0, 0.0, [1.0, 1.0]

    intersection = overlap_sizes[(id_pairs == 1).all(axis=1)].sum()
    first_lesions_size = predicted.sizes[1:2].sum() + ground_truth.sizes[1:2].sum() - intersection
    negatives = math.prod(pair.grid_shape) - first_lesions_size
    false_positives = _sum_lesion_ids(predicted) - intersection
    sensitivity = (
        intersection / _sum_lesion_ids(ground_truth) if true_size else float(not predicted_size)
    )
    return {
        "leaderboard_dice": dice,
        "leaderboard_sensitivity": sensitivity,
        "leaderboard_specificity": negatives / (negatives + false_positives) if negatives else 0.0,
        "leaderboard_hd95": hd95,
        "leaderboard_nsd": nsd[0],
        "leaderboard_nsd_05": nsd[1],
    }


def _sum_lesion_ids(lesions: Lesions) -> int:
    return int(lesions.sizes @ np.arange(len(lesions.sizes)))


def _compute_hd95_of_ids(pair: RegionPair) -> float:
    """Ids above 1 overflow the corner codes, which turns a lesion's interior into surface."""
    if pair.predicted.ids.max() == pair.ground_truth.ids.max() == 1:
        return pair.corner_distances.compute_area_hd95(pair.predicted.ids, pair.ground_truth.ids)

    def extract_surface(lesions: Lesions) -> Surface:
        volume = np.zeros(lesions.mask.shape, np.uint8)
        volume.put(lesions.voxels, lesions.get_ids_at(lesions.voxels).astype(np.uint8))
        return surfaces.extract_corner_surface(volume, pair.spacing)

    def compute_directed_hd95(source: Surface, target: Surface) -> float:
        is_off_target = ~np.isin(source.grid_indices, target.grid_indices, kind="table")
        target_area = (
            surfaces.HD95_FRACTION * source.areas.sum() - source.areas[~is_off_target].sum()
        )
        if target_area <= 0:
            return 0.0
        tree = surfaces.build_search_tree(target.points)
        one_group = np.zeros(np.count_nonzero(is_off_target), int)
        spacing = float(np.median(pair.spacing))
        octree = Octree(
            source.points.compress(is_off_target, axis=0),
            source.areas[is_off_target],
            one_group,
            spacing,
        )
        return octree.compute_area_percentile(
            one_group[:1], lambda points: tree.query(points)[0], target_area
        )

    predicted, ground_truth = extract_surface(pair.predicted), extract_surface(pair.ground_truth)
    if not (len(predicted.points) and len(ground_truth.points)):  # The ids were multiples of 256.
        return pair.penalty
    return max(
        compute_directed_hd95(predicted, ground_truth),
        compute_directed_hd95(ground_truth, predicted),
    )
