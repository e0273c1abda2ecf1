"""Losses that average a penalty over voxels."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from brats_jax.config.schema import NonNegativeInt, PositiveFloat
from brats_jax.errors import UserError
from brats_jax.losses.voxels import Voxels
from brats_jax.ops.nearest import compute_surface_distances

Scalar = Float[Array, ""]
EPSILON = 1e-6
MAX_EXACT_SIZE = 2**16  # Voxels in a patch. An exact distance transform takes O(n^(4/3)) time.


def cross_entropy(
    v: Voxels, *, weights: Sequence[float] | None = None, average: bool = False
) -> Scalar:
    """Returns the mean negative log-likelihood of `v`, with optional `weights` for its channels.

    Under a softmax, the weighted loss is divided by the mean weight of the targets, as in
    PyTorch. For sigmoids it is divided by the mean of `weights`, and is the sum over channels, or
    their mean if `average` is true.
    """
    if average and v.is_sigmoid:
        return cross_entropy(v, weights=weights) / v.g.shape[-1]
    if weights is None:
        return v.mean(_compute_voxel_nll(v))
    if jnp.shape(w := jnp.array(weights)) != v.g.shape[-1:]:
        raise UserError(f"weights must have {v.g.shape[-1]} values, one a channel; got {weights}.")
    if v.is_sigmoid:
        return (w * v.mean(v.nll)).sum() / jnp.maximum(w.mean(), EPSILON)
    return (w * v.sum(v.nll)).sum() / jnp.maximum((w * v.sum(v.g)).sum(), EPSILON)


def binary_cross_entropy(v: Voxels) -> Scalar:
    """Returns the mean of -g log p - (1 - g) log(1 - p) over the voxels and channels of `v`."""
    return -v.mean(jnp.where(v.g > 0, v.log_p, v.log_not_p)).mean()


def top_k(v: Voxels, *, fraction: float = 0.1) -> Scalar:
    """Returns the mean cross-entropy of the hardest `fraction` of the voxels (Wu et al., 2016).

    Bisection finds the threshold t, since a sort would gather all voxels on one device.
    The loss is then t + mean(max(nll - t, 0)) / fraction.
    """
    if not 0 < fraction <= 1:
        raise UserError(f"fraction must be greater than 0 and at most 1; got {fraction}.")
    nll = _compute_voxel_nll(v)
    detached_nll = jax.lax.stop_gradient(nll)

    def bisect_bounds(_: int, log_bounds: Array) -> Array:
        middle = log_bounds.mean()
        is_too_low = v.mean(detached_nll > jnp.exp(middle)) > fraction
        return jnp.where(is_too_low, log_bounds.at[0].set(middle), log_bounds.at[1].set(middle))

    threshold = jnp.exp(jax.lax.fori_loop(0, 22, bisect_bounds, jnp.array([-20.0, 8.0]))[1])
    return threshold + v.mean(jax.nn.relu(nll - threshold)) / fraction


def focal(v: Voxels, *, gamma: float = 2.0) -> Scalar:
    """Returns the mean of -(1 - p)^`gamma` log p of the target (Lin et al., 2017).

    For sigmoids, p is the joint probability of all channels' targets.
    """
    nll = _compute_voxel_nll(v)
    return v.mean(compute_power(-jnp.expm1(-nll), gamma) * nll)


def boundary(v: Voxels) -> Scalar:
    """Returns the mean of `v.p` times the signed `v.distance` (Kervadec et al., 2019)."""
    return v.mean(v.p * v.distance).mean()


def hausdorff_dt(
    v: Voxels,
    *,
    alpha: PositiveFloat = 2.0,
    log: bool = False,
    max_exact_size: NonNegativeInt = MAX_EXACT_SIZE,
) -> Scalar:
    """Returns the distance-transform Hausdorff loss (Karimi and Salcudean, arXiv 1904.10030).

        HD = mean over voxels and channels of (p - g)^2 (d_p^alpha + d_g^alpha)

    d_g is the distance in mm to the nearest voxel on the other side of the surface of g, and d_p
    that for p > 0.5. As in MONAI, d is 0 in a patch without a surface.

    Args:
      log: Returns log(1 + HD). HD falls from hundreds to below 1 during training.
      max_exact_size: In a patch of more voxels, distances over 3 voxels are slightly too large.
    """
    exact = math.prod(v.g.shape[1:4]) <= max_exact_size

    def compute_weights(inside: Array) -> Array:
        outside = v.voxel_mask[..., None] & ~inside
        return compute_surface_distances(inside, outside, v.spacing, exact=exact) ** (alpha / 2)

    weights = compute_weights(v.p > 0.5) + compute_weights(v.g > 0)
    loss = v.mean((v.p - v.g) ** 2 * weights).mean()
    return jnp.log1p(loss) if log else loss


def compute_power(x: Array, exponent: float) -> Array:
    """Returns `x ** exponent`, with `x` clipped to `EPSILON` so that the gradient is finite."""
    return jnp.maximum(x, EPSILON) ** exponent


def _compute_voxel_nll(v: Voxels) -> Float[Array, "batch depth height width"]:
    return functools.reduce(jnp.add, jnp.unstack(v.nll, axis=-1))
