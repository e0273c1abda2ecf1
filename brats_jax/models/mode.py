"""The options of one forward pass."""

from typing import Self

import flax.struct
import jax
from jaxtyping import Array, Bool, UInt32

RowRange = tuple[int | None, int | None]  # The start and stop of a slice of the batch axis.
ALL_ROWS = None, None


class Mode(flax.struct.PyTreeNode):
    """A model passes it on to its layers. `Mode()` is inference.

    `rows` and `keep` only allow a model to skip computation; it may ignore them.

    Attributes:
      training: Whether to use batch statistics and dropout.
      seeds: Each sample's dropout seed.
      real: The valid mask, which is false for samples that pad a device's shard of the batch.
      axis_name: The mapped axis over which batch statistics are summed.
      remat: Whether to recompute each stage's activations in the backward pass.
      rows: The requested heads, each with its range of the batch. None requests all.
      keep: The size of the central region for which logits are requested.
      head_masks: The valid mask of each head. Where tasks share rows, a head's range also holds
        other tasks' samples, and which ones depends on the device count.
      may_have_padding: False if `real` is known to be true on all devices.
    """

    training: bool = flax.struct.field(pytree_node=False, default=False)
    seeds: UInt32[Array, " batch"] | None = None
    real: Bool[Array, " batch"] | None = None
    axis_name: str | None = flax.struct.field(pytree_node=False, default=None)
    remat: bool = flax.struct.field(pytree_node=False, default=False)
    rows: tuple[tuple[str, RowRange], ...] | None = flax.struct.field(
        pytree_node=False, default=None
    )
    keep: tuple[int, ...] | None = flax.struct.field(pytree_node=False, default=None)
    head_masks: dict[str, Bool[Array, " batch"]] | None = None
    may_have_padding: bool = flax.struct.field(pytree_node=False, default=True)

    def get_rows(self, head: str) -> RowRange | None:
        """Returns the batch range of the head named `head`, or None if it is not requested."""
        return ALL_ROWS if self.rows is None else dict(self.rows).get(head)

    def for_head(self, head: str) -> Self:
        """Returns the mode for the rows of the head named `head`."""
        valid_mask = self.real if self.head_masks is None else self.head_masks[head]
        return self.replace(real=valid_mask).select_rows(self.get_rows(head) or ALL_ROWS)

    def select_rows(self, rows: RowRange) -> Self:
        """Returns the mode with each per-sample array sliced to `rows`."""
        return jax.tree.map(lambda values: values[slice(*rows)], self)
