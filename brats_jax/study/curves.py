"""Measures a scaling study's trials along its axis, and writes the fitted curve."""

import math
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from brats_jax.config.settings import Settings
from brats_jax.config.studies import Axis, Study
from brats_jax.data.phantoms import is_phantom
from brats_jax.reporting.charts import Panel, Series
from brats_jax.reporting.figures import list_figure_paths, write_figure
from brats_jax.reporting.tables import TABLE_SUFFIXES, Table, TableCell
from brats_jax.runtime.output_kinds import STUDY
from brats_jax.runtime.storage import read_json
from brats_jax.study import scaling_laws as laws
from brats_jax.study.measurements import COST_COLUMNS, measure_runs, summarise_cost
from brats_jax.study.trials import Trial

_BOUNDS = "low", "high"
_MAX_LABEL_LENGTH = 26  # Characters that fit along the y axis.


class _AxisDescription(NamedTuple):
    label: str
    get_value: Callable[[Trial, Settings], int]
    law: laws.Law


_AXES: dict[Axis, _AxisDescription] = {
    "cases": _AxisDescription(
        "training cases",
        lambda trial, _: len(read_json(trial.directory / "split.json")["train"]),
        laws.POWER_LAW,
    ),
    "width": _AxisDescription(
        "width", lambda _, settings: settings.model.options["width"], laws.PARABOLA
    ),
    "batch": _AxisDescription(
        "batch size",
        lambda _, settings: sum(task.batch for task in settings.tasks.values()),
        laws.CRITICAL_BATCH,
    ),
    "devices": _AxisDescription("devices", lambda trial, _: trial.device_count, laws.AMDAHL),
}


def clear_curves(directory: Path) -> None:
    """Deletes the files that `write_curves` has written in `directory`."""
    if directory.exists():
        names = [name + suffix for name in ("points", "fit") for suffix in TABLE_SUFFIXES]
        STUDY.clear_paths(
            [*list_figure_paths(directory / "curve"), *map(directory.joinpath, names)]
        )


def write_curves(
    study: Study, trials: Sequence[Trial], directory: Path, target_dice: float | None = None
) -> str:
    """Writes the figure `curve` and the tables `points` and `fit` to `directory`.

    They cover the arms whose `trials` are all done. Returns the text to print.
    """
    assert study.axis
    clear_curves(directory)
    runs = {arm: [trial for trial in trials if trial.method == arm] for arm in study.arms}
    runs = {arm: group for arm, group in runs.items() if all(trial.is_done for trial in group)}
    if not runs:
        return "No arm has finished, so there is no curve."
    axis, measured = _AXES[study.axis], measure_runs(study.axis, runs, target_dice)
    positions = {
        arm: axis.get_value(trial, trial.settings)
        for arm, (trial, *_) in runs.items()
        if trial.settings and np.isfinite(measured.values[arm]).all()
    }
    series, point_rows, fit_rows, notes = [], [], [], [*measured.notes]
    for name in dict.fromkeys(study.arms[arm].series for arm in positions):
        arms = [arm for arm in positions if study.arms[arm].series == name]
        x = np.array([positions[arm] for arm in arms], float)
        samples = np.stack([measured.values[arm] for arm in arms])
        points = laws.estimate_positive_statistic(lambda means: means, samples)
        series.append(_create_series(name, x, points, "points"))
        point_rows += [
            [arm, positions[arm], *_format_cells(values), *summarise_cost(runs[arm])]
            for arm, *values in zip(arms, *points, strict=True)
        ]
        if len({*x}) < 2:
            notes.append(f"No curve is fitted to {arms[0]}: that needs two values of {axis.label}.")
            continue
        law = axis.law if len({*x}) > axis.law.degree else laws.POWER_LAW
        fit = laws.fit_law(law, x, samples)
        series.append(_create_series(name, fit.grid, fit.curve, "band"))
        fit_rows += [
            [name, law.formula, parameter, *_format_cells(values)]
            for parameter, *values in zip(law.parameters, *fit.parameters, strict=True)
        ]
    if not series:
        return "\n".join([*notes, "No arm has a value, so there is no curve."])

    ticks = {float(value): str(value) for value in sorted(positions.values())}
    if study.axis == "devices":
        linear = [series[0].y[0] * count / series[0].x[0] for count in ticks]
        series.append(Series("linear", list(ticks), linear, style="reference"))
    title = "Generated phantoms" if is_phantom(trials[0].data.cases[0].id) else ""
    label = textwrap.fill(measured.label, _MAX_LABEL_LENGTH)
    panel = Panel(title, axis.label, label, series, x_scale="log", y_scale="log", x_ticks=ticks)
    write_figure([panel], directory / "curve", STUDY)
    tables = {
        "points": Table(["arm", axis.label, measured.label, *_BOUNDS, *COST_COLUMNS], point_rows),
        "fit": Table(["series", "law", "parameter", "estimate", *_BOUNDS], fit_rows),
    }
    for name, table in tables.items():
        table.write_files(directory, name, STUDY)
    notes.append(_describe_intervals(*samples.shape[1:]))
    notes.append(f"Wrote curve.pdf, curve.svg and the tables to {directory}")
    return "\n\n".join([*(table.format_text() for table in tables.values()), "\n".join(notes)])


def _create_series(
    name: str, x: laws.Vector, y: laws.Estimate, style: Literal["points", "band"]
) -> Series:
    return Series(name, x.tolist(), y.value.tolist(), y.low.tolist(), y.high.tolist(), style)


def _format_cells(values: Sequence[float]) -> list[TableCell]:
    return [float(value) if math.isfinite(value) else "" for value in values]


def _describe_intervals(seed_count: int, patient_count: int) -> str:
    counts = {"seeds": seed_count, "patients": patient_count}
    if not (sources := [f"{count} {name}" for name, count in counts.items() if count > 1]):
        return "With one seed there are no intervals. --seeds=0,1,2 adds them."
    return f"The intervals are of 95%, over {' and '.join(sources)}, and assume the law's form."
