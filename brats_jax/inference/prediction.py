"""The networks' output for a case. It stays on the device, and the host fetches what it needs."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Float

from brats_jax.data.scans import Labels
from brats_jax.data.volumes import Image
from brats_jax.inference import fusion
from brats_jax.inference.fusion import DeviceLabels, Thresholds
from brats_jax.inference.padded_volume import PaddedVolume
from brats_jax.inference.tiles import Probabilities
from brats_jax.labels import LabelSchema


@dataclasses.dataclass(frozen=True)
class Prediction:
    """Probabilities and labels at the model's spacing, before post-processing.

    Creating one only queues device work. The methods block, so call them from another thread.
    Their results cover the case's crop, without padding.
    """

    volume: PaddedVolume
    schema: LabelSchema
    probabilities: Probabilities
    device_labels: DeviceLabels
    member_labels: Sequence[DeviceLabels]
    # The labels of each member under each flip. Empty if there is only one such pass.
    pass_labels: Sequence[DeviceLabels] = ()
    _fetched: dict[str, np.ndarray] = dataclasses.field(
        default_factory=dict, init=False, repr=False
    )

    @classmethod
    def from_probabilities(
        cls,
        volume: PaddedVolume,
        schema: LabelSchema,
        probabilities: Probabilities,
        member_labels: Sequence[DeviceLabels] = (),
        thresholds: Thresholds | None = None,
    ) -> Self:
        """Returns the prediction with these `probabilities` of `schema`'s tissues for `volume`.

        `thresholds` are those of `predict.thresholds`. They change only the labels.
        """
        labels = fusion.choose_labels(probabilities, schema, dict(thresholds or {}))
        return cls(volume, schema, probabilities, labels, member_labels)

    def fetch_labels(self) -> Labels:
        """Returns the label indices."""
        return self.volume.fetch_unpadded(self.device_labels)

    def fetch_member_labels(self) -> list[Labels]:
        """Returns each ensemble member's label indices, if they were requested."""
        return [self.volume.fetch_unpadded(labels) for labels in self.member_labels]

    def fetch_probability(self, region: str) -> Float[np.ndarray, "depth height width"]:
        """Returns the read-only probability of `region`. Only the first call transfers it."""
        if region not in self._fetched:
            probability = fusion.sum_region(self.probabilities, self.schema, region)
            self._fetched[region] = self.volume.fetch_unpadded(probability)
        return self._fetched[region]

    def fetch_image(self) -> Image:
        """Returns the normalised input image."""
        return self.volume.fetch_unpadded(self.volume.image)
