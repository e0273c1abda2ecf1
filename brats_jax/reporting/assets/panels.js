// The panels of `reporting/charts.py`. A point is [x, y], or [x, y, low, high] with its interval.

function createPanelsWidget({ names, panels }) {
  function createPanel({ title, x, y, ticks, series }) {
    const tickTexts = new Map(ticks);
    const curves = series.filter((item) => !item.isReference).map(({ name, points }) => ({
      isLine: true,
      colour: getColour(names.indexOf(name)),
      points: points.map(([x, y, ...interval]) => ({ x, y, interval, name })),
    }));
    const allPoints = series.flatMap((item) => item.points);
    const xs = ticks.length ? [...tickTexts.keys()] : allPoints.map((point) => point[0]);
    const formatX = (value) => (ticks.length ? [Math.floor, Math.ceil].map((round) => tickTexts.get(round(value))).join(" to ") : formatNumber(value));
    const formatInterval = ({ interval }) => (interval.length ? ` (${interval.map(formatNumber).join(" to ")})` : "");
    return createPlot({
      title,
      series: curves,
      x: { label: x, limits: getExtent(xs), ticks: ticks.length ? ticks : undefined },
      y: { label: y, limits: getExtent(allPoints.flatMap((point) => point.slice(1))) },
      guides: series.filter((item) => item.isReference).map((item) => item.points),
      describePoint: (p) => `${p.name}\n${x} ${formatX(p.x)}\n${y} ${formatNumber(p.y)}${formatInterval(p)}`.trim(),
    });
  }

  const hasPoints = (name) => panels.some((panel) => panel.series.some((item) => item.name === name && item.points.length));
  const legend = names.map((name, index) => hasPoints(name) && html("span", {}, createSwatch(getColour(index)), " ", name));
  return { elements: [html("div", { class: "charts" }, panels.map(createPanel)), html("div", { class: "controls legend" }, names.length > 1 && legend)] };
}
