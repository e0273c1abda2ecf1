// Plots that name the point under the pointer. A series is one path, however many points it has.

const PLOT = { width: 620, height: 270, left: 56, right: 608, top: 10, bottom: 230 };
const HIT_RADIUS = 24; // The largest distance from the pointer to a point, in the plot's units.

function getExtent(values) {
  const low = values.reduce((a, b) => Math.min(a, b), Infinity);
  const high = values.reduce((a, b) => Math.max(a, b), -Infinity);
  if (!values.length) return [0, 1];
  const margin = (high - low) * 0.04 || Math.abs(high) * 0.05 || 1;
  return [low - margin, high + margin];
}

/** Returns round values from `low` to `high`, each with its label. */
function computeTicks([low, high]) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 6));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= (high - low) / 6);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => {
    const value = (first + i) * step;
    return [value, String(Number(value.toPrecision(8)))];
  });
}

/**
 * Returns a figure. A series has a `colour` and `points` of { x, y, id, interval }, and `isLine` makes it a curve. An
 * axis has a `label`, and may have `limits` and `ticks`. `guides` are lines of [x, y] pairs in the data's units.
 */
function createPlot({ title, series, x = {}, y = {}, guides = [], describePoint, selectedId, selectCase }) {
  const points = series.flatMap((item) => item.points);
  const [xLimits, yLimits] = [x.limits ?? getExtent(points.map((p) => p.x)), y.limits ?? getExtent(points.map((p) => p.y))];
  const createScale = ([low, high], from, to) => (value) => from + ((value - low) / (high - low)) * (to - from);
  const [toX, toY] = [createScale(xLimits, PLOT.left, PLOT.right), createScale(yLimits, PLOT.bottom, PLOT.top)];
  const formatPoint = (p) => `${toX(p.x).toFixed(1)} ${toY(p.y).toFixed(1)}`;
  const drawCircle = (p, kind) => svg("circle", { class: kind, cx: toX(p.x), cy: toY(p.y), r: 7 });

  function drawSeries({ colour, points: seriesPoints, isLine }) {
    const size = points.length > 3000 ? 2.5 : points.length > 400 ? 4 : 7;
    const dots = seriesPoints.map((p) => `M${formatPoint(p)}h0`).join("");
    const bars = seriesPoints.filter((p) => p.interval?.length).map((p) => `M${formatPoint({ x: p.x, y: p.interval[0] })}V${toY(p.interval[1]).toFixed(1)}`);
    return [
      bars.length > 0 && svg("path", { class: "bars", d: bars.join(""), stroke: colour, opacity: 0.5 }),
      isLine && seriesPoints.length > 1 && svg("path", { class: "curve", d: `M${seriesPoints.map(formatPoint).join("L")}`, stroke: colour, "stroke-width": 1.6 }),
      (!isLine || seriesPoints.length < 30) && svg("path", { class: "dots", d: dots, stroke: colour, "stroke-width": isLine ? 5 : size, opacity: 0.75 }),
    ];
  }

  const selectionMarkers = svg("g", {}, points.filter((p) => p.id !== undefined && p.id === selectedId).map((p) => drawCircle(p, "selected")));
  const hoverMarker = svg("g");
  const chart = svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": title },
    (y.ticks ?? computeTicks(yLimits)).map(([value, text]) => [
      svg("path", { class: "grid", d: `M${PLOT.left} ${toY(value)}H${PLOT.right}` }),
      svg("text", { x: PLOT.left - 6, y: toY(value) + 4, "text-anchor": "end" }, text),
    ]),
    (x.ticks ?? computeTicks(xLimits)).map(([value, text]) => [
      !x.ticks && svg("path", { class: "grid", d: `M${toX(value)} ${PLOT.top}V${PLOT.bottom}` }),
      svg("text", { x: toX(value), y: PLOT.bottom + 16, "text-anchor": "middle" }, text),
    ]),
    svg("text", { x: (PLOT.left + PLOT.right) / 2, y: PLOT.height - 6, "text-anchor": "middle" }, x.label),
    svg("text", { transform: `translate(11 ${PLOT.bottom / 2}) rotate(-90)`, "text-anchor": "middle" }, y.label),
    series.map(drawSeries),
    guides.map((line) => svg("path", { class: "guide", d: `M${line.map(([x, y]) => formatPoint({ x, y })).join("L")}` })),
    selectionMarkers,
    hoverMarker,
  );

  function findNearestPoint(event) {
    const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
    let [closest, minDistance] = [undefined, HIT_RADIUS];
    for (const point of points) {
      const distance = Math.hypot(toX(point.x) - pointer.x, toY(point.y) - pointer.y);
      if (distance < minDistance) [closest, minDistance] = [point, distance];
    }
    return closest;
  }

  function highlightPoint(event, target) {
    setChildren(hoverMarker, target && drawCircle(target, "hovered"));
    chart.style.cursor = target && selectCase ? "pointer" : "";
    showTooltip(event, target ? describePoint(target) : "");
  }

  chart.onpointermove = (event) => highlightPoint(event, findNearestPoint(event));
  chart.onpointerleave = (event) => event.pointerType === "touch" || highlightPoint(event);
  chart.onclick = (event) => {
    const target = findNearestPoint(event);
    highlightPoint(event, !selectCase && target); // A tap has no hover before it.
    if (target) selectCase?.(target.id, target.region);
  };
  return html("figure", {}, html("figcaption", {}, title), chart);
}

/** Returns a plot of each group's `values` by case, with a box for the quartiles. A group may be a `region`. */
function createBoxPlot(groups, metric, { title, cases, selectedId, selectCase }) {
  const guides = [];
  const series = groups.map(({ name, values, region }, groupIndex) => {
    const getJitteredX = (id) => groupIndex + 0.4 * (((id * 0.618034) % 1) - 0.5); // A low-discrepancy sequence.
    const points = values.map((y, id) => ({ x: getJitteredX(id), y, id, name, region })).filter((p) => p.y !== null);
    const sorted = points.map((p) => p.y).sort((a, b) => a - b);
    const getQuantile = (fraction) => {
      const index = fraction * (sorted.length - 1);
      return sorted[Math.floor(index)] * (1 - (index % 1)) + sorted[Math.ceil(index)] * (index % 1);
    };
    const [left, right, low, median, high] = [groupIndex - 0.3, groupIndex + 0.3, ...[0.25, 0.5, 0.75].map(getQuantile)];
    if (points.length) {
      guides.push([[left, low], [right, low], [right, high], [left, high], [left, low]]);
      guides.push([[left, median], [right, median]]);
    }
    return { colour: getColour(groupIndex), points };
  });
  const maxLength = Math.max(Math.floor(80 / groups.length), 3);
  const ticks = groups.map(({ name }, i) => [i, name.length > maxLength ? `…${name.slice(1 - maxLength)}` : name]);
  const describePoint = (p) => `${cases[p.id]}\n${p.name}: ${metric.name} ${formatScore(p.y, metric)}`;
  const x = { limits: [-0.5, groups.length - 0.5], ticks };
  return createPlot({ title, series, x, y: { label: metric.name }, guides, describePoint, selectedId, selectCase });
}
