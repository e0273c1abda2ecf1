"""Aggregates one region's lesions, histograms and agreement over cases and seeds.

A row has one case's "patient" and scores, and may have "lesions" (each a `LesionRecord`) and a
"histogram". An estimate NAME comes with NAME_low and NAME_high: its 95% interval over patients.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from brats_jax.scoring import statistics
from brats_jax.scoring.calibration import BIN_COUNT
from brats_jax.scoring.metrics import AGREEMENT

Rows = Sequence[Mapping[str, Any]]
Records = list[dict[str, Any]]


def summarise_lesion_sizes(rows: Rows) -> Records:
    """Returns the recall and the mean Dice of the true lesions in each decade of volume.

    A missed lesion has a Dice of 0. The first decade includes everything smaller.
    """
    lesions = [(i, *lesion) for i, row in enumerate(rows) for lesion in row.get("lesions", ())]
    if not lesions:
        return []
    row_indices, volumes, statuses, dice = map(np.array, zip(*lesions, strict=True))
    decades = np.log10(np.maximum(volumes, 1)).astype(int)

    def sum_lesions(values: np.ndarray) -> Float[np.ndarray, "row decade"]:
        sums = np.zeros((len(rows), decades.max() + 1))
        np.add.at(sums, (row_indices, decades), values)
        return sums

    true_counts, patients = sum_lesions(statuses != "fp"), [row["patient"] for row in rows]
    recall = statistics.estimate_ratios(sum_lesions(statuses == "tp"), true_counts, patients)
    patient_counts = np.count_nonzero(statistics.sum_by_patient(true_counts, patients), axis=0)
    # If all lesions or none are found, every resample agrees. This is then the exact bound.
    bound = (statistics.SIGNIFICANCE / 2) ** (1 / np.maximum(patient_counts, 1))
    is_extreme = [recall.value == 0, recall.value == 1]
    recall = recall._replace(
        low=np.select(is_extreme, [0, bound], recall.low),
        high=np.select(is_extreme, [1 - bound, 1], recall.high),
    )
    upper_edges = 10 ** np.arange(1, decades.max() + 2)
    records = _make_records(
        from_mm3=np.r_[0, upper_edges[:-1]],
        to_mm3=upper_edges,
        patients=patient_counts,
        **{
            f"lesion_{s}": sum_lesions(statuses == s).sum(0).astype(int) for s in ("tp", "fp", "fn")
        },
        recall=recall,
        dice=statistics.estimate_ratios(sum_lesions(dice), true_counts, patients),
    )
    return [records[decade] for decade in np.unique(decades)]


def summarise_reliability(rows: Rows) -> Records:
    """Returns each bin's mean probability, and the fraction of its voxels that are true."""
    if not (rows := [row for row in rows if "histogram" in row]):
        return []
    counts, probability_sums, true_counts = _stack_histograms(rows)
    records = _make_records(
        probability=probability_sums.sum(0) / np.maximum(counts.sum(0), 1),
        voxel_count=counts.sum(0).astype(int),
        frequency=statistics.estimate_ratios(true_counts, counts, [r["patient"] for r in rows]),
    )
    return [record for record in records if record["voxel_count"]]


def sweep_thresholds(rows: Rows) -> Records:
    """Returns the cases' mean Dice, sensitivity and PPV at each inner edge of the histogram.

    They follow `compute_overlap_scores`, and a case with an empty histogram is a miss.
    """
    if not (rows := [row for row in rows if "histogram" in row]):
        return []
    counts, _, true_counts = _stack_histograms(rows)
    predicted, overlap = (x[:, :0:-1].cumsum(1)[:, ::-1] for x in (counts, true_counts))
    true = true_counts.sum(1, keepdims=True)
    is_empty_match = (predicted + true == 0) & counts.any(1, keepdims=True)

    def compute_ratio(denominator: np.ndarray) -> Float[np.ndarray, "row threshold"]:
        return np.where(is_empty_match, 1, overlap / np.maximum(denominator, 1))

    dice = compute_ratio((predicted + true) / 2)
    return _make_records(
        threshold=np.arange(1, BIN_COUNT) / BIN_COUNT,
        dice=statistics.estimate_ratios(dice, np.ones_like(dice), [r["patient"] for r in rows]),
        sensitivity=compute_ratio(true).mean(0),
        ppv=compute_ratio(predicted).mean(0),
    )


def compute_risk_coverage(rows: Rows) -> Records:
    """Returns the risk, 1 - Dice, of the cases with the highest agreement at each coverage.

    "optimal_risk" is that of the cases with the highest Dice.
    """
    agreement, risks = _get_agreement_and_risks(rows)
    # Cases with equal agreement are in no order, so each gets their mean risk.
    _, group, sizes = np.unique(-agreement, return_inverse=True, return_counts=True)
    ranked_risks = np.repeat(np.bincount(group, risks) / sizes, sizes)
    kept_counts = np.arange(1, len(risks) + 1)
    return _make_records(
        coverage=kept_counts / max(len(risks), 1),
        min_pairwise_dice=np.sort(agreement)[::-1],
        risk=ranked_risks.cumsum() / kept_counts,
        optimal_risk=np.sort(risks).cumsum() / kept_counts,
    )


def summarise_ranking(rows: Rows) -> dict[str, float]:
    """Returns how well the agreement ranks the cases' Dice, or nothing if either is constant.

    The keys are Spearman's correlation, and the area under the curve of risk against coverage for
    the order by agreement, for the optimal order and for a random one.
    """
    agreement, risks = _get_agreement_and_risks(rows)
    if min(len({*agreement}), len({*risks})) < 2:
        return {}
    ranks = [_rank_values(agreement), _rank_values(-risks)]
    curve = compute_risk_coverage(rows)
    return {
        "spearman": float(np.corrcoef(ranks)[0, 1]),
        "aurc": float(np.mean([record["risk"] for record in curve])),
        "optimal_aurc": float(np.mean([record["optimal_risk"] for record in curve])),
        "random_aurc": float(risks.mean()),
    }


def _get_agreement_and_risks(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    rows = [row for row in rows if not math.isnan(row.get(AGREEMENT, math.nan))]
    return np.array([row[AGREEMENT] for row in rows]), np.array([1 - row["dice"] for row in rows])


def _rank_values(values: Float[np.ndarray, " case"]) -> Float[np.ndarray, " case"]:
    """Ties get their mean rank. Importing SciPy's function would cost as much as scoring a case."""
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (sizes.cumsum() - (sizes - 1) / 2)[group]


def _stack_histograms(rows: Rows) -> Float[np.ndarray, "3 row bin"]:
    return np.array([row["histogram"] for row in rows]).transpose(2, 0, 1)


def _make_records(**columns: np.ndarray | statistics.Estimates) -> Records:
    """Returns a record for each index of `columns`, in which estimates become three values."""
    lists: dict[str, list[float]] = {}
    for name, column in columns.items():
        arrays = column if isinstance(column, statistics.Estimates) else [column]
        lists |= {name + s: x.tolist() for s, x in zip(("", "_low", "_high"), arrays, strict=False)}
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
