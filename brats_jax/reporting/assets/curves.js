// A run's curves. A click on a name hides its curve, and the rest fill the chart.

function createCurvesWidget(data) {
  const lastStep = data.phases.reduce((last, [, step]) => Math.max(last, step), 1);
  const formatPhase = (step) => (data.phases.length > 1 ? `, phase ${data.phases.find(([, end]) => step <= end)[0]}` : "");
  let hasInteracted = false;

  function createChart({ title, curves }) {
    const hidden = new Set();
    const figure = html("div");

    function drawChart() {
      const series = curves
        .map(({ name, points }, i) => ({ name, isLine: true, colour: getColour(i), points: points.map(([x, y]) => ({ x, y, name })) }))
        .filter(({ name }) => !hidden.has(name));
      const limits = getExtent(series.flatMap((item) => item.points.map((p) => p.y)));
      const guides = data.phases.slice(0, -1).map(([, end]) => limits.map((y) => [end, y]));
      const describePoint = (p) => `${p.name} ${formatNumber(p.y)}\nstep ${p.x}${formatPhase(p.x)}`;
      setChildren(figure, createPlot({ title, series, x: { label: "step", limits: [0, lastStep * 1.02] }, y: { limits }, guides, describePoint }));
    }

    const legend = curves.map(({ name }, i) =>
      createCheckbox([createSwatch(getColour(i)), name], true, (isShown) => {
        if (isShown) hidden.delete(name);
        else hidden.add(name);
        hasInteracted = true;
        drawChart();
      }),
    );
    drawChart();
    return html("div", {}, figure, curves.length > 1 && html("div", { class: "controls legend" }, legend));
  }

  const elements = [html("div", { class: "charts" }, data.charts.map(createChart))];
  if (data.phases.length > 1) {
    const ends = data.phases.map(([name, end]) => `${name} up to step ${end}`).join(", ");
    elements.push(html("p", { class: "faint" }, `Vertical lines separate the phases: ${ends}.`));
  }
  if (data.reloadAfter) {
    elements.unshift(html("p", { class: "faint" }, `This page reloads every ${data.reloadAfter} seconds, until you hide a curve.`));
    setTimeout(() => hasInteracted || location.reload(), 1000 * data.reloadAfter);
  }
  return { elements };
}
