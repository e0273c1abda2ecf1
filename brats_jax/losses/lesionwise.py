"""Losses that weight small and large lesions equally."""

import math

import jax.numpy as jnp

from brats_jax.config.schema import NonNegativeInt
from brats_jax.losses.voxels import Voxels
from brats_jax.losses.voxelwise import EPSILON, MAX_EXACT_SIZE, Scalar


def blob(v: Voxels) -> Scalar:
    """Returns the mean Dice loss of each lesion with the others masked (Kofler et al., 2022).

    All false positives of a sample count against each of its lesions. The mean is over a
    sample's lesions, then over the samples that have any, and then over the channels of `v`.
    """
    true_positives = v.sum_by_lesion(v.p)
    false_positives = v.sum_by_sample(v.p * (1 - v.g))[:, None]
    total = true_positives + false_positives + v.lesion_sizes
    return v.mean_over_lesions(1 - (2 * true_positives + EPSILON) / (total + EPSILON)).mean()


def component_dice_ce(v: Voxels, *, max_exact_size: NonNegativeInt = MAX_EXACT_SIZE) -> Scalar:
    """Returns the instance term of CC-DiceCE (Bouteille et al., arXiv 2511.17146).

        mean over lesions of  1 - 2 sum_R(pg) / sum_R(p + g) + mean_R(binary cross-entropy)

    R is the lesion's Voronoi cell: the voxels that are nearer to it, in mm, than to any other
    lesion. A sample without a lesion is one cell. The result is the mean over the samples and
    channels of `v`. In a patch of more than `max_exact_size` voxels, cells consist of whole blocks
    of 2 x 2 x 2.
    """
    totals, entropies, sizes = v.sum_by_cell(
        v.p + v.g,
        -jnp.where(v.g > 0, v.log_p, v.log_not_p),
        jnp.ones_like(v.g),
        exact=math.prod(v.g.shape[1:4]) <= max_exact_size,
    )
    losses = 1 - 2 * v.sum_by_lesion(v.p) / (totals + EPSILON) + entropies / jnp.maximum(sizes, 1)
    exists = sizes > 0
    sample_means = jnp.where(exists, losses, 0).sum(1) / jnp.maximum(exists.sum(1), 1)
    return v.mean_over_samples(sample_means).mean()


def inverse_weighting(v: Voxels, *, largest_weight: float = 2e5) -> Scalar:
    """Returns binary cross-entropy with equal total weight for each lesion and the background.

    In a sample with N voxels and K lesions, a voxel in a component of size n has the weight
    N / ((K + 1) n), clipped to [1, `largest_weight`] (Shirokikh et al., 2020).
    """
    voxel_count, sizes = v.sample_sizes[:, None], v.lesion_sizes
    total_weight = voxel_count / ((sizes > 0).sum(1) + 1)
    background_size = jnp.maximum(voxel_count - sizes.sum(1), 1)
    lesion_weights = jnp.clip(total_weight[:, None] / jnp.maximum(sizes, 1), 1, largest_weight)
    background_weight = jnp.clip(total_weight / background_size, 1, largest_weight)
    lesion_loss = (lesion_weights * v.sum_by_lesion(-v.log_p)).sum(1)
    background_loss = background_weight * v.sum_by_sample(jnp.where(v.g > 0, 0, -v.log_not_p))
    losses = (lesion_loss + background_loss) / jnp.maximum(voxel_count, 1)
    return v.mean_over_samples(losses).mean()
