"""Augmentation on the device. Each patch's random choices depend on its seed alone."""

import functools
import zlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32

from brats_jax.config import plugins
from brats_jax.config.train_settings import AugmentSettings, ExtraSettings
from brats_jax.errors import UserError
from brats_jax.heads.head import BackgroundMask, Labels
from brats_jax.labels import SEQUENCES
from brats_jax.ops.noise import uniform
from brats_jax.ops.resample import Features, crop_centre
from brats_jax.ops.samples import map_samples
from brats_jax.runtime import platform
from brats_jax.train.input import artefacts, contrasts
from brats_jax.train.input.artefacts import Patch

Seeds = UInt32[Array, " batch"]
Augmentation = Callable[[Features, Labels, Seeds], tuple[Features, Labels, BackgroundMask]]
_Transform = Callable[[Patch, UInt32[Array, ""]], Patch]  # Of one patch, with its seed.

AUGMENTATIONS = {
    "gamma": artefacts.apply_gamma,
    "bias_field": artefacts.apply_bias_field,
    "noise": artefacts.add_noise,
    "blur": artefacts.apply_blur,
    "thick_slices": artefacts.simulate_thick_slices,
    "enhancement": contrasts.weaken_enhancement,
    "hyperintensities": contrasts.compress_hyperintensities,
}


def build_augmentation(
    settings: AugmentSettings, sequences: Sequence[str] = SEQUENCES
) -> Augmentation:
    """Returns `(image, labels, seeds) -> (image, labels, background_mask)` for `settings`.

    `sequences` names the image's channels. The mask is computed before sequence dropout, which
    would otherwise look like background.
    """
    flips = _build_flips(settings)
    extras = [_build_extra_transform(*item, sequences) for item in settings.extra.items()]
    vectorised, sequential = [], flips + extras
    if platform.get_current().vectorises_flips:
        vectorised, sequential = flips, extras

    def augment(
        image: Features, labels: Labels, seeds: Seeds
    ) -> tuple[Features, Labels, BackgroundMask]:
        if vectorised:
            image, labels = jax.vmap(_chain_transforms(vectorised))((image, labels), seeds)
        if sequential:
            image, labels = map_samples(_chain_transforms(sequential), (image, labels), seeds)
        background_mask = (crop_centre(image, labels.shape[1:]) == 0).all(-1) & (labels == 0)
        return change_intensities(image, seeds, settings), labels, background_mask

    return augment


def change_intensities(image: Features, seeds: Seeds, settings: AugmentSettings) -> Features:
    """Returns `image` with each sequence scaled, shifted or dropped. The background stays 0."""
    channels = image.shape[-1]
    if settings.intensity:
        scale, shift = (
            settings.intensity * (2 * uniform(seeds, purpose, (1, 1, 1, channels)) - 1)
            for purpose in ("scale", "shift")
        )
        image = jnp.where(image == 0, 0, image * (1 + scale) + shift)
    if settings.drop_sequences and channels > 1:
        dropped = (uniform(seeds, "which", (1, 1, 1, 1)) * channels).astype(int)
        blank = dropped == jnp.arange(channels).reshape(1, 1, 1, 1, -1)
        chosen = uniform(seeds, "drop", (1, 1, 1, 1)) < settings.drop_sequences
        image = jnp.where(chosen & blank, 0, image)
    return image


def _chain_transforms(transforms: Sequence[_Transform]) -> _Transform:
    def apply_transforms(patch: Patch, seed: UInt32[Array, ""]) -> Patch:
        for transform in transforms:
            patch = transform(patch, seed)
        return patch

    return apply_transforms


def _build_flips(settings: AugmentSettings) -> list[_Transform]:
    """Returns the flips and axial 90-degree rotations, each with probability 0.5."""
    flips = {f"flip{axis}": functools.partial(jnp.flip, axis=axis) for axis in settings.flips}
    if settings.rot90:
        flips["quarter"] = functools.partial(jnp.rot90, axes=(1, 2))
        flips["half"] = functools.partial(jnp.flip, axis=(1, 2))

    def flip_randomly(name: str, patch: Patch, seed: UInt32[Array, ""]) -> Patch:
        chosen = uniform(seed[None], name)[0] < 0.5
        return jax.lax.cond(chosen, lambda: jax.tree.map(flips[name], patch), lambda: patch)

    return [functools.partial(flip_randomly, name) for name in flips]


def _build_extra_transform(name: str, call: ExtraSettings, sequences: Sequence[str]) -> _Transform:
    """Returns a transform that applies the augmentation `name` with its probability."""
    function = plugins.bind_plugin(
        "augmentation",
        call.to_plugin(name),
        AUGMENTATIONS,
        positional_count=3,
        injected_arguments={"sequences": tuple(sequences)},
        reserved_keys=["fn", "share"],
    )

    def apply_transform(key: Array, image: Array, labels: Array) -> Patch:
        result = function(key, image, labels)
        if jax.tree.map(jnp.shape, result) != (image.shape, labels.shape):
            raise UserError(
                f"augment.extra.{name} must return an image of {image.shape} and labels of "
                f"{labels.shape}; got {jax.tree.map(jnp.shape, result)}."
            )
        return result[0].astype(image.dtype), result[1].astype(labels.dtype)

    def apply_randomly(patch: Patch, seed: UInt32[Array, ""]) -> Patch:
        selection_key, key = jax.random.split(
            jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
        )
        chosen = jax.random.bernoulli(selection_key, call.probability)
        return jax.lax.cond(chosen, lambda: apply_transform(key, *patch), lambda: patch)

    return apply_randomly
