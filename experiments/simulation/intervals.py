"""How often a comparison's interval misses the truth, and how often it finds what it says it can.

    python experiments/simulation/intervals.py

An interval that misses a true difference of 0 is a false finding, so one rate stands for both.
"""

import itertools
from collections.abc import Callable

import numpy as np

from brats_jax.reporting.tables import Table
from brats_jax.scoring import statistics

STUDY_COUNT = 10_000
# Seeds, patients, and the folds that the patients are split into.
DESIGNS = [(2, 6, 1), (3, 6, 1), (3, 26, 1), (2, 26, 2), (5, 100, 5)]
# How much a run, or a patient, favours one method, in units of a single score's noise.
EFFECTS = (0, 0.5, 5)
Distribution = Callable[..., np.ndarray]


def simulate_studies(
    design: tuple[int, int, int], run: float, patient: float, draw: Distribution
) -> list[statistics.Difference]:
    """Two equal methods. Their patients and seeds also share large effects, which must cancel."""
    seeds, patients, folds = design
    shape, fold_of = (STUDY_COUNT, 2), np.arange(patients) % folds
    scores = 10 * draw(STUDY_COUNT, 1, seeds, 1) + 10 * draw(STUDY_COUNT, 1, 1, patients)
    scores = scores + draw(*shape, seeds, patients) + patient * draw(*shape, 1, patients)
    scores += run * draw(*shape, seeds, folds)[..., fold_of]
    return [statistics.compute_difference(a, b, same_seeds=True) for a, b in scores]


def compute_rejection_rate(differences: list[statistics.Difference], shift: float = 0) -> float:
    return float(np.mean([abs(d.mean + shift) > d.compute_margin() for d in differences]))


def format_range(rates: list[float]) -> str:
    return f"{min(rates):.1%} to {max(rates):.1%}"


def main() -> None:
    rng, rows = np.random.default_rng(0), []

    def normal(*shape: int) -> np.ndarray:
        return rng.normal(size=shape)

    def rare_failures(*shape: int) -> np.ndarray:
        return normal(*shape) - 10 * (rng.random(shape) < 0.05)

    for design in DESIGNS:
        grid = list(itertools.product(EFFECTS, repeat=2))
        gaussian, skewed = (
            [simulate_studies(design, *e, draw) for e in grid] for draw in (normal, rare_failures)
        )
        sizes = [np.mean([d.compute_detectable_effect() for d in found]) for found in gaussian]
        rates = [list(map(compute_rejection_rate, studies)) for studies in (gaussian, skewed)]
        rates.append(list(map(compute_rejection_rate, gaussian, sizes)))
        rows.append([*design, *map(format_range, rates)])
    header = "seeds", "patients", "folds", "misses", "with rare failures", "found"
    print(Table(header, rows).format_markdown())


if __name__ == "__main__":
    main()
