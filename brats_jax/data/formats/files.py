"""Reads and writes NIfTI, MetaImage and NRRD volumes, in the file's own (x, y, z) order."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib
from jaxtyping import Real
from nibabel.spatialimages import HeaderDataError

from brats_jax.data.formats.itk import READERS, ItkFile
from brats_jax.data.formats.nifti import NiftiFile
from brats_jax.data.grids import Grid, is_invertible
from brats_jax.errors import UserError
from brats_jax.runtime.storage import write_atomically

MAX_VOXEL_COUNT = 2**28  # In one file. Four sequences of 512x512x176 are 69% of it.
_NIFTI_HEADER_BYTES = 348
_READ_ERRORS: tuple[Any, ...] = (
    OSError,
    EOFError,
    ValueError,
    OverflowError,
    RuntimeError,
    isal_zlib.error,
    HeaderDataError,
)


def read_grid(path: Path) -> Grid:
    """Returns the grid in the header of `path`, without reading voxels."""
    return _open_volume(path).grid


def read_geometry(path: Path) -> dict[str, Any]:
    """Returns the shape and the geometry fields in the header of `path`, for exact comparison."""
    volume = _open_volume(path)
    return {"shape": volume.grid.shape[:3], **volume.get_geometry()}


def read_volume(path: Path) -> tuple[Real[np.ndarray, "x y z channel"], Grid]:
    """Returns the voxels of `path` and their grid."""
    volume = _open_volume(path)
    with _translate_read_errors(path):
        array = volume.read_array()
    if array.dtype.kind not in "uif":
        raise UserError(f"{path} holds {array.dtype} values, not intensities or labels")
    return array.reshape(*volume.grid.shape[:3], -1), volume.grid


def write_volume_like(
    reference: Path, array: Real[np.ndarray, "x y z"], path: Path, *, note: str = ""
) -> None:
    """Writes `array` to `path` in the format and on the exact grid of the file `reference`.

    `note` becomes the description in the header.
    """
    volume = _open_volume(reference)
    with write_atomically(path) as temporary_path:
        volume.write_with_header(array, temporary_path, note)


def describe_broken_link(link: Path) -> str:
    """Returns the error message for `link`, a symlink whose target does not exist."""
    return f"{link} is a broken link to {link.readlink()}; restore or remove it"


def is_broken_link(path: Path) -> bool:
    """Returns whether `path` is a symlink whose target does not exist."""
    return path.is_symlink() and not path.exists()


def _open_volume(path: Path) -> NiftiFile | ItkFile:
    if is_broken_link(path):
        raise UserError(describe_broken_link(path))
    if path.is_dir():
        raise UserError(f"{path} is a directory; name the file in it")
    if not path.is_file():
        raise UserError(f"{path} does not exist")
    with _translate_read_errors(path):
        volume = ItkFile(path) if path.suffix.lower() in READERS else NiftiFile(path)
    shape = volume.grid.shape
    if len(shape) < 3 or min(shape) < 1:
        raise UserError(f"{path} has the shape {shape}, which is not a volume")
    if math.prod(shape) > MAX_VOXEL_COUNT:
        raise UserError(f"{path} has the shape {shape}; the limit is {MAX_VOXEL_COUNT:,} voxels")
    if not is_invertible(volume.grid.affine):
        raise UserError(f"{path} has no valid spacing or direction in its header; convert it again")
    return volume


@contextlib.contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{path} cannot be used: {error}") from error
    except PermissionError as error:
        raise UserError(f"{path} is not readable; change its permissions") from error
    except _READ_ERRORS as error:
        size = path.stat().st_size
        if size < _NIFTI_HEADER_BYTES:  # A Git LFS pointer or a cloud placeholder.
            raise UserError(
                f"{path} is a placeholder of {size} bytes; download it again"
            ) from error
        has_short_message = isinstance(error, OSError | HeaderDataError)
        cause = str(error).strip().partition("\n")[0][:120] if has_short_message else ""
        raise UserError(
            f"{path} is truncated or corrupt ({cause or type(error).__name__}); download it again"
        ) from error
