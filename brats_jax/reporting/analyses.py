"""The tables, report sections and figures of lesion sizes, reliability, thresholds and risk."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from brats_jax.reporting.caveats import ScoreRow, group_rows
from brats_jax.reporting.charts import Panel, Series, encode_panels
from brats_jax.reporting.figures import list_figure_paths, write_figure
from brats_jax.reporting.pages import ReportSection
from brats_jax.reporting.score_grid import ALL_REGIONS
from brats_jax.reporting.tables import Table
from brats_jax.runtime.output_directory import OutputKind
from brats_jax.scoring import aggregates
from brats_jax.scoring.aggregates import Records
from brats_jax.scoring.metrics import AGREEMENT

FIGURES_NAME = "figures"
RecordsByMethod = Mapping[str, Records]
_INTERVAL_NOTE = "Bars are 95% intervals over patients."


def _make_series(name: str, x: Sequence[float], records: Records, y: str, **options: Any) -> Series:
    """Returns the column `y` of `records` against `x`, with its interval if it has one."""
    values, low, high = [
        [r[key] for r in records if key in r] for key in (y, f"{y}_low", f"{y}_high")
    ]
    return Series(name, x, values, low, high, **options)


def _make_curves(methods: RecordsByMethod, x: str, y: str, **options: Any) -> list[Series]:
    return [
        _make_series(name, [record[x] for record in records], records, y, **options)
        for name, records in methods.items()
    ]


def _make_size_panel(region: str, methods: RecordsByMethod, y: str, y_label: str) -> Panel:
    """Each decade's point lies between the ticks of its bounds."""
    series = [
        _make_series(name, [math.log10(record["to_mm3"]) - 0.5 for record in records], records, y)
        for name, records in methods.items()
    ]
    positions = [x for item in series for x in item.x]
    ticks = {
        float(power): f"{10 ** (power % 3)}{' kMGT'[power // 3]}".strip() if power else "0"
        for power in range(math.floor(min(positions)), math.ceil(max(positions)) + 1)
    }
    return Panel(region, "Lesion volume (mm³)", y_label, series, x_ticks=ticks)


def _make_recall_panel(region: str, methods: RecordsByMethod) -> Panel:
    return _make_size_panel(region, methods, "recall", "Recall")


def _make_lesion_dice_panel(region: str, methods: RecordsByMethod) -> Panel:
    return _make_size_panel(region, methods, "dice", "Dice of a true lesion")


def _make_reliability_panel(region: str, methods: RecordsByMethod) -> Panel:
    series = _make_curves(methods, "probability", "frequency", style="band")
    diagonal = Series("", [0, 1], [0, 1], style="reference")
    return Panel(region, "Predicted probability", "Observed frequency", [*series, diagonal])


def _make_threshold_panel(region: str, methods: RecordsByMethod) -> Panel:
    series = _make_curves(methods, "threshold", "dice", style="band")
    return Panel(region, "Threshold", "Mean Dice", series)


def _make_risk_panel(region: str, methods: RecordsByMethod) -> Panel:
    series = _make_curves(methods, "coverage", "risk", style="band")
    if len(methods) == 1:
        optimal = {"optimal order": next(iter(methods.values()))}
        series += _make_curves(optimal, "coverage", "optimal_risk", style="reference")
    return Panel(region, "Coverage", "Risk (1 - Dice)", series)


@dataclasses.dataclass(frozen=True)
class _Analysis:
    """A table `name`.csv of the records that `summarise` gives each region, and its figures."""

    name: str
    heading: str
    note: str
    summarise: Callable[[Sequence[ScoreRow]], Records]
    figures: Mapping[str, Callable[[str, RecordsByMethod], Panel]]
    includes_mean: bool = False  # Whether it also has `ALL_REGIONS`.


