"""Aligns the scores of several methods patient by patient."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.cluster.hierarchy import DisjointSet

from brats_jax.compare.methods import Methods
from brats_jax.compare.spec import MEAN
from brats_jax.errors import UserError, make_unknown_name_error
from brats_jax.evaluate.details import add_details
from brats_jax.evaluate.results import read_scores, read_summary
from brats_jax.reporting import caveats
from brats_jax.reporting.caveats import ScoreRow
from brats_jax.scoring.metrics import (
    AGREEMENT,
    BUILT_IN_METRICS,
    CALIBRATION_METRICS,
    METRICS,
    MetricProperties,
    describe_metric,
)
from brats_jax.scoring.statistics import SeedScores


class PairedScores:
    """The scores of all `methods`, which must have the same cases and rules.

    Attributes:
      rows: Each method's rows, of all its replicates.
      rules: The name of the rules.
      summaries: The summaries of each method's evaluations.
      custom_metrics: The users' metrics in any of them.
      undefined_counts: For each metric, how many pairs of a case and a region are left out for
        every method, because one has no score there.
    """

    def __init__(self, methods: Methods) -> None:
        self.summaries = {
            name: [read_summary(path) for folds in directories for path in folds]
            for name, directories in methods.items()
        }
        self.custom_metrics = {
            name: record
            for summary in itertools.chain(*self.summaries.values())
            for name, record in summary.custom_metrics.items()
        }
        self._metrics = [*BUILT_IN_METRICS, *self.custom_metrics]
        replicates = _read_replicates(methods)
        self.rows = {name: list(itertools.chain(*lists)) for name, lists in replicates.items()}
        _check_same_rules(self.rows)
        _check_same_cases(replicates)
        self.undefined_counts = {
            metric: _share_undefined_scores(list(itertools.chain(*self.rows.values())), metric)
            for metric in self._metrics[len(METRICS) :]
        }
        first_rows = next(iter(self.rows.values()))
        self.rules = max(map(caveats.format_rule_names, self.rows.values()), key=len)
        self.cases = list(dict.fromkeys(row["case"] for row in first_rows))
        self.regions = list(dict.fromkeys(row["region"] for row in first_rows))
        patients = _group_by_patient(itertools.chain(*self.rows.values()))
        self.patient_count = len(patients)
        self._patient_indices = {case: i for i, cases in enumerate(patients) for case in cases}
        self._seeds = {name: _get_seed_names(directories) for name, directories in methods.items()}
        self._scores = {
            name: np.array([self._average_visits(rows) for rows in lists])
            for name, lists in replicates.items()
        }

    @property
    def reported_regions(self) -> list[str]:
        """The regions, and then their mean if there are several."""
        return [*self.regions, MEAN] if len(self.regions) > 1 else self.regions

    def describe_metric(self, metric: str) -> MetricProperties:
        """Returns the properties of the column `metric`."""
        return describe_metric(metric, self.custom_metrics)

    def has_metric(self, method: str, metric: str) -> bool:
        """Returns whether every evaluation of `method` has the column `metric`."""
        return all(metric in row for row in self.rows[method])

    def validate_metric(self, metric: str) -> None:
        """Raises `UserError` unless all methods have scores of `metric`, by one definition."""
        if not all(self.get_replicate_scores(method, metric).size for method in self.rows):
            raise UserError(f"No case has a finite {metric} in every evaluation. Leave it out.")
        methods_by_checksum = {
            record.checksum: method
            for method, summaries in self.summaries.items()
            for summary in summaries
            if (record := summary.custom_metrics.get(metric)) and record.checksum
        }
        if len(methods_by_checksum) > 1:
            names = " and ".join(dict.fromkeys(methods_by_checksum.values()))
            raise UserError(
                f"The code of the metric {metric} differs between the evaluations of {names}. "
                "Evaluate them again with the same file."
            )

    def get_replicate_scores(self, method: str, metric: str, region: str = MEAN) -> SeedScores:
        """Returns `metric` of `method` in `region`, with shape (replicate, patient).

        It has only the patients for whom that is defined: in a data set of several tasks, those
        whose task ranks `region`.
        """
        if not self.has_metric(method, metric):
            raise self._make_absent_metric_error(method, metric)
        scores = self._scores[method][..., self._metrics.index(metric)]
        if region != MEAN:
            scores = scores[..., [self.regions.index(region)]]
        return np.nanmean(scores[:, ~np.isnan(scores[0]).all(axis=-1)], axis=-1)

    def get_seed_scores(self, method: str, metric: str, region: str = MEAN) -> SeedScores:
        """Returns `get_replicate_scores` with each seed's folds averaged, as they correlate."""
        scores = self.get_replicate_scores(method, metric, region)
        seeds = np.array(self._seeds[method])
        return np.stack([scores[seeds == seed].mean(0) for seed in np.unique(seeds)])

    def have_same_seeds(self, method: str, baseline: str) -> bool:
        """Returns whether `method` and `baseline` can be paired by seed."""
        return {*self._seeds[method]} == {*self._seeds[baseline]}

    def _average_visits(
        self, rows: Sequence[ScoreRow]
    ) -> Float[np.ndarray, "patient region metric"]:
        indices = (
            [self._patient_indices[row["case"]] for row in rows],
            [self.regions.index(row["region"]) for row in rows],
        )
        values = np.array([[row.get(metric, np.nan) for metric in self._metrics] for row in rows])
        sums, counts = np.zeros((2, self.patient_count, len(self.regions), len(self._metrics)))
        np.add.at(sums, indices, np.nan_to_num(values))
        np.add.at(counts, indices, ~np.isnan(values))
        with np.errstate(invalid="ignore"):
            return sums / counts

    def _make_absent_metric_error(self, method: str, metric: str) -> UserError:
        flags = f" with --metric=FILE.py:{metric}"
        if metric not in self._metrics:
            hint = make_unknown_name_error("metric", metric, self._metrics)
            return UserError(f"{hint} For one of your own, evaluate each method{flags}.")
        if metric in BUILT_IN_METRICS:
            flags = " with --run" if metric in CALIBRATION_METRICS else ""
        if metric == AGREEMENT:
            flags = " with --flips, or as an ensemble"
        return UserError(f"The evaluation of {method} has no {metric}. Evaluate it again{flags}.")


