"""What a scaling study measures of its finished runs: error, steps to a target, or throughput."""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from brats_jax.compare.methods import find_methods
from brats_jax.compare.paired_scores import PairedScores
from brats_jax.config.studies import Axis
from brats_jax.reporting.tables import TableCell
from brats_jax.runs.metrics import MetricsRecord, read_metrics
from brats_jax.runtime import platform
from brats_jax.study.trials import Trial

DEFAULT_TARGET_FRACTION = 0.95  # Of the best Dice of the median arm's worst run.
COST_COLUMNS = "parameters", "TFLOP a run", "TFLOP/s a device", "MFU", "input wait", "peak GB"

Runs = Mapping[str, Sequence[Trial]]  # By arm.


class Measurements(NamedTuple):
    """The `values` of each arm, which are NaN where a run has none, and their axis `label`."""

    label: str
    values: Mapping[str, Float[np.ndarray, "seed patient"]]
    notes: Sequence[str] = ()


def measure_runs(axis: Axis, runs: Runs, target_dice: float | None = None) -> Measurements:
    """Returns the quantity that a study along `axis` plots, for `runs`."""
    if axis == "batch":
        return _measure_steps(runs, target_dice)
    if axis == "devices":
        values = _map_records(
            runs, lambda records: _compute_steady_median(records, "samples_per_second")
        )
        if platform.get_expected().shares_memory:
            note = "Virtual devices share the CPU's cores. This says nothing about accelerators."
            return Measurements("samples/s on virtual CPU devices", values, [note])
        return Measurements("samples/s", values)
    methods, _ = find_methods([next(iter(runs.values()))[0].workdir])
    scores = PairedScores({arm: methods[arm] for arm in runs})
    errors = {arm: 1 - scores.get_seed_scores(arm, "dice") for arm in runs}
    return Measurements("1 - mean Dice", errors)


def count_steps_to_target(records: Sequence[MetricsRecord], target_dice: float) -> float:
    """Returns the step at which the validation Dice first reaches `target_dice`, or NaN.

    It interpolates linearly between the validations in `records`, from a Dice of 0 at step 0.
    """
    for (step, dice), (next_step, next_dice) in itertools.pairwise(_list_validations(records)):
        if next_dice >= target_dice:
            return step + (next_step - step) * (target_dice - dice) / (next_dice - dice)
    return math.nan


def summarise_cost(trials: Sequence[Trial]) -> list[TableCell]:
    """Returns the values of `COST_COLUMNS` for the first of an arm's `trials`."""
    records = read_metrics(trials[0].directory)
    if not (records and all("flops_per_step" in record for record in records)):
        return [""] * len(COST_COLUMNS)
    step_counts = np.diff([0, *(record["step"] for record in records)])
    total_flops = step_counts @ [float(record["flops_per_step"]) for record in records]
    wait, compute = (
        _compute_steady_median(records, key) for key in ("input_wait_seconds", "compute_seconds")
    )
    return [
        records[-1]["parameter_count"],
        float(total_flops / 1e12),
        _compute_steady_median(records, "tflops_per_device"),
        _compute_steady_median(records, "mfu") if all("mfu" in r for r in records) else "",
        wait / (wait + compute),
        max(record["peak_memory_gb"] for record in records),
    ]


def _measure_steps(runs: Runs, target_dice: float | None) -> Measurements:
    if target_dice is None:
        best = _map_records(runs, lambda records: max(d for _, d in _list_validations(records)))
        median = statistics.median_low(float(values.min()) for values in best.values())
        target_dice = max(math.floor(1000 * DEFAULT_TARGET_FRACTION * median), 1) / 1000
    values = _map_records(runs, lambda records: count_steps_to_target(records, target_dice))
    notes = [
        f"{arm} is left out: {count} of its {len(steps)} runs never reached {target_dice:g}."
        for arm, steps in values.items()
        if (count := np.isnan(steps).sum())
    ]
    return Measurements(f"steps to a validation Dice of {target_dice:g}", values, notes)


def _map_records(
    runs: Runs, function: Callable[[list[MetricsRecord]], float]
) -> dict[str, Float[np.ndarray, "seed 1"]]:
    return {
        arm: np.array([[function(read_metrics(trial.directory))] for trial in trials])
        for arm, trials in runs.items()
    }


def _list_validations(records: Sequence[MetricsRecord]) -> list[tuple[int, float]]:
    return [
        (0, 0.0),
        *((r["step"], r["validation/dice"]) for r in records if "validation/dice" in r),
    ]


def _compute_steady_median(records: Sequence[MetricsRecord], key: str) -> float:
    """Returns the median of `key` in the last phase, without its first record, which compiled."""
    values = [record[key] for record in records if record["phase"] == records[-1]["phase"]]
    return statistics.median(values[1:] or values)
