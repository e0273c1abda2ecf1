"""Writes the directory of one prepared case, and decides whether an earlier one is up to date."""

import dataclasses
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from brats_jax.data.cases import ImageSource, get_output_suffix
from brats_jax.data.formats import files, itk, nifti
from brats_jax.data.layouts.prepared import RECORD_NAME
from brats_jax.data.pseudonyms import pseudonymise_patient
from brats_jax.errors import UserError
from brats_jax.prepare import images
from brats_jax.prepare.pipeline import PreparedCase
from brats_jax.prepare.raw_cases import RawCase
from brats_jax.runtime.output_directory import hash_file
from brats_jax.runtime.output_kinds import PREPARATION
from brats_jax.runtime.storage import read_json, write_atomically, write_bytes, write_json

QC_IMAGE_NAME = "picture.png"
CaseRecord = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class CaseDirectory:
    """The output directory of one case. It is written atomically."""

    path: Path

    def get_volume_path(self, suffix: str) -> Path:
        """Returns the path of the volume `suffix`: a sequence, "seg" or "brainmask"."""
        return self.path / f"{self.path.name}_{suffix}.nii.gz"

    def get_original_grid_path(self, case: RawCase) -> Path:
        """Returns the path of an empty volume in the format and grid of the reference of `case`."""
        return self.path / f"original_grid{get_output_suffix(_get_reference_file(case) or Path())}"

    def read_record(self) -> CaseRecord | None:
        """Returns the content of `prepared.json`, or None if there is no such file."""
        if not (path := self.path / RECORD_NAME).is_file():
            return None
        record = read_json(path)
        if not isinstance(record, dict) or not {"figures", "files"} <= record.keys():
            raise UserError(f"{path} is not as prepare wrote it; remove its directory")
        return record

    def is_up_to_date(self, identity: Mapping[str, Any]) -> bool:
        """Returns whether the record has all of `identity`, and no file is missing.

        Files are not compared, so that a user's correction of one is kept.
        """
        if (record := self.read_record()) is None:
            return False
        # Release 0.1.0 stored the name. The file keeps it, as a run's fingerprint depends on it.
        record["patient"] = pseudonymise_patient(str(record.get("patient")), self.path.name)
        if any(record.get(key) != value for key, value in identity.items()):
            return False
        metrics = record["figures"]
        if "reference_covered" not in metrics and metrics.get("cut_off_cm2", 0) > 70:
            return False  # Release 0.1.0 did not check the coverage of a cut reference.
        return all((self.path / name).is_file() for name in record["files"])

    def mark_stale(self, input_paths: Sequence[Path]) -> None:
        """Hides an earlier result. Refuses one that was edited or holds any of `input_paths`."""
        if not self.path.exists():
            return
        if any(path.resolve().is_relative_to(self.path.resolve()) for path in input_paths):
            raise UserError("it would be written over its own scans; change --output")
        PREPARATION.claim_paths([self.path])
        self.remove_hidden_directories()
        self.path.rename(self._get_hidden_path("stale"))

    def write_case(self, case: RawCase, prepared: PreparedCase, record: CaseRecord) -> None:
        """Writes the files of `prepared`, and `record` with their digests."""
        directory = self._get_hidden_path("draft")
        shutil.rmtree(directory, ignore_errors=True)
        volumes = {**prepared.images, "seg": prepared.ground_truth}
        if prepared.mask is not None:
            volumes["brainmask"] = prepared.mask.astype(np.uint8)
        for suffix, array in volumes.items():
            if array is not None:
                with write_atomically(directory / self.get_volume_path(suffix).name) as path:
                    nifti.write_volume(array, prepared.grid, path)
        grid, grid_path = prepared.original_grid, directory / self.get_original_grid_path(case).name
        if reference_file := _get_reference_file(case):
            files.write_volume_like(reference_file, np.zeros(grid.shape, np.uint8), grid_path)
        else:
            grid = images.remove_shear(grid)
            with write_atomically(grid_path) as path:
                nifti.write_volume(np.zeros(grid.shape, np.uint8), grid, path)
        for sequence, transform in prepared.transforms.items():
            with (
                write_atomically(directory / f"{sequence}.tfm") as path,
                itk.alias_as_utf8(path) as name,
            ):
                sitk.WriteTransform(transform, name)
        write_bytes(directory / QC_IMAGE_NAME, prepared.qc_image)
        digests = {path.name: hash_file(path)[:16] for path in sorted(directory.iterdir())}
        write_json(directory / RECORD_NAME, record | {"files": digests})
        directory.rename(self.path)
        self.remove_hidden_directories()

    def remove_hidden_directories(self) -> None:
        """Deletes the stale result, and the temporary directory of an interrupted run."""
        for state in ("stale", "draft"):
            shutil.rmtree(self._get_hidden_path(state), ignore_errors=True)

    def _get_hidden_path(self, state: str) -> Path:
        return self.path.with_name(f".{self.path.name}.{state}")


def _get_reference_file(case: RawCase) -> Path | None:
    """Returns None for DICOM."""
    source = case.images[case.reference] if case.images else None
    return source.path if isinstance(source, ImageSource) else None
