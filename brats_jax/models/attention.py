"""Channel attention for FusionNet's feature maps."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from brats_jax.models.blocks import Pointwise
from brats_jax.ops.resample import Features


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate computed from the channel means (Hu et al., 2018)."""

    reduction: int = 4

    @nn.compact
    def __call__(self, x: Features) -> Features:
        width = x.shape[-1]
        squeezed = Pointwise(max(1, width // self.reduction))(x.mean((1, 2, 3), keepdims=True))
        return x * nn.sigmoid(Pointwise(width)(nn.relu(squeezed)))


class GuidedAttention(nn.Module):
    """Cross-task guided attention (Zhou et al., 2020).

    One branch weights the channels inside the previous task's region, and one outside it. Each
    voxel blends the two by `region_probability`.
    """

    class_count: int

    @nn.compact
    def __call__(
        self, x: Features, region_probability: Float[Array, "batch depth height width 1"]
    ) -> Features:
        def apply_branch(weight: Array) -> Features:
            importance = (weight * x).sum((1, 2, 3), jnp.float32, keepdims=True)
            importance /= abs(importance).sum(-1, keepdims=True) + 1e-6
            return weight * Pointwise(self.class_count)(x * importance.astype(x.dtype))

        return apply_branch(region_probability) + apply_branch(1 - region_probability)
