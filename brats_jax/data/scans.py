"""Reads and validates a case's files. Every command reads cases through this module."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, UInt8

from brats_jax.data.cases import Case, ImageSource, is_mri_channel
from brats_jax.data.checks.background import Volume, compute_sampling_stride, zero_background
from brats_jax.data.checks.contrasts import find_swaps
from brats_jax.data.checks.skull import classify_anatomy
from brats_jax.data.formats import files
from brats_jax.data.formats.slicer import read_segment_labels
from brats_jax.data.grids import Grid, find_bounding_box, find_nonzero
from brats_jax.data.parallel import CaseError
from brats_jax.errors import UserError
from brats_jax.labels import (
    RELEASES,
    SEQUENCES,
    Anatomy,
    LabelSchema,
    Release,
    get_foreground_mask,
)

Labels = UInt8[np.ndarray, "_depth _height _width"]
_MAX_LABELLED_BRAIN_FRACTION = 0.8  # A ground truth that covers more is a brain mask.


@dataclasses.dataclass(frozen=True)
class Scan:
    """A case's voxels at their own resolution, oriented as (depth, height, width)."""

    grid: Grid  # Of the case's first file.
    images: Mapping[str, np.ndarray]
    ground_truth: Labels | None  # Indices into the release's tissues, or `IGNORE_INDEX`.
    anatomy: Anatomy | None = None  # None for crops, other organs and undetermined scans.
    is_head_mri: bool = False  # Whether the checks of head MRI were applied.
    unshifted_images: Mapping[str, np.ndarray] | None = None  # Before the background was set to 0.

    @functools.cached_property
    def foreground(self) -> Bool[np.ndarray, "depth height width"]:
        """Where any of `images` is not 0."""
        return find_nonzero(self.images.values())


def read_scan(case: Case, sequences: Sequence[str], *, with_ground_truth: bool) -> Scan:
    """Returns the `sequences` of `case`, and its ground truth if `with_ground_truth` is set.

    Raises:
        CaseError: With every error that was found in the case.
    """
    errors, directory = list(case.problems), case.files[0].parent
    read_volume = functools.cache(files.read_volume)  # A 4-D file holds several sequences.

    def collect_error[T](function: Callable[[], T]) -> T | None:
        try:
            return function()
        except UserError as error:
            errors.append(str(error))
            return None

    def read_image(source: ImageSource) -> np.ndarray:
        array, file_grid = read_volume(source.path)
        channel_count = 1 if source.channel is None else len(case.images)
        advice = "; register it with prepare or predict --raw"
        array = _align_to_grid(source.path, array, file_grid, grid, channel_count, advice)
        return validate_image(source.path, array[..., source.channel or 0])

    errors += [case.describe_missing_image(name) for name in sequences if name not in case.images]
    grid = collect_error(lambda: files.read_grid(case.files[0]))
    paths = {name: case.images[name].path for name in sequences if name in case.images}
    results = {n: collect_error(functools.partial(read_image, case.images[n])) for n in paths}
    images = {name: image for name, image in results.items() if image is not None}
    errors += [
        f"its {first} and {second} are the same image ({paths[first]}, {paths[second]})"
        for first, second in itertools.combinations(images, 2)
        if _are_equal(images[first], images[second])
    ]
    labels = None
    if with_ground_truth and case.ground_truth:
        labels = collect_error(
            functools.partial(read_labels, case.ground_truth, case.release, grid)
        )
    elif with_ground_truth and case.expects_ground_truth:
        errors.append(f"no segmentation is in {directory}, though the cases beside it have one")
    if grid is None:
        raise CaseError(case, errors)
    scan = collect_error(
        lambda: examine_scan(
            Scan(grid, images, labels),
            case.release.scheme,
            trust_names=case.trust_names,
            paths=paths,
        )
    )
    if errors or scan is None:
        raise CaseError(case, errors)
    if case.release.name in RELEASES and _is_brain_mask(scan):
        raise CaseError(
            case, [f"{case.ground_truth} labels the whole brain; name the tumour's labels"]
        )
    return scan


def examine_scan(
    scan: Scan,
    schema: LabelSchema,
    *,
    trust_names: bool = False,
    paths: Mapping[str, Path | str] | None = None,
) -> Scan:
    """Returns `scan` with its `anatomy` set, and the background of its MRI channels at 0.

    Other channels, and scans whose `schema` is not of head MRI, are not examined or changed.

    Raises:
        UserError: If two sequences look swapped, unless `trust_names` is set. The message names
            their `paths`.
    """
    if not schema.is_head_mri:
        return scan
    images = {n: zero_background(image) for n, image in scan.images.items() if is_mri_channel(n)}
    anatomy = _classify_known_sequences(images, scan.grid.spacing)
    if not trust_names and (swaps := find_swaps(images, scan.grid.spacing, anatomy)):
        descriptions = [
            f"its {first} and {second} look swapped: {evidence}"
            + (f" ({paths[first]}, {paths[second]})" if paths else "")
            for first, second, evidence in swaps
        ]
        flag = "--trust_names" if paths else "trust_names=True"
        raise UserError(f"{', and '.join(descriptions)}; correct the names, or pass {flag}")
    return dataclasses.replace(
        scan,
        images={**scan.images, **images},
        unshifted_images=scan.images,
        anatomy=anatomy,
        is_head_mri=True,
    )


def zero_all_backgrounds(scan: Scan) -> Scan:
    """Returns `scan` with the background of its CT and other non-MRI channels at 0 too.

    Models that store no normalisation were trained on such scans, and image digests are of them.
    """
    others = {n: image for n, image in scan.images.items() if not is_mri_channel(n)}
    if not (scan.is_head_mri and others):
        return scan
    shifted = {name: zero_background(image) for name, image in others.items()}
    return dataclasses.replace(scan, images={**scan.images, **shifted})


