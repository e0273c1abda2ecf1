"""Converts a DICOM series to a volume with dcm2niix, which decodes it and computes its affine.

dcm2niix gets one minimal file per slice, with pixels and geometry only. It therefore sees no
identifier, and cannot group the frames differently from `series.find_series`.
"""

import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import dcm2niix
import numpy as np
import pydicom
from jaxtyping import Float
from pydicom import encaps, uid

from brats_jax.data.formats import files
from brats_jax.data.formats.nifti import LPS_TO_RAS
from brats_jax.data.grids import Grid
from brats_jax.errors import UserError
from brats_jax.prepare.dicom.headers import GEOMETRY_KEYWORDS, Frame, read_dataset
from brats_jax.prepare.dicom.series import Series

MAX_POSITION_ERROR = 0.1  # As a fraction of the distance between slices.
_PIXEL_KEYWORDS = ("Rows", "Columns", "BitsAllocated", "BitsStored", "PixelRepresentation")
# Ignore the user's defaults file, write no sidecar, and keep the order of rows and columns.
_FLAGS = ("-g", "i", "-b", "n", "-z", "n", "-x", "i", "-y", "n", "-f", "volume")


def read_series(series: Series) -> tuple[Float[np.ndarray, "x y z"], Grid]:
    """Returns the rescaled voxels of `series` as (column, row, slice), and their grid.

    Raises:
      UserError: With a predicate such as "lacks 2 of its slices", which quotes no path or text.
    """
    slices = _sort_slices(series)
    shape = [round(series.frames[0].get_number(key)) for key in ("Columns", "Rows")] + [len(slices)]
    if np.prod(shape) > files.MAX_VOXEL_COUNT:
        raise UserError(
            f"has the shape {tuple(shape)}; the limit is {files.MAX_VOXEL_COUNT:,} voxels"
        )
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        _write_slices(slices, directory)
        try:
            dcm2niix.main([*_FLAGS, name], capture_output=True, check=True)
            array, grid = files.read_volume(directory / "volume.nii")
        except subprocess.CalledProcessError, UserError:
            raise UserError("has pixel data that cannot be decoded; export it again") from None
    array = array[..., 0].astype(np.float32)
    if series.tags["PhotometricInterpretation"] == "MONOCHROME1":
        array = _make_background_dark(array)
    # dcm2niix assumes that MR slices advance along their normal, which a tilted stack does not.
    first, last = (slices[i][0].get_numbers("ImagePositionPatient") for i in (0, -1))
    affine = grid.affine.copy()
    affine[:3, 2] = LPS_TO_RAS[:3, :3] @ np.subtract(last, first) / (len(slices) - 1)
    return array, Grid(array.shape, affine)


def _sort_slices(series: Series) -> list[list[Frame]]:
    """Returns the frames at each position along the normal, if those are evenly spaced."""
    for keyword, count in zip(GEOMETRY_KEYWORDS, (3, 6, 2), strict=True):
        values = [frame.get_numbers(keyword) for frame in series.frames]
        if any(len(v) != count or (keyword == "PixelSpacing" and min(v) <= 0) for v in values):
            raise UserError(f"has no valid {keyword}; export it again with that tag")
    positions = np.array([frame.get_numbers("ImagePositionPatient") for frame in series.frames])
    heights = positions @ series.normal
    order = np.argsort(heights, kind="stable")
    groups = np.split(order, 1 + np.flatnonzero(np.diff(heights[order]) > 0.01))
    if len(groups) < 2:
        raise UserError("has all its images at one position, and so is not a volume")
    positions = positions[[group[0] for group in groups]]
    spacing = np.median(np.linalg.norm(np.diff(positions, axis=0), axis=1))
    expected = np.linspace(positions[0], positions[-1], len(positions))
    # dcm2niix would interpolate across a gap.
    if np.linalg.norm(positions - expected, axis=1).max() > MAX_POSITION_ERROR * spacing:
        gap_count = round(np.linalg.norm(positions[-1] - positions[0]) / spacing) + 1 - len(groups)
        cause = f"lacks {gap_count} of its slices" if gap_count > 0 else "is unevenly spaced"
        raise UserError(f"{cause}; export it again")
    return [[series.frames[index] for index in group] for group in groups]


def _write_slices(slices: Sequence[Sequence[Frame]], directory: Path) -> None:
    """Writes a classic DICOM file for each of `slices`, whose frames must be identical."""
    frames_by_path = defaultdict(list)
    for slice_index, copies in enumerate(slices):
        for frame in copies:
            frames_by_path[frame.path].append((slice_index, frame))
    pixel_hashes: dict[int, int] = {}
    for path, frames in frames_by_path.items():
        try:
            source = read_dataset(path)
            pixels = _split_pixel_data(source)
            datasets = {
                index: _make_slice(source, frame, pixels[frame.index], index)
                for index, frame in frames
            }
        except Exception:  # pydicom raises many types on corrupt input, and quotes it.
            raise UserError("has a corrupt slice; export it again") from None
        for index, frame in frames:
            pixel_hash = hash(pixels[frame.index])
            if pixel_hashes.setdefault(index, pixel_hash) != pixel_hash:
                raise UserError("has different images at one position, as a time series has")
        for index, dataset in datasets.items():
            dataset.save_as(directory / f"{index:05}.dcm", enforce_file_format=True)


def _split_pixel_data(source: pydicom.FileDataset) -> list[bytes]:
    """Returns the pixel data of each frame, still encoded."""
    frame_count, content = int(source.get("NumberOfFrames") or 1), source.PixelData
    if _get_transfer_syntax(source).is_encapsulated:
        frames = encaps.generate_frames(content, number_of_frames=frame_count)
        return [encaps.encapsulate([frame]) for frame in frames]
    size = source.Rows * source.Columns * source.BitsAllocated // 8
    if len(content) < frame_count * size:
        raise EOFError
    return [content[index * size : (index + 1) * size] for index in range(frame_count)]


def _get_transfer_syntax(source: pydicom.FileDataset) -> uid.UID:
    """Returns the encoding of the pixel data in memory. pydicom has inflated a deflated file."""
    syntax = source.file_meta.get("TransferSyntaxUID")
    return uid.ExplicitVRLittleEndian if not syntax or syntax.is_deflated else syntax


def _make_slice(
    source: pydicom.FileDataset, frame: Frame, pixels: bytes, slice_index: int
) -> pydicom.Dataset:
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = _get_transfer_syntax(source)
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.MRImageStorage, f"2.25.3{slice_index}"
    dataset.StudyInstanceUID, dataset.SeriesInstanceUID = "2.25.1", "2.25.2"
    dataset.Modality, dataset.SeriesNumber, dataset.InstanceNumber = "MR", 1, slice_index + 1
    dataset.SamplesPerPixel, dataset.PhotometricInterpretation = 1, "MONOCHROME2"
    for keyword in _PIXEL_KEYWORDS:
        setattr(dataset, keyword, source.get(keyword))
    for keyword in (*GEOMETRY_KEYWORDS, "RescaleSlope", "RescaleIntercept"):
        if numbers := frame.get_numbers(keyword):
            setattr(dataset, keyword, [f"{number:.9g}" for number in numbers])
    dataset.PixelData = pixels
    return dataset


def _make_background_dark(array: Float[np.ndarray, "x y z"]) -> Float[np.ndarray, "x y z"]:
    """Writers of MONOCHROME1 differ in whether they invert the values, so the corners decide."""
    corners = array[:: max(1, array.shape[0] - 1), :: max(1, array.shape[1] - 1)]
    return array.max() - array if np.median(corners) > array.mean() else array
