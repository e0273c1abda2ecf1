"""Classifies a scan as skull-stripped ("brain") or not ("head").

On every sequence, a ray from the centre of a head crosses brain, dark bone and bright scalp. In a
skull-stripped scan, only a ray through a sulcus or a remnant of scalp has that profile.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Float, Real
from scipy import ndimage

from brats_jax.data.checks.background import Volume, compute_sampling_stride, get_edge_voxels
from brats_jax.labels import Anatomy

ANATOMY_DESCRIPTIONS = {
    "brain": "skull-stripped",
    "head": "not skull-stripped",
    None: "undetermined",
}
_SAMPLE_COUNT = 8000
_RAY_COUNT = 64
_RAY_LENGTH_MM = 160
_MIN_SCALP_MM, _MAX_SCALP_MM = 3, 30  # From the skin to the bone.
_MAX_BACKGROUND, _MAX_BONE, _MIN_SCALP = 0.2, 0.4, 0.6  # Intensities, with median tissue as 1.
_MIN_EXTENT_MM = 100  # In a smaller volume, brain around a bright tumour looks like background.
_MAX_BRAIN_ML = 2200


def classify_anatomy(images: Iterable[Volume], spacing: Sequence[float]) -> Anatomy | None:
    """Returns "head" if any of `images` is one, "brain" if all are skull-stripped, or else None.

    A noisy background counts as a head, since a model would see it. `spacing` is in millimetres.
    """
    anatomies = {_classify_image(image, np.array(spacing, float)) for image in images}
    if "head" in anatomies:
        return "head"
    return "brain" if anatomies == {"brain"} else None


def list_anatomy_outliers(anatomies: Mapping[str, Anatomy | None]) -> list[str]:
    """Returns an error for each case of the minority, if `anatomies` (by case id) are mixed."""
    heads = [case for case, anatomy in anatomies.items() if anatomy == "head"]
    brains = [case for case, anatomy in anatomies.items() if anatomy == "brain"]
    minority, majority = sorted((heads, brains), key=len)
    return [
        f"{case}: it is {ANATOMY_DESCRIPTIONS[anatomies[case]]}, unlike {len(majority)} other "
        f"cases such as {majority[0]}; strip every skull with prepare, or keep the two kinds apart"
        for case in minority
    ]


def is_skull_stripped(image: Volume, spacing: Sequence[float]) -> bool:
    """Returns whether the T1 `image` is skull-stripped, even if the field of view cuts the brain.

    `spacing` is in millimetres.
    """
    spacing_mm = np.array(spacing, float)
    if _classify_image(image, spacing_mm) == "brain":
        return True
    # In a slab of a head few rays cross bone, but the scalp makes the rim bright.
    is_brain = _classify_image(image, spacing_mm, max_face_fraction=0.7) == "brain"
    return is_brain and _compute_rim_ratio(image, spacing_mm) < 1.25


def _compute_rim_ratio(image: Volume, spacing: Float[np.ndarray, " 3"]) -> float:
    """Returns the intensity of the outer 10 mm of the foreground, relative to the rest."""
    strides = np.maximum(1, np.rint(3 / spacing)).astype(int)
    values = image[:: strides[0], :: strides[1], :: strides[2]]
    foreground = ndimage.binary_fill_holes(values != 0)
    depth = ndimage.distance_transform_edt(foreground, strides * spacing)
    rim, interior = values[(depth > 0) & (depth <= 10)], values[depth > 10]
    return float(np.quantile(rim, 0.8) / np.quantile(interior, 0.8)) if interior.any() else 0.0


def _classify_image(
    image: Volume, spacing: Float[np.ndarray, " 3"], max_face_fraction: float = 0.1
) -> Anatomy | None:
    """`max_face_fraction` is the fraction of any face of the grid that a brain can fill."""
    stride = compute_sampling_stride(image.shape, _SAMPLE_COUNT)
    samples = image[::stride, ::stride, ::stride].astype(float)
    minimum = samples.min()

    def subtract_minimum(values: np.ndarray) -> np.ndarray:
        return np.where(values == 0, 0, values - minimum)  # Z-scored tissue can be below 0.

    levels = subtract_minimum(samples)
    is_tissue = levels > max(levels.mean(), 0)
    if not is_tissue.any():
        return None
    tissue_level = np.median(levels[is_tissue])
    if np.mean(subtract_minimum(get_edge_voxels(image)) < _MAX_BACKGROUND * tissue_level) < 0.75:
        return None  # A crop, which has no outer boundary to classify.

    centre = stride * np.argwhere(is_tissue).mean(0)
    rays = subtract_minimum(_sample_rays(image, centre, spacing)) / tissue_level
    bone_fraction = _compute_bone_fraction(rays)
    extent_mm = np.multiply(image.shape, spacing)
    is_large = np.mean(samples != 0) * extent_mm.prod() / 1000 > _MAX_BRAIN_ML
    is_noisy = np.mean((samples != 0) & (levels < _MAX_BACKGROUND * tissue_level)) > 0.25
    has_bone = bone_fraction > (0.4 if is_large else 0.65)
    if has_bone or (is_noisy and min(extent_mm) > _MIN_EXTENT_MM):
        return "head"
    faces = [
        np.moveaxis(image, axis, 0)[end, ::stride, ::stride] for axis in range(3) for end in (0, -1)
    ]
    is_in_view = all(np.mean(face != 0) < max_face_fraction for face in faces)
    return "brain" if is_in_view and bone_fraction < 0.4 and not is_large else None


def _sample_rays(
    image: Volume, centre: Float[np.ndarray, " 3"], spacing: Float[np.ndarray, " 3"]
) -> Real[np.ndarray, "ray millimetre"]:
    """Samples the upper hemisphere, which avoids the face and neck. Outside the grid is 0."""
    height = (np.arange(_RAY_COUNT) + 0.5) / _RAY_COUNT
    azimuth = np.arange(_RAY_COUNT) * math.pi * (3 - math.sqrt(5))  # The golden angle.
    radius = np.sqrt(1 - height**2)
    directions = (height, radius * np.cos(azimuth), radius * np.sin(azimuth))
    indices = [
        np.rint(start + np.outer(direction / mm, np.arange(_RAY_LENGTH_MM))).astype(int)
        for start, direction, mm in zip(centre, directions, spacing, strict=True)
    ]
    clipped = [index.clip(0, n - 1) for index, n in zip(indices, image.shape, strict=True)]
    return image[tuple(clipped)] * np.equal(indices, clipped).all(0)


def _compute_bone_fraction(rays: Real[np.ndarray, "ray millimetre"]) -> float:
    """Returns the fraction of `rays` that cross dark bone and then scalp."""
    radius = np.arange(rays.shape[1])
    skin_radius = np.where(rays > _MIN_SCALP, radius, 0).max(1, keepdims=True)
    # Bone is in the outer part. A dark region further in is a ventricle.
    is_bone = (rays < _MAX_BONE) & (radius < skin_radius) & (radius > 0.6 * skin_radius)
    scalp_mm = skin_radius[:, 0] - np.where(is_bone, radius, -_RAY_LENGTH_MM).max(1)
    return float(np.mean((scalp_mm >= _MIN_SCALP_MM) & (scalp_mm <= _MAX_SCALP_MM)))
