"""Named losses as functions: of `Voxels`, or of one head's logits and labels."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from brats_jax.config.loss_settings import TermSettings
from brats_jax.config.named_losses import NAMED_LOSSES, named_loss
from brats_jax.config.schema import parse_section
from brats_jax.errors import UserError
from brats_jax.heads import Head
from brats_jax.labels import Release
from brats_jax.losses.terms import LOSS_FUNCTIONS, LossTerm, build_terms
from brats_jax.losses.voxels import Voxels
from brats_jax.losses.voxelwise import Scalar


def make_loss(
    loss: str | Callable[[Voxels], Scalar],
    head: Head,
    *,
    encoding: str | Release,
    spacing: float | Sequence[float] = 1.0,
) -> Callable[..., Scalar]:
    """Returns the pure function `(logits, labels, *, progress=0.0, **masks) -> scalar` of `loss`.

    Its value is what training minimises at one scale. `progress`, from 0 to 1, interpolates
    scheduled weights. The arrays, and the keywords `background_mask`, `sample_mask` and
    `axis_name`, are as for `Voxels.from_head`.

    Args:
      loss: A value of `tasks.NAME.loss`, such as "dice_bce"; or a function of `Voxels`, which
        gets a channel for each class.
      head: One of `model.heads`. It says whether the logits are a softmax's or sigmoids'.
      encoding: "indices" if `labels` index `head.scheme.tissues`, as those of `make_batches` do.
        For a file's label values, its release, such as "2023-gli". There is no default, since
        the values 0 to 3 are valid in both, and mean different tissues.
      spacing: The voxel size in mm: one number, or (depth, height, width).
    """
    if isinstance(loss, str):
        terms = _build_named_terms(loss, head)
    else:
        terms = (LossTerm(getattr(loss, "__name__", "loss"), loss, head, "classes", (1.0,)),)

    def compute_loss(logits: Any, labels: Any, *, progress: Any = 0.0, **masks: Any) -> Scalar:
        voxels = Voxels.from_head(head, logits, labels, encoding=encoding, spacing=spacing, **masks)
        return _sum_terms(terms, voxels, progress)

    return compute_loss


def _make_named_function(name: str) -> Callable[..., Scalar]:
    def compute_loss(v: Voxels, *, progress: Any = 0.0) -> Scalar:
        """Returns the weighted sum of the terms at `progress`, each on its own channels."""
        if v.head is None:
            raise UserError(
                f"The loss {name} needs the head of the logits, but got Voxels(logits, labels). "
                "Use Voxels.from_head(model.heads[0], logits, labels)."
            )
        return _sum_terms(_build_named_terms(name, v.head), v, progress)

    compute_loss.__name__ = compute_loss.__qualname__ = name
    return compute_loss


def _build_named_terms(name: str, head: Head) -> tuple[LossTerm, ...]:
    terms = named_loss(name).to_dict().items()
    return build_terms({term: parse_section(TermSettings, spec) for term, spec in terms}, head)


def _sum_terms(terms: Sequence[LossTerm], voxels: Voxels, progress: Any) -> Scalar:
    return jnp.stack([term.compute_weight(progress) * term(voxels) for term in terms]).sum()


# Where a function and a named loss share a name, this has the function, with its options.
LOSSES = {name: _make_named_function(name) for name in NAMED_LOSSES} | LOSS_FUNCTIONS
