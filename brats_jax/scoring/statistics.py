"""Summary statistics, and paired tests with variance from both patients and seeds."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Real
from scipy import special

BOOTSTRAP_SAMPLE_COUNT = 2000
SIGNIFICANCE = 0.05
POWER = 0.8
MIN_P_VALUE = 1e-12
SeedScores = Float[np.ndarray, "seed patient"]


@dataclasses.dataclass(frozen=True)
class Difference:
    """One method's scores minus another's.

    A seed shifts all its patients at once, which a test on patients alone would attribute to the
    method. So patients and seeds each give a margin from their own t distribution, and the margins
    add in quadrature. Pooling the degrees of freedom, as Welch's test does, would more than double
    the false positive rate with two seeds.
    """

    by_patient: Float[np.ndarray, " patient"]
    by_seed: Float[np.ndarray, " seed"]  # Empty unless the methods share their seeds.
    samples: Sequence[Float[np.ndarray, " _"]]  # One for each source of variance.

    @property
    def mean(self) -> float:
        return float(self.by_patient.mean())

    def compute_margin(self, level: float = SIGNIFICANCE) -> float:
        """Returns the half-width of the confidence interval at significance `level`."""
        if len(self.by_patient) < 2:
            return math.inf
        errors = [(len(x), x.std(ddof=1) / math.sqrt(len(x))) for x in self.samples if len(x) > 1]
        # The floor keeps rounding errors from being significant.
        return math.hypot(1e-12, *(special.stdtrit(n - 1, level / 2) * e for n, e in errors))

    @property
    def p_value(self) -> float:
        """The significance level at which the interval just reaches 0."""
        from scipy.optimize import brentq  # Slow to import, and scoring does not need it.

        def compute_excess(log_level: float) -> float:
            return self.compute_margin(math.exp(log_level)) - abs(self.mean)

        lowest = math.log(MIN_P_VALUE)
        if compute_excess(0) >= 0:
            return 1.0
        return (
            math.exp(brentq(compute_excess, lowest, 0))
            if compute_excess(lowest) > 0
            else MIN_P_VALUE
        )

    def compute_detectable_effect(self, level: float = SIGNIFICANCE) -> float:
        """Returns the minimum detectable effect at significance `level`, with power `POWER`."""
        # The sample standard deviation is biased low: by a fifth for two values.
        samples = [x / _compute_std_bias(len(x)) for x in self.samples if len(x) > 1]
        expected = dataclasses.replace(self, samples=samples)
        return expected.compute_margin(level) + expected.compute_margin(2 * (1 - POWER))


class Estimates(NamedTuple):
    """Values, and the bounds of their 95% intervals."""

    value: Float[np.ndarray, " column"]
    low: Float[np.ndarray, " column"]
    high: Float[np.ndarray, " column"]


def summarise_scores(values: Sequence[float], patients: Sequence[str]) -> dict[str, float]:
    """Returns the mean and quartiles of `values`, and a 95% bootstrap interval of the mean.

    `patients` has the patient of each value. The bootstrap resamples whole patients.
    """
    sums = sum_by_patient(np.stack([values, np.ones(len(values))], axis=1), patients)
    names = "mean", "q1", "median", "q3", "ci_low", "ci_high"
    estimates = np.mean(values), *np.percentile(values, [25, 50, 75]), *_bootstrap_ratio(*sums.T)
    return dict(zip(names, map(float, estimates), strict=True))


def estimate_ratios(
    numerators: Float[np.ndarray, "row column"],
    denominators: Float[np.ndarray, "row column"],
    patients: Sequence[str],
) -> Estimates:
    """Returns each column's sum of `numerators` over its sum of `denominators`, or NaN.

    `patients` has the patient of each row. A column has an interval, from resampling whole
    patients, if at least two contribute to it.
    """
    numerators, denominators = (sum_by_patient(x, patients) for x in (numerators, denominators))
    bounds = [
        _bootstrap_ratio(top, bottom) if np.count_nonzero(bottom) > 1 else np.full(2, np.nan)
        for top, bottom in zip(numerators.T, denominators.T, strict=True)
    ]
    with np.errstate(invalid="ignore"):
        return Estimates(numerators.sum(0) / denominators.sum(0), *np.transpose(bounds))


def sum_by_patient(
    values: Float[np.ndarray, "row column"], patients: Sequence[str]
) -> Float[np.ndarray, "patient column"]:
    """Returns the sum of each patient's rows of `values`. `patients` has that of each row."""
    _, indices = np.unique(patients, return_inverse=True)
    return np.stack([np.bincount(indices, column) for column in values.T], axis=1)


def compute_difference(a: SeedScores, b: SeedScores, *, same_seeds: bool) -> Difference:
    """Returns `a - b` on the same patients. With `same_seeds`, rows are paired by seed too."""
    by_patient = a.mean(0) - b.mean(0)
    if same_seeds:
        by_seed = (a - b).mean(1)
        return Difference(by_patient, by_seed, [by_patient, by_seed])
    return Difference(by_patient, np.empty(0), [by_patient, a.mean(1), b.mean(1)])


def correct_p_values(p_values: Sequence[float]) -> list[float]:
    """Returns `p_values` with Holm's correction of the family-wise error rate."""
    order = np.argsort(p_values)
    stepped = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(stepped, 1)[np.argsort(order)].tolist()


def compute_holm_levels(p_values: Sequence[float]) -> list[float]:
    """Returns Holm's threshold for each of `p_values`. It stops rising at the first failure."""
    order = np.argsort(p_values)
    levels = SIGNIFICANCE / np.arange(len(order), 0, -1)
    last = levels[np.sort(p_values) >= levels].min(initial=SIGNIFICANCE)
    return np.minimum(levels, last)[np.argsort(order)].tolist()


def compute_mean_ranks(scores: Real[np.ndarray, "method item"]) -> list[float]:
    """Returns each method's mean rank over the items of `scores`. Ties get their average rank.

    The highest score has rank 1.
    """
    from scipy.stats import rankdata  # Importing it takes longer than scoring a case.

    return rankdata(-scores, axis=0).mean(axis=1).tolist()


def _bootstrap_ratio(
    numerators: Float[np.ndarray, " patient"], denominators: Float[np.ndarray, " patient"]
) -> Float[np.ndarray, " 2"]:
    counts = _draw_bootstrap_counts(len(numerators))
    top, bottom = counts @ numerators, counts @ denominators
    return np.percentile(top[bottom > 0] / bottom[bottom > 0], [2.5, 97.5])


def _compute_std_bias(size: int) -> float:
    """Returns the expected standard deviation of `size` standard normal samples."""
    return math.sqrt(2 / (size - 1)) * special.poch((size - 1) / 2, 0.5)


@functools.lru_cache(1)  # Every metric and region uses the same draw, which is slow.
def _draw_bootstrap_counts(count: int) -> Float[np.ndarray, "resample item"]:
    rng = np.random.default_rng(0)
    return rng.multinomial(count, np.full(count, 1 / count), BOOTSTRAP_SAMPLE_COUNT).astype(float)
