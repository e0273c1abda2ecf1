"""Geometry and resampling with SimpleITK. Its images are in LPS, and grids and points in RAS."""

import itertools

import numpy as np
import SimpleITK as sitk
from jaxtyping import Bool, Float, Real
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from brats_jax.data.formats import itk
from brats_jax.data.formats.nifti import LPS_TO_RAS
from brats_jax.data.grids import GRID_TOLERANCE_MM, Box, Grid, find_bounding_box, get_box_shape

Points = Float[np.ndarray, "point 3"]
IDENTITY = sitk.Euler3DTransform()

sitk.ProcessObject.SetGlobalWarningDisplay(False)  # Its warnings quote paths.


def to_image(array: Real[np.ndarray, "x y z"], grid: Grid) -> sitk.Image:
    """Returns a SimpleITK image of `array` on `grid`."""
    image = sitk.GetImageFromArray(array.T)
    affine = LPS_TO_RAS @ grid.affine
    image.SetSpacing(grid.file_spacing)
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetDirection((affine[:3, :3] / grid.file_spacing).ravel().tolist())
    return image


def to_array(image: sitk.Image) -> Real[np.ndarray, "x y z"]:
    """Returns a copy of the voxels of `image`."""
    return sitk.GetArrayFromImage(image).T


def resample_image(
    image: sitk.Image,
    grid: Grid,
    transform: sitk.Transform = IDENTITY,
    *,
    interpolator: int = sitk.sitkLinear,
    extrapolate: bool = False,
) -> Real[np.ndarray, "x y z"]:
    """Returns `image` on `grid`. `transform` maps points of `grid` to points of `image`.

    Points outside `image` are 0, or with `extrapolate` take its nearest voxel.
    """
    reference = to_image(np.zeros(grid.shape[:3], np.uint8, order="F"), grid)
    return to_array(
        sitk.Resample(image, reference, transform, interpolator, 0, image.GetPixelID(), extrapolate)
    )


def compute_view_mask(
    view: Grid, grid: Grid, transform: sitk.Transform = IDENTITY
) -> Bool[np.ndarray, "x y z"]:
    """Returns which voxels of `grid` lie within the extent of `view` after `transform`."""
    ones = to_image(np.ones(view.shape, np.uint8, order="F"), view)
    return resample_image(ones, grid, transform, interpolator=sitk.sitkNearestNeighbor) > 0


def downsample_image(image: sitk.Image, resolution_mm: float) -> sitk.Image:
    """Returns `image` binned and blurred to about `resolution_mm`. Thicker slices are kept."""
    factors = np.clip(resolution_mm / np.array(image.GetSpacing()) + 0.2, 1, image.GetSize())
    binned = sitk.BinShrink(image, factors.astype(int).tolist())
    sigmas = np.sqrt(np.clip((resolution_mm / np.array(binned.GetSpacing())) ** 2 - 0.5, 0, 4)) / 2
    return to_image(ndimage.gaussian_filter(to_array(binned), sigmas), itk.get_grid(binned))


def make_enclosing_grid(points: Points, like: Grid, spacing_mm: float, *, margin: int = 0) -> Grid:
    """Returns a grid of cubic voxels around `points`, with `margin` more voxels on each side.

    Its axes are those of `like`, made orthogonal and ordered as in LPS. If `like` has the same
    spacing, their voxels coincide.
    """
    left, _, right = np.linalg.svd(like.lps_affine[:3, :3] / like.spacing[::-1])
    affine = from_matvec(left @ right * spacing_mm, like.lps_affine[:3, 3])
    indices = apply_affine(np.linalg.inv(affine), points)
    low, high = np.floor(indices.min(0)) - margin, np.ceil(indices.max(0)) + margin
    return crop_grid(Grid((), affine), tuple(map(slice, low, high + 1)))


def remove_shear(grid: Grid) -> Grid:
    """Returns `grid`, or if its slices are sheared, an orthogonal grid that encloses them.

    NIfTI's qform and ITK cannot represent the shear that a tilted gantry causes.
    """
    affine = grid.affine.copy()
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    affine[:3, 2] = normal * (affine[:3, 2] @ normal) / (normal @ normal)
    if np.linalg.norm(affine - grid.affine) * grid.shape[2] < GRID_TOLERANCE_MM:
        return grid
    indices = apply_affine(np.linalg.inv(affine), get_corners(grid)).round(3)
    low, high = np.floor(indices.min(0) + 0.5), np.ceil(indices.max(0) + 0.5)
    low[2], high[2] = 0, grid.shape[2]
    return crop_grid(Grid((), affine), tuple(map(slice, low, high)))


def crop_grid(grid: Grid, box: Box) -> Grid:
    """Returns the grid of the voxels in `box`, which may extend beyond `grid`."""
    origin = apply_affine(grid.affine, [part.start for part in box])
    return Grid(tuple(map(int, get_box_shape(box))), from_matvec(grid.affine[:3, :3], origin))


def get_corners(grid: Grid, mask: np.ndarray | None = None) -> Float[np.ndarray, "8 3"]:
    """Returns the outer corners of `grid`, or of the bounding box of `mask` on it."""
    box = [slice(0, size) for size in grid.shape[:3]] if mask is None else find_bounding_box(mask)
    bounds = [(part.start - 0.5, part.stop - 0.5) for part in box]
    return apply_affine(grid.affine, list(itertools.product(*bounds)))


def transform_points(points: Points, transform: sitk.Transform) -> Points:
    """Returns the RAS `points` mapped by the LPS `transform`."""
    lps_points = apply_affine(LPS_TO_RAS, points).tolist()
    return apply_affine(LPS_TO_RAS, [transform.TransformPoint(point) for point in lps_points])


def measure_volume_ml(mask: np.ndarray, grid: Grid) -> float:
    """Returns the volume in ml of the nonzero voxels of `mask` on `grid`."""
    return float(np.count_nonzero(mask) * abs(np.linalg.det(grid.affine)) / 1000)
