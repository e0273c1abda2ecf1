"""Registers the sequences of one case to its reference, and resamples them to one 1 mm grid."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
import SimpleITK as sitk
from nibabel.affines import apply_affine
from scipy import ndimage

from brats_jax.data.checks import skull
from brats_jax.data.formats import itk
from brats_jax.data.grids import Grid, find_bounding_box
from brats_jax.prepare import head_mask, images
from brats_jax.prepare.brain_mask import Mask, Values
from brats_jax.prepare.registration import FixedImage, Registration
from brats_jax.runtime import threads

MAX_RADIUS_MM = 150  # From the centre of the brain. The neck and the shoulders lie beyond.
MARGIN_MM = 4  # Of background around the brain.


@dataclasses.dataclass(frozen=True)
class AlignedCase:
    """A case's sequences on one 1 mm `grid` in the reference's space, before skull stripping.

    Attributes:
      values: Each sequence on `grid`, the reference first.
      scans: Each sequence on its own grid.
      registrations: Of each sequence but the reference.
      view_mask: Where the reference has voxels.
      rough_brain_mask: Exact if the reference is skull-stripped.
      depth_map: The reference's `compute_depth_map`, or None if it is skull-stripped.
    """

    grid: Grid
    values: Mapping[str, Values]
    scans: Mapping[str, sitk.Image]
    registrations: Mapping[str, Registration]
    view_mask: Mask
    rough_brain_mask: Mask
    depth_map: sitk.Image | None

    @property
    def is_stripped(self) -> bool:
        return self.depth_map is None

    @property
    def scan_grids(self) -> dict[str, Grid]:
        return {name: itk.get_grid(scan) for name, scan in self.scans.items()}

    @property
    def failed_sequences(self) -> list[str]:
        return [name for name, result in self.registrations.items() if result.failure]

    def get_transform(self, sequence: str) -> sitk.Transform:
        """Returns the transform from points of the reference to points of `sequence`."""
        result = self.registrations.get(sequence)
        return result.transform if result else images.IDENTITY

    def resample_mask(self, mask: sitk.Image, sequence: str) -> Mask:
        """Returns `mask`, which lies in the space of `sequence`, on `grid`."""
        return images.resample_image(mask, self.grid, self.get_transform(sequence)) > 0.5


def align_scans(scans: Mapping[str, sitk.Image]) -> AlignedCase:
    """Returns `scans` registered to the first of them."""
    reference_name, *moving_names = scans
    reference = scans[reference_name]
    reference_grid = itk.get_grid(reference)
    brain, depth_map = find_rough_brain(reference)
    registrations: dict[str, Registration] = {}
    if moving_names:
        fixed = FixedImage(reference, brain)
        results = threads.prefetch_map(fixed.register_image, [scans[name] for name in moving_names])
        registrations = dict(zip(moving_names, results, strict=True))

    grid = _make_common_grid(reference_grid, brain, is_stripped=depth_map is None)
    values = {reference_name: images.resample_image(reference, grid)}
    for name, result in registrations.items():
        values[name] = images.resample_image(scans[name], grid, result.transform)
    return AlignedCase(
        grid=grid,
        values=values,
        scans=scans,
        registrations=registrations,
        view_mask=images.compute_view_mask(reference_grid, grid),
        rough_brain_mask=images.resample_image(brain, grid) > 0.5,
        depth_map=depth_map,
    )


def is_skull_stripped(scan: sitk.Image) -> bool:
    """Returns whether `scan` is a brain on a background of 0."""
    grid = itk.get_grid(scan)
    return skull.is_skull_stripped(grid.orient_array(images.to_array(scan)), grid.spacing)


def find_rough_brain(scan: sitk.Image) -> tuple[sitk.Image, sitk.Image | None]:
    """Returns an image that is 1 in the brain of `scan`, and its depth map if it has a skull."""
    if not is_skull_stripped(scan):
        depth_map = head_mask.compute_depth_map(scan)
        return head_mask.estimate_brain_mask(depth_map), depth_map
    inside = images.to_array(scan) != 0
    box = find_bounding_box(inside, 1)
    inside[box] = ndimage.binary_fill_holes(inside[box])  # Fluid can be 0 too.
    return images.to_image(inside.astype(np.float32), itk.get_grid(scan)), None


def _make_common_grid(reference: Grid, brain: sitk.Image, *, is_stripped: bool) -> Grid:
    corners = images.get_corners(itk.get_grid(brain), images.to_array(brain))
    if is_stripped:
        return images.make_enclosing_grid(corners, reference, 1, margin=MARGIN_MM)
    view = images.make_enclosing_grid(images.get_corners(reference), reference, 1)
    centre = apply_affine(np.linalg.inv(view.affine), corners.mean(0))
    box = tuple(
        slice(max(0, math.floor(index - MAX_RADIUS_MM)), min(n, math.ceil(index + MAX_RADIUS_MM)))
        for index, n in zip(centre, view.shape, strict=True)
    )
    return images.crop_grid(view, box)
