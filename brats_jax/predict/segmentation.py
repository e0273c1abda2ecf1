"""From a case to its labels in the file's voxel order, for the commands and the API alike.

There are three stages, so that a command can overlap them: `read_case_input`, the ensemble, and
`segment_case`. Importing this module does not import JAX, which scoring files does not need.
"""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Integer

from brats_jax.data.cases import Case
from brats_jax.data.grids import find_bounding_box
from brats_jax.data.layouts.releases import UNSTATED
from brats_jax.data.layouts.single_case import find_model_release
from brats_jax.data.parallel import CaseError
from brats_jax.data.scans import Labels, read_scan
from brats_jax.data.volumes import CropTransform, compute_digest, preprocess_scan
from brats_jax.labels import Release

if TYPE_CHECKING:
    from brats_jax.inference.ensemble import Ensemble
    from brats_jax.inference.member_predictors import MemberInputs
    from brats_jax.inference.prediction import Prediction


class CaseInput(NamedTuple):
    """A case whose preprocessed `volumes` are on the device.

    Attributes:
      ground_truth: Its ground truth on the oriented grid, if requested.
      image_digest: As in a run's split. Only with a ground truth, and if a member has a split.
      brain_mask: Where any sequence is not 0, on the oriented grid. Only with a ground truth.
    """

    case: Case
    volumes: MemberInputs
    transform: CropTransform
    ground_truth: Labels | None = None
    image_digest: str | None = None
    brain_mask: Bool[np.ndarray, "depth height width"] | None = None


@dataclasses.dataclass(frozen=True)
class SegmentedCase:
    """A case's final segmentation.

    Attributes:
      prediction: The networks' output, before post-processing.
      labels: Post-processed indices into the model's tissues, on the scan's oriented grid.
      unreliable_regions: The regions that a missing sequence makes unreliable.
      postprocessing: The method applied. The last two fields say what it changed.
    """

    case: Case
    transform: CropTransform
    prediction: Prediction
    labels: Labels
    unreliable_regions: tuple[str, ...] = ()
    postprocessing: str = "none"
    removed_components: int = 0
    changed_ml: float = 0.0

    def get_file_labels(self) -> Integer[np.ndarray, "x y z"]:
        """Returns the label values of the case's release, in the file's voxel order."""
        lookup_table = self.case.release.get_value_lookup(self.prediction.schema)
        values, box = (
            np.zeros(self.labels.shape, lookup_table.dtype),
            find_bounding_box(self.labels > 0),
        )
        values[box] = lookup_table[self.labels[box]]
        return self.transform.grid.unorient_array(values)

    def get_file_probability(self, region: str) -> Float[np.ndarray, "x y z"]:
        """Returns the probability of `region`, in the file's voxel order."""
        probability = self.transform.restore_values(self.prediction.fetch_probability(region))
        return self.transform.grid.unorient_array(probability)


def get_default_release(ensemble: Ensemble) -> Release:
    """Returns the label mapping that `ensemble` gives a case which names no release."""
    if own_release := next((member.release for member in ensemble.members if member.release), None):
        return own_release
    releases = [name for member in ensemble.members for name in member.record.releases]
    return find_model_release(ensemble.schema, releases)


def resolve_release(release: Release, ensemble: Ensemble) -> Release:
    """Returns `release`, or the default of `ensemble` if it is `UNSTATED`."""
    return get_default_release(ensemble) if release == UNSTATED else release


def read_case_input(
    case: Case, ensemble: Ensemble, *, with_ground_truth: bool = False
) -> CaseInput:
    """Returns `case` read, checked and preprocessed for `ensemble`, with its release resolved."""
    if case.original and case.problems:
        raise CaseError(case, case.problems)  # Its preparation failed, so it has no files.
    case = case.match_sequences(ensemble.schema.sequences)
    case = dataclasses.replace(case, release=resolve_release(case.release, ensemble))
    case.release.get_value_lookup(ensemble.schema)  # Refuses incompatible labels before any work.
    scan = read_scan(
        case, ensemble.select_sequences(case.images), with_ground_truth=with_ground_truth
    )
    case_input = CaseInput(case, *ensemble.preprocess_scan(scan))
    if case.original:
        # Imported here, since SimpleITK is slow to import.
        from brats_jax.prepare.inverse_transform import make_original_grid_transform

        return case_input._replace(
            transform=make_original_grid_transform(case_input.transform, case.original)
        )
    if with_ground_truth:
        case_input = case_input._replace(ground_truth=scan.ground_truth, brain_mask=scan.foreground)
        if any(member.trained_on for member in ensemble.members):
            image, _ = preprocess_scan(scan, ensemble.schema.sequences, ensemble.spacing)
            return case_input._replace(image_digest=compute_digest(image))
    return case_input


def segment_case(
    ensemble: Ensemble, case_input: CaseInput, prediction: Prediction | None = None
) -> SegmentedCase:
    """Returns the post-processed segmentation of `case_input` by `ensemble`.

    `prediction` is the ensemble's output for it, if the caller has already queued that.
    """
    case, transform = case_input.case, case_input.transform
    prediction = prediction or ensemble(case_input.volumes)
    result = ensemble.postprocess_prediction(prediction, case.tumour_type)
    return SegmentedCase(
        case,
        transform,
        prediction,
        transform.restore_labels(result.labels),
        ensemble.get_unreliable_regions(case.images),
        result.method,
        result.removed_components,
        result.changed_ml,
    )