_ANALYSES = (
    _Analysis(
        "lesion_sizes",
        "Lesions by size",
        f"True lesions by decade of volume. A missed one has a Dice of 0. {_INTERVAL_NOTE}",
        aggregates.summarise_lesion_sizes,
        {"recall_by_size": _make_recall_panel, "dice_by_size": _make_lesion_dice_panel},
    ),
    _Analysis(
        "reliability",
        "Reliability",
        f"All voxels in the brain. A calibrated model follows the diagonal. {_INTERVAL_NOTE}",
        aggregates.summarise_reliability,
        {"reliability": _make_reliability_panel},
    ),
    _Analysis(
        "thresholds",
        "Thresholds",
        f"The voxels at or above each probability, without post-processing. {_INTERVAL_NOTE}",
        aggregates.sweep_thresholds,
        {"thresholds": _make_threshold_panel},
    ),
    _Analysis(
        "risk_coverage",
        "Risk against coverage",
        f"The mean error of the fraction of cases that has the highest {AGREEMENT}.",
        aggregates.compute_risk_coverage,
        {"risk_coverage": _make_risk_panel},
        includes_mean=True,
    ),
)


@dataclasses.dataclass(frozen=True)
class Analyses:
    """Tables and figures by file name, without a suffix, and the report sections that show them."""

    tables: dict[str, Table] = dataclasses.field(default_factory=dict)
    figures: dict[str, list[Panel]] = dataclasses.field(default_factory=dict)
    sections: list[ReportSection] = dataclasses.field(default_factory=list)

    def write_tables(self, directory: Path, kind: OutputKind) -> None:
        """Writes each table to `directory` as CSV, as an output of `kind`."""
        for name, table in self.tables.items():
            with kind.write_file(directory / f"{name}.csv") as temporary_path:
                table.write_csv(temporary_path)


def analyse_methods(methods: Mapping[str, Sequence[ScoreRow]]) -> Analyses:
    """Returns the analyses for which any of `methods` has data in its rows."""
    result = Analyses()
    regions = {name: group_rows(rows, "region") for name, rows in methods.items()}
    for analysis in _ANALYSES:
        # A method without data keeps its entry, and so its colour in the other figures.
        by_region: dict[str, dict[str, Records]] = defaultdict(
            lambda: {name: [] for name in methods}
        )
        table_records = []
        for name, groups in regions.items():
            if analysis.includes_mean and len(groups) > 1:
                groups = {ALL_REGIONS: average_regions(methods[name])} | groups
            for region, rows in groups.items():
                if records := analysis.summarise(rows):
                    by_region[region][name] = records
                    table_records += [{"method": name, "region": region} | r for r in records]
        if not table_records:
            continue
        result.tables[analysis.name] = Table.from_records(list(table_records[0]), table_records)
        figures = {
            name: [make_panel(*item) for item in by_region.items()]
            for name, make_panel in analysis.figures.items()
        }
        result.figures.update(figures)
        panels = [
            dataclasses.replace(panel, title=f"{panel.y_label}, in {panel.title}")
            for figure in figures.values()
            for panel in figure
        ]
        widget = "panels", encode_panels(panels)
        result.sections.append(ReportSection(analysis.heading, [analysis.note], widget=widget))
    return result


def average_regions(rows: Sequence[ScoreRow]) -> list[ScoreRow]:
    """Returns the mean Dice and agreement of each case, and of each replicate, in `rows`."""
    cases = defaultdict(list)
    for row in rows:
        cases[row["case"], row.get("replicate")].append(row)
    return [
        {name: fmean(row.get(name, math.nan) for row in group) for name in ("dice", AGREEMENT)}
        for group in cases.values()
    ]


def list_analysis_paths(directory: Path, other_figures: Sequence[str] = ()) -> list[Path]:
    """Returns every path in `directory` that the analyses, or `other_figures`, can have."""
    names = [*other_figures, *(name for analysis in _ANALYSES for name in analysis.figures)]
    return [
        *(directory / f"{analysis.name}.csv" for analysis in _ANALYSES),
        *(path for name in names for path in list_figure_paths(directory / FIGURES_NAME / name)),
    ]


def write_figures(
    figures: Mapping[str, Sequence[Panel]],
    directory: Path,
    kind: OutputKind,
    display_names: Mapping[str, str] | None = None,
) -> None:
    """Calls `write_figure` for each of `figures` that has panels, in `directory`/figures."""
    for name, panels in figures.items():
        if panels:
            write_figure(panels, directory / FIGURES_NAME / name, kind, display_names)
