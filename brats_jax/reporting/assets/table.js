// A table of cases that sorts and searches. It draws rows only as they are scrolled to.

const ROW_BATCH_SIZE = 150;

class CaseTable {
  /** `sortKey` is the key of a column. A case's id is its index in `cases`. */
  constructor(cases, { sortKey, hasImages, selectCase }) {
    Object.assign(this, { cases, hasImages, selectCase, defaultSortKey: sortKey, search: "", onlyWithImages: false });
    [this.sortKey, this.isReversed] = [getViewParameter("sort"), getViewParameter("reversed") === "true"];
    this.body = html("tbody");
    this.element = html("div", { class: "table sortable", onscroll: () => this.#appendRowsIfNearEnd() });
  }

  createControls(hasAnyImages) {
    const applyFilter = (changes) => Object.assign(this, changes).#drawTable();
    const oninput = (event) => applyFilter({ search: event.target.value.trim().toLowerCase() });
    this.count = html("span", { class: "faint" });
    return html(
      "div",
      { class: "controls" },
      html("input", { type: "search", placeholder: "Find a case", "aria-label": "Find a case", oninput }),
      hasAnyImages && createCheckbox("only those with an image (in blue)", false, (onlyWithImages) => applyFilter({ onlyWithImages })),
      this.count,
    );
  }

  /**
   * A column has a `key`, a `title` and `values` by case. A numeric one has a formatter, `text`, and
   * sorts the lowest first, unless `isDescending`. `isHighlighted` selects values to emphasise.
   */
  setColumns(columns) {
    this.columns = [{ key: "case", title: "case", values: this.cases }, ...columns];
    if (!this.columns.some((column) => column.key === this.sortKey)) [this.sortKey, this.isReversed] = [this.defaultSortKey, false];
    this.#drawTable();
  }

  markSelected(selectedId) {
    this.selectedId = selectedId;
    [...this.body.rows].forEach((row, i) => row.classList.toggle("selected", this.order[i] === selectedId));
  }

  #drawTable() {
    const sortColumn = this.columns.find((column) => column.key === this.sortKey);
    const sign = Boolean(sortColumn.isDescending) === this.isReversed ? 1 : -1;
    const { values } = sortColumn;
    const compare = sortColumn.text ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
    this.order = [...this.cases.keys()]
      .filter((id) => this.cases[id].toLowerCase().includes(this.search))
      .filter((id) => !this.onlyWithImages || this.hasImages(id))
      .sort((a, b) => (values[a] === null) - (values[b] === null) || sign * compare(values[a], values[b]));
    const headers = this.columns.map((column) => {
      const onclick = () => {
        [this.sortKey, this.isReversed] = [column.key, column === sortColumn && !this.isReversed];
        setViewParameter("sort", this.sortKey);
        setViewParameter("reversed", this.isReversed);
        this.#drawTable();
        this.element.querySelector("[aria-sort] button").focus({ preventScroll: true });
      };
      const order = column === sortColumn && (sign > 0 ? "ascending" : "descending");
      return html("th", { class: column.text && "number", "aria-sort": order }, html("button", { onclick }, column.title));
    });
    const { scrollLeft } = this.element;
    setChildren(this.element, html("table", {}, html("thead", {}, html("tr", {}, headers)), setChildren(this.body)));
    this.#appendRows();
    this.element.scrollTo(scrollLeft, 0);
    this.count.textContent = `${this.order.length} of ${formatCount(this.cases.length, "case")}`;
  }

  #appendRowsIfNearEnd() {
    if (this.element.scrollTop + 3 * this.element.clientHeight > this.element.scrollHeight) this.#appendRows();
  }

  #appendRows() {
    const rowCount = this.body.rows.length;
    for (const id of this.order.slice(rowCount, rowCount + ROW_BATCH_SIZE)) {
      const cells = this.columns.map(({ values, text, isHighlighted }) =>
        text
          ? html("td", { class: isHighlighted?.(values[id]) ? "number alarm" : "number" }, values[id] !== null && text(values[id]))
          : html("td", {}, values[id]),
      );
      const onkeydown = (event) => event.key === "Enter" && this.selectCase(id);
      const attributes = { class: this.hasImages(id) && "has-images", tabindex: 0, onclick: () => this.selectCase(id), onkeydown };
      this.body.append(html("tr", attributes, cells));
    }
    this.markSelected(this.selectedId);
  }
}

const COUNT_TITLES = new Map([["lesion_tp", "found"], ["lesion_fp", "false"], ["lesion_fn", "missed"]]);

function createMetricColumn(metric, values) {
  return {
    key: metric.name,
    title: COUNT_TITLES.get(metric.name) ?? metric.name,
    values,
    text: (value) => formatScore(value, metric),
    isDescending: metric.isLowerBetter,
    isHighlighted: (value) => metric.isCount && metric.isLowerBetter && value > 0,
  };
}

/** Returns no column if no case has a caveat. */
const createCaveatColumns = (values) => (values.some(Boolean) ? [{ key: "caveats", title: "caveats", values, isDescending: true }] : []);
