// Creates every element. Text only ever becomes a text node, so a name cannot inject markup.

const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc3311", "#cc79a7", "#56b4e9", "#7a7a7a"];
const getColour = (index) => COLOURS[index % COLOURS.length];

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function setChildren(element, ...children) {
  element.replaceChildren();
  return populateElement(element, {}, children);
}

const createSwatch = (colour) => html("span", { class: "swatch", style: `--colour: ${colour}` });

/** Returns a menu of `options`. It keeps the selected index in `state[key]`, and the text in the URL. */
function createMenu(label, options, state, key, onChange) {
  const storedIndex = options.indexOf(getViewParameter(key));
  if (storedIndex >= 0) state[key] = storedIndex;
  const select = html("select", { "aria-label": label, name: key }, options.map((option) => html("option", {}, option)));
  select.selectedIndex = state[key];
  select.onchange = () => {
    state[key] = select.selectedIndex;
    setViewParameter(key, options[state[key]]);
    onChange();
  };
  return html("label", {}, label, select);
}

function createCheckbox(label, checked, onChange) {
  const onchange = (event) => onChange(event.target.checked);
  return html("label", {}, html("input", { type: "checkbox", checked, onchange }), label);
}

function formatScore(value, metric = {}) {
  if (value === null) return "";
  if (metric.isCount) return String(Number(value.toFixed(1)));
  if (metric.name?.includes("hd95")) return value.toFixed(1);
  return value.toFixed(/specificity$|^(ece|brier|nll)$/.test(metric.name) ? 5 : 3);
}

const formatNumber = (value) => String(Number(value.toPrecision(4)));
const formatDifference = (value, metric) => (value > 0 ? "+" : "") + formatScore(value, metric);
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

const tooltip = document.body.appendChild(html("div", { class: "tooltip", hidden: true }));

/** Shows `text` beside the pointer of `event`, within the window. Without `text`, hides the tooltip. */
function showTooltip(event, text) {
  tooltip.hidden = !text;
  tooltip.textContent = text ?? "";
  const fitsRight = event.clientX + tooltip.offsetWidth + 30 < innerWidth;
  tooltip.style.left = `${Math.max(event.clientX + (fitsRight ? 14 : -14 - tooltip.offsetWidth), 0)}px`;
  tooltip.style.top = `${Math.max(event.clientY - tooltip.offsetHeight - 6, 0)}px`;
}

// A finger does not hover, so its tooltip stays until the next touch.
addEventListener("pointerdown", (event) => event.pointerType === "touch" && showTooltip(event));
