// Plots, a table and a viewer, which all follow the selected case.

/**
 * Returns the widget for `data`. `view` has the key of the initial sort column, `sortKey`, and the
 * functions `createMenus`, `createPlots`, `getColumns` and `getViewerOptions`. The last returns
 * false for a case's image data that does not suit the menus.
 */
function createCaseBrowser(data, view) {
  const images = new Map(data.pictures.map((caseData) => [caseData.case, caseData]));
  const getImages = (id) => {
    const caseData = images.get(data.cases[id]);
    return caseData && view.getViewerOptions(caseData) ? caseData : undefined;
  };
  const charts = html("div", { class: "charts" });
  const viewer = new CaseViewer(stepCase);
  const table = new CaseTable(data.cases, { sortKey: view.sortKey, hasImages: getImages, selectCase });
  const storedId = data.cases.indexOf(getViewParameter("case"));
  let selectedId = storedId < 0 ? undefined : storedId;

  /** `overrides` replace the viewer's options. */
  function showCase(id, overrides = {}) {
    selectedId = id;
    table.markSelected(id);
    setChildren(charts, view.createPlots({ cases: data.cases, selectedId, selectCase }));
    if (id === undefined || !images.size) return;
    const [name, caseData] = [data.cases[id], getImages(id)];
    const fallbackText = `This case has no image. To get one, run the command again with --show=${quoteForShell(name)}`;
    viewer.showCase(name, caseData, caseData ? { ...view.getViewerOptions(caseData), ...overrides } : { fallbackText });
  }

  function changeCase(id, overrides) {
    setViewParameter("case", data.cases[id]);
    showCase(id, overrides);
  }

  function selectCase(id, region) {
    changeCase(id, region && { region });
    if (!viewer.element.hidden) viewer.element.scrollIntoView({ block: "nearest" });
    viewer.element.focus({ preventScroll: true });
  }

  /** Moves by `offset` among the cases that have images, in the table's order. */
  function stepCase(offset) {
    const ids = table.order.filter((id) => id === selectedId || getImages(id));
    if (ids.length) changeCase(ids.at((ids.indexOf(selectedId) + offset) % ids.length));
  }

  function updateView(overrides) {
    table.setColumns(view.getColumns());
    const id = selectedId ?? table.order.find(getImages);
    if (id !== undefined) setViewParameter("case", data.cases[id]);
    showCase(id, overrides);
  }

  function start() {
    const [region, slice] = ["case_region", "slice"].map(getViewParameter);
    updateView(storedId >= 0 && region ? { region, slice } : {});
  }

  const menus = html("div", { class: "controls" }, view.createMenus(updateView));
  return { elements: [menus, charts, table.createControls(images.size > 0), table.element, viewer.element], start };
}

const createAllRegionsNote = () => html("span", { class: "faint" }, "Over all regions, scores are averaged and lesions are added up.");
const quoteForShell = (text) => (/^[\w.+-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
