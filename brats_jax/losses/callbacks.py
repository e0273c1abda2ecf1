"""Detects host callbacks in a loss, which can deadlock on several devices."""

import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from brats_jax.heads.head import Labels, Logits
from brats_jax.losses.learnable import Options, get_learnable_options
from brats_jax.losses.terms import LossTerm
from brats_jax.losses.voxels import Voxels
from brats_jax.losses.voxelwise import Scalar

CALLBACK_MESSAGE = (
    "calls back into Python (pure_callback or io_callback), which can deadlock training on "
    "several devices. Write it in JAX: v.lesions, v.sum_by_lesion and v.distance replace SciPy."
)


def has_host_callback(term: LossTerm, logits_shape: Sequence[int]) -> bool:
    """Returns whether `term` or its gradient has a callback, when traced on `logits_shape`."""

    def compute_loss(logits: Logits, targets: Labels, options: Options) -> Scalar:
        return term(Voxels(logits, targets, term.head.channels(), axis_name="devices"), **options)

    arguments = (
        jax.ShapeDtypeStruct(logits_shape, jnp.float32),
        jax.ShapeDtypeStruct(logits_shape[:-1], jnp.int32),
        get_learnable_options(term.function),
    )
    jaxprs = (
        jax.make_jaxpr(function, axis_env=[("devices", 2)])(*arguments)
        # The value is traced first, since a callback may not be differentiable.
        for function in (compute_loss, jax.grad(compute_loss))
    )
    return any(re.search(r"\b(pure|io)_callback\[", str(jaxpr)) for jaxpr in jaxprs)
