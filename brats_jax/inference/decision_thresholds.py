"""`predict.thresholds`: validates and combines them, and fits them to held-out patients."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from brats_jax.data.scans import Labels
from brats_jax.errors import make_unknown_name_error
from brats_jax.inference.fusion import Thresholds, choose_labels
from brats_jax.inference.prediction import Prediction
from brats_jax.inference.tiles import Probabilities
from brats_jax.labels import IGNORE_INDEX, LabelSchema

CANDIDATES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.65, 0.8, 0.9)
NEUTRAL_THRESHOLD = 0.5
MIN_PATIENTS = 5  # With fewer, no outcome of the permutation test is significant.
MIN_GAIN = 0.005  # In the sum of the regions' Dice.
SIGNIFICANCE_LEVEL = 0.05
MAX_PERMUTATIONS = 2**12

Gains = Sequence[Sequence[float]]  # By region of `_list_fitted_regions`, and by candidate.


def validate_thresholds(thresholds: Thresholds, schema: LabelSchema) -> None:
    """Raises a `UserError` if `thresholds` has a region that `schema` lacks."""
    if unknown_regions := thresholds.keys() - set(schema.region_names):
        raise make_unknown_name_error(
            "region in predict.thresholds:", min(unknown_regions), schema.region_names
        )


def average_thresholds(
    member_thresholds: Sequence[Thresholds], weights: Sequence[float]
) -> dict[str, float]:
    """Returns an ensemble's thresholds: the mean of `member_thresholds` under `weights`.

    A member counts as 0.5 for a region that only others list.
    """
    return {
        region: float(
            np.average([t.get(region, NEUTRAL_THRESHOLD) for t in member_thresholds], 0, weights)
        )
        for region in sorted(set().union(*member_thresholds))
    }


def compute_threshold_gains(
    prediction: Prediction, reference: Labels, baseline: Thresholds
) -> Gains:
    """Returns how much each candidate raises the sum of one case's Dice over that of `baseline`.

    The sum is over all regions, since one region's threshold also moves those that it is nested
    with. `reference` has the ground truth's tissue indices, on the grid of `fetch_labels`.
    """
    schema, probabilities = prediction.schema, prediction.probabilities
    padded = np.full(probabilities.shape[1:], IGNORE_INDEX, np.uint8)
    padded[prediction.volume.box] = reference
    sum_dice = functools.partial(_sum_dice, probabilities, jax.device_put(padded), schema)
    baseline_score = float(sum_dice(dict(baseline)))
    return [
        [float(sum_dice({**baseline, region: value})) - baseline_score for value in CANDIDATES]
        for region in _list_fitted_regions(schema)
    ]


def fit_decision_thresholds(
    gains_by_case: Iterable[tuple[str, Gains]], schema: LabelSchema
) -> dict[str, float]:
    """Returns the best candidate of each region whose mean gain over patients is significant.

    `gains_by_case` has each case's patient and `compute_threshold_gains`. The test flips the
    signs of patients' gains, and its statistic is the best candidate's mean, which accounts for
    selecting it (Westfall and Young, 1993).
    """
    gains_by_patient = defaultdict(list)
    for patient, gains in gains_by_case:
        gains_by_patient[patient].append(gains)
    if len(gains_by_patient) < MIN_PATIENTS or not _list_fitted_regions(schema):
        return {}
    samples = np.array([np.mean(cases, 0) for _, cases in sorted(gains_by_patient.items())])
    means = samples.mean(0)
    null_maxima = np.tensordot(_list_sign_flips(len(samples)), samples, 1).max(-1) / len(samples)
    p_values = (null_maxima >= means.max(-1) - 1e-9).mean(0)
    return {
        region: CANDIDATES[means[index].argmax()]
        for index, region in enumerate(_list_fitted_regions(schema))
        if p_values[index] < SIGNIFICANCE_LEVEL and means[index].max() >= MIN_GAIN
    }


def _list_fitted_regions(schema: LabelSchema) -> list[str]:
    """Skips regions whose names cannot be config keys."""
    return [region for region in schema.region_names if re.fullmatch(r"\w+", region)]


def _list_sign_flips(patient_count: int) -> np.ndarray:
    """Returns every assignment of signs to the patients, or a fixed sample of them."""
    if 2**patient_count <= MAX_PERMUTATIONS:
        return np.array(list(itertools.product((1, -1), repeat=patient_count)))
    return np.random.default_rng(0).choice((1, -1), (MAX_PERMUTATIONS, patient_count))


@functools.partial(jax.jit, static_argnames="schema")
def _sum_dice(
    probabilities: Probabilities,
    reference: UInt8[Array, "depth height width"],
    schema: LabelSchema,
    thresholds: Mapping[str, float | Array],
) -> Float[Array, ""]:
    labels = choose_labels(probabilities, schema, thresholds)
    labels, total = jnp.where(reference == IGNORE_INDEX, 0, labels), jnp.float32(0)
    for region in schema.region_names:
        tissues = np.flatnonzero(schema.get_membership(region)).tolist()
        predicted, true = (sum(x == tissue for tissue in tissues) for x in (labels, reference))
        size = jnp.sum(predicted + true)
        total += jnp.where(size > 0, 2 * jnp.sum(predicted * true) / size, 1)
    return total
