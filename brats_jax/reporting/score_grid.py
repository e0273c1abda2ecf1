"""Scores by case, region and metric, for the tables and plots of a report."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Float

from brats_jax.reporting.caveats import SEPARATOR, ScoreRow
from brats_jax.reporting.pages import JsonObject
from brats_jax.scoring.metrics import CustomMetricRecords, MetricProperties, describe_metric

ALL_REGIONS = "all regions"


@dataclasses.dataclass(frozen=True)
class ScoreGrid:
    """Region 0 is `ALL_REGIONS`: the mean of the other regions' scores, or the sum of counts."""

    cases: list[str]
    regions: list[str]
    metrics: list[str]
    properties: list[MetricProperties]  # Of each metric.
    values: Float[np.ndarray, "case region metric"]  # NaN where there is no score.
    caveats: list[str]  # Of each case.

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[ScoreRow],
        metrics: Sequence[str],
        template: Self | None = None,
        *,
        custom: CustomMetricRecords | None = None,
    ) -> Self:
        """Returns the grid of `metrics` in `rows`, with the axes of `template` if it is given.

        Rows of the same case and region, which come from several seeds, are averaged.
        `custom` describes the `metrics` that are not built in.
        """
        properties = [describe_metric(metric, custom) for metric in metrics]
        cases = sorted({row["case"] for row in rows})
        regions = list(dict.fromkeys(row["region"] for row in rows))
        if template:
            cases, regions = template.cases, template.regions[1:]
        case_indices = {case: index for index, case in enumerate(cases)}
        indices = (
            [case_indices[row["case"]] for row in rows],
            [regions.index(row["region"]) for row in rows],
        )
        scores = np.array([[row.get(metric, np.nan) for metric in metrics] for row in rows], float)
        sums, row_counts = np.zeros((2, len(cases), len(regions), len(metrics)))
        np.add.at(sums, indices, np.nan_to_num(scores))
        np.add.at(row_counts, indices, ~np.isnan(scores))
        with np.errstate(invalid="ignore"):
            values, region_counts = sums / row_counts, (row_counts > 0).sum(1)
            is_summed = np.array([[metric.is_count for metric in properties]])
            overall = np.nansum(values, 1) / np.where(is_summed, region_counts > 0, region_counts)
        caveats: list[dict[str, None]] = [{} for _ in cases]
        for row in rows:
            caveats[case_indices[row["case"]]] |= dict.fromkeys(row["caveats"])
        values = np.concatenate([overall[:, None], values], axis=1)
        caveat_texts = [SEPARATOR.join(case_caveats) for case_caveats in caveats]
        return cls(cases, [ALL_REGIONS, *regions], list(metrics), properties, values, caveat_texts)

    def encode_grid(self) -> JsonObject:
        """Returns the data of the "cases" widget, without its images."""
        return self.encode_axes() | self.encode_scores()

    def encode_axes(self) -> JsonObject:
        """Returns the cases, the regions, and each metric's name and properties."""
        metrics = [
            {"name": name, "isCount": metric.is_count, "isLowerBetter": metric.is_lower_better}
            for name, metric in zip(self.metrics, self.properties, strict=True)
        ]
        return {"cases": self.cases, "regions": self.regions, "metrics": metrics}

    def encode_scores(self, decimals: int = 6) -> JsonObject:
        """Returns the caveats, and the values by region, metric and case, with None for NaN."""
        values = self.values.transpose(1, 2, 0).round(decimals)
        nullable_values = np.where(np.isnan(values), np.array(None), values)
        return {"values": nullable_values.tolist(), "caveats": self.caveats}
