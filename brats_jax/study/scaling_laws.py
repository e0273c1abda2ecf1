"""Scaling laws, fitted by least squares, with intervals from the seeds and the patients."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from brats_jax.scoring.statistics import SIGNIFICANCE

Vector = Float[np.ndarray, " _"]
Samples = Float[np.ndarray, "point seed patient"]  # A timing has one "patient".
TINY = 1e-9  # Keeps logarithms and reciprocals finite.


class Estimate(NamedTuple):
    """Values with their 95% intervals, which are NaN without two seeds or two patients."""

    value: Vector
    low: Vector
    high: Vector


@dataclasses.dataclass(frozen=True)
class Law:
    """A curve for which `linearise(x, y)` is a polynomial of `degree` in `get_regressor(x)`.

    Attributes:
      restore: The inverse of `linearise` with respect to y.
      parameters: Each named parameter, from the coefficients in the order of rising degree.
    """

    formula: str
    get_regressor: Callable[[Vector], Vector]
    linearise: Callable[[Vector, Vector], Vector]
    restore: Callable[[Vector, Vector], Vector]
    parameters: Mapping[str, Callable[[Vector], float]]
    degree: int = 1


class Fit(NamedTuple):
    """A fitted `curve` at each value of `grid`, and the law's `parameters` in their order."""

    grid: Vector
    curve: Estimate
    parameters: Estimate


def _take_logarithm(_: Vector, y: Vector) -> Vector:
    return np.log(np.maximum(y, TINY))


def _exponentiate(_: Vector, y: Vector) -> Vector:
    return np.exp(y)


POWER_LAW = Law(
    "error = a * x^-exponent",
    np.log,
    _take_logarithm,
    _exponentiate,
    {"exponent": lambda c: -c[1], "a": lambda c: np.exp(c[0])},
)
# As Hoffmann et al. (2022) fit each of their IsoFLOP profiles.
PARABOLA = Law(
    "log(error) = a + slope * log(x) + curvature * log(x)^2",
    np.log,
    _take_logarithm,
    _exponentiate,
    {"curvature": lambda c: c[2], "slope": lambda c: c[1], "a": lambda c: c[0]},
    degree=2,
)
# McCandlish et al. (2018).
CRITICAL_BATCH = Law(
    "steps = minimum steps * (1 + critical batch / x)",
    np.reciprocal,
    lambda _, steps: steps,
    lambda _, steps: steps,
    {"minimum steps": lambda c: c[0], "critical batch": lambda c: c[1] / c[0]},
)
AMDAHL = Law(
    "samples/s = rate * x / (1 + serial fraction * (x - 1))",
    lambda devices: devices - 1,
    lambda devices, rate: devices / rate,
    lambda devices, seconds: np.where(seconds > 0, devices / np.maximum(seconds, TINY), np.nan),
    {"serial fraction": lambda c: c[1] / c[0], "rate": lambda c: 1 / c[0]},
)


def fit_law(law: Law, x: Vector, samples: Samples) -> Fit:
    """Fits `law` to the mean of `samples` at each of `x`, which has over `law.degree` values."""
    grid = np.geomspace(x.min(), x.max(), 50)

    def fit_coefficients(means: Vector) -> Vector:
        return np.polynomial.polynomial.polyfit(
            law.get_regressor(x), law.linearise(x, means), law.degree
        )

    def compute_curve(means: Vector) -> Vector:
        y = np.polynomial.polynomial.polyval(law.get_regressor(grid), fit_coefficients(means))
        return law.restore(grid, y)

    def compute_parameters(means: Vector) -> Vector:
        coefficients = fit_coefficients(means)
        return np.array([get_value(coefficients) for get_value in law.parameters.values()])

    curve = estimate_positive_statistic(compute_curve, samples)
    return Fit(grid, curve, estimate_statistic(compute_parameters, samples))


def estimate_positive_statistic(
    statistic: Callable[[Vector], Vector], samples: Samples
) -> Estimate:
    """As `estimate_statistic`, with the interval on a log scale, so that it stays positive."""
    logarithms = estimate_statistic(lambda x: np.log(np.maximum(statistic(x), TINY)), samples)
    return Estimate(*np.exp(logarithms))


def estimate_statistic(statistic: Callable[[Vector], Vector], samples: Samples) -> Estimate:
    """Returns `statistic` of each point's mean of `samples`, with a jackknife interval.

    As in a comparison, the seeds and the patients each give a margin from their own t
    distribution, and the margins add in quadrature. A seed or patient is left out at all points.
    """
    means, squared_margins = samples.mean((1, 2)), []
    for by_unit in (samples.mean(2), samples.mean(1)):
        if (count := by_unit.shape[1]) > 1:
            replicates = [statistic((count * means - unit) / (count - 1)) for unit in by_unit.T]
            variance = (count - 1) * np.var(replicates, axis=0)
            squared_margins.append(special.stdtrit(count - 1, SIGNIFICANCE / 2) ** 2 * variance)
    value = statistic(means)
    margin = np.sqrt(sum(squared_margins)) if squared_margins else np.nan
    return Estimate(value, value - margin, value + margin)
