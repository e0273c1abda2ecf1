// One method's cases.

function createCasesWidget(data) {
  const names = data.metrics.map((metric) => metric.name);
  const defaultMetric = names.includes("lesion_dice") ? "lesion_dice" : "dice";
  const state = { region: 0, metric: names.indexOf(defaultMetric), xMetric: names.indexOf("dice") };
  const getValues = (region, metric) => data.values[region][metric];

  function createPlots(selection) {
    const [metric, xMetric] = [data.metrics[state.metric], data.metrics[state.xMetric]];
    const groups = data.regions.map((name, region) => ({ name, region: name, values: getValues(region, state.metric) }));
    const [xs, ys] = [getValues(state.region, state.xMetric), getValues(state.region, state.metric)];
    const points = xs.map((x, id) => ({ x, y: ys[id], id })).filter((p) => p.x !== null && p.y !== null);
    return [
      createBoxPlot(groups, metric, { title: `${metric.name} by region. A dot is a case`, ...selection }),
      createPlot({
        title: `${metric.name} against ${xMetric.name}, in ${data.regions[state.region]}`,
        series: [{ colour: getColour(state.region), points }],
        x: { label: xMetric.name },
        y: { label: metric.name },
        describePoint: (p) => `${data.cases[p.id]}\n${xMetric.name} ${formatScore(p.x, xMetric)}, ${metric.name} ${formatScore(p.y, metric)}`,
        ...selection,
      }),
    ];
  }

  function getColumns() {
    const leading = ["dice", "lesion_dice", ...COUNT_TITLES.keys()].filter((name) => names.includes(name));
    const order = [...new Set([...leading, ...names])].map((name) => names.indexOf(name));
    return [...order.map((i) => createMetricColumn(data.metrics[i], getValues(state.region, i))), ...createCaveatColumns(data.caveats)];
  }

  return createCaseBrowser(data, {
    sortKey: defaultMetric,
    createPlots,
    getColumns,
    getViewerOptions: () => ({ region: data.regions[state.region] }),
    createMenus: (update) => [
      createMenu("Region", data.regions, state, "region", update),
      createMenu("Plot", names, state, "metric", update),
      createMenu("against", names, state, "xMetric", update),
      createAllRegionsNote(),
    ],
  });
}
