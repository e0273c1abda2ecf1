// Shows one case: one prediction, or two side by side, with the errors of each.

const LAYER_TOGGLES = [
  ["truth", "truth"],
  ["predicted", "prediction"],
  ["false", "false voxels"],
  ["missed", "missed voxels"],
  ["rings", "rings around failed lesions"],
];
const PLANES = ["axial", "coronal", "sagittal"];
const getSliceName = (slice) => `${slice.plane} ${slice.index}`;

function formatVolume(cubicMillimetres) {
  if (cubicMillimetres >= 1000) return `${(cubicMillimetres / 1000).toFixed(1)} ml`;
  return `${Number(cubicMillimetres.toPrecision(3))} mm³`;
}

/** Returns the text and elements that derive the lesion-wise Dice of `region` from `summary`. */
function explainLesionDice(region, summary, voxelVolume) {
  const { found, lesionDice } = summary;
  const failed = ["false", "missed"].filter((kind) => summary[kind].count);
  const lesionCount = found.count + summary.false.count + summary.missed.count;
  const start = `${region} has a Dice of ${formatScore(summary.dice)} and a lesion-wise Dice of ${formatScore(lesionDice)}. `;
  if (!lesionCount) return [start, "It has no lesion that the rules count."];
  const dice = formatScore(found.summedDice / found.count);
  const parts = [
    found.count ? `${formatCount(found.count, "lesion")} found, with a ${found.count > 1 ? "mean " : ""}Dice of ${dice}` : "No lesion found",
    ...failed.map((kind) => {
      const volume = formatVolume(summary[kind].voxels * voxelVolume);
      return ["; ", html("b", { class: kind }, `${summary[kind].count} ${kind}`), ` (${volume}${summary[kind].count > 1 ? " in all" : ""})`];
    }),
  ];
  if (Math.abs(found.summedDice / lesionCount - lesionDice) > 1e-4) {
    return [start, parts, ". These rules leave some of them out of the mean, and count any other that failed as 0."];
  }
  const sum = `. Each ${failed.join(" or ")} lesion counts as 0, whatever its size: ${formatScore(found.summedDice)} / ${lesionCount} = ${formatScore(lesionDice)}.`;
  return [start, parts, failed.length ? sum : "; none false or missed."];
}

class CaseViewer {
  /** `stepCase(offset)` moves to the next (1) or the previous (-1) case that has images. */
  constructor(stepCase) {
    // The buttons are created once, so that they keep the keyboard focus.
    const buttons = [["‹ previous", -1], ["next ›", 1]].map(([text, offset]) => html("button", { onclick: () => stepCase(offset) }, text));
    [this.heading, this.reason] = [html("h3"), html("span", { class: "faint" })];
    this.requestedSequence = getViewParameter("sequence");
    this.element = html("div", { class: "viewer", tabindex: 0, hidden: true, onkeydown: (event) => this.#handleKey(event) });
    const toggles = LAYER_TOGGLES.map(([name, label]) => {
      const colour = name !== "rings" && html("span", { class: `swatch ${name}` });
      return createCheckbox([colour, label], true, (on) => this.element.classList.toggle(`without-${name}`, !on));
    });
    this.sequences = html("span", { class: "group" });
    this.parts = {
      header: html("header", { class: "controls" }, this.heading, this.reason, html("span", { class: "group" }, buttons)),
      tools: html("div", { class: "controls" }, this.sequences, toggles),
      body: html("div"),
    };
    this.element.append(...Object.values(this.parts));
  }

  /** Shows `fallbackText` if there is no `caseData`. `panes` index its panes, and `slice` is a slice's name. */
  showCase(name, caseData, { panes = [0], region, slice, fallbackText }) {
    setChildren(this.heading, name);
    setChildren(this.reason, caseData?.reason);
    this.element.hidden = false;
    this.parts.tools.hidden = !caseData;
    Object.assign(this, { caseData, panes });
    if (!caseData) return void setChildren(this.parts.body, html("p", {}, fallbackText));
    const regionIndex = caseData.regions.indexOf(region);
    this.#selectRegion(regionIndex < 0 ? this.#findDefaultRegion() : regionIndex, slice);
  }

  /** Returns the region in which the panes differ most, or a single pane has the worst lesion-wise Dice. */
  #findDefaultRegion() {
    const priorities = this.caseData.regions.map((_, region) => {
      const [a, b] = this.panes.map((pane) => this.caseData.panes[pane].regions[region]);
      if (b) return Math.abs(a.dice - b.dice) + Math.abs(a.lesionDice - b.lesionDice);
      return 1 - a.lesionDice + Math.max(a.dice - a.lesionDice, 0);
    });
    return priorities.indexOf(Math.max(...priorities));
  }

  #selectRegion(region, sliceName) {
    this.region = region;
    const compareSlices = (a, b) => PLANES.indexOf(a.plane) - PLANES.indexOf(b.plane) || a.index - b.index;
    const hasLabels = (slice) => this.panes.some((pane) => countVoxels(BITS.truth | BITS.predicted, slice.layers[pane][region]));
    const labelledSlices = this.caseData.slices.filter(hasLabels);
    this.slices = (labelledSlices.length ? labelledSlices : [...this.caseData.slices]).sort(compareSlices);
    // The most wrong voxels or, side by side, the greatest difference in them.
    const getPriority = (slice) => {
      const [a, b] = this.panes.map((pane) => slice.layers[pane][region]);
      const getGap = (bit) => Math.abs(countVoxels(bit, a) - (b ? countVoxels(bit, b) : 0));
      return slice.plane === "axial" ? getGap(BITS.false) + getGap(BITS.missed) : -1;
    };
    const requestedSlice = this.slices.find((slice) => getSliceName(slice) === sliceName);
    this.#showSlice(requestedSlice ?? this.slices.reduce((a, b) => (getPriority(b) > getPriority(a) ? b : a)));
  }

