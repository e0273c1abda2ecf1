// Renders each section's widget from the JSON data that the section holds.

const WIDGETS = {
  cases: createCasesWidget,
  differences: createDifferencesWidget,
  intervals: createIntervalsWidget,
  curves: createCurvesWidget,
  panels: createPanelsWidget,
};

for (const script of document.querySelectorAll("script[data-widget]")) {
  const widget = WIDGETS[script.dataset.widget](JSON.parse(script.textContent));
  script.replaceWith(...widget.elements);
  widget.start?.();
}
