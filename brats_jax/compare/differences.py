"""The table of paired differences between methods, with a test of each."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from brats_jax.compare.paired_scores import PairedScores
from brats_jax.compare.spec import MEAN, ComparisonSpec
from brats_jax.reporting import caveats
from brats_jax.reporting.tables import Table, TableCell, count_decimals, make_score_cell
from brats_jax.scoring import statistics
from brats_jax.scoring.metrics import METRICS, MetricProperties

NOT_SIGNIFICANT = "within the noise"
TIE_TOLERANCE = 1e-8  # Above rounding errors, and below a mean of scores with six decimals.
HEADER = [
    *("method", "minus", "metric", "region", "difference", "95% from", "to", "p (Holm)"),
    *("verdict", "detectable", "better on", "rules", "caveats"),
]


class PairedTest(NamedTuple):
    """The result of testing `method` against `baseline` on one metric and region."""

    method: str
    baseline: str
    metric: str
    region: str
    properties: MetricProperties
    difference: statistics.Difference
    level: float = statistics.SIGNIFICANCE  # The significance level of the interval and the test.
    corrected_p_value: float | None = None  # None for an exploratory result.

    @property
    def sign(self) -> int:
        """The sign of a difference that favours `method`."""
        return -1 if self.properties.is_lower_better else 1

    @property
    def is_significant(self) -> bool:
        return self.difference.compute_margin(self.level) < abs(self.difference.mean)

    @property
    def interval(self) -> tuple[float, float]:
        """The bounds of the difference, within the range of the metric. NaN for one patient."""
        mean, margin = self.difference.mean, self.difference.compute_margin(self.level)
        limit = float(self.properties.max_value)
        if math.isinf(margin):
            return math.nan, math.nan
        return max(mean - margin, -limit), min(mean + margin, limit)

    @property
    def detectable_effect(self) -> float:
        """The minimum detectable effect, or infinity if the metric cannot differ by that much."""
        effect = self.difference.compute_detectable_effect(self.level)
        return effect if effect <= self.properties.max_value else math.inf

    @property
    def verdict(self) -> str:
        winner = self.method if self.sign * self.difference.mean > 0 else self.baseline
        adjective = "higher" if self.properties.is_lower_better is None else "better"
        if self.corrected_p_value is None:
            text = f"{winner} may be {adjective}" if self.is_significant else NOT_SIGNIFICANT
            return f"exploratory: {text}"
        return f"{winner} is {adjective}" if self.is_significant else NOT_SIGNIFICANT


def make_difference_table(
    scores: PairedScores, spec: ComparisonSpec, tests: Sequence[PairedTest]
) -> tuple[Table, list[str]]:
    """Returns the table of the `tests` of `spec` on `scores`, and the notes that go with it."""
    summaries = {name: caveats.summarise_caveats(rows) for name, rows in scores.rows.items()}

    def format_caveats(test: PairedTest) -> str:
        if summaries[test.method] == summaries[test.baseline]:
            return summaries[test.method]
        return ". ".join(f"{name}: {summaries[name]}" for name in test[:2] if summaries[name])

    rows = [[*_format_test(test), scores.rules, format_caveats(test)] for test in tests]
    return Table(HEADER, rows), _make_notes(scores, spec, tests)


def run_tests(scores: PairedScores, spec: ComparisonSpec) -> list[PairedTest]:
    """Returns the confirmatory tests of `spec` on `scores`, and then the exploratory ones."""
    spec.validate_region(scores.regions)
    confirmatory: list[PairedTest] = []
    exploratory: list[PairedTest] = []
    for pair, metric, region in itertools.product(
        spec.list_pairs(scores.rows), spec.all_metrics, [MEAN, *scores.regions]
    ):
        first, second = (scores.get_seed_scores(name, metric, region) for name in pair)
        if not first.size:
            continue  # A user's metric may be undefined in a region.
        difference = statistics.compute_difference(
            first, second, same_seeds=scores.have_same_seeds(*pair)
        )
        group = confirmatory if spec.primary_score in (None, (metric, region)) else exploratory
        group.append(
            PairedTest(pair[0], pair[1], metric, region, scores.describe_metric(metric), difference)
        )
    p_values = [test.difference.p_value for test in confirmatory]
    corrected = statistics.correct_p_values(p_values), statistics.compute_holm_levels(p_values)
    return [
        test._replace(corrected_p_value=p_value, level=level)
        for test, p_value, level in zip(confirmatory, *corrected, strict=True)
    ] + exploratory


def select_reported_tests(scores: PairedScores, tests: Sequence[PairedTest]) -> list[PairedTest]:
    """Returns the `tests` of `scores.reported_regions`.

    A single region equals the mean, so it gets the first of those two tests, which is not the
    exploratory one.
    """
    if len(scores.regions) > 1:
        return list(tests)
    first_tests = {test[:3]: test for test in reversed(tests)}
    return [
        test._replace(region=scores.regions[0]) for test in tests if first_tests[test[:3]] is test
    ]


def _format_test(test: PairedTest) -> list[TableCell]:
    difference = test.difference
    effect = test.detectable_effect if math.isfinite(test.detectable_effect) else math.nan
    win_counts = [
        f"{(test.sign * values > TIE_TOLERANCE).sum()} of {len(values)} {unit}"
        for unit, values in [("patients", difference.by_patient), ("seeds", difference.by_seed)]
        if len(values) > 1
    ]
    return [
        *test[:4],
        *(make_score_cell(test.metric, value) for value in (difference.mean, *test.interval)),
        "" if test.corrected_p_value is None else test.corrected_p_value,
        test.verdict,
        make_score_cell(test.metric, effect),
        ", ".join(win_counts),
    ]


def _make_notes(
    scores: PairedScores, spec: ComparisonSpec, tests: Sequence[PairedTest]
) -> list[str]:
    tests = [test for test in tests if test.corrected_p_value is not None]
    if not tests:
        return ["No two methods that are to be compared have results, so there are no differences."]
    significant_count = sum(test.is_significant for test in tests)
    notes = [
        f"On {scores.patient_count} patients, {significant_count} of {len(tests)} tested "
        "differences are significant. Their p-values and intervals are corrected for that many "
        "tests."
    ]
    if spec.primary_score:
        notes.append(
            "The primary metric is {} ({}). The other rows are exploratory and not corrected, so "
            "up to one in twenty is significant by chance.".format(*spec.primary_score)
        )
    else:
        notes.append("A primary metric, chosen beforehand, would narrow them: see --primary.")
    metric, region = tests[0].metric, tests[0].region
    effects = [t.detectable_effect for t in tests if (t.metric, t.region) == (metric, region)]
    if math.isfinite(max(effects)):
        decimals = 3 if metric in METRICS else count_decimals(max(effects))
        span = " to ".join(dict.fromkeys(f"{x:.{decimals}f}" for x in (min(effects), max(effects))))
        notes.append(
            f"A true difference of {span} in {metric} ({region}) would be detected about four "
            "times in five. One that is smaller than `detectable` is easily missed."
        )
    if names := [n for n in scores.rows if len(scores.get_replicate_scores(n, "dice")) == 1]:
        notes.append(
            f"With one seed of {', '.join(names)}, a verdict holds for these trained models and "
            "not for their methods: another seed could reverse it."
        )
    if any(len(test.difference.by_seed) == 2 for test in tests):
        notes.append(
            "Two seeds estimate their variance poorly. A third would narrow the intervals."
        )
    return notes
