"""Encodes a case for `viewer.js`: background slices, label overlays and lesion markers."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from brats_jax.data.grids import get_box_shape
from brats_jax.reporting.background_slices import (
    PLANES,
    BackgroundSlices,
    GreySlice,
    extract_slice,
    project_mask,
)
from brats_jax.reporting.caveats import ScoreRow
from brats_jax.reporting.defacing import SliceMask
from brats_jax.reporting.pages import JsonObject, encode_data_uri
from brats_jax.reporting.slice_selection import RegionErrors, select_slices
from brats_jax.scoring.failures import FailedLesion, LesionErrors, VoxelCoordinates
from brats_jax.scoring.overlap import Mask

MAX_MARKER_COUNT = 60  # Of each kind, in each region. The counts and overlays have no limit.
MAX_BACKGROUND_PIXELS = 320  # Along each side. Overlays keep every voxel.


class RegionResult(NamedTuple):
    """One region of one prediction."""

    mask: Mask
    errors: LesionErrors
    scores: ScoreRow


def encode_case(
    background: BackgroundSlices,
    ground_truth: Mapping[str, Mask],
    predictions: Mapping[str, Mapping[str, RegionResult]],
) -> JsonObject:
    """Returns the viewer's data, with the most informative slices first.

    `ground_truth` is keyed by region, and `predictions` by method and region. All masks are
    cropped to `background.box`.
    """
    panes = [
        [_Overlay(background, ground_truth[region], results[region]) for region in ground_truth]
        for results in predictions.values()
    ]
    errors = [
        RegionErrors(
            overlays[0].ground_truth,
            [overlay.result.mask for overlay in overlays],
            [lesion.voxels for overlay in overlays for lesion in overlay.marked_lesions],
        )
        for overlays in zip(*panes, strict=True)
    ]

    def encode_view(axis: int, index: int | None) -> JsonObject:
        return {
            "plane": PLANES[axis][0],
            "edges": PLANES[axis][1],
            "voxels": np.delete(get_box_shape(background.box), axis).tolist()[::-1],
            "mm": [round(mm, 1) for mm in background.get_slice_size_mm(axis)],
            "layers": [[overlay.encode_view(axis, index) for overlay in pane] for pane in panes],
        }

    def encode_projection(axis: int) -> JsonObject:
        runs = []
        if background.brain is not None:
            runs = _encode_runs(project_mask(background.brain[background.box], axis).view(np.uint8))
        return encode_view(axis, None) | {"brain": runs}

    def encode_slice(axis: int, index: int) -> JsonObject:
        slices = list(background.render_slices(axis, index).values())
        return encode_view(axis, index) | {
            "index": background.box[axis].start + index,
            "image": _encode_jpeg(slices) if slices else None,
        }

    return {
        "sequences": list(background.images),
        "regions": list(ground_truth),
        "voxelVolume": math.prod(background.spacing),
        "panes": [
            {"name": name, "regions": [overlay.encode_summary() for overlay in pane]}
            for name, pane in zip(predictions, panes, strict=True)
        ],
        "maps": [encode_projection(axis) for axis in background.axes],
        "slices": [encode_slice(*position) for position in select_slices(errors, background.axes)],
    }


class _Overlay:
    """The labels and lesion markers of one region of one prediction."""

    def __init__(
        self, background: BackgroundSlices, ground_truth: Mask, result: RegionResult
    ) -> None:
        self.ground_truth, self.result = ground_truth, result
        origin = np.array([[axis.start for axis in background.box]])
        self.failed: dict[str, list[FailedLesion]] = {"missed": [], "weak": [], "false": []}
        for lesion in result.errors.failures:
            self.failed[lesion.kind].append(lesion._replace(voxels=lesion.voxels - origin))
        self.marked_lesions = [
            lesion for lesions in self.failed.values() for lesion in lesions[:MAX_MARKER_COUNT]
        ]

    def encode_summary(self) -> JsonObject:
        """Returns the scores, and the count and size of each kind of lesion."""
        matched_dice = self.result.errors.true_positive_dice
        return {
            "dice": self.result.scores["dice"],
            "lesionDice": self.result.scores["lesion_dice"],
            "found": {"count": len(matched_dice), "summedDice": sum(matched_dice)},
            **{
                kind: {"count": len(lesions), "voxels": sum(len(x.voxels) for x in lesions)}
                for kind, lesions in self.failed.items()
            },
            "lesions": [[x.kind, len(x.voxels), round(x.dice, 3)] for x in self.marked_lesions],
        }

    def encode_view(self, axis: int, index: int | None) -> JsonObject:
        """Returns slice `index` along `axis`, or the projection if `index` is None.

        A pixel's four bits are: ground truth, prediction, false positive and false negative. The
        last two mark voxels in a slice, and whole lesions in a projection.
        """
        if index is None:
            ground_truth, predicted = (
                project_mask(self.ground_truth, axis),
                project_mask(self.result.mask, axis),
            )
            errors = [
                self._project_lesions(kind, axis, ground_truth) for kind in ("false", "missed")
            ]
        else:
            ground_truth, predicted = (
                extract_slice(self.ground_truth, axis, index),
                extract_slice(self.result.mask, axis, index),
            )
            errors = [predicted & ~ground_truth, ground_truth & ~predicted]
        masks = ground_truth, predicted, *errors
        bits = np.bitwise_or.reduce([mask.view(np.uint8) << i for i, mask in enumerate(masks)])
        markers = []
        for lesion_index, (_, voxels, _) in enumerate(self.marked_lesions):
            if len(visible := voxels if index is None else voxels[voxels[:, axis] == index]):
                rows, columns = self._convert_to_pixels(visible, axis)
                bounds = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
                markers.append([lesion_index, *map(int, bounds)])
        return {"runs": _encode_runs(bits), "rings": markers}

    def _project_lesions(self, kind: str, axis: int, template: SliceMask) -> SliceMask:
        projection = np.zeros_like(template)
        for lesion in self.failed[kind]:
            projection[self._convert_to_pixels(lesion.voxels, axis)] = True
        return projection

    def _convert_to_pixels(
        self, voxels: VoxelCoordinates, axis: int
    ) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = (voxels[:, other] for other in range(3) if other != axis)
        return rows if axis == 0 else len(self.ground_truth) - 1 - rows, columns


def _encode_runs(pixels: UInt8[np.ndarray, "row column"]) -> list[int]:
    """Returns the row-major run-length encoding of `pixels`: value, count, value, count, ..."""
    values = pixels.ravel()
    starts = np.r_[0, np.flatnonzero(values[1:] != values[:-1]) + 1]
    return np.stack([values[starts], np.diff(starts, append=len(values))], axis=1).ravel().tolist()


def _encode_jpeg(slices: Sequence[GreySlice]) -> str:
    """Returns the data URI of `slices`, side by side."""
    height, width = (min(size, MAX_BACKGROUND_PIXELS) for size in slices[0].shape)
    resized = [np.asarray(Image.fromarray(grey).resize((width, height))) for grey in slices]
    buffer = io.BytesIO()
    Image.fromarray(np.hstack(resized)).save(buffer, "jpeg", quality=82, optimize=True)
    return encode_data_uri(buffer.getvalue(), "jpeg")
