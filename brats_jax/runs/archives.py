"""Reads an untrusted zip file, in memory proportional to the file's size."""

import io
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np

from brats_jax.errors import UserError

MAX_UNPACKED_BYTES = 2**32
MAX_COMPRESSION_RATIO = 10  # Weights hardly compress.
TEXT_ALLOWANCE_BYTES = 2**20  # Text does, so this much is exempt from the ratio.


def validate_archive(archive: zipfile.ZipFile, path: Path) -> None:
    """Raises `UserError` if `archive`, opened from `path`, is a zip bomb or fails a checksum."""
    entries = archive.infolist()
    unpacked_bytes = sum(entry.file_size for entry in entries)
    max_bytes = MAX_COMPRESSION_RATIO * path.stat().st_size + TEXT_ALLOWANCE_BYTES
    if unpacked_bytes > (max_bytes := min(MAX_UNPACKED_BYTES, max_bytes)):
        raise UserError(
            f"Its content is too large: {unpacked_bytes:,} bytes, of at most {max_bytes:,}."
        )
    name_counts = Counter(entry.filename for entry in entries)
    for entry in entries:
        # With the other methods, zipfile does not bound its output by the declared size.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UserError(
                f"{entry.filename} must be stored or deflated; got method {entry.compress_type}."
            )
        if name_counts[entry.filename] > 1:
            raise UserError(f"Several entries are named {entry.filename}.")
    if corrupt_name := archive.testzip():
        raise UserError(f"The entry {corrupt_name} is corrupt. Copy the file again.")


def read_entry(archive: zipfile.ZipFile, name: str, max_bytes: int = MAX_UNPACKED_BYTES) -> bytes:
    """Returns the content of the entry `name`, which may have at most `max_bytes`."""
    size = archive.getinfo(name).file_size
    if size > max_bytes:
        raise UserError(f"{name} is too large: {size:,} bytes, of at most {max_bytes:,}.")
    with archive.open(name) as entry:
        return entry.read(size)


def read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Returns the finite numeric array in the `.npy` entry `name`.

    `np.load` is not used, as it allocates whatever shape the header declares.
    """
    content = io.BytesIO(read_entry(archive, name))
    np.lib.format.read_magic(content)
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(content)
    if dtype.kind not in "biuf" or is_fortran:
        raise UserError(
            f"{name} must be a numeric array in C order; got dtype={dtype} and "
            f"fortran_order={is_fortran}."
        )
    array = np.frombuffer(content.read(), dtype).reshape(shape)
    if not np.isfinite(array).all():
        raise UserError(f"{name} contains NaN or infinite values.")
    return array
