// Two methods case by case, and the intervals of their differences.

function createDifferencesWidget(data) {
  const names = data.methods.map((method) => method.name);
  const state = { a: data.pair[0], b: data.pair[1], metric: 0, region: data.region };
  const getValues = (method, metric = state.metric) => data.methods[method].values[state.region][metric];
  const getDifferences = () => getValues(state.a).map((value, id) => (value === null ? null : value - getValues(state.b)[id]));

  function createPlots(selection) {
    const [metric, a, b] = [data.metrics[state.metric], names[state.a], names[state.b]];
    const ranked = getDifferences().map((y, id) => ({ y, id })).filter((p) => p.y !== null).sort((p, q) => p.y - q.y);
    const points = ranked.map((p, rank) => ({ ...p, x: rank + 1 }));
    const sign = metric.isLowerBetter ? -1 : 1;
    const [wins, losses, ties] = [sign, -sign, 0].map((other) => points.filter((p) => (Math.abs(p.y) > data.tieTolerance ? Math.sign(p.y) : 0) === other));
    const formatMethodScore = (method, id) => `${names[method]} ${formatScore(getValues(method)[id], metric)}`;
    const groups = names.map((name, method) => ({ name, values: getValues(method) }));
    return [
      createPlot({
        title: `${a} is ${metric.isLowerBetter === null ? "higher" : "better"} in ${formatCount(wins.length, "case")}, and ${b} in ${losses.length}`,
        series: [[wins, getColour(state.a)], [losses, getColour(state.b)], [ties, "#8b949e"]].map(([points, colour]) => ({ points, colour })),
        x: { label: "cases, in the order of their difference", limits: [0, points.length + 1], ticks: [] },
        y: { label: `difference in ${metric.name}`, limits: getExtent([0, ...points.map((p) => p.y)]) },
        guides: [[[0, 0], [points.length + 1, 0]]],
        describePoint: (p) => `${data.cases[p.id]}\n${formatDifference(p.y, metric)}: ${formatMethodScore(state.a, p.id)}, ${formatMethodScore(state.b, p.id)}`,
        ...selection,
      }),
      createBoxPlot(groups, metric, { title: `${metric.name} by method. A dot is a case`, ...selection }),
    ];
  }

  function getColumns() {
    const metric = data.metrics[state.metric];
    const createColumnPair = (index, prefix, title) =>
      ["a", "b"].map((side) => {
        const column = createMetricColumn(data.metrics[index], getValues(state[side], index));
        return { ...column, key: `${prefix} ${side}`, title: `${title ?? column.title}: ${names[state[side]]}` };
      });
    const counts = data.metrics.flatMap((other, index) => (other.isCount ? createColumnPair(index, other.name) : []));
    const sizes = getDifferences().map((value) => (value === null ? null : Math.abs(value)));
    const caveats = data.cases.map((_, id) => [...new Set([state.a, state.b].map((m) => data.methods[m].caveats[id]))].filter(Boolean).join(" / "));
    return [
      { key: "difference", title: "difference", values: getDifferences(), text: (value) => formatDifference(value, metric) },
      { key: "size", title: "its size", values: sizes, text: (value) => formatScore(value, metric), isDescending: true },
      ...(metric.isCount ? [] : createColumnPair(state.metric, "score", metric.name)),
      ...counts,
      ...createCaveatColumns(caveats),
    ];
  }

  /** Returns false if `caseData` lacks one of the two methods. */
  function getViewerOptions(caseData) {
    const panes = [state.a, state.b].map((method) => caseData.panes.findIndex((pane) => pane.name === names[method]));
    return !panes.includes(-1) && { panes, region: data.regions[state.region] };
  }

  return createCaseBrowser(data, {
    sortKey: "size",
    createPlots,
    getColumns,
    getViewerOptions,
    createMenus: (update) => [
      createMenu("Method", names, state, "a", update),
      createMenu("minus", names, state, "b", update),
      createMenu("Metric", data.metrics.map((metric) => metric.name), state, "metric", update),
      createMenu("Region", data.regions, state, "region", update),
      createAllRegionsNote(),
    ],
  });
}

/** Returns the widget for the `rows` of the table of differences. Confirmatory tests come first. */
function createIntervalsWidget(rows) {
  const metrics = [...new Set(rows.map((row) => row.metric))];
  const regions = [...new Set(rows.map((row) => row.region))];
  const state = { intervalMetric: 0, intervalRegion: 0 };
  const container = html("div", { class: "table intervals" });

  function drawIntervals() {
    const visibleRows = rows.filter((row) => row.metric === metrics[state.intervalMetric] && row.region === regions[state.intervalRegion]);
    const getBounds = (row) => [row["95% from"], row.to].filter((end) => end !== "");
    const [low, high] = getExtent([0, ...visibleRows.flatMap((row) => [row.difference, ...getBounds(row)])]);
    const toX = (value) => ((value - low) / (high - low)) * 300;
    const lines = visibleRows.map((row) => {
      const [from, to] = getBounds(row);
      const bar = svg(
        "svg",
        { width: 300, height: 28, stroke: "currentColor", fill: "currentColor" },
        svg("path", { d: `M${toX(0)} 0v28`, stroke: "#8b949e" }),
        to !== undefined && svg("path", { d: `M${toX(from)} 14H${toX(to)}`, "stroke-width": 2 }),
        svg("circle", { cx: toX(row.difference), cy: 14, r: 4 }),
      );
      const metric = { name: row.metric };
      const estimate = formatDifference(row.difference, metric) + (to === undefined ? "" : ` (${formatDifference(from, metric)} to ${formatDifference(to, metric)})`);
      const cells = [`${row.method} minus ${row.minus}`, bar, estimate, row.verdict, row.detectable !== "" && formatScore(row.detectable, metric), row["better on"]];
      const isSignificant = row["p (Holm)"] !== "" && (from > 0 || to < 0);
      return html("tr", { class: isSignificant && "significant" }, cells.map((cell) => html("td", {}, cell)));
    });
    const titles = ["", "", "difference (95% interval)", "verdict", "detectable", "better on"];
    setChildren(container, html("table", {}, html("tr", {}, titles.map((title) => html("th", {}, title))), lines));
  }

  const menus = [createMenu("Differences in", metrics, state, "intervalMetric", drawIntervals), createMenu("over", regions, state, "intervalRegion", drawIntervals)];
  return { elements: [html("div", { class: "controls" }, menus), container], start: drawIntervals };
}
