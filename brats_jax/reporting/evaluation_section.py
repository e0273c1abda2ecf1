"""The report section with the table, plots and images of one method's cases."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np

from brats_jax.reporting.case_selection import ImageOptions, render_within_limit
from brats_jax.reporting.pages import JsonObject, ReportSection
from brats_jax.reporting.score_grid import ScoreGrid


def make_cases_section(
    grid: ScoreGrid,
    render_case: Callable[[str], JsonObject],
    images: ImageOptions,
    output_directory: Path,
    unpredicted: Collection[str] = (),
) -> ReportSection:
    """Returns the section for `grid`. The `unpredicted` cases get an image only on request."""
    reasons = images.select_cases(_rank_cases(grid, set(unpredicted)), grid.cases, output_directory)
    data = grid.encode_grid()
    rendered, notes = render_within_limit(reasons, render_case, data)
    notes += images.explain_omission(output_directory)
    return ReportSection("Cases", notes, widget=("cases", data | {"pictures": rendered}))


def _rank_cases(grid: ScoreGrid, excluded: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yields the worst case by each metric, the median, the best, then the worst by region."""
    candidates = np.array([i for i, case in enumerate(grid.cases) if case not in excluded], int)

    def sort_worst_first(region_index: int, metric: str) -> np.ndarray:
        index = grid.metrics.index(metric)
        values = grid.values[candidates, region_index, index]
        quality = -values if grid.properties[index].is_lower_better else values
        # A case that ties with the best is not among the worst.
        is_worse = quality < np.nanmax(quality, initial=-np.inf)
        return candidates[is_worse][np.argsort(quality[is_worse], kind="stable")]

    metrics = [
        name
        for name, metric in zip(grid.metrics, grid.properties, strict=True)
        if metric.is_lower_better is not None and not name.endswith("_tp")
    ]
    metrics.sort(key=lambda metric: metric not in ("dice", "lesion_dice"))
    by_dice = candidates[np.argsort(grid.values[candidates, 0, grid.metrics.index("dice")])]
    orders = [{m: sort_worst_first(i, m) for m in metrics} for i in range(len(grid.regions))]
    for rank in range(len(candidates)):
        position = f"number {rank + 1} from the worst" if rank else "the worst"
        for region_index, region in enumerate(grid.regions):
            for metric, order in orders[region_index].items():
                if rank < len(order):
                    yield grid.cases[order[rank]], f"{position} by {metric}, in {region}"
            if rank == region_index == 0:
                yield grid.cases[by_dice[len(by_dice) // 2]], "the median by dice"
                yield grid.cases[by_dice[-1]], "the best by dice"
    yield from ((grid.cases[index], "") for index in by_dice)