  /** Returns the slice in which the lesion `lesionIndex` of `pane` is largest, if any shows it. */
  #findLesionSlice(pane, lesionIndex) {
    const getArea = (slice) => {
      const marker = slice.layers[pane][this.region].rings.find(([index]) => index === lesionIndex);
      return marker ? (marker[3] - marker[1]) * (marker[4] - marker[2]) : 0;
    };
    return this.slices.filter(getArea).sort((a, b) => getArea(b) - getArea(a))[0];
  }

  #handleKey(event) {
    const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const slice = offset && this.caseData && this.slices[this.slices.indexOf(this.slice) + offset];
    if (!slice) return;
    event.preventDefault();
    this.#showSlice(slice);
  }

  /** `selectedLesion` has a `pane` and a `lesionIndex`. */
  #showSlice(slice, selectedLesion = {}) {
    Object.assign(this, { slice, selectedLesion });
    const { sequences, notes } = this.caseData;
    const defaultSequence = this.caseData.regions[this.region] === "WT" ? "flair" : "t1ce";
    this.sequence = Math.max(sequences.indexOf(sequences.includes(this.requestedSequence) ? this.requestedSequence : defaultSequence), 0);
    setViewParameter("case_region", this.caseData.regions[this.region]);
    setViewParameter("slice", getSliceName(slice));
    setViewParameter("sequence", this.requestedSequence ?? undefined);
    const getButtons = () => [...this.element.querySelectorAll("button")];
    const focusedButton = getButtons().find((button) => button === document.activeElement);
    const getSameButtons = () => getButtons().filter((button) => button.textContent === focusedButton?.textContent);
    const focusedIndex = getSameButtons().indexOf(focusedButton);
    const scrolled = [".strip", ".lesions"].map((part) => this.element.querySelector(part));
    const [left, top] = [scrolled[0]?.scrollLeft ?? 0, scrolled[1]?.scrollTop ?? 0];

    setChildren(this.sequences, sequences.map((name, i) => {
      const onclick = () => Object.assign(this, { requestedSequence: name }).#showSlice(slice, selectedLesion);
      return html("button", { "aria-pressed": String(i === this.sequence), onclick }, name);
    }));
    const strip = html("div", { class: "strip" }, this.slices.map((item) => this.#createThumbnail(item)));
    const panes = html("div", { class: "panes" }, this.panes.map((pane) => this.#createPane(pane)));
    const rest = this.panes.length > 1 ? [strip, panes] : [panes, strip]; // So that it is near the slice.
    setChildren(this.parts.body, notes.map((note) => html("p", { class: "faint" }, note)), rest);

    strip.scrollLeft = left;
    panes.querySelector(".lesions").scrollTop = top;
    const [current, frame] = [strip.querySelector("[aria-pressed=true]"), strip].map((e) => e.getBoundingClientRect());
    if (current.left < frame.left || current.right > frame.right) strip.scrollLeft += current.left - frame.left - frame.width / 2;
    // The focus moves from a button that was replaced to its replacement.
    if (focusedButton) (getSameButtons()[focusedIndex] ?? this.element).focus({ preventScroll: true });
  }

  #drawView(view, pane, textSize, selectLesion) {
    return drawView(view, view.layers[pane][this.region], {
      lesions: this.caseData.panes[pane].regions[this.region].lesions,
      sequence: this.sequence,
      sequenceCount: this.caseData.sequences.length,
      selectedLesion: this.selectedLesion.pane === pane ? this.selectedLesion.lesionIndex : undefined,
      textSize,
      selectLesion,
    });
  }

  #createThumbnail(slice) {
    const attributes = { "aria-pressed": String(slice === this.slice), onclick: () => this.#showSlice(slice) };
    return html("button", attributes, this.#drawView(slice, this.panes[0], 0.05), getSliceName(slice));
  }

  #createPane(pane) {
    const { name, regions } = this.caseData.panes[pane];
    const { voxelVolume, maps } = this.caseData;
    const [summary, layer] = [regions[this.region], this.slice.layers[pane][this.region]];
    const selectLesion = (lesionIndex) => {
      this.#showSlice(this.#findLesionSlice(pane, lesionIndex) ?? this.slice, { pane, lesionIndex });
      this.element.querySelectorAll(".stage")[this.panes.indexOf(pane)].scrollIntoView({ block: "nearest" });
    };
    const lesions = summary.lesions.map(([kind, voxels, dice], lesionIndex) => {
      const isSelected = this.selectedLesion.pane === pane && this.selectedLesion.lesionIndex === lesionIndex;
      const attributes = { class: kind, "aria-pressed": String(isSelected), onclick: () => selectLesion(lesionIndex) };
      const text = `#${lesionIndex + 1} ${kind === "weak" ? `Dice ${formatScore(dice)}` : kind}, ${formatVolume(voxels * voxelVolume)}`;
      return html("button", attributes, text, !this.#findLesionSlice(pane, lesionIndex) && " (no slice)");
    });
    const unmarkedCount = summary.false.count + summary.missed.count + summary.weak.count - lesions.length;
    const wrong = ["false", "missed"].map((kind) => `${countVoxels(BITS[kind], layer)} ${kind}`).join(" and ");
    const caption = `${getSliceName(this.slice)}: ${wrong} voxels of ${this.caseData.regions[this.region]}. Keys: ← →`;
    return html(
      "div",
      { class: "pane" },
      html("h4", {}, name),
      html("div", { class: "stage" }, this.#drawView(this.slice, pane, 0.028), html("p", { class: "faint" }, caption)),
      html("p", { class: "explanation" }, explainLesionDice(this.caseData.regions[this.region], summary, voxelVolume)),
      html("div", { class: "account" }, this.#createRegionTable(regions)),
      html(
        "div",
        { class: "maps" },
        html("div", { class: "row" }, maps.map((map) => this.#drawView(map, pane, 0.055, selectLesion))),
        html("p", { class: "faint" }, "Projections through all slices. ", lesions.length > 0 && "Click a lesion for its slice."),
        html("div", { class: "lesions" }, lesions, unmarkedCount > 0 && `and ${unmarkedCount} smaller ones`),
      ),
    );
  }

  #createRegionTable(summaries) {
    const titles = ["region", "Dice", "lesion-wise Dice", "found", "false", "missed"];
    const rows = summaries.map((summary, region) => {
      const onclick = () => this.#selectRegion(region);
      return html(
        "tr",
        { class: region === this.region && "selected", onclick },
        html("td", {}, html("button", { "aria-pressed": String(region === this.region) }, this.caseData.regions[region])),
        [summary.dice, summary.lesionDice].map((score) => html("td", {}, formatScore(score))),
        ["found", "false", "missed"].map((kind) => html("td", { class: summary[kind].count > 0 && kind }, summary[kind].count)),
      );
    });
    return html("table", {}, html("thead", {}, html("tr", {}, titles.map((t) => html("th", {}, t)))), html("tbody", {}, rows));
  }
}
