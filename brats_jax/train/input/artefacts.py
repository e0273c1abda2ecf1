"""Scanner artefacts, as augmentations of one z-scored patch.

Each function takes a random `key`, `image` and `labels`, and returns the new image and the same
labels. Sequences are transformed independently, and the background stays 0.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from brats_jax.config.schema import NonNegativeFloat, PositiveInt
from brats_jax.ops.noise import uniform

Image = Float[Array, "depth height width channel"]
Labels = Integer[Array, "d h w"]
Patch = tuple[Image, Labels]
ZERO_SIGNAL = -3.0  # The approximate z-score of zero signal.


def apply_gamma(
    key: Array, image: Image, labels: Labels, *, strength: NonNegativeFloat = 0.4
) -> Patch:
    """Applies a gamma of up to e^`strength`, keeping the slope at the mean."""
    exponent = jnp.exp(strength * _sample_signed(key, image))
    signal = jnp.maximum(1 - image / ZERO_SIGNAL, 1e-3)
    return keep_background(image, -ZERO_SIGNAL * (signal**exponent - 1) / exponent), labels


def apply_bias_field(
    key: Array, image: Image, labels: Labels, *, strength: NonNegativeFloat = 0.15
) -> Patch:
    """Applies a smooth gain of up to e^`strength` from the centre to each face."""
    ramps = jnp.ix_(*(jnp.linspace(-1, 1, n) * (n > 1) for n in image.shape[:3]))
    signal = image - ZERO_SIGNAL
    for ramp, axis_key in zip(ramps, jax.random.split(key, 3), strict=True):
        signal *= jnp.exp(strength * _sample_signed(axis_key, image) * ramp[..., None])
    return keep_background(image, signal + ZERO_SIGNAL), labels


def add_noise(
    key: Array, image: Image, labels: Labels, *, strength: NonNegativeFloat = 0.25
) -> Patch:
    """Adds uniform noise with a standard deviation of up to `strength`."""
    level_key, voxel_key = jax.random.split(key)
    (values,) = uniform(jax.random.bits(voxel_key, (1,)), "noise", image.shape)
    deviation = strength * abs(_sample_signed(level_key, image))
    return keep_background(image, image + deviation * 12**0.5 * (values - 0.5)), labels


def apply_blur(key: Array, image: Image, labels: Labels, *, sigma: NonNegativeFloat = 1.0) -> Patch:
    """Applies a Gaussian filter of up to `sigma` voxels."""
    sigmas = sigma * abs(_sample_signed(key, image)).reshape(-1, 1, 1) + 1e-3
    blurred = image
    for axis, n in enumerate(image.shape[:3]):
        distances = (jnp.arange(n)[:, None] - jnp.arange(n)[None])[None]
        blurred = _filter_axis(axis, jnp.exp(-0.5 * (distances / sigmas) ** 2), blurred)
    return keep_background(image, blurred), labels


def simulate_thick_slices(
    key: Array, image: Image, labels: Labels, *, thickest: PositiveInt = 5
) -> Patch:
    """Averages slabs of up to `thickest` voxels along one axis, and interpolates between them."""
    axis_key, thickness_key, offset_key = jax.random.split(key, 3)
    thickness = 1 + (thickest - 1) * abs(_sample_signed(thickness_key, image)).reshape(-1, 1, 1)

    def average_along(axis: int) -> Image:
        n = image.shape[axis]
        position = (
            jnp.arange(n).reshape(1, n, 1) + thickness * jax.random.uniform(offset_key)
        ) / thickness
        from_slab = abs(position - jnp.arange(n + 2).reshape(1, 1, -1))
        inside = jnp.float32(from_slab <= 0.5)
        averaging = inside / jnp.maximum(inside.sum(1, keepdims=True), 1)
        return _filter_axis(axis, jnp.maximum(1 - from_slab, 0) @ averaging.mT, image)

    axes = [
        lambda axis=axis: average_along(axis) for axis, n in enumerate(image.shape[:3]) if n > 1
    ]
    return keep_background(
        image, jax.lax.switch(jax.random.randint(axis_key, (), 0, len(axes)), axes)
    ), labels


def _sample_signed(key: Array, image: Image) -> Float[Array, "1 1 1 channel"]:
    return jax.random.uniform(key, (1, 1, 1, image.shape[-1]), minval=-1)


def _filter_axis(axis: int, weights: Float[Array, "channel to source"], image: Image) -> Image:
    """Returns `image` filtered along `axis` by the row-normalised `weights`."""
    weights /= weights.sum(-1, keepdims=True)
    lines = jnp.einsum("cts,sabc->tabc", weights, jnp.moveaxis(image, axis, 0))
    return jnp.moveaxis(lines, 0, axis)


def keep_background(image: Image, changed: Image) -> Image:
    """Returns `changed`, with 0 wherever `image` is 0."""
    return jnp.where(image == 0, 0, changed)
