"""Converts a run's metrics records to the charts that `curves.js` draws."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from brats_jax.reporting.pages import JsonObject

MAX_POINT_COUNT = 1000  # Of a curve. Beyond it, consecutive points are averaged.
# By the prefix of a metric's name. Any other prefix before a slash gets a chart too.
_CHART_TITLES = {
    "loss": "Loss and its unweighted terms",
    "validation": "Validation",
    "learning_rate": "Learning rate",
    "gradient_norm": "Gradient norm of each weighted term",
    "unweighted_gradient_norm": "Gradient norm of each unweighted term",
    "term_weight": "Weight of each term",
    "gradient_cosine": "Cosine between the terms' gradients",
    "samples_per_second": "Samples per second",
}
_DISPLAY_NAMES = {
    "validation_loss": "loss/on validation cases",
    "validation/lesion_dice": "validation/lesion_dice after post-processing",
}


def encode_curves(records: Sequence[Mapping[str, Any]]) -> JsonObject:
    """Returns the data of the "curves" widget for the `records` of `metrics.jsonl`."""
    points = defaultdict(list)
    for record in records:
        for name, value in record.items():
            if isinstance(value, float) and math.isfinite(value):
                points[_DISPLAY_NAMES.get(name, name)].append((record["step"], value))
    charts: dict[str, list[JsonObject]] = {prefix: [] for prefix in _CHART_TITLES}
    for name in sorted(points):
        prefix, slash, suffix = name.partition("/")
        if slash or prefix in charts:
            curve = {"name": suffix or name, "points": downsample_points(points[name])}
            charts.setdefault(prefix, []).append(curve)
    return {
        "charts": [
            {"title": _CHART_TITLES.get(key, key.replace("_", " ").capitalize()), "curves": series}
            for key, series in charts.items()
            if series
        ],
        "phases": list({record["phase"]: record["step"] for record in records}.items()),
    }


def downsample_points(points: Sequence[tuple[int, float]]) -> list[tuple[int, float]]:
    """Returns at most `MAX_POINT_COUNT` means of consecutive (step, value) `points`."""
    steps, values = np.array(points).T
    starts = np.arange(0, len(points), math.ceil(len(points) / MAX_POINT_COUNT))
    sizes = np.diff(starts, append=len(points))
    means = np.add.reduceat(values, starts) / sizes
    last_steps = steps[starts + sizes - 1]
    return [(int(step), float(f"{mean:.5g}")) for step, mean in zip(last_steps, means, strict=True)]
