// Draws one slice, or one projection, from the data of `case_views.py`.

const BITS = { truth: 1, predicted: 2, false: 4, missed: 8 };
const MAX_MARKER_LABELS = 8; // More would hide the markers.

function decodeRuns(runs, [width, height]) {
  const pixels = new Uint8Array(width * height);
  for (let i = 0, start = 0; i < runs.length; start += runs[i + 1], i += 2) {
    pixels.fill(runs[i], start, start + runs[i + 1]);
  }
  return pixels;
}

function countVoxels(bit, { runs }) {
  return runs.reduce((sum, value, i) => (i % 2 === 0 && value & bit ? sum + runs[i + 1] : sum), 0);
}

/** Returns the SVG path that fills the `pixels` that have `bit`. */
function buildFillPath(pixels, bit, [width, height]) {
  let path = "";
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      const start = x;
      while (x < width && pixels[y * width + x] & bit) x++;
      if (x > start) path += `M${start} ${y}H${x}v1H${start}z`;
    }
  }
  return path;
}

/** Returns the SVG path along the edges of the `pixels` that have `bit`. */
function buildOutlinePath(pixels, bit, [width, height]) {
  const isInside = (x, y) => x >= 0 && x < width && pixels[y * width + x] & bit;
  let path = "";
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      if (!isInside(x, y)) continue;
      if (!isInside(x, y - 1)) path += `M${x} ${y}h1`;
      if (!isInside(x, y + 1)) path += `M${x} ${y + 1}h1`;
      if (!isInside(x - 1, y)) path += `M${x} ${y}v1`;
      if (!isInside(x + 1, y)) path += `M${x + 1} ${y}v1`;
    }
  }
  return path;
}

/** Returns `layer` over `view` as SVG. `textSize` is a fraction of the view, so that small views stay legible. */
function drawView(view, layer, { lesions, sequence, sequenceCount, textSize, selectedLesion, selectLesion }) {
  const [width, height] = view.mm;
  const [scaleX, scaleY] = [width / view.voxels[0], height / view.voxels[1]];
  const size = textSize * Math.max(width, height);
  const pixels = decodeRuns(layer.runs, view.voxels);
  const drawPath = (kind, buildPath) => svg("path", { class: kind, d: buildPath(pixels, BITS[kind], view.voxels) });

  function drawMarker([lesionIndex, left, top, right, bottom]) {
    const [cx, cy] = [((left + right) / 2) * scaleX, ((top + bottom) / 2) * scaleY];
    // Wide enough to be seen around a single voxel.
    const [rx, ry] = [(right - left) * scaleX * 0.6 + size / 2.5, (bottom - top) * scaleY * 0.6 + size / 2.5];
    return svg(
      "g",
      { class: `ring ${lesions[lesionIndex][0]}${lesionIndex === selectedLesion ? " marked" : ""}`, onclick: () => selectLesion?.(lesionIndex) },
      svg("ellipse", { cx, cy, rx, ry }),
      (layer.rings.length <= MAX_MARKER_LABELS || lesionIndex === selectedLesion) &&
        svg("text", { x: cx + 0.75 * rx + size / 2, y: cy - 0.75 * ry - size / 3 }, lesionIndex + 1),
    );
  }

  const edgeLabelPositions = [[-size / 2, height / 2], [width + size / 2, height / 2], [width / 2, -size / 2]];
  const image = { href: view.image, x: -sequence * width, width: sequenceCount * width, height, preserveAspectRatio: "none" };
  return svg(
    "svg",
    { class: "view", viewBox: `${-size} ${-size} ${width + 2 * size} ${height + 2 * size}`, "font-size": size },
    view.image && svg("svg", { width, height }, svg("image", image)),
    svg(
      "g",
      { transform: `scale(${scaleX} ${scaleY})` },
      view.brain && svg("path", { class: "brain", d: buildFillPath(decodeRuns(view.brain, view.voxels), 1, view.voxels) }),
      [drawPath("false", buildFillPath), drawPath("missed", buildFillPath), drawPath("truth", buildOutlinePath), drawPath("predicted", buildOutlinePath)],
    ),
    layer.rings.map(drawMarker),
    edgeLabelPositions.map(([x, y], i) => svg("text", { x, y }, view.edges[i])),
  );
}