def _get_key(row: ScoreRow) -> tuple[str, str]:
    return row["case"], row["region"]


def _read_replicates(methods: Methods) -> dict[str, list[list[dict[str, Any]]]]:
    """Returns each replicate's rows, without the regions that any evaluation has no label for."""
    replicates = {
        name: [
            [
                {**row, "replicate": index}
                for fold in folds
                for row in add_details(fold, read_scores(fold))
            ]
            for index, folds in enumerate(directories)
        ]
        for name, directories in methods.items()
    }
    all_rows = [row for lists in replicates.values() for rows in lists for row in rows]
    unlabelled = {_get_key(row) for row in all_rows if caveats.UNLABELLED_REGION in row["caveats"]}
    return {
        name: [[row for row in rows if _get_key(row) not in unlabelled] for rows in lists]
        for name, lists in replicates.items()
    }


def _share_undefined_scores(rows: Sequence[dict[str, Any]], metric: str) -> int:
    """Sets `metric` to NaN for each case and region where any of `rows` has NaN, and counts those.

    Otherwise the methods' means would be over different cases.
    """
    keys = {_get_key(row) for row in rows if math.isnan(row.get(metric, 0))}
    for row in rows if keys else ():
        if metric in row and _get_key(row) in keys:
            row[metric] = math.nan
    return len(keys)


def _group_by_patient(rows: Iterable[ScoreRow]) -> list[set[str]]:
    """Returns each patient's cases. Two cases share a patient if any evaluation says so."""
    links = sorted({(row["case"], row["patient"]) for row in rows})
    patients = DisjointSet(case for link in links for case in link)
    for case, first_case in links:
        patients.merge(case, first_case)
    return patients.subsets()


def _get_seed_names(replicates: Sequence[Sequence[Path]]) -> list[str]:
    """Returns the seed in each trial's name. With only one seed, its folds count as seeds."""
    trials = [directories[0].parent.name for directories in replicates]
    seeds = [trial.partition("-fold")[0] for trial in trials]
    return seeds if len({*seeds}) > 1 else trials


def _check_same_cases(replicates: Mapping[str, Sequence[Sequence[ScoreRow]]]) -> None:
    first_name = next(iter(replicates))
    expected = set(map(_get_key, replicates[first_name][0]))
    for name, lists in replicates.items():
        for rows in lists:
            if unshared := expected ^ set(map(_get_key, rows)):
                case, region = min(unshared)
                raise UserError(
                    f"{first_name} and {name} were not scored on the same cases and regions: only "
                    f"one has {case} ({region}). Evaluate every method and seed on the same data."
                )


def _check_same_rules(rows_by_method: Mapping[str, Sequence[ScoreRow]]) -> None:
    """Checks each case. Rules that name only a year agree with any task's of that year."""
    seen: dict[str, tuple[str, str]] = {}
    for name, rows in rows_by_method.items():
        for row in rows:
            rules = row["rules"]
            other_name, other_rules = seen.setdefault(row["case"], (name, rules))
            if other_rules == rules.split()[0]:
                seen[row["case"]] = name, rules
            elif rules not in (other_rules, other_rules.split()[0]):
                raise UserError(
                    f"{other_name} was scored by the rules of {other_rules}, and {name} by those "
                    f"of {rules}. Evaluate both with the same --rules and --release."
                )
