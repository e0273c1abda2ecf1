"""The lesion scores of 2026: connected components, matched one to one to maximise summed Dice."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from brats_jax.scoring import surfaces
from brats_jax.scoring.lesions import LesionIds
from brats_jax.scoring.metrics import LESION_MEANS
from brats_jax.scoring.pairs import LesionMatches, RegionPair

MIN_MATCH_DICE = 1e-6
DETECTION_DICE = 0.2  # Of a metastasis that counts as detected.
MAX_DENSE_COST_ENTRIES = 4_000_000  # True times predicted lesions.


class Assignment(NamedTuple):
    """Matched pairs of lesion ids, with the Dice of each."""

    ground_truth: LesionIds
    predicted: LesionIds
    dice: Float[np.ndarray, " lesion"]


def match_lesions(pair: RegionPair, matches: Assignment | None = None) -> LesionMatches:
    """Returns the matches of `pair`, reusing the assignment `matches` if it is given."""
    matches = matches or _assign_lesions(pair)
    unmatched = np.setdiff1d(pair.predicted.ids, matches.predicted)
    return LesionMatches(
        matches.ground_truth,
        matches.dice,
        unmatched,
        np.setdiff1d(pair.ground_truth.ids, matches.ground_truth),
    )


def compute_lesion_scores(
    pair: RegionPair, min_volume_mm3: float, *, metastases: bool
) -> dict[str, float]:
    """Returns the lesion-wise means, counts and leaderboard columns of `pair`.

    The means cover false positives and the true lesions of at least `min_volume_mm3`.
    `metastases` selects the leaderboard columns of that task.
    """
    matches, truth_ids = _assign_lesions(pair), pair.ground_truth.ids
    counts = match_lesions(pair, matches).counts
    tp_count, fp_count, fn_count = counts.values()
    large = truth_ids[pair.get_true_volumes(truth_ids) >= min_volume_mm3]
    scores = _average_lesion_scores(pair, matches, large, fp_count, tolerance=1.0) | {
        **counts,
        "leaderboard_lesion_f1": _compute_f1(tp_count, fp_count, fn_count, undefined=math.nan),
    }
    if metastases:
        return scores | _compute_metastasis_leaderboard(pair, matches, large, fp_count)
    return scores | _compute_region_leaderboard(pair, tp_count)


def _assign_lesions(pair: RegionPair) -> Assignment:
    id_pairs, overlap_sizes = pair.overlaps
    truth_ids, predicted = id_pairs.T
    dice = (
        2 * overlap_sizes / (pair.ground_truth.sizes[truth_ids] + pair.predicted.sizes[predicted])
    )
    candidates = Assignment(
        *(column[dice >= MIN_MATCH_DICE] for column in (truth_ids, predicted, dice))
    )
    partner = _solve_assignment(candidates, len(pair.ground_truth.ids), len(pair.predicted.ids))
    is_assigned = partner[candidates.ground_truth - 1] == candidates.predicted - 1
    return Assignment(*(column[is_assigned] for column in candidates))


def _solve_assignment(
    candidates: Assignment, row_count: int, column_count: int
) -> Int[np.ndarray, " true"]:
    """Returns each true lesion's column. An unmatched one gets a column that is no candidate."""
    # These would add a tenth of a second to the start of every command that scores.
    from scipy import optimize, sparse

    cells = candidates.ground_truth - 1, candidates.predicted - 1
    if row_count * column_count <= MAX_DENSE_COST_ENTRIES:
        # The cost matrix of panoptica, so that ties are broken in the same way.
        costs = np.full((row_count, column_count), 1 + MIN_MATCH_DICE)
        costs[cells] = 1 - candidates.dice
        paired, partners = optimize.linear_sum_assignment(costs)
    else:
        # An extra column lets each true lesion stay unmatched. A cost of 0 would be no edge.
        edges = sparse.coo_array((2 - candidates.dice, cells), (row_count, column_count))
        graph = sparse.hstack(
            [edges, (2 + MIN_MATCH_DICE) * sparse.eye_array(row_count)], format="csr"
        )
        paired, partners = sparse.csgraph.min_weight_full_bipartite_matching(graph)
    partner = np.full(row_count, -1)
    partner[paired] = partners
    return partner


def _average_lesion_scores(
    pair: RegionPair, matches: Assignment, counted_ids: LesionIds, fp_count: int, tolerance: float
) -> dict[str, float]:
    scores = []
    for i in np.flatnonzero(np.isin(matches.ground_truth, counted_ids)):
        forward, backward = pair.voxel_distances.measure_distances(
            matches.predicted[[i]], matches.ground_truth[[i]]
        )
        nsd = surfaces.compute_surface_dice(forward, backward, tolerance)
        scores.append((matches.dice[i], surfaces.compute_pooled_hd95(forward, backward), nsd))
    return pair.average_lesion_scores(
        scores, failure_count=len(counted_ids) - len(scores) + fp_count
    )


def _compute_f1(tp_count: int, fp_count: int, fn_count: int, undefined: float) -> float:
    total = 2 * tp_count + fp_count + fn_count
    return 2 * tp_count / total if total else undefined


def _compute_region_leaderboard(pair: RegionPair, tp_count: int) -> dict[str, float]:
    """The portal's whole-region scores. They ignore the spacing, and skip two empty masks."""
    predicted_size, true_size = len(pair.predicted.voxels), len(pair.ground_truth.voxels)
    if tp_count:
        unit_pair = pair.replace_spacing((1.0, 1.0, 1.0))
        forward, backward = unit_pair.voxel_distances.get_region_distances()
        dice = 2 * pair.overlaps[1].sum() / (predicted_size + true_size)
        hd95 = surfaces.compute_pooled_hd95(forward, backward)
        nsd = surfaces.compute_surface_dice(forward, backward, 0.5)
    elif predicted_size or true_size:
        dice, hd95, nsd = 0.0, pair.penalty, 0.0
    else:
        dice = hd95 = nsd = math.nan
    return {"leaderboard_dice": dice, "leaderboard_hd95": hd95, "leaderboard_nsd": nsd}


def _compute_metastasis_leaderboard(
    pair: RegionPair, matches: Assignment, large: LesionIds, fp_count: int
) -> dict[str, float]:
    """The portal's scores. It reverses the spacing, and skips a case without a large lesion."""
    means = dict.fromkeys(LESION_MEANS, math.nan)
    if len(large):
        reversed_pair = pair.replace_spacing(pair.spacing[::-1])
        means = _average_lesion_scores(
            reversed_pair, matches, large, fp_count, tolerance=min(pair.spacing)
        )
    scores = {f"leaderboard_{name}": value for name, value in means.items()}

    detected = matches.ground_truth[matches.dice >= DETECTION_DICE]
    small = np.setdiff1d(pair.ground_truth.ids, large)
    for size, lesions in (("large", large), ("small", small)):
        tp_count = int(np.isin(lesions, detected).sum())
        fn_count = len(lesions) - tp_count
        counts = {
            "tp": tp_count,
            "fn": fn_count,
            "f1": _compute_f1(tp_count, fp_count, fn_count, undefined=0.0),
        }
        if size == "small" and not len(lesions):
            counts = dict.fromkeys(counts, math.nan)
        scores |= {f"leaderboard_{size}_{name}": value for name, value in counts.items()}
    return scores
