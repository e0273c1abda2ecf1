"""The columns of `cases.csv`, and how to read each.

To build a metric in, append it to `METRICS`, compute it in `scores._compute_region_scores`, and
check that `describe_metric` and `scores._convert_to_miss` hold for it. `formatScore` in
`reporting/assets/elements.js` chooses its decimals.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

LESION_MEANS = ("lesion_dice", "lesion_hd95", "lesion_nsd")
COUNTS = ("lesion_tp", "lesion_fp", "lesion_fn")
METRICS = (  # Every evaluation has these.
    *("dice", "sensitivity", "ppv", "specificity", "hd95", "hd95_area", "nsd"),
    *LESION_MEANS,
    *COUNTS,
)
CALIBRATION_METRICS = ("ece", "ace", "brier", "nll")
AGREEMENT = "pairwise_dice"
BUILT_IN_METRICS = (*METRICS, *CALIBRATION_METRICS, AGREEMENT)
LEADERBOARD_PREFIX = "leaderboard_"
MAX_DISTANCE_MM = 10_000  # Beyond the diagonal of any scan.
MAX_NLL = 16.0  # Of one voxel. It is about that of the smallest step of float32 below 1.


@dataclasses.dataclass(frozen=True)
class CustomMetricRecord:
    """What an evaluation stores of a user's metric. The field names are keys of `summary.json`."""

    is_lower_better: bool | None = None
    checksum: str | None = None  # Of its code, if that is in a file.


CustomMetricRecords = Mapping[str, CustomMetricRecord]  # By column.


class MetricProperties(NamedTuple):
    """How to aggregate and judge a column."""

    is_lower_better: bool | None = False  # None if neither direction is known to be better.
    min_value: float = 0
    max_value: float = 1
    is_count: bool = False  # Whether it counts lesions, so that regions are summed.


def describe_metric(name: str, custom: CustomMetricRecords | None = None) -> MetricProperties:
    """Returns the properties of the column `name`, which is built in or among `custom`."""
    if custom and name in custom:
        return MetricProperties(custom[name].is_lower_better, -math.inf, math.inf)
    if name.endswith(("_tp", "_fp", "_fn")):
        return MetricProperties(not name.endswith("_tp"), max_value=math.inf, is_count=True)
    if "hd95" in name:
        return MetricProperties(True, max_value=MAX_DISTANCE_MM)
    if name in CALIBRATION_METRICS:
        return MetricProperties(True, max_value=MAX_NLL if name == "nll" else 1)
    return MetricProperties(None if name == AGREEMENT else False)


def get_column_name(metric: str) -> str:
    """Returns the column of `metric`, which is a column or a reference `file.py:function`."""
    return metric.rpartition(":")[2].lower()
