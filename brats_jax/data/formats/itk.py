"""MetaImage and NRRD files, through SimpleITK."""

import contextlib
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib
from jaxtyping import Float

from brats_jax.data.formats.nifti import LPS_TO_RAS
from brats_jax.data.formats.units import convert_to_millimetres
from brats_jax.data.grids import Grid
from brats_jax.errors import UserError

READERS = {".mha": "MetaImageIO", ".nrrd": "NrrdImageIO"}
_COMPRESSED_HEADER = re.compile(
    rb"CompressedData = True.*?ElementDataFile = LOCAL\r?\n|\nencoding: gz.*?\n\r?\n(?=.)", re.S
)
_MAX_HEADER_BYTES = 2**16
_ZLIB_OR_GZIP = 15 + 32


class ItkFile:
    """A MetaImage or NRRD file. The constructor reads only the header."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reader = reader = read_header(path)
        self._units = _read_units(path)
        channel_count = reader.GetNumberOfComponents()
        shape = (*reader.GetSize(), channel_count) if channel_count > 1 else reader.GetSize()
        self.grid = Grid(shape, convert_to_millimetres(get_grid(reader).affine, shape, self._units))

    def get_geometry(self) -> dict[str, Any]:
        """Returns the header's spacing, origin and direction, without unit conversion."""
        return {
            "spacing": self._reader.GetSpacing()[:3],
            "origin": self._reader.GetOrigin()[:3],
            "direction": _get_direction(self._reader),
        }

    def read_array(self) -> np.ndarray:
        """Returns the voxels in `grid.shape`."""
        # ITK returns whatever it can inflate from a corrupt stream, so the stream is checked first.
        if not _has_valid_checksum(self._path.read_bytes(), math.prod(self.grid.shape)):
            raise EOFError
        with alias_as_utf8(self._path) as name:
            self._reader.SetFileName(name)
            array = _import_simpleitk().GetArrayFromImage(self._reader.Execute())
        # ITK's spatial axes are reversed, but a voxel's components stay last.
        return np.moveaxis(array.T, 0, -1) if self._reader.GetNumberOfComponents() > 1 else array.T

    def write_with_header(self, array: np.ndarray, path: Path, note: str) -> None:
        """Writes the (x, y, z) `array` to `path` with this geometry and the description `note`."""
        sitk, geometry = _import_simpleitk(), self.get_geometry()
        image = sitk.GetImageFromArray(array.T)
        image.SetOrigin(geometry["origin"])
        image.SetSpacing(geometry["spacing"])
        image.SetDirection(geometry["direction"].ravel().tolist())
        if note:
            image.SetMetaData("Description", note)
        try:
            with alias_as_utf8(path) as name:
                sitk.WriteImage(image, name, useCompression=True, compressionLevel=1)
        except RuntimeError as error:
            raise OSError("SimpleITK failed") from error
        # ITK does not always report a full disk.
        content = path.read_bytes()
        if not (_COMPRESSED_HEADER.search(content) and _has_valid_checksum(content, array.size)):
            raise OSError("SimpleITK left the file incomplete")
        if not set(self._units) <= {"", "mm"}:
            path.write_bytes(_insert_units(content, self._units))


def read_header(path: Path) -> Any:
    """Returns a SimpleITK `ImageFileReader` that has read the header of `path`."""
    reader = _import_simpleitk().ImageFileReader()
    reader.SetImageIO(READERS[path.suffix.lower()])
    with alias_as_utf8(path) as name:
        reader.SetFileName(name)
        reader.ReadImageInformation()
    return reader


def get_grid(image: Any) -> Grid:
    """Returns the grid of `image`, a SimpleITK `Image` or `ImageFileReader`."""
    affine = np.eye(4)
    if image.GetDimension() >= 3:
        affine[:3, :3] = _get_direction(image) * image.GetSpacing()[:3]
        affine[:3, 3] = image.GetOrigin()[:3]
    return Grid(image.GetSize(), LPS_TO_RAS @ affine)


@contextlib.contextmanager
def alias_as_utf8(path: Path) -> Iterator[str]:
    """Yields a UTF-8 name for `path`, through a symlink if needed. Others abort SimpleITK."""
    if str(path).encode(errors="replace").decode() == str(path):
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as directory:
        link = Path(directory, "volume" + path.suffix)
        link.symlink_to(path.absolute())
        yield str(link)


def _get_direction(image: Any) -> Float[np.ndarray, "3 3"]:
    return np.reshape(image.GetDirection(), (image.GetDimension(), -1))[:3, :3]


def _read_units(path: Path) -> list[str]:
    """Returns the length unit of each world axis. ITK ignores units, and defaults to 1 mm."""
    with path.open("rb") as file:
        text = file.read(_MAX_HEADER_BYTES).decode(errors="replace")
    is_nrrd = path.suffix.lower() == ".nrrd"
    header = re.split(r"\n\r?\n" if is_nrrd else "ElementDataFile", text, maxsplit=1)[0]
    pairs = re.findall(r"^[ \t]*(\w[\w ]*?)[ \t]*(?::(?!=)|=)(.*)", header, re.MULTILINE)
    fields = {key.lower().replace(" ", ""): value.strip() for key, value in pairs}
    if not fields.keys() & {"spacedirections", "spacings", "elementspacing", "elementsize"}:
        raise UserError("its header has no spacing; save it with its spacing")
    if not is_nrrd:
        return [fields.get("distanceunits", "")] * 3
    units = re.findall(r'"([^"]*)"', fields.get("spaceunits", ""))
    if "spacings" in fields:  # Then each axis has a unit, including any channel axis.
        axis_units = re.findall(r'"([^"]*)"', fields.get("units", ""))
        pairs = list(zip(axis_units, fields["spacings"].lower().split(), strict=False))
        units = [unit for unit, spacing in pairs if spacing != "nan"] or units
    return units[:3] or [""] * 3


def _insert_units(content: bytes, units: list[str]) -> bytes:
    """Returns `content`, a file that ITK wrote, with `units` in its header."""
    if content.startswith(b"NRRD"):
        next_field, line = b"space origin:", 'space units: "{}" "{}" "{}"\n'.format(*units)
    else:
        next_field, line = b"ElementSpacing =", f"DistanceUnits = {units[0]}\n"
    return content.replace(next_field, line.encode() + next_field, 1)


def _has_valid_checksum(content: bytes, voxel_count: int) -> bool:
    """Returns whether the voxels in `content` are uncompressed or match their checksum."""
    header = _COMPRESSED_HEADER.search(content[:_MAX_HEADER_BYTES])
    if header is None:
        return True
    decompressor = isal_zlib.decompressobj(_ZLIB_OR_GZIP)
    decompressor.decompress(content[header.end() :], 8 * voxel_count + 1)
    return decompressor.eof


def _import_simpleitk() -> Any:
    import SimpleITK  # Takes a third of a second, and few data sets need it.

    return SimpleITK
