"""Losses that aim at calibrated probabilities."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from brats_jax.config.schema import NonNegativeFloat, PositiveInt, Probability
from brats_jax.errors import UserError
from brats_jax.losses.voxels import Voxels
from brats_jax.losses.voxelwise import EPSILON, Scalar, cross_entropy
from brats_jax.ops.segments import sum_segments
from brats_jax.ops.stencils import pad_unfused


def ace(v: Voxels, *, bin_count: PositiveInt = 20) -> Scalar:
    """Returns mL1-ACE, the marginal average calibration error (Barfoot et al., arXiv 2403.06759).

        ACE = mean over the bins B that are not empty of |mean_B(p) - mean_B(g)|

    Each sample and channel of `v` has `bin_count` equal bins of p. The result is the mean over
    both, in which a channel that is absent from a sample counts as 0, as in the authors' code.
    """
    bins = jnp.minimum((v.p * bin_count).astype(jnp.int32), bin_count - 1)
    is_counted = jnp.broadcast_to(v.voxel_mask[..., None], bins.shape).astype(jnp.float32)
    counts, errors = (sum_segments(x, bins, bin_count) for x in (is_counted, v.p - v.g))
    losses = (abs(errors) / jnp.maximum(counts, 1)).sum(1) / jnp.maximum((counts > 0).sum(1), 1)
    return v.mean_over_samples(losses * (v.sum_by_sample(v.g) > 0)).mean()


def nacl(v: Voxels, *, penalty: NonNegativeFloat = 0.1) -> Scalar:
    """Returns the neighbour-aware calibration loss (Murugesan et al., arXiv 2401.14487).

        NACL = cross-entropy + penalty * mean over voxels and classes k of |t_k - logit_k|

    t_k is the fraction of class k in the 3 x 3 x 3 neighbourhood, or 3 x 3 on slices. As in MONAI,
    the outside of the patch has no class. For sigmoids the result is the sum over channels of the
    two-class loss, whose penalty on the one logit z is |t_inside - t_outside - z| / 2.
    """
    if not v.has_logit_channels:
        raise UserError(
            f"nacl constrains the {v.logits.shape[-1]} logits, so it needs on=classes; "
            f"got {v.g.shape[-1]} other channels."
        )
    is_known = v.voxel_mask[..., None]
    inside, known, ignored = map(_count_neighbours, (v.g > 0, is_known, ~is_known))
    size = jnp.maximum(math.prod(_get_window(v.g)) - ignored, 1)
    if v.is_sigmoid:
        deviation = v.mean(abs((2 * inside - known) / size - v.logits)).sum() / 2
    else:
        deviation = v.mean(abs(inside / size - v.logits)).mean()
    return cross_entropy(v) + penalty * deviation


def dice_semimetric(
    v: Voxels,
    *,
    smoothing: Probability = 0.0,
    soft_labels: Float[Array, "batch depth height width channel"] | None = None,
) -> Scalar:
    """Returns DML1, the Dice loss for soft labels y (Wang et al., arXiv 2303.16296).

        DML1 = |p - y|_1 / (|p|_1 + |y|_1)

    It is lowest at p = y, and equals `dice` for hard labels. The norms span the global batch, and
    the result is the mean over the channels of `v`.

    Args:
      smoothing: The authors' boundary label smoothing e. Where a voxel's 3 x 3 x 3 neighbourhood
        is partly in a channel, y = (1 - e) g + e / 2. Elsewhere y = g.
      soft_labels: y itself, shaped like `v.p`, such as a teacher's output or the raters' mean.
    """
    if soft_labels is None:
        inside, known = map(_count_neighbours, (v.g > 0, v.voxel_mask[..., None]))
        soft_labels = jnp.where((inside > 0) & (inside < known), v.g + smoothing * (0.5 - v.g), v.g)
    elif soft_labels.shape != v.p.shape:
        raise UserError(f"soft_labels must have shape {v.p.shape}; got {soft_labels.shape}.")
    return (v.sum(abs(v.p - soft_labels)) / (v.sum(v.p + soft_labels) + EPSILON)).mean()


def _get_window(values: Array) -> list[int]:
    return [3 if size > 1 else 1 for size in values.shape[1:4]]


def _count_neighbours(mask: Bool[Array, "batch d h w c"]) -> Int[Array, "batch d h w c"]:
    """Returns how many voxels of `mask` are in each voxel's window, itself included."""
    counts = mask.astype(jnp.int8)
    for axis in (1, 2, 3):
        padded, size = pad_unfused(counts, axis, 1), counts.shape[axis]
        counts += sum(jax.lax.slice_in_dim(padded, i, i + size, axis=axis) for i in (0, 2))
    return counts
