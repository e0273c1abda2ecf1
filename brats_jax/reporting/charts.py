"""A figure's content as plain data, which `figures.py` and `assets/panels.js` draw."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from brats_jax.reporting.pages import JsonObject

Scale = Literal["linear", "log"]


@dataclasses.dataclass(frozen=True)
class Series:
    """Values `y` against `x`. In one figure, series with the same `name` share a colour.

    Attributes:
      name: The legend's entry. An empty one has none.
      low: The lower bound of each value's interval, or NaN. Empty if there are no intervals.
      high: Likewise, the upper bounds.
      style: "line" joins markers with error bars, and "points" does not join them. "band" is a
        line in a shaded interval. "reference" is a dashed grey line.
    """

    name: str
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] = ()
    high: Sequence[float] = ()
    style: Literal["line", "points", "band", "reference"] = "line"


@dataclasses.dataclass(frozen=True)
class Panel:
    """One pair of axes.

    Attributes:
      x_ticks: The text at each x value. By default, the ticks are round numbers.
      is_transposed: Whether x runs downwards and y to the right, as in a forest plot.
    """

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    x_scale: Scale = "linear"
    y_scale: Scale = "linear"
    x_ticks: Mapping[float, str] = dataclasses.field(default_factory=dict)
    is_transposed: bool = False


def list_series_names(panels: Iterable[Panel]) -> list[str]:
    """Returns the names of the series in `panels` that get a colour, in the colours' order."""
    return list({s.name: None for panel in panels for s in panel.series if s.style != "reference"})


def encode_panels(panels: Sequence[Panel]) -> JsonObject:
    """Returns the data of the "panels" widget, which draws `panels` on linear axes."""

    def encode_series(series: Series) -> JsonObject:
        columns = [series.x, series.y, *filter(len, [series.low, series.high])]
        points = [
            [round(float(value), 6) for value in point if math.isfinite(value)]
            for point in zip(*columns, strict=True)
            if math.isfinite(point[1])
        ]
        return {"name": series.name, "isReference": series.style == "reference", "points": points}

    return {
        "names": list_series_names(panels),
        "panels": [
            {
                "title": panel.title,
                "x": panel.x_label,
                "y": panel.y_label,
                "ticks": list(panel.x_ticks.items()),
                "series": list(map(encode_series, panel.series)),
            }
            for panel in panels
        ],
    }
