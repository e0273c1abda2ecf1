"""Writes panels as PDF and SVG figures, at the width of a page's text."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from brats_jax.reporting.charts import Panel, Series, list_series_names
from brats_jax.reporting.display_names import get_display_text
from brats_jax.runtime.output_directory import OutputKind
from brats_jax.runtime.storage import decode_filename

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Without a date, the same panels give the same bytes.
_METADATA = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
_STYLE = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.formatter.limits": (-3, 6),
    "grid.color": "0.92",
    "lines.linewidth": 1.2,
    "lines.markersize": 3,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.hashsalt": "brats-jax",
}
_COLOURS = "#0072b2", "#e69f00", "#009e73", "#cc3311", "#cc79a7", "#56b4e9", "#7a7a7a"
_MARKERS = "osD^vP"
_WIDTH_INCHES, _ROW_INCHES, _TEXT_LINE_INCHES = 6.5, 2.2, 0.2
_MAX_DODGE = 0.4  # Of the distance between ticks, over which series are spread.


def list_figure_paths(stem: Path) -> list[Path]:
    """Returns the paths that `write_figure` writes for `stem`."""
    return [stem.with_name(f"{stem.name}.{suffix}") for suffix in _METADATA]


def write_figure(
    panels: Sequence[Panel],
    stem: Path,
    kind: OutputKind,
    display_names: Mapping[str, str] | None = None,
) -> None:
    """Writes `panels` to `stem`.pdf and `stem`.svg, as outputs of `kind`.

    Every text is drawn literally, except a key of `display_names`. That is replaced by its value,
    which may have maths between dollar signs.
    """
    from matplotlib import style  # Importing it takes longer than scoring a case.

    def format_text(text: str) -> str:
        return decode_filename(get_display_text(text, display_names))

    with style.context(["default", _STYLE]):
        figure = _draw_figure(panels, format_text)
        for path, (suffix, metadata) in zip(
            list_figure_paths(stem), _METADATA.items(), strict=True
        ):
            with kind.write_file(path) as temporary_path:
                figure.savefig(temporary_path, format=suffix, metadata=metadata)
            figure.set_layout_engine(None)  # The layout is half of the time, and is now known.


def _draw_figure(panels: Sequence[Panel], format_text: Callable[[str], str]) -> Figure:
    from matplotlib.figure import Figure

    is_transposed = any(panel.is_transposed for panel in panels)
    column_count = 4 if is_transposed else 2 if len(panels) == 4 else 3
    column_count = min(len(panels), column_count)
    row_count, row_inches = math.ceil(len(panels) / column_count), _ROW_INCHES
    if is_transposed:
        row_inches = 0.9 + _TEXT_LINE_INCHES * len(panels[0].x_ticks)
    size = _WIDTH_INCHES if column_count > 1 else 0.7 * _WIDTH_INCHES, row_count * row_inches
    figure = Figure(size, layout="constrained")
    names, legend = list_series_names(panels), {}
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        for series in panel.series:
            if len(series.x):
                legend[series.name] = _draw_series(axes, panel, series, names)
        _label_axes(axes, panel, format_text)
        if panel.is_transposed and index % column_count:
            axes.tick_params(labelleft=False)
    legend.pop("", None)
    if legend:
        labels = list(map(format_text, legend))
        # About 16 characters fit in an inch, and an entry's symbol is as wide as 10.
        width = 10 + max(len(re.sub(r"\\\w+|[${}_^]", "", label)) for label in labels)
        fitting_count = int(16 * size[0] / width)
        legend_columns = max(1, min(len(labels), fitting_count))
        figure.legend(
            legend.values(), labels, loc="outside lower center", ncols=legend_columns, frameon=False
        )
        figure.set_figheight(size[1] + _TEXT_LINE_INCHES * math.ceil(len(labels) / legend_columns))
    return figure


def _draw_series(axes: Axes, panel: Panel, series: Series, names: Sequence[str]) -> Any:
    """Draws `series` in the colour of its index in `names`. Returns its handle for a legend."""
    x, y = np.asarray(series.x, float), np.asarray(series.y, float)
    step = -1 if panel.is_transposed else 1
    if series.style == "reference":
        return axes.plot(*(x, y)[::step], "--", color="0.45", linewidth=0.8, zorder=1.9)[0]
    index = names.index(series.name)
    colour = _COLOURS[index % len(_COLOURS)]
    low, high = (np.asarray(b, float) if len(b) else y for b in (series.low, series.high))
    if series.style == "band":
        axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
        line_style = "-" if index < len(_COLOURS) else "-."
        marker = "o" if len(x) == 1 else ""
        return axes.plot(x, y, color=colour, linestyle=line_style, marker=marker)[0]
    if panel.x_ticks and panel.x_scale == "linear" and len(panel.series) > 1 and step == 1:
        # Otherwise the error bars would hide each other.
        x = x + _MAX_DODGE * (index - (len(names) - 1) / 2) / len(names)
    draw_intervals = axes.hlines if panel.is_transposed else axes.vlines
    draw_intervals(x, low, high, color=colour, linewidth=0.8)
    line_style, marker = "-" if series.style == "line" else "", _MARKERS[index % len(_MARKERS)]
    return axes.plot(*(x, y)[::step], color=colour, linestyle=line_style, marker=marker)[0]


def _label_axes(axes: Axes, panel: Panel, format_text: Callable[[str], str]) -> None:
    x_axis, y_axis = (axes.yaxis, axes.xaxis) if panel.is_transposed else (axes.xaxis, axes.yaxis)
    axes.set(title=format_text(panel.title), xscale=panel.x_scale, yscale=panel.y_scale)
    x_axis.set_label_text(format_text(panel.x_label))
    y_axis.set_label_text(format_text(panel.y_label))
    if panel.x_ticks:
        x_axis.set_ticks(list(panel.x_ticks), list(map(format_text, panel.x_ticks.values())))
        x_axis.set_ticks([], minor=True)
    if panel.is_transposed:
        axes.set_ylim(max(panel.x_ticks) + 0.5, min(panel.x_ticks) - 0.5)
        axes.locator_params("x", nbins=3, steps=[1, 2, 5, 10])
        axes.tick_params("x", labelsize="small")
