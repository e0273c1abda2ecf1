"""The classifiers that the U-shaped networks share."""

import math
import re
from collections.abc import Sequence

import flax.linen as nn

from brats_jax.models.blocks import Pointwise, Shape
from brats_jax.models.contract import Model, Outputs
from brats_jax.models.mode import Mode
from brats_jax.ops.resample import Features, unfold


class MultiscaleModel(Model):
    """A model whose tasks share every layer except their pointwise classifiers."""

    @nn.nowrap
    def owner(self, module: str) -> str | None:
        """Returns the task of `module` if it is a classifier, at any scale."""
        tasks = (head.name for head in self.heads)
        return next((t for t in tasks if re.fullmatch(rf"{t}_(head|side\d+)", module)), None)

    @nn.nowrap
    def classify(
        self,
        finest: Features,
        coarser: Sequence[Features],
        mode: Mode,
        block_shape: Shape = (1, 1, 1),
    ) -> Outputs:
        """Returns each head's logits for the features `finest`, and in training for `coarser` too.

        `block_shape` is the window of the space-to-depth that `finest` is in.
        """

        def compute_logits(task: str, class_count: int) -> Features | list[Features]:
            head = Pointwise(class_count, math.prod(block_shape), name=f"{task}_head")
            logits = unfold(head(finest), block_shape)
            sides = [
                Pointwise(class_count, name=f"{task}_side{level}")(x)
                for level, x in enumerate(coarser, start=1)
            ]
            return [logits, *sides] if sides and mode.training else logits

        return {head.name: compute_logits(head.name, len(head.classes)) for head in self.heads}
