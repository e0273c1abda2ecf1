"""NIfTI files. nibabel interprets the header, and ISA-L inflates and deflates the voxels."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, igzip_lib
from nibabel.volumeutils import apply_read_scaling

from brats_jax.data.formats.units import convert_to_millimetres
from brats_jax.data.grids import Grid, is_invertible
from brats_jax.errors import UserError

LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
_UNITS = {1: "m", 3: "um"}  # By the spatial code in `xyzt_units`. Any other code is millimetres.
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES, _HEADER_CHUNK_BYTES = 2**20, 2**12
_MAX_PADDING_BYTES = 2**20  # After the voxels.
_MAX_QUATERNION_NORM = 1.01
_QUATERNION_FIELDS = ("quatern_b", "quatern_c", "quatern_d")
_TEXT_FIELDS = {"aux_file", "data_type", "db_name", "intent_name", "unused_str"}


class NiftiFile:
    """A NIfTI-1 or NIfTI-2 file. The constructor reads only the header, without extensions."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._header = header = _read_header(path)
        shape, has_position = header.get_data_shape(), header["qform_code"] or header["sform_code"]
        # BraTS is LPS wherever a header gives a position. nibabel would assume LAS.
        default_affine = LPS_TO_RAS * [*header["pixdim"][1:4], 1]
        affine = header.get_best_affine() if has_position else default_affine
        units = [_UNITS.get(int(header["xyzt_units"]) % 8, "mm")] * 3
        self.grid = Grid(shape, convert_to_millimetres(affine, shape, units), bool(has_position))

    def get_geometry(self) -> dict[str, Any]:
        """Returns the header's spacing, qform and sform, without unit conversion."""
        header = self._header
        qform_fields = ["qform_code", *_QUATERNION_FIELDS, "qoffset_x", "qoffset_y", "qoffset_z"]
        return {
            "spacing": header["pixdim"][1:4],
            "qform": [header["pixdim"][0], *(header[field] for field in qform_fields)],
            "sform": [header["sform_code"], *header.get_sform().ravel()],
        }

    def read_array(self) -> np.ndarray:
        """Returns the scaled voxels in `grid.shape`. Inflates only as much as that shape needs."""
        header, dtype = self._header, self._header.get_data_dtype()
        size = math.prod(self.grid.shape) * dtype.itemsize
        content, position = np.empty(size, np.uint8), -header.get_data_offset()
        # Reading continues after the voxels, since gzip's checksum is at the end of the stream.
        for chunk in _read_chunks(self._path, _CHUNK_BYTES):
            part = np.frombuffer(chunk, np.uint8)[max(-position, 0) : max(size - position, 0)]
            content[max(position, 0) :][: len(part)] = part
            if (position := position + len(chunk)) > size + _MAX_PADDING_BYTES:
                break
        if position < size:
            raise EOFError
        array = content.view(dtype).reshape(self.grid.shape, order="F")
        return apply_read_scaling(array, *header.get_slope_inter())

    def write_with_header(self, array: np.ndarray, path: Path, note: str) -> None:
        """Writes the (x, y, z) `array` to `path` with this geometry and the description `note`."""
        header = self._header.copy()
        for field in _TEXT_FIELDS & {*header}:
            header[field] = ""  # Like the description, they can hold the patient's name.
        header["descrip"] = note
        header.set_data_dtype(array.dtype)
        header["cal_min"] = header["cal_max"] = 0
        image_class = nib.Nifti2Image if isinstance(header, nib.Nifti2Header) else nib.Nifti1Image
        # Without an affine, nibabel keeps the header's qform, sform and their codes.
        _save_image(image_class(array, None, header), path)


def write_volume(array: np.ndarray, grid: Grid, path: Path, note: str = "") -> None:
    """Writes the (x, y, z) `array` to `path` with a new header of only `grid` and `note`."""
    image = nib.Nifti1Image(array, grid.affine)
    image.set_qform(grid.affine, "scanner")
    if Grid(grid.shape, image.get_qform()).describe_mismatch(grid):
        image.set_qform(None)  # A qform cannot express shear, so it would contradict the sform.
    image.set_sform(grid.affine, "scanner")
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = note
    _save_image(image, path)


def _read_header(path: Path) -> Any:
    block = b""
    for chunk in _read_chunks(path, _HEADER_CHUNK_BYTES):
        if len(block := block + chunk) >= nib.Nifti2Header.sizeof_hdr:
            break
    for header_class in (nib.Nifti1Header, nib.Nifti2Header):
        if header_class.may_contain_header(block):
            header = header_class(block[: header_class.sizeof_hdr], check=False)
            _repair_header(header)
            header.check_fix()
            return header
    raise OSError("no NIfTI header")


def _repair_header(header: Any) -> None:
    """Corrects, in place, the fields that nibabel rejects and the reference C library accepts."""
    if not np.isfinite(header["scl_inter"]):
        header["scl_inter"] = 0
    if not header["vox_offset"] >= header.single_vox_offset:
        header["vox_offset"] = header.single_vox_offset
    header["dim"][4:][header["dim"][4:] == 0] = 1
    if header["qform_code"] and not is_invertible(header.get_sform()):
        header["sform_code"] = 0
    if header["sform_code"]:
        return
    if not header["pixdim"][1:4].all():  # nibabel would substitute 1 mm.
        raise UserError("its pixdim has a spacing of 0; save it with its spacing")
    norm = math.hypot(*(header[field] for field in _QUATERNION_FIELDS))
    if header["qform_code"] and norm**2 - 1 >= abs(header.quaternion_threshold):
        if norm > _MAX_QUATERNION_NORM:
            raise UserError(f"its qform quaternion has the norm {norm:.3g}; convert it again")
        for field in _QUATERNION_FIELDS:
            header[field] = float(header[field]) / norm


def _save_image(image: Any, path: Path) -> None:
    content, is_compressed = image.to_bytes(), path.suffix.lower() == ".gz"
    path.write_bytes(igzip.compress(content, 1, mtime=0) if is_compressed else content)


def _read_chunks(path: Path, chunk_bytes: int) -> Iterator[bytes]:
    """Yields the content of `path`, inflated if it is gzip data, whatever its suffix.

    Like zlib, and unlike `gzip.open`, it ignores bytes after the last gzip member.
    """
    with path.open("rb") as file:
        pending = file.read(chunk_bytes)
        if not pending.startswith(_GZIP_MAGIC):
            yield pending
            yield from iter(lambda: file.read(chunk_bytes), b"")
        while pending.startswith(_GZIP_MAGIC):
            decompressor = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
            yield decompressor.decompress(pending, chunk_bytes)
            while not decompressor.eof:
                pending = file.read(chunk_bytes) if decompressor.needs_input else b""
                if decompressor.needs_input and not pending:
                    raise EOFError
                yield decompressor.decompress(pending, chunk_bytes)
            pending = decompressor.unused_data + file.read(len(_GZIP_MAGIC))
