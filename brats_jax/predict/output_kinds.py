"""The `OutputKind` of predictions and submissions, and their formats.

A volume that no manifest lists counts as a prediction if encoding it again reproduces it byte for
byte. Viewers, editors and the published data sets use other encoders.
"""

import contextlib
import dataclasses
import glob
import io
import re
import tempfile
import zipfile
from pathlib import Path

from isal import igzip, isal_zlib

from brats_jax.data.formats import files
from brats_jax.errors import UserError
from brats_jax.runtime.output_directory import STALE_SUFFIX, OutputKind
from brats_jax.runtime.output_kinds import NUMERIC_ROWS, list_zip_entries, matches_pattern

_MAX_VOLUME_BYTES = 2**30
_HEADER_NOTE = re.compile(rb"\nDescription(?: = |:=)([ -~]*)\n")
# An image editor adds metadata chunks before the pixel data.
_PLAIN_PNG = rb"\x89PNG\r\n\x1a\n.{4}IHDR.{21}IDAT.*"
_VOLUME_TABLE = rb"case,[^\r\n]*_ml,missing,unreliable,[\w,]*,model(?:,[^\r\n]*_(?:ml|dice))?\r\n"


def _is_encoded_volume(name: str, content: bytes) -> bool:
    """Returns whether the volume writer produced `content`, for a file called `name`."""
    with contextlib.suppress(OSError, EOFError, isal_zlib.error, UserError):  # type: ignore[arg-type]
        if name.endswith(".nii.gz"):  # In memory, as a container may have no temporary directory.
            with igzip.open(io.BytesIO(content)) as file:
                return igzip.compress(file.read(_MAX_VOLUME_BYTES), 1, mtime=0) == content
        if name.endswith((".mha", ".nrrd")):
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, "volume" + Path(name).suffix)
                path.write_bytes(content)
                note = match[1].decode() if (match := _HEADER_NOTE.search(content)) else ""
                files.write_volume_like(path, files.read_volume(path)[0][..., 0], path, note=note)
                return path.read_bytes() == content
    return False


def _is_prediction(path: Path) -> bool:
    name = path.name.removesuffix(STALE_SUFFIX)
    if name.endswith(".png"):
        labels = path.parent.parent.glob(f"*{glob.escape(name.removesuffix('png'))}*")
        return any(labels) and matches_pattern(path, _PLAIN_PNG)
    is_readable = path.is_file() and path.stat().st_size <= _MAX_VOLUME_BYTES
    return is_readable and _is_encoded_volume(name, path.read_bytes())


def _is_submission(path: Path) -> bool:
    entries = list_zip_entries(path)
    if not entries or any("/" in e.filename or e.file_size > _MAX_VOLUME_BYTES for e in entries):
        return False
    with contextlib.suppress(zipfile.BadZipFile, RuntimeError), zipfile.ZipFile(path) as archive:
        return all(_is_encoded_volume(entry.filename, archive.read(entry)) for entry in entries)
    return False


PREDICTION = OutputKind("predict", "--output", _is_prediction, keeps_stale=True)
LABELS_ONLY = dataclasses.replace(PREDICTION, keeps_stale=False, creates_manifest=False)
SUBMISSION = OutputKind("predict --submission", "--submission", _is_submission, keeps_stale=True)
VOLUME_TABLE = OutputKind(
    "predict", "--output", lambda path: matches_pattern(path, _VOLUME_TABLE + NUMERIC_ROWS)
)
