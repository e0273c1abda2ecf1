"""Segments one case, and scores one mask."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float, Integer, Shaped

from brats_jax.api.configs import Location
from brats_jax.data.cases import Case, ImageSource
from brats_jax.data.grids import Grid
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.data.layouts.single_case import create_single_case
from brats_jax.data.scans import Scan, examine_scan, validate_image
from brats_jax.errors import UserError
from brats_jax.inference.ensemble import Ensemble
from brats_jax.labels import get_release
from brats_jax.predict.input_release import find_input_release
from brats_jax.predict.segmentation import (
    CaseInput,
    get_default_release,
    read_case_input,
    segment_case,
)
from brats_jax.reporting.tables import Table, TableCell
from brats_jax.runtime.storage import refuse_url
from brats_jax.scoring.scores import score_masks
from brats_jax.train.display import TableDisplay


@dataclasses.dataclass(frozen=True, repr=False)
class Segmentation(TableDisplay):
    """A case's segmentation, in the input's voxel order. In a notebook it shows as a table.

    Attributes:
      labels: The label values of the case's release.
      probabilities: The probability map of each region, before post-processing.
      unreliable: The regions that a missing sequence makes unreliable.
      postprocess: The post-processing method that was applied.
      removed_components: How many connected components that removed.
      volumes_ml: The volume of each region in `labels`.
    """

    labels: Integer[np.ndarray, "x y z"]
    probabilities: dict[str, Float[np.ndarray, "x y z"]]
    unreliable: tuple[str, ...]
    postprocess: str
    removed_components: int
    volumes_ml: dict[str, float]

    @property
    def table(self) -> Table:
        rows: list[list[TableCell]] = [
            [region, volume, "no" if region in self.unreliable else "yes"]
            for region, volume in self.volumes_ml.items()
        ]
        return Table(["region", "volume (ml)", "has its sequences"], rows)


def segment(
    ensemble: Ensemble,
    case: Location | Mapping[str, Location] | Case,
    release: str | None = None,
    *,
    trust_names: bool = False,
) -> Segmentation:
    """Returns the labels that `predict` would write for one case, and its probabilities.

    Args:
      ensemble: From `load`.
      case: One case's directory, the file of each sequence by name, or one of a `Dataset.cases`.
      release, trust_names: As the flags of `predict`.
    """
    if isinstance(case, Case):
        cases = [case]
    elif isinstance(case, Mapping):
        paths = {name: Path(path) for name, path in case.items()}
        cases = [
            create_single_case(
                paths, release, get_default_release(ensemble), trust_names=trust_names
            )
        ]
    else:
        refuse_url(case, "case")
        default = find_input_release(ensemble)
        cases = find_cases(str(case), release, trust_names=trust_names, model_release=default)
    if len(cases) > 1:
        raise UserError(f"{case} holds {len(cases)} cases. Name one case's directory.")
    return _fetch_segmentation(ensemble, read_case_input(cases[0], ensemble))


def segment_arrays(
    ensemble: Ensemble,
    images: Mapping[str, Shaped[np.ndarray, "x y z"]],
    affine: Float[np.ndarray, "4 4"],
    *,
    release: str | None = None,
    trust_names: bool = False,
) -> Segmentation:
    """Returns what `segment` does, for images in memory.

    Args:
      images: Each sequence's raw intensities, by name, in the voxel order of a NIfTI file.
      affine: Their 4 x 4 matrix from voxel indices to RAS millimetres.
      release: Whose label values to return. The default is that of the model's training data.
      trust_names: Accept sequences that look swapped.
    """
    mapping = get_release(release) if release else get_default_release(ensemble)
    mapping.get_value_lookup(ensemble.schema)  # Refuses incompatible labels before any work.
    sources = {name: ImageSource(Path(name)) for name in images}  # Never read.
    case = Case("arrays", "arrays", mapping, sources, None).match_sequences(
        ensemble.schema.sequences
    )
    images = {name: np.asarray(images[str(source.path)]) for name, source in case.images.items()}
    sequences = ensemble.select_sequences(list(images))
    shapes = {name: image.shape for name, image in images.items()}
    if set(sequences) != set(images) or [len(shape) for shape in {*shapes.values()}] != [3]:
        raise UserError(f"images must be volumes of one shape named {sequences}; got {shapes}.")
    if np.shape(affine) != (4, 4):
        raise UserError(f"affine must be a 4 x 4 matrix; got shape {np.shape(affine)}.")
    grid = Grid(shapes[sequences[0]], np.asarray(affine, float))
    oriented = {
        name: grid.orient_array(validate_image(name, image)) for name, image in images.items()
    }
    scan = examine_scan(Scan(grid, oriented, None), ensemble.schema, trust_names=trust_names)
    return _fetch_segmentation(ensemble, CaseInput(case, *ensemble.preprocess_scan(scan)))


def score(
    predicted: Shaped[np.ndarray, "x y z"],
    truth: Shaped[np.ndarray, "x y z"],
    spacing: Sequence[float] = (1, 1, 1),
    release: str = "2023-gli",
    *,
    rules: str | None = None,
    region: str | None = None,
) -> dict[str, float]:
    """Returns every metric of `cases.csv` for the binary masks `predicted` and `truth`.

    `spacing` is in mm. The masks count as `region`, by default the whole tumour. `rules` is a
    year, as in `evaluate --rules`; the default is that of `release`.
    """
    masks = np.asarray(predicted), np.asarray(truth)
    if masks[0].shape != masks[1].shape or masks[0].ndim != 3 or any(m.max() > 1 for m in masks):
        raise UserError(
            "predicted and truth must be two binary volumes of one shape; got the shapes "
            f"{[m.shape for m in masks]} and the maxima {[m.max().item() for m in masks]}."
        )
    return score_masks(masks[0] > 0.5, masks[1] > 0.5, spacing, get_release(release), rules, region)


def _fetch_segmentation(ensemble: Ensemble, case_input: CaseInput) -> Segmentation:
    """Returns the segmentation of `case_input` as NumPy arrays, which hold no device memory."""
    result = segment_case(ensemble, case_input)
    return Segmentation(
        result.get_file_labels(),
        {region: result.get_file_probability(region) for region in ensemble.schema.region_names},
        result.unreliable_regions,
        result.postprocessing,
        result.removed_components,
        ensemble.schema.compute_volumes_ml(result.labels, result.transform.grid.spacing),
    )
