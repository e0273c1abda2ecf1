"""What a comparison tests: which pairs of methods, on which metrics."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Mapping, Sequence

from brats_jax.errors import make_unknown_name_error
from brats_jax.reporting.display_names import validate_display_text
from brats_jax.scoring.metrics import get_column_name

MEAN = "mean"  # In place of a region: the mean over regions.
# A metric, which may be `file.py:function` or `package.module:function`, and then any region.
_PRIMARY = re.compile(r"((?:.*\.py:|[\w.]+\.\w+:|<.*>:)?[^:]*):?(.*)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class ComparisonSpec:
    """The tests of a comparison. The field names are keys of `study.json`.

    Attributes:
      metrics: Columns of `cases.csv`. A user's may be given as `file.py:function`.
      baseline: The method that all others are tested against, or each method's own baseline.
        None tests every pair.
      primary: "METRIC" or "METRIC:REGION". If it is set, all other results are exploratory.
      display_names: What the LaTeX table and the figures call a method or a metric.
    """

    metrics: Sequence[str] = ("dice",)
    baseline: str | Mapping[str, str] | None = None
    primary: str | None = None
    display_names: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for text in self.display_names.values():
            validate_display_text(text)

    @property
    def primary_score(self) -> tuple[str, str] | None:
        """The column and the region of `primary`."""
        metric, region = self._split_primary()
        return (get_column_name(metric), region or MEAN) if self.primary else None

    @property
    def metric_sources(self) -> list[str]:
        """The primary metric and then the others, as they were given."""
        return list(dict.fromkeys(filter(None, [self._split_primary()[0], *self.metrics])))

    @property
    def all_metrics(self) -> list[str]:
        """The columns of `metric_sources`."""
        return list(dict.fromkeys(map(get_column_name, self.metric_sources))) or ["dice"]

    def _split_primary(self) -> tuple[str, ...]:
        match = _PRIMARY.fullmatch(self.primary or "")
        assert match
        return match.groups()

    def validate_region(self, regions: Collection[str]) -> None:
        """Raises `UserError` unless the region of `primary` is the mean or one of `regions`."""
        if self.primary_score and self.primary_score[1] not in (MEAN, *regions):
            raise make_unknown_name_error(
                "region of the primary metric:", self.primary_score[1], [MEAN, *regions]
            )

    def list_pairs(self, methods: Collection[str]) -> list[tuple[str, str]]:
        """Returns the (method, baseline) pairs to test, of which both are among `methods`."""
        if self.baseline is None:
            return [(later, earlier) for earlier, later in itertools.combinations(methods, 2)]
        if isinstance(self.baseline, str):
            pairs = [(name, self.baseline) for name in methods if name != self.baseline]
        else:
            pairs = list(self.baseline.items())
        return [pair for pair in pairs if all(name in methods for name in pair)]