def read_ground_truth(case: Case) -> Scan:
    """Returns a scan with only the ground truth of `case`, which is all that scoring needs.

    It is on the grid of the images, or on its own grid if they are corrupt.
    """
    try:
        return read_scan(case, (), with_ground_truth=True)
    except CaseError:
        if not case.ground_truth:
            raise
        return read_scan(dataclasses.replace(case, images={}), (), with_ground_truth=True)


def read_labels(path: Path, release: Release, grid: Grid | None) -> Labels:
    """Returns the label file `path` as indices into the tissues of `release`.

    The file must lie on `grid`, if one is given. A 3D Slicer file is read by segment name.
    """
    values, file_grid = read_segment_labels(path, release) or files.read_volume(path)
    array = values.reshape(*values.shape[:3], -1)
    return convert_label_values(
        path, _align_to_grid(path, array, file_grid, grid, 1)[..., 0], release
    )


def validate_image(source: Path | str, image: Volume) -> Volume:
    """Returns `image` if it is finite and not constant. `source` names it in error messages."""
    if image.dtype.kind == "f" and not np.isfinite(image).all():
        raise UserError(f"{source} holds NaN or infinite values")
    # If the middle slice varies, the rest need not be read.
    if all(part.min() == part.max() for part in (image[len(image) // 2], image)):
        raise UserError(f"{source} is an empty image: every voxel is {image.min()}")
    return image


def convert_label_values(source: Path | str, values: Volume, release: Release) -> Labels:
    """Returns the label `values` of a file as indices into the tissues of `release`.

    Its `ignore_value` becomes `IGNORE_INDEX`. `source` names the file in error messages.
    """
    box = find_bounding_box(values != 0)
    integers = _round_label_values(source, np.ascontiguousarray(values[box]))
    labels, is_known = np.zeros(values.shape, np.uint8), integers == 0
    for index, value in release.values_by_index.items():
        mask = integers == value
        labels[box] += mask * np.uint8(index)
        is_known |= mask
    if not is_known.all():
        is_public = release.name in RELEASES
        advice = "if it is another, give --release" if is_public else "add them to its labels"
        raise UserError(
            f"{source} has the labels {_format_values(integers[~is_known])}, but release "
            f"{release.name} has only {sorted(release.values_by_index.values())}; {advice}"
        )
    return labels


def _align_to_grid(
    path: Path,
    array: np.ndarray,
    file_grid: Grid,
    case_grid: Grid | None,
    channel_count: int,
    advice: str = "",
) -> np.ndarray:
    """Returns the (x, y, z, channel) `array` oriented, if `file_grid` matches `case_grid`."""
    if array.shape[3] != channel_count:
        raise UserError(f"{path} has {array.shape[3]} channels where {channel_count} are expected")
    case_grid = case_grid or file_grid
    file_grid = file_grid.inherit_position(case_grid)
    mismatch = file_grid.describe_mismatch(case_grid.inherit_position(file_grid))
    # Volumes are computed with the spacing of `case_grid`, even if it has no position.
    spacings = np.round([file_grid.file_spacing, case_grid.file_spacing], 3)
    if not (mismatch or case_grid.has_position or np.allclose(spacings[0], spacings[1], rtol=0.01)):
        mismatch = "has the spacing {} mm, not {}".format(*spacings.tolist())
    if mismatch:
        raise UserError(f"{path} does not align with the case's grid: it {mismatch}{advice}")
    return (file_grid if case_grid.has_position else case_grid).orient_array(array)


def _classify_known_sequences(
    images: Mapping[str, Volume], spacing: Sequence[float]
) -> Anatomy | None:
    """A skull in only an unknown sequence, such as ADC, leaves the anatomy undetermined."""
    anatomy = classify_anatomy(images.values(), spacing)
    known = [image for name, image in images.items() if name in SEQUENCES]
    if anatomy == "head" and len(known) < len(images):
        return "head" if classify_anatomy(known, spacing) == "head" else None
    return anatomy


def _is_brain_mask(scan: Scan) -> bool:
    if scan.ground_truth is None or scan.anatomy != "brain":
        return False
    subsample = (slice(None, None, compute_sampling_stride(scan.ground_truth.shape, 8000)),) * 3
    brain = find_nonzero(image[subsample] for image in scan.images.values())
    is_labelled = get_foreground_mask(scan.ground_truth[subsample][brain])
    return len(is_labelled) > 100 and bool(np.mean(is_labelled) > _MAX_LABELLED_BRAIN_FRACTION)


def _are_equal(first: Volume, second: Volume) -> bool:
    """Compares the middle slice first, which almost always differs."""
    is_middle_equal = np.array_equal(first[len(first) // 2], second[len(second) // 2])
    return is_middle_equal and np.array_equal(first, second)


def _round_label_values(source: Path | str, values: np.ndarray) -> np.ndarray:
    """Labels that were stored as scaled bytes read back up to half a step off, such as 1.992."""
    if values.dtype.kind != "f" or not values.size:
        return values
    rounded = np.rint(values)
    if not np.isfinite(rounded).all():
        raise UserError(f"{source} holds NaN or infinite values")
    tolerance = np.clip(rounded.max() / 255, 0.005, 0.05)
    if (is_fractional := np.abs(values - rounded) > tolerance).any():
        raise UserError(
            f"{source} has the labels {_format_values(values[is_fractional])}, which are not whole "
            "numbers; resample labels by nearest neighbour, and threshold probabilities"
        )
    return rounded


def _format_values(values: np.ndarray) -> str:
    return ", ".join(f"{value:.4g}" for value in np.unique(values)[:5])
