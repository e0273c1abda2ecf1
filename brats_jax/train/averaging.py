"""A uniform average of the weights over the last steps (Izmailov et al., 2018).

The state's `variables` hold the average, so validation, checkpoints and exports need no
conversion. The optimiser's own weights, the iterate, are in `TrainState.averaging`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from brats_jax.losses.voxelwise import Scalar
from brats_jax.train.state import Averaging, TrainState
from brats_jax.train.step import Batch, Metrics, TrainStep


def enable_averaging(state: TrainState) -> TrainState:
    """Returns `state` with the arrays that a step from `average_weights` needs."""
    iterate = jax.tree.map(np.zeros_like, state.variables)
    return state.replace(averaging=Averaging(iterate, np.zeros((), np.int32)))


def select_iterate(state: TrainState) -> TrainState:
    """Returns `state` with the optimiser's own weights as its variables, and no average."""
    if state.averaging is None:
        return state
    iterate, count = state.averaging
    return state.replace(**optax.tree.where(count > 0, iterate, state.variables), averaging=None)


def average_weights(step: TrainStep, start_progress: float) -> TrainStep:
    """Returns `step` with variables that are the mean of its results from `start_progress` on."""

    def averaged_step(
        state: TrainState, batch: Batch, progress: Scalar
    ) -> tuple[TrainState, Metrics]:
        assert state.averaging is not None
        updated, metrics = step(select_iterate(state), batch, progress)
        count = jnp.where(progress >= start_progress, state.averaging.count + 1, 0)

        def update_mean(mean: Array, value: Array) -> Array:
            updated_mean = mean + (value - mean) / jnp.maximum(count, 1)
            return jnp.where(count > 1, updated_mean.astype(value.dtype), value)

        means = jax.tree.map(update_mean, state.variables, updated.variables)
        return updated.replace(**means, averaging=Averaging(updated.variables, count)), metrics

    return averaged_step
