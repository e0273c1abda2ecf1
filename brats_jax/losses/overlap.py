"""Losses on the overlap of `v.p` and `v.g`. Sums span the global batch, except in `sample_dice`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from brats_jax.heads.head import Maps
from brats_jax.losses.voxels import Voxels
from brats_jax.losses.voxelwise import EPSILON, Scalar, compute_power

LOVASZ_BIN_COUNT = 4096


def dice(v: Voxels, *, average: bool = False) -> Scalar:
    """Returns 1 - 2 sum(pg) / (sum(p) + sum(g)) (Huang et al., 2021).

    It is summed over the channels of `v`, or averaged if `average` is true.
    """
    losses = 1 - _compute_tversky_index(v, v.p, v.g, 0.5, 0.5)
    return losses.mean() if average else losses.sum()


def sample_dice(v: Voxels, *, smooth: float = 1e-5) -> Scalar:
    """Returns the mean Dice loss over the samples and channels of `v`, as MONAI does by default.

    `smooth` is added to the numerator and the denominator.
    """
    intersection, total = v.sum_by_sample(v.p * v.g), v.sum_by_sample(v.p + v.g)
    return v.mean_over_samples(1 - (2 * intersection + smooth) / (total + smooth)).mean()


def recall(v: Voxels) -> Scalar:
    """Returns 1 - sum(pg) / sum(g), summed over the channels of `v` that are present."""
    target_size = v.sum(v.g)
    return ((target_size - v.sum(v.p * v.g)) / jnp.maximum(target_size, 1)).sum()


def generalised_dice(v: Voxels) -> Scalar:
    """Returns the Dice loss of `v` with channels weighted by 1 / sum(g)^2 (Sudre et al., 2017).

    An absent channel gets the weight of the smallest present one, as in MONAI.
    """
    target_size = v.sum(v.g)
    min_size = jnp.where(target_size > 0, target_size, jnp.maximum(target_size.max(), 1)).min()
    weights = (min_size / jnp.maximum(target_size, min_size)) ** 2
    intersection = (weights * v.sum(v.p * v.g)).sum()
    total = (weights * (v.sum(v.p) + target_size)).sum()
    return 1 - (2 * intersection + EPSILON) / (total + EPSILON)


def tversky(v: Voxels, *, alpha: float = 0.3, beta: float = 0.7) -> Scalar:
    """Returns the channel mean of 1 - TP / (TP + `alpha` FP + `beta` FN) (Salehi et al., 2017)."""
    return (1 - _compute_tversky_index(v, v.p, v.g, alpha, beta)).mean()


def focal_tversky(
    v: Voxels, *, alpha: float = 0.3, beta: float = 0.7, gamma: float = 4 / 3
) -> Scalar:
    """Returns the channel mean of the Tversky loss to the power 1 / `gamma`.

    See Abraham and Khan (2019). `alpha` and `beta` are as in `tversky`.
    """
    return compute_power(1 - _compute_tversky_index(v, v.p, v.g, alpha, beta), 1 / gamma).mean()


def unified_focal(
    v: Voxels, *, delta: float = 0.6, gamma: float = 0.5, balance: float = 0.5
) -> Scalar:
    """Returns the asymmetric unified focal loss (Yeung et al., 2022).

    Args:
      v: Under a softmax, channel 0 is the background. For sigmoids, the result is the mean over
        channels of the two-class loss.
      delta: The weight of the foreground and of false negatives.
      gamma: Reduces the cross-entropy of easy background, and raises the foreground's Tversky loss.
      balance: The weight of the cross-entropy. The Tversky loss has 1 - `balance`.
    """

    def compute_loss(p: Array, g: Array, nll: Array) -> Scalar:
        background = v.mean(compute_power(1 - p[..., 0], gamma) * nll[..., 0])
        voxelwise = (1 - delta) * background + delta * v.mean(nll)[1:].sum()
        losses = 1 - _compute_tversky_index(v, p, g, 1 - delta, delta)
        overlap = (losses[0] + compute_power(losses[1:], 1 - gamma).sum()) / len(losses)
        return balance * voxelwise + (1 - balance) * overlap

    if not v.is_sigmoid:
        return compute_loss(v.p, v.g, v.nll)
    p, g = (jnp.stack([1 - x, x], -1) for x in (v.p, v.g))
    return jax.vmap(compute_loss, in_axes=4)(p, g, g * v.nll[..., None]).mean()


def lovasz(v: Voxels) -> Scalar:
    """Returns the Lovász-softmax loss over the present channels of `v` (Berman et al., 2018).

    A histogram ranks the errors, since a sort would gather all voxels on one device. That changes
    the value by less than 1 / `LOVASZ_BIN_COUNT`.
    """
    errors = jnp.where(v.g > 0, 1 - v.p, v.p)
    channel_count = errors.shape[-1]
    rank = jnp.clip(jax.lax.stop_gradient(1 - errors) * LOVASZ_BIN_COUNT, 0, LOVASZ_BIN_COUNT - 1)
    channel = jax.lax.broadcasted_iota(jnp.int32, errors.shape, 4)
    bins = 2 * (channel * LOVASZ_BIN_COUNT + rank.astype(jnp.int32)) + (v.g == 0)
    counts = v.count_bins(bins, 2 * channel_count * LOVASZ_BIN_COUNT).reshape(channel_count, -1, 2)
    positives, negatives = counts[..., 0], counts[..., 1]
    target_size = positives.sum(1, keepdims=True)
    intersection = target_size - positives.cumsum(1)
    union = jnp.maximum(target_size, 1) + negatives.cumsum(1)
    # The increase of the Jaccard loss for one voxel of each bin. Positives are ranked first.
    increments = jnp.stack(
        [1 / (union - negatives), intersection / (union * (union - negatives))], -1
    )
    is_present = target_size[:, 0] > 0
    losses = v.sum(errors * increments.ravel()[bins])
    return (losses * is_present).sum() / jnp.maximum(is_present.sum(), 1)


def _compute_tversky_index(
    v: Voxels, p: Maps, g: Maps, alpha: float, beta: float
) -> Float[Array, " channel"]:
    true_positives = v.sum(p * g)
    # This is TP + alpha FP + beta FN, with one reduction less.
    total = (1 - alpha - beta) * true_positives + v.sum(alpha * p + beta * g)
    return (true_positives + EPSILON) / (total + EPSILON)
