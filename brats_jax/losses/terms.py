"""The registry of loss functions, and the weighted terms that make up a task's loss."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from brats_jax.config import plugins
from brats_jax.config.loss_settings import TermSettings
from brats_jax.errors import UserError
from brats_jax.heads import Head
from brats_jax.losses import calibration, lesionwise, overlap, voxelwise
from brats_jax.losses.voxels import Voxels
from brats_jax.losses.voxelwise import Scalar

# The keys are the values of `tasks.NAME.loss.TERM.fn`, which runs store.
LOSS_FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    "cross_entropy": voxelwise.cross_entropy,
    "binary_cross_entropy": voxelwise.binary_cross_entropy,
    "top_k": voxelwise.top_k,
    "focal": voxelwise.focal,
    "boundary": voxelwise.boundary,
    "hausdorff_dt": voxelwise.hausdorff_dt,
    "dice": overlap.dice,
    "sample_dice": overlap.sample_dice,
    "recall": overlap.recall,
    "generalised_dice": overlap.generalised_dice,
    "tversky": overlap.tversky,
    "focal_tversky": overlap.focal_tversky,
    "unified_focal": overlap.unified_focal,
    "lovasz": overlap.lovasz,
    "blob": lesionwise.blob,
    "inverse_weighting": lesionwise.inverse_weighting,
    "component_dice_ce": lesionwise.component_dice_ce,
    "ace": calibration.ace,
    "nacl": calibration.nacl,
    "dice_semimetric": calibration.dice_semimetric,
}


@dataclasses.dataclass(frozen=True)
class LossTerm:
    """A loss function with its options bound, its channels and its weight schedule."""

    name: str
    function: Callable[..., Scalar]
    head: Head
    on: str | Sequence[str]
    weights: tuple[float, ...]  # At evenly spaced values of the training progress.

    def __post_init__(self) -> None:
        self.head.select_channels(self.on)  # Raises for a channel that the head does not have.

    def __call__(self, voxels: Voxels, /, **learnable_options: Any) -> Scalar:
        """Returns the unweighted loss on the channels `on` of `voxels`."""
        channels = self.head.select_channels(self.on)
        voxels = dataclasses.replace(voxels, channels=channels, head=self.head)
        value = self.function(voxels, **learnable_options)
        if shape := jnp.shape(value):
            raise UserError(f"The loss {self.name} must return a scalar; got shape {shape}.")
        return value

    def compute_weight(self, progress: Scalar | float) -> Scalar:
        """Returns `weights` interpolated linearly at `progress`, which is from 0 to 1."""
        knots = jnp.linspace(0, 1, len(self.weights))
        return jnp.interp(progress, knots, jnp.array(self.weights, jnp.float32))


def build_terms(loss: Mapping[str, TermSettings], head: Head) -> tuple[LossTerm, ...]:
    """Returns a term on the channels of `head` for each entry of a task's `loss`."""

    def build_term(name: str, settings: TermSettings) -> LossTerm:
        reserved_keys = "fn", "on", "weight", "learn_weight"
        function = plugins.bind_plugin(
            "loss",
            settings.to_plugin(name),
            LOSS_FUNCTIONS,
            positional_count=1,
            reserved_keys=reserved_keys,
        )
        weights = tuple(np.atleast_1d(settings.weight).tolist())
        return LossTerm(name, function, head, settings.on, weights)

    return tuple(build_term(name, settings) for name, settings in loss.items())
