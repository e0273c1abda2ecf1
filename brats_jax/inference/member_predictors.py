"""An ensemble member on the device, whether it trained here or was converted."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from jaxtyping import Array

from brats_jax.data.external_pipeline import select_images
from brats_jax.data.normalisation import ChannelNormalisation
from brats_jax.data.scans import Scan
from brats_jax.data.volumes import CropTransform
from brats_jax.inference import external
from brats_jax.inference.padded_volume import PaddedVolume, load_scan
from brats_jax.inference.predictors import create_network_predictor, predict_flipped
from brats_jax.inference.tiles import Probabilities
from brats_jax.models.network import Network
from brats_jax.runs.members import Member

# A case as each member preprocesses it. The first is a `PaddedVolume`, on whose grid all predict.
MemberInputs = Mapping[Hashable, Any]


@dataclasses.dataclass(frozen=True)
class MemberPredictor:
    """`member`, whose model is `network`, with the `flips` that it is averaged over."""

    member: Member
    network: Network
    flips: Sequence[tuple[int, ...]]

    def predict_pass(self, volumes: MemberInputs, flip: tuple[int, ...]) -> Array:
        """Returns the output under one `flip`: probabilities, or if converted, sums of logits."""
        return self._predict(volumes[_get_input_key(self.member)], flip)

    def finish_passes(self, volumes: MemberInputs, output: Array) -> Array:
        """Returns `output`, a mean of results of `predict_pass`, on the ensemble's grid."""
        if not self.member.pipeline:
            return output
        return external.compute_logits(output, volumes[_get_input_key(self.member)])

    def to_probabilities(self, volumes: MemberInputs, output: Array) -> Probabilities:
        """Returns the tissue probabilities for `output`, a mean of results of `finish_passes`."""
        if not (pipeline := self.member.pipeline):
            return output
        volume = volumes[_get_input_key(self.member)]
        return external.compute_probabilities(output, volume, self.network.model.heads[0], pipeline)

    @functools.cached_property
    def _predict(self) -> Callable[[Any, tuple[int, ...]], Array]:
        """Loaded at the first case, while the next ones are read, and then kept on the device."""
        arguments = self.network, self.member.load_variables(), self.member.settings.predict
        if self.member.pipeline:
            return external.create_external_predictor(*arguments, self.member.pipeline)
        return functools.partial(predict_flipped, create_network_predictor(*arguments))


def group_folds(predictors: Iterable[MemberPredictor]) -> list[list[MemberPredictor]]:
    """Returns `predictors` in groups whose outputs are averaged before `to_probabilities`.

    nnU-Net averages the logits of its folds. A member that trained here is a group of its own.
    """

    def get_group_key(predictor: MemberPredictor) -> object:
        member = predictor.member
        return (_get_input_key(member), predictor.network) if member.pipeline else id(predictor)

    return [list(group) for _, group in itertools.groupby(predictors, get_group_key)]


def load_member_inputs(scan: Scan, members: Sequence[Member]) -> tuple[MemberInputs, CropTransform]:
    """Returns `scan` on the device, once for each distinct preprocessing, and the output's crop.

    The output has the spacing of the `members` that trained here, or without any, the scan's.
    """
    volumes: dict[Hashable, Any] = {}
    distinct = {_get_input_key(member): member for member in members}
    for key, member in distinct.items():
        if not member.pipeline:
            volumes[key], transform = load_scan(
                scan, member.schema.sequences, member.settings.data.spacing, member.normalisations
            )
    if not volumes:
        volumes[None], transform = _load_at_scan_spacing(scan, members)
    output = next(iter(volumes.values()))
    for key, member in distinct.items():
        if member.pipeline:
            volumes[key] = external.load_external_scan(scan, member, output, transform.box)
    return volumes, transform


def _load_at_scan_spacing(
    scan: Scan, members: Sequence[Member]
) -> tuple[PaddedVolume, CropTransform]:
    """Returns the z-scores of `scan` in a box that holds what each of `members` predicts."""
    sequences, spacing = members[0].schema.sequences, scan.grid.spacing
    volume, transform = load_scan(
        select_images(scan, tuple(n for member in members for n in member.normalisations)),
        sequences,
        spacing,
        (ChannelNormalisation("zscore"),) * len(sequences),
        crop=all(member.pipeline and member.pipeline.crops for member in members),
    )
    return dataclasses.replace(volume, voxel_size=spacing), transform


def _get_input_key(member: Member) -> Hashable:
    return member.normalisations, member.pipeline, member.settings.data.voxel_size
