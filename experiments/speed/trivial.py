"""A network that costs next to nothing, for timing everything around it."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from brats_jax.labels import BACKGROUND
from brats_jax.models.contract import Model, Outputs
from brats_jax.models.mode import Mode
from brats_jax.ops.resample import mean_pool

BLOCK_SIZE = 8


class Trivial(Model):
    """Labels the blocks that are bright in FLAIR, which gives a few lesions, as a network does."""

    @property
    def multiple(self) -> tuple[int, ...]:
        return (BLOCK_SIZE,) * 3

    @nn.compact
    def __call__(self, image: jax.Array, mode: Mode) -> Outputs:
        flair = mean_pool(image[..., :1], self.multiple)[..., 0]
        logit = 8 * (flair - 1.25) + 1e-3 * self.param("offset", nn.initializers.zeros, ())
        for axis in (1, 2, 3):
            logit = logit.repeat(BLOCK_SIZE, axis)
        return {
            head.name: jnp.stack([-logit if c == BACKGROUND else logit for c in head.classes], -1)
            for head in self.heads
        }
