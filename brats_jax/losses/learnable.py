"""Learnable options and weights of loss functions."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from brats_jax.config.loss_settings import FloatOrTuple
from brats_jax.config.schema import validate_value
from brats_jax.losses.voxelwise import Scalar

# Marks an option of a loss function as learnable. It starts at its default or the config's value.
Learnt = Annotated[FloatOrTuple, "learnable"]
Options = dict[str, Any]  # Arrays, by option name.


def get_learnable_options(function: Callable[..., Scalar]) -> Options:
    """Returns the initial float32 value of each option of `function` annotated as `Learnt`."""
    return {
        name: np.array(
            validate_value(Learnt, option.default, f"The learnable option {name}"), np.float32
        )
        for name, option in inspect.signature(function).parameters.items()
        # Under `from __future__ import annotations`, an annotation is a string.
        if option.annotation is Learnt or str(option.annotation).rpartition(".")[2] == "Learnt"
    }


def apply_uncertainty_weight(loss: Scalar, log_weight: Scalar) -> Scalar:
    """Returns w `loss` - log w, whose minimum is at w = 1 / `loss` (Kendall et al., 2018).

    The gradient for `log_weight` uses `abs(loss)`, since a negative loss would make it diverge.
    """
    weight, detach = jnp.exp(log_weight), jax.lax.stop_gradient
    return detach(weight) * loss + (weight - detach(weight)) * detach(jnp.abs(loss)) - log_weight
