"""The files that `predict` writes: label maps, optional maps and images, and `volumes.csv`."""

import csv
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from brats_jax.data.cases import Case, normalise_name
from brats_jax.data.formats import files
from brats_jax.data.layouts import decathlon
from brats_jax.errors import UserError
from brats_jax.labels import LabelSchema
from brats_jax.predict.output_kinds import LABELS_ONLY, PREDICTION, VOLUME_TABLE
from brats_jax.predict.segmentation import SegmentedCase
from brats_jax.reporting.case_images import render_prediction
from brats_jax.reporting.tables import unescape_cell
from brats_jax.runtime import distributed
from brats_jax.runtime.output_directory import OutputKind, get_stale_path
from brats_jax.runtime.storage import write_csv
from brats_jax.scoring.agreement import compute_pairwise_dice
from brats_jax.scoring.metrics import AGREEMENT

UNCERTAINTY_NAMES = {"WT": "whole", "TC": "core", "ET": "enhance"}
VOLUME_TABLE_NAME = "volumes.csv"


@dataclasses.dataclass(frozen=True)
class PredictionWriter:
    """The directory that predictions go to, and which optional files accompany them.

    Attributes:
      labels_only: Whether the directory is handed in to a challenge. It then gets no
        `volumes.csv`, stale file or manifest.
    """

    directory: Path
    probabilities: bool = False
    uncertainty: bool = False
    images: bool = False
    labels_only: bool = False

    @property
    def _kind(self) -> OutputKind:
        return LABELS_ONLY if self.labels_only else PREDICTION

    def get_labels_path(self, case: Case) -> Path:
        """Returns the path of the label map of `case`."""
        return self.directory / case.submission_name

    def _get_map_paths(self, case: Case, region: str) -> tuple[Path, Path]:
        """Returns the paths of the probability map and the uncertainty map of `region`."""
        name = region.replace("/", "-")
        return (
            self.directory / "probabilities" / f"{case.id}_prob_{name}{case.output_suffix}",
            self.directory
            / f"{case.id}_unc_{UNCERTAINTY_NAMES.get(name, name)}{case.output_suffix}",
        )

    def _get_image_path(self, case: Case) -> Path:
        return self.directory / "pictures" / f"{case.id}.png"

    def _list_paths(self, cases: Sequence[Case], schema: LabelSchema) -> list[Path]:
        """Returns every path that the predictions of `cases` can have, requested or not."""
        paths = [self.get_labels_path(case) for case in cases]
        for case in () if self.labels_only else cases:
            paths += [
                path for name in schema.region_names for path in self._get_map_paths(case, name)
            ]
            paths.append(self._get_image_path(case))
        return paths

    def claim_paths(
        self, cases: Sequence[Case], schema: LabelSchema, raw_inputs: Sequence[Path] = ()
    ) -> None:
        """Raises `UserError` unless this process may write the predictions of its shard of `cases`.

        Neither the files of `cases` nor `raw_inputs` may be among the outputs.
        """
        inputs = [*raw_inputs, *(path for case in cases for path in case.files)]
        self._kind.claim_paths(
            self._list_paths(distributed.get_shard(cases), schema), inputs=inputs
        )
        if self.directory.resolve().name.lower() in decathlon.DIRECTORY_NAMES:
            raise UserError(f"{self.directory} is part of a data set. Change --output.")

    def mark_stale(self, cases: Sequence[Case], schema: LabelSchema) -> None:
        """Marks the existing files of this process's shard of `cases` as stale."""
        self._kind.clear_paths(self._list_paths(distributed.get_shard(cases), schema))
        self.directory.mkdir(parents=True, exist_ok=True)
        distributed.wait_at_barrier()  # Otherwise another process's new file could be marked too.

    def list_stale_paths(self, cases: Sequence[Case], schema: LabelSchema) -> list[Path]:
        """Returns the stale files of `cases` that no new prediction has replaced."""
        paths = map(get_stale_path, self._list_paths(cases, schema))
        return [path for path in paths if path.exists()]

    def write_case(self, result: SegmentedCase) -> None:
        """Writes the label map of `result`, and the requested maps and image."""
        case, schema = result.case, result.prediction.schema
        unreliable = " ".join(result.unreliable_regions)
        note = f"Without t1ce: {unreliable} unreliable" if unreliable else ""

        def save_volume(array: np.ndarray, path: Path) -> None:
            with self._kind.write_file(path) as temporary_path:
                files.write_volume_like(case.template, array, temporary_path, note=note)

        save_volume(result.get_file_labels(), self.get_labels_path(case))
        for region in schema.region_names if self.probabilities or self.uncertainty else ():
            probability = result.get_file_probability(region)
            probability_path, uncertainty_path = self._get_map_paths(case, region)
            if self.probabilities:
                save_volume(probability, probability_path)
            if self.uncertainty:
                uncertainty = np.rint(200 * np.minimum(probability, 1 - probability))
                save_volume(uncertainty.astype(np.uint8), uncertainty_path)
        if self.images:
            labels, transform = result.labels, result.transform
            volumes = schema.compute_volumes_ml(labels, transform.grid.spacing)
            image = render_prediction(
                case, transform.resample_to_image_grid(labels), schema, volumes
            )
            with self._kind.write_file(self._get_image_path(case)) as temporary_path:
                temporary_path.write_bytes(image)

    def update_volume_table(self, cases: Sequence[Case], rows: Sequence[Mapping[str, Any]]) -> None:
        """Replaces the rows of `cases` in `volumes.csv` by `rows`. Other cases keep theirs."""
        if self.labels_only:
            return
        path, replaced_ids = (
            self.directory / VOLUME_TABLE_NAME,
            {normalise_name(case.id) for case in cases},
        )
        VOLUME_TABLE.claim_paths([path])
        stored_rows = _read_volumes(path) if path.exists() else []
        kept_rows = [row for row in stored_rows if normalise_name(row["case"]) not in replaced_ids]
        if columns := list(dict.fromkeys(name for row in [*rows, *stored_rows] for name in row)):
            with VOLUME_TABLE.write_file(path) as temporary_path:
                sorted_rows = sorted([*kept_rows, *rows], key=lambda row: row["case"])
                write_csv(temporary_path, columns, sorted_rows)


def measure_agreement(result: SegmentedCase) -> dict[str, float]:
    """Returns the columns of `volumes.csv` for the agreement of the members and flips of `result`.

    They are the mean over regions, and then each region. A single pass has none.
    """
    prediction, schema = result.prediction, result.prediction.schema
    if not (passes := list(map(prediction.volume.fetch_unpadded, prediction.pass_labels))):
        return {}
    dice = compute_pairwise_dice(passes, {r: schema.get_membership(r) for r in schema.region_names})
    by_region = {f"{region}_{AGREEMENT}": value for region, value in dice.items()}
    return {AGREEMENT: fmean(dice.values()), **by_region}


def _read_volumes(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        rows = list(csv.DictReader(file, restval=""))
    return [{unescape_cell(k): unescape_cell(v) for k, v in row.items()} for row in rows]
