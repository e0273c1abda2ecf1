"""Reads and validates the images, the ground truth and the brain mask of a raw case."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
import SimpleITK as sitk

from brats_jax.data.cases import TRUTH
from brats_jax.data.checks.background import zero_background
from brats_jax.data.formats import files, slicer
from brats_jax.data.grids import Grid
from brats_jax.data.scans import convert_label_values, validate_image
from brats_jax.errors import UserError
from brats_jax.prepare import images, masks
from brats_jax.prepare.dicom.conversion import read_series
from brats_jax.prepare.dicom.series import Series
from brats_jax.prepare.raw_cases import MASK, RawCase

MAX_EXTENT_MM = 700


def read_image(case: RawCase, sequence: str) -> sitk.Image:
    """Returns `sequence` of `case` as float32 on its own grid, with a stripped background at 0."""
    array, grid = _read_source(case, sequence)
    extent_mm = np.multiply(grid.shape, grid.file_spacing)
    if extent_mm.max() > MAX_EXTENT_MM or extent_mm.min() < 10 or min(grid.shape) < 4:
        raise UserError(
            f"its {sequence} spans {' by '.join(f'{mm:.3g}' for mm in extent_mm)} mm in "
            f"{grid.shape} voxels, which is no view of a head; is its spacing in millimetres?"
        )
    array = _remove_ringing(zero_background(validate_image(f"its {sequence}", array)))
    return images.to_image(array.astype(np.float32, copy=False), grid)


def read_truth(
    case: RawCase, grids: Mapping[str, Grid], truth_on: str | None
) -> tuple[np.ndarray, Grid, str]:
    """Returns the ground truth's (x, y, z) label values, its grid, and its source sequence.

    `grids` has the grid of each sequence. `truth_on` overrides the one that they suggest.
    """
    assert case.ground_truth
    with _hide_path(case, TRUTH):
        segmentation = slicer.read_segment_labels(case.ground_truth, case.release)
    array, grid = segmentation or _read_source(case, TRUTH)
    is_empty = array.size == 1 and not array.any()  # Slicer saves that without a grid.
    sequence = truth_on or (case.reference if is_empty else masks.find_source_sequence(grid, grids))
    if sequence is None:
        raise UserError("its truth is on no sequence's grid; name its sequence with --truth_on")
    if sequence not in grids:
        raise UserError(f"--truth_on names the {sequence}, which it does not have")
    values_by_index = case.release.values_by_index
    values = np.zeros(max(values_by_index) + 1, np.min_scalar_type(max(values_by_index.values())))
    values[[*values_by_index]] = [*values_by_index.values()]
    labels = convert_label_values("its truth", array, case.release)
    return values[labels], grid.inherit_position(grids[sequence]), sequence


def read_brain_mask(case: RawCase, grids: Mapping[str, Grid]) -> tuple[sitk.Image, str]:
    """Returns the user's brain mask as 0 and 1, and its source sequence among `grids`."""
    array, grid = _read_source(case, MASK)
    sequence = masks.find_source_sequence(grid, grids) or case.reference
    inside = (array > min(0.5, array.max() / 2)).astype(np.float32)
    return images.to_image(inside, grid.inherit_position(grids[sequence])), sequence


def _read_source(case: RawCase, name: str) -> tuple[np.ndarray, Grid]:
    source = case.sources[name]
    if isinstance(source, Series):
        try:
            return read_series(source)
        except UserError as error:
            raise UserError(f"its {name} {error}") from None
    with _hide_path(case, name):
        array, grid = files.read_volume(source.path)
        channel_count = array.shape[3]
        if channel_count > 1 if source.channel is None else source.channel >= channel_count:
            raise UserError(
                f"{source.path} holds {channel_count} volumes; save the right one alone"
            )
    return array[..., source.channel or 0], dataclasses.replace(grid, shape=grid.shape[:3])


@contextlib.contextmanager
def _hide_path(case: RawCase, name: str) -> Iterator[None]:
    """Removes the path of source `name` from errors, as a DICOM export's can name the patient."""
    try:
        yield
    except UserError as error:
        source = case.sources[name]
        if isinstance(source, Series) or not case.series_listing:
            raise
        message = str(error).replace(str(source.path), f"its {name}")
        if source.path.is_symlink():
            message = message.replace(str(source.path.readlink()), "another file")
        raise UserError(message) from None


def _remove_ringing(array: np.ndarray) -> np.ndarray:
    """Zeroes the nearly zero background that spline resampling leaves around a stripped brain."""
    magnitudes = np.abs(array[::4, ::4, ::4])
    tissue_level = magnitudes[magnitudes >= magnitudes.mean()].mean()
    if np.mean((magnitudes > 0) & (magnitudes < 1e-4 * tissue_level)) < 0.05:
        return array
    return np.where(np.abs(array) < 0.02 * tissue_level, 0, array)
