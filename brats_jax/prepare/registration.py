"""Rigid registration within one visit by Mattes mutual information, and its quality control."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from jaxtyping import Float
from nibabel.affines import apply_affine
from scipy import ndimage

from brats_jax.data.formats import itk
from brats_jax.data.formats.nifti import LPS_TO_RAS
from brats_jax.data.grids import Box
from brats_jax.prepare import images

# Lengths are for an adult, and are scaled down for a smaller brain.
ADULT_BRAIN_ML = 1400
BRAIN_RADIUS_MM = 70
CRANIUM_HEIGHT_MM = 120  # From the top of the head down to the face and the neck.
RESTART_ANGLE = np.radians(30)
GOOD_SIMILARITY = 0.06
# Noise and thick slices lower the similarity. Between these two, a rigidity test decides.
MIN_SIMILARITY = 0.015
MAX_RESIDUAL_MM = 1.5
NEGLIGIBLE_DISPLACEMENT_MM = 0.4
SEED = 1  # To SimpleITK, 0 means the clock.


class PyramidLevel(NamedTuple):
    """The settings of one resolution."""

    resolution_mm: float
    margin_mm: float  # Around the brain. The jaw and the neck move separately, and are excluded.
    sample_count: int
    first_step_mm: float
    last_step_mm: float


SEARCH_LEVEL = PyramidLevel(7, 20, 4000, 6, 0.5)
REFINEMENT_LEVELS = PyramidLevel(3.5, 8, 15_000, 2, 0.1), PyramidLevel(1.5, 4, 100_000, 0.4, 0.02)
RESIDUAL_LEVEL = PyramidLevel(1.5, 4, 20_000, 2, 0.1)


class Registration(NamedTuple):
    """A transform from the fixed image's space to the moving image's, and its QC metrics."""

    transform: sitk.Euler3DTransform
    similarity: float
    displacement_mm: float  # The mean over the brain.
    mirror_similarity: float = 0.0  # After registering the moving image's mirror image.
    residual_mm: float = 0.0  # How far half of the brain moves when it is registered alone.

    @property
    def failure(self) -> str | None:
        """Why the registration fails QC, if it does."""
        # A head is symmetric enough for its own mirror image to pass.
        if self.mirror_similarity > 1.25 * max(self.similarity, GOOD_SIMILARITY):
            return "its mirror image fits better, so a header has left and right exchanged"
        # Another patient matches about equally well in a mirror, even within the same outline.
        is_above_chance = self.similarity >= max(MIN_SIMILARITY, 2 * self.mirror_similarity)
        is_confirmed = is_above_chance and self.residual_mm <= MAX_RESIDUAL_MM
        if self.similarity < GOOD_SIMILARITY and not is_confirmed:
            return (
                f"they agree by {self.similarity:.3f}, under {GOOD_SIMILARITY}, and further checks "
                "do not confirm it; is it this visit's?"
            )
        return None


class FixedImage:
    """The image that the other sequences are registered to."""

    def __init__(self, image: sitk.Image, brain: sitk.Image) -> None:
        """`brain` is 1 inside the brain of `image`, and may be rough."""
        mask, mask_grid = images.to_array(brain), itk.get_grid(brain)
        self._image_grid = itk.get_grid(image)
        self._scale = min(1, images.measure_volume_ml(mask, mask_grid) / ADULT_BRAIN_ML) ** (1 / 3)
        corners, margin = images.get_corners(mask_grid, mask), int(SEARCH_LEVEL.margin_mm / 2)
        self._grid = images.make_enclosing_grid(corners, mask_grid, 2 * self._scale, margin=margin)
        inside = images.resample_image(brain, self._grid) > 0.5
        self._points = apply_affine(self._grid.affine, np.argwhere(inside)[::97])
        self._centre = apply_affine(LPS_TO_RAS, self._points.mean(0))
        self._distance_mm = 2 * ndimage.distance_transform_edt(~inside)
        self._pyramid = self._build_pyramid(image)
        self._landmarks = self._find_landmarks(self._pyramid[SEARCH_LEVEL])
        # Any two brains have similar outlines, so the similarity excludes the boundary.
        self._interior = ndimage.binary_erosion(inside, iterations=4)
        self._detail, _ = self._extract_detail(
            self._pyramid[REFINEMENT_LEVELS[-1]], images.IDENTITY
        )

    def register_image(self, image: sitk.Image) -> Registration:
        """Returns the first registration of `image` with a good similarity, or else the best."""
        pyramid = self._build_pyramid(image)
        coarse_level, finest_level = REFINEMENT_LEVELS
        results = []
        for transform in self._generate_initial_transforms(pyramid[SEARCH_LEVEL]):
            for level in REFINEMENT_LEVELS:
                transform, _ = self._optimise_transform(pyramid[level], level, transform)
            similarity = self._measure_similarity(pyramid[finest_level], transform)
            shifts = images.transform_points(self._points, transform) - self._points
            displacement_mm = float(np.linalg.norm(shifts, axis=1).mean())
            results.append(Registration(transform, similarity, displacement_mm))
            if similarity >= GOOD_SIMILARITY:
                break
        best = max(results, key=lambda result: result.similarity)
        mirror = {level: _mirror_image(level_image) for level, level_image in pyramid.items()}
        start = next(self._generate_initial_transforms(mirror[SEARCH_LEVEL]))
        transform, _ = self._optimise_transform(mirror[coarse_level], coarse_level, start)
        mirror_similarity = self._measure_similarity(mirror[finest_level], transform)
        best = best._replace(mirror_similarity=mirror_similarity)
        if MIN_SIMILARITY <= best.similarity < GOOD_SIMILARITY:
            residual_mm = self._measure_residual(pyramid[finest_level], best.transform)
            best = best._replace(residual_mm=residual_mm)
        # Scans that are already registered are not blurred for the sake of a rounding error.
        shares_grid = not itk.get_grid(image).describe_mismatch(self._image_grid)
        if shares_grid and best.displacement_mm < NEGLIGIBLE_DISPLACEMENT_MM:
            return best._replace(transform=images.IDENTITY, displacement_mm=0.0)
        return best

    def _generate_initial_transforms(self, image: sitk.Image) -> Iterator[sitk.Euler3DTransform]:
        """Yields coarse results from the headers and from landmarks, then from rotated starts."""

        def search_from(
            angles: np.ndarray, shift: np.ndarray
        ) -> tuple[sitk.Euler3DTransform, float]:
            start = sitk.Euler3DTransform(self._centre.tolist(), *angles, shift.tolist())
            return self._optimise_transform(image, SEARCH_LEVEL, start)

        zeros, shifts = np.zeros(3), self._find_landmarks(image) - self._landmarks
        unrotated = [search_from(zeros, shift) for shift in (zeros, *shifts)]
        best = max(unrotated, key=lambda result: result[1])
        yield best[0]
        if best is not unrotated[0]:  # A slab can overlap more at a wrong position.
            yield unrotated[0][0]
        rotations = RESTART_ANGLE * np.concatenate([np.eye(3), -np.eye(3)])
        rotated = [search_from(angles, shift) for angles in rotations for shift in shifts]
        yield max(rotated, key=lambda result: result[1])[0]

    def _optimise_transform(
        self, image: sitk.Image, level: PyramidLevel, start: sitk.Euler3DTransform, box: Box = ()
    ) -> tuple[sitk.Euler3DTransform, float]:
        """Returns the optimum near `start`, and the mutual information summed over the overlap.

        A `box` of the 2 mm grid restricts the metric to that part of the brain.
        """
        mask = np.zeros(self._grid.shape, np.uint8)
        mask[box] = self._distance_mm[box] <= level.margin_mm
        # In units of the brain's radius, equal steps in angle and in position move it equally far.
        unit_mm = BRAIN_RADIUS_MM * self._scale
        region = _scale_image(images.to_image(mask, self._grid), unit_mm)
        method = sitk.ImageRegistrationMethod()
        method.SetNumberOfWorkUnits(1)  # The order of summation would change the result.
        method.SetMetricAsMattesMutualInformation(32)
        method.SetMetricFixedMask(region)
        method.SetVirtualDomainFromImage(region)
        method.SetMetricSamplingStrategy(method.RANDOM)
        sampled_fraction = min(1, level.sample_count / mask.sum())
        method.SetMetricSamplingPercentage(sampled_fraction, SEED)
        method.MetricUseFixedImageGradientFilterOff()
        method.MetricUseMovingImageGradientFilterOff()
        method.SetInterpolator(sitk.sitkLinear)
        method.SetOptimizerAsRegularStepGradientDescent(
            learningRate=level.first_step_mm / BRAIN_RADIUS_MM,
            minStep=level.last_step_mm / BRAIN_RADIUS_MM,
            numberOfIterations=80,
            relaxationFactor=0.6,
            gradientMagnitudeTolerance=1e-8,
        )
        transform = _scale_transform(start, 1 / unit_mm)
        method.SetInitialTransform(transform)
        fixed, moving = _scale_image(self._pyramid[level], unit_mm), _scale_image(image, unit_mm)
        try:
            method.Execute(fixed, moving)
        except RuntimeError:  # The images do not overlap from this start.
            return start, -np.inf
        information = -method.GetMetricValue() * method.GetMetricNumberOfValidPoints()
        return _scale_transform(transform, unit_mm), information

    def _measure_residual(self, image: sitk.Image, transform: sitk.Euler3DTransform) -> float:
        """Returns the mean distance in mm by which each half of the brain moves on its own.

        Another patient's brain differs in shape, so its halves have other optima than the whole.
        """
        indices = apply_affine(np.linalg.inv(self._grid.affine), self._points)
        distances = []
        for axis, middle in enumerate(np.rint(indices.mean(0)).astype(int)):
            is_low = indices[:, axis] < middle
            for part, is_inside in ((slice(middle), is_low), (slice(middle, None), ~is_low)):
                box = (*[slice(None)] * axis, part)
                local, _ = self._optimise_transform(image, RESIDUAL_LEVEL, transform, box)
                before, after = (
                    images.transform_points(self._points[is_inside], t) for t in (transform, local)
                )
                distances.append(np.linalg.norm(after - before, axis=1).mean())
        return float(np.mean(distances)) / self._scale

    def _measure_similarity(self, image: sitk.Image, transform: sitk.Transform) -> float:
        """Returns how much better the images' fine detail matches at `transform` than 6 mm away.

        The match is the squared correlation in 14 mm windows, which suits any two contrasts.
        """
        detail, in_view = self._extract_detail(image, transform)
        inside = self._interior & ndimage.binary_erosion(in_view, iterations=3)
        if not inside.any():
            return 0.0

        def compute_local_mean(values: np.ndarray) -> np.ndarray:
            return ndimage.uniform_filter(values * inside, 7)[inside]

        def compute_match(moving: np.ndarray) -> float:
            variances = fixed_variance * compute_local_mean(moving**2) + 1e-12
            return float(np.mean(compute_local_mean(self._detail * moving) ** 2 / variances))

        fixed_variance = compute_local_mean(self._detail**2)
        baseline = np.mean([compute_match(np.roll(detail, 3, axis)) for axis in range(3)])
        return compute_match(detail) - float(baseline)

    def _extract_detail(
        self, image: sitk.Image, transform: sitk.Transform
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the band-pass filtered `image` on the 2 mm grid, and where it is nonzero."""
        values = images.resample_image(image, self._grid, transform)
        detail = ndimage.gaussian_filter(values, 0.6) - ndimage.gaussian_filter(values, 1.5)
        return detail, values != 0

    def _build_pyramid(self, image: sitk.Image) -> dict[PyramidLevel, sitk.Image]:
        levels = (SEARCH_LEVEL, *REFINEMENT_LEVELS)
        pyramid = {level: self._downsample_image(image, level) for level in levels}
        return pyramid | {RESIDUAL_LEVEL: pyramid[REFINEMENT_LEVELS[-1]]}

    def _downsample_image(self, image: sitk.Image, level: PyramidLevel) -> sitk.Image:
        """Also clips the brightest voxels to 1, or fat and vessels would fill most of the bins."""
        coarse = images.downsample_image(image, level.resolution_mm * self._scale)
        values = sitk.GetArrayViewFromImage(coarse)
        maximum = float(np.quantile(values[values >= values.mean()], 0.99)) or 1.0
        return sitk.Clamp(coarse / maximum, sitk.sitkFloat32, -1, 1)

    def _find_landmarks(self, image: sitk.Image) -> Float[np.ndarray, "2 3"]:
        """Returns the LPS centroids of the cranium, which ignores the neck, and of all tissue."""
        values = images.to_array(image)
        points = apply_affine(itk.get_grid(image).affine, np.argwhere(values >= values.mean()))
        base_mm = np.quantile(points[:, 2], 0.995) - CRANIUM_HEIGHT_MM * self._scale
        return apply_affine(LPS_TO_RAS, [points[points[:, 2] >= base_mm].mean(0), points.mean(0)])


def _mirror_image(image: sitk.Image) -> sitk.Image:
    grid = itk.get_grid(image)
    mirrored = dataclasses.replace(grid, affine=np.diag([-1.0, 1, 1, 1]) @ grid.affine)
    return images.to_image(images.to_array(image), mirrored)


def _scale_image(image: sitk.Image, unit_mm: float) -> sitk.Image:
    """Returns `image` with its coordinates in units of `unit_mm`."""
    copy = sitk.Image(image)
    copy.SetSpacing(np.divide(image.GetSpacing(), unit_mm).tolist())
    copy.SetOrigin(np.divide(image.GetOrigin(), unit_mm).tolist())
    return copy


def _scale_transform(transform: sitk.Euler3DTransform, factor: float) -> sitk.Euler3DTransform:
    centre, shift = np.multiply([transform.GetCenter(), transform.GetTranslation()], factor)
    return sitk.Euler3DTransform(centre.tolist(), *transform.GetParameters()[:3], shift.tolist())
