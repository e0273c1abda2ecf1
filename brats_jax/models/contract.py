"""The interface between a model and the training and inference code."""

from collections.abc import Mapping, Sequence

import flax.linen as nn

from brats_jax.heads import Head
from brats_jax.heads.head import Logits

# Logits by head name. For deep supervision, a list from the finest to the coarsest.
Outputs = Mapping[str, Logits | Sequence[Logits]]


class Model(nn.Module):
    """The base class of models. A subclass maps `(image, mode)` to `Outputs`.

    Attributes:
      heads: The outputs to predict. Each needs `len(head.classes)` logits for each voxel.
    """

    heads: tuple[Head, ...]

    @property
    def multiple(self) -> tuple[int, ...]:
        """The divisors that a patch's depth, height and width must have."""
        return 1, 1, 1

    @property
    def context(self) -> int:
        """The ratio of the image's size to the logits' size along each axis."""
        return 1

    @property
    def heads_share_work(self) -> bool:
        """If false, each head runs only on the tiles where its output is used."""
        return True

    @property
    def masks_rows(self) -> bool:
        """Whether each head's layers get `mode.for_head`, so that tasks can share batch rows."""
        return False

    @nn.nowrap
    def owner(self, module: str) -> str | None:
        """Returns the name of the only head that uses the top-level `module`, or None if shared.

        The module and its optimiser state are not updated while that head's task is inactive.
        """
        return None
