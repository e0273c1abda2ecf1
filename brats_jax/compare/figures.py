"""The figures that only a comparison has: paired differences, and training curves."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from brats_jax.compare.differences import PairedTest
from brats_jax.compare.methods import Methods
from brats_jax.compare.paired_scores import PairedScores
from brats_jax.compare.spec import ComparisonSpec
from brats_jax.reporting.analyses import Analyses, write_figures
from brats_jax.reporting.charts import Panel, Series
from brats_jax.reporting.curves import downsample_points
from brats_jax.reporting.display_names import get_display_text, get_metric_title
from brats_jax.runs.metrics import read_metrics
from brats_jax.runtime.output_kinds import COMPARISON

DIFFERENCES_NAME, CURVES_NAME = FIGURE_NAMES = "paired_differences", "training_curves"
_CURVE_TITLES = {
    "loss": "Training loss",
    "validation/dice": "Validation Dice",
    "validation/lesion_dice": "Validation lesion Dice",
}


def write_comparison_figures(
    directory: Path,
    methods: Methods,
    scores: PairedScores,
    spec: ComparisonSpec,
    tests: Sequence[PairedTest],
    analyses: Analyses,
) -> None:
    """Writes the figures of `analyses`, `tests` and the runs of `methods` below `directory`."""
    figures = analyses.figures | {CURVES_NAME: make_curve_panels(methods)}
    write_figures(figures, directory, COMPARISON, spec.display_names)
    panels = make_difference_panels(tests, spec, scores.reported_regions)
    # These panels have display texts already.
    texts = [text for p in panels for text in (p.series[0].name, p.y_label, *p.x_ticks.values())]
    write_figures({DIFFERENCES_NAME: panels}, directory, COMPARISON, {text: text for text in texts})


def make_difference_panels(
    tests: Sequence[PairedTest], spec: ComparisonSpec, regions: Sequence[str]
) -> list[Panel]:
    """Returns a forest plot of `tests` for each metric and region, labelled with display texts."""
    pairs = list(dict.fromkeys((test.method, test.baseline) for test in tests))
    names = [[get_display_text(name, spec.display_names) for name in pair] for pair in pairs]
    has_one_baseline = len({baseline for _, baseline in pairs}) == 1
    ticks = {
        float(i): a if has_one_baseline else f"{a} minus {b}" for i, (a, b) in enumerate(names)
    }
    groups = defaultdict(list)
    for test in tests:
        groups[test.metric, test.region].append(test)

    def make_panel(metric: str, region: str) -> Panel:
        group = groups[metric, region]
        kind = "not corrected" if group[0].corrected_p_value is None else "Holm's correction"
        against = f" from {names[0][1]}" if has_one_baseline else ""
        points = Series(
            f"Difference{against}, with its 95% interval ({kind})",
            [pairs.index((test.method, test.baseline)) for test in group],
            [test.difference.mean for test in group],
            [test.interval[0] for test in group],
            [test.interval[1] for test in group],
            style="points",
        )
        zero = Series("", [-0.5, len(pairs) - 0.5], [0, 0], style="reference")
        y_label = get_metric_title(metric, spec.display_names)
        return Panel(region, "", y_label, [points, zero], x_ticks=ticks, is_transposed=True)

    keys = itertools.product(spec.all_metrics, regions)
    return [make_panel(*key) for key in keys if key in groups]


def make_curve_panels(methods: Methods) -> list[Panel]:
    """Returns the curves of the runs whose directories hold the evaluations of `methods`.

    A line is the mean over a method's seeds and folds, and its band is their range.
    """
    logs = {
        name: [read_metrics(path.resolve().parent) for folds in replicates for path in folds]
        for name, replicates in methods.items()
    }

    def make_series(name: str, key: str) -> Series:
        by_step = defaultdict(list)
        for record in (record for log in logs[name] for record in log):
            if math.isfinite(record.get(key, math.nan)):
                by_step[record["step"]].append(record[key])
        if not by_step:
            return Series(name, [], [], style="band")
        curves = [
            downsample_points([(step, reduce(by_step[step])) for step in sorted(by_step)])
            for reduce in (fmean, min, max)
        ]
        steps = [step for step, _ in curves[0]]
        mean, low, high = ([y for _, y in curve] for curve in curves)
        return Series(name, steps, mean, low, high, style="band")

    panels = []
    for key, title in _CURVE_TITLES.items():
        series = [make_series(name, key) for name in methods]
        if any(item.x for item in series):
            panels.append(Panel(title, "Step", "", series))
    return panels
