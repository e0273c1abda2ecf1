"""PNG images of label outlines on slices of a scan. Rendering is thread-safe."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont
from scipy import ndimage

from brats_jax.reporting.background_slices import PLANES, BackgroundSlices, extract_slice
from brats_jax.scoring.overlap import Mask

RegionMasks = Mapping[str, Mask]  # From the outermost region inwards.
SlicePosition = tuple[int, int]  # An axis, and an index along it.
COLOURS = ("#2EE6A8", "#FFB000", "#FF5C5C", "#56B4E9", "#E69FD0", "#F0E442")
_LINE_HEIGHT = 22  # In pixels.
_PALETTE_GREY_COUNT = 40


def render_case(
    background: BackgroundSlices, regions: RegionMasks, title: str, legend: Sequence[str]
) -> bytes:
    """Returns a PNG of each sequence in three planes, through the largest extent of `regions`.

    A defaced `background` gets three axial slices instead.
    """
    tumour = np.logical_or.reduce([mask[background.box] for mask in regions.values()])
    positions = [(axis, find_largest_slice(tumour, axis)) for axis in background.axes]
    if background.is_defaced and tumour.any():
        depths = np.quantile(np.nonzero(tumour)[0], [0.15, 0.85]).astype(int).tolist()
        positions = sorted({*positions, *((0, depth) for depth in depths)})
    pixels_per_mm = 360 / max(max(background.get_slice_size_mm(axis)) for axis in background.axes)
    rows = []
    for axis, index in positions:
        plane_name, edge_labels = PLANES[axis]
        row = render_tiles(background, regions, (axis, index), pixels_per_mm, edge_labels)
        caption = f"{plane_name} {background.box[axis].start + index}"
        _draw_text(row[0], (4, row[0].height - _LINE_HEIGHT), caption)
        rows.append(row)
    return render_sheet(rows, title, legend)


def find_largest_slice(mask: Mask, axis: int) -> int:
    """Returns the index along `axis` at which `mask` is largest, or the middle if it is empty."""
    indices = np.unravel_index(np.flatnonzero(mask), mask.shape)[axis]
    return int(np.bincount(indices).argmax()) if len(indices) else mask.shape[axis] // 2


def render_tiles(
    background: BackgroundSlices,
    regions: RegionMasks,
    position: SlicePosition,
    pixels_per_mm: float,
    edge_labels: str = "",
) -> list[Image.Image]:
    """Returns each sequence's slice at `position`, with the outlines of `regions`.

    `edge_labels` has a letter for each of the left, right and top edges.
    """
    size = [max(round(mm * pixels_per_mm), 1) for mm in background.get_slice_size_mm(position[0])]
    width, height = size
    outlines = []
    for mask in regions.values():
        mask_image = Image.fromarray(extract_slice(mask[background.box], *position))
        inside = np.asarray(mask_image.resize((width, height), Image.Resampling.NEAREST))
        outlines.append(Image.fromarray(inside & ~ndimage.binary_erosion(inside, border_value=1)))
    label_positions = (2, height // 2), (width - 12, height // 2), (width // 2, 0)
    images = []
    for sequence, grey in background.render_slices(*position).items():
        image = Image.fromarray(grey).resize(size, Image.Resampling.BILINEAR).convert("RGB")
        for index, outline in enumerate(outlines):
            image.paste(COLOURS[index % len(COLOURS)], mask=outline)
        _draw_text(image, (4, 2), sequence)
        for letter, label_position in zip(edge_labels, label_positions, strict=False):
            _draw_text(image, label_position, letter, "#999")
        images.append(image)
    return images


def render_sheet(
    rows: Sequence[Sequence[Image.Image]],
    title: str,
    legend: Sequence[str],
    *,
    palette: bool = False,
) -> bytes:
    """Returns a PNG of the grid of images `rows`, below `title` and `legend`.

    `legend` has a text for each outline colour. `palette` gives a smaller file with fewer greys.
    """
    column_width = max(tile.width for row in rows for tile in row) + 4
    tops = np.cumsum([2 * _LINE_HEIGHT + 6, *(row[0].height + 4 for row in rows)]).tolist()
    image = Image.new("RGB", (max(column_width * max(map(len, rows)), 720), tops[-1]))
    for row, top in zip(rows, tops, strict=False):
        for column, tile in enumerate(row):
            image.paste(tile, (column * column_width + (column_width - tile.width) // 2, top))
    _draw_text(image, (6, 4), title)
    left = 6
    for index, text in enumerate(legend):
        left = _draw_text(image, (left, 4 + _LINE_HEIGHT), text, COLOURS[index % len(COLOURS)]) + 20
    buffer = io.BytesIO()
    (_quantise_colours(image) if palette else image).save(buffer, "png", compress_level=3)
    return buffer.getvalue()


def _quantise_colours(image: Image.Image) -> Image.Image:
    greys = np.linspace(0, 255, _PALETTE_GREY_COUNT).astype(int).repeat(3).tolist()
    palette = Image.new("P", (1, 1))
    palette.putpalette(greys + [value for name in COLOURS for value in ImageColor.getrgb(name)])
    return image.quantize(palette=palette, dither=Image.Dither.NONE)


def _draw_text(
    image: Image.Image, position: tuple[int, int], text: str, colour: str = "white"
) -> int:
    """Draws `text` on one line, and returns the x coordinate at which it ends."""
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    line = " ".join(text.split())
    draw.text(position, line, colour, font, stroke_width=1, stroke_fill="black")
    return position[0] + round(draw.textlength(line, font))
