"""The training step: a pure function of the state and a batch, mapped over devices."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from brats_jax.losses.voxelwise import Scalar
from brats_jax.models.roles import ParamTree
from brats_jax.runtime import startup
from brats_jax.train.objective import DEVICE_AXIS, Objective
from brats_jax.train.optim import loss_parameters
from brats_jax.train.optim.optimizers import Optimizer
from brats_jax.train.phases import Phase
from brats_jax.train.state import TrainState

Metrics = dict[str, Scalar]
Batch = Mapping[str, Array]  # On one device, each array is (microbatch, row, ...).
TrainStep = Callable[[TrainState, Batch, Scalar], tuple[TrainState, Metrics]]


def make_train_step(
    objective: Objective, optimizer: Optimizer, phase: Phase, axis_name: str | None = DEVICE_AXIS
) -> TrainStep:
    """Returns one device's `(state, batch, progress) -> (state, metrics)` for `phase`.

    It differentiates the weighted sum of the terms of `objective`, and applies `optimizer`.
    Gradients are averaged over the mapped `axis_name`, if there is one.
    """
    tasks = [task.name for task in phase.tasks]

    def train_step(state: TrainState, batch: Batch, progress: Scalar) -> tuple[TrainState, Metrics]:
        def compute_loss(point: Any, batch_stats: Any, microbatch: Batch) -> tuple[Scalar, Any]:
            params, loss_params = point
            variables = {"params": state.params | params, "batch_stats": batch_stats}
            terms, batch_stats = objective(variables, loss_params, microbatch)
            if optimizer.is_schedule_free and batch_stats:
                # Inference uses `state.params`, so the running statistics must be theirs.
                variables["params"] = state.params
                _, batch_stats = objective(variables, loss_params, microbatch)
            total = loss_parameters.compute_total_loss(terms, loss_params, phase, progress)
            metrics = {"loss": total} | {f"loss/{name}": value for name, value in terms.items()}
            return total, (batch_stats, metrics)

        params = optimizer.get_gradient_point(state.params, state.optimizer, tasks)
        loss_params = loss_parameters.get_active_values(state.learnt, phase)
        (grads, loss_grads), batch_stats, metrics = accumulate_gradients(
            compute_loss, (params, loss_params), state.batch_stats, batch, axis_name
        )
        learning_rate = jnp.float32(optimizer.schedule(progress))
        params, opt_states = optimizer.update(
            state.params, state.optimizer, grads, metrics["loss"], learning_rate
        )
        loss_rate = (
            learning_rate * optimizer.settings.loss_learning_rate / optimizer.settings.learning_rate
        )
        loss_states = loss_parameters.apply_gradients(state.learnt, loss_grads, loss_rate)
        metrics |= {"learning_rate": learning_rate} | loss_parameters.get_metrics(loss_params)
        return TrainState(params, batch_stats, opt_states, loss_states), metrics

    return train_step


def pmap_step(
    step: Callable[..., Any], *, donate: bool, devices: Sequence[Any] | None = None
) -> Callable[..., Any]:
    """Returns `step` mapped over the batch's first axis on `devices`, with a replicated state.

    If `donate` is true, a call invalidates the state that it is given.
    """
    donated = (0,) if donate else ()
    mapped = jax.pmap(
        step,
        DEVICE_AXIS,
        in_axes=(None, 0, None),
        out_axes=None,
        donate_argnums=donated,
        devices=devices,
    )
    if (options := startup.get_compiler_options()) and jax.process_count() == 1:
        return jax.jit(mapped, donate_argnums=donated, compiler_options=options)  # pmap takes none.
    return mapped


def replicate_state(state: TrainState) -> TrainState:
    """Returns `state` with the sharding of a step's result, so that a step compiles only once."""
    identity = pmap_step(lambda state, *_: state, donate=False)
    return identity(state, np.zeros(jax.local_device_count()), 0)


def accumulate_gradients(
    compute_loss: Any,
    params: ParamTree,
    batch_stats: Any,
    batch: Batch,
    axis_name: str | None = DEVICE_AXIS,
) -> tuple[ParamTree, Any, Metrics]:
    """Returns the mean gradient, final statistics and mean metrics of the microbatches."""
    compute_grads, microbatch_count = jax.grad(compute_loss, has_aux=True), len(batch["real"])

    def add_microbatch(carry: tuple[ParamTree, Any], microbatch: Batch) -> tuple[Any, Metrics]:
        total, batch_stats = carry
        grads, (batch_stats, metrics) = compute_grads(params, batch_stats, microbatch)
        return (optax.tree.add_scale(total, 1 / microbatch_count, grads), batch_stats), metrics

    if microbatch_count == 1:  # A scan would allocate a second copy of the gradients.
        microbatch = {name: values[0] for name, values in batch.items()}
        grads, (batch_stats, metrics) = compute_grads(params, batch_stats, microbatch)
    else:
        carry = optax.tree.zeros_like(params), batch_stats
        (grads, batch_stats), metrics = jax.lax.scan(add_microbatch, carry, batch)
        metrics = jax.tree.map(jnp.mean, metrics)
    # Every device computes the global loss, and the transpose of its psum sums their cotangents.
    # Each local gradient is therefore its contribution times the device count, hence the mean.
    if axis_name and jax.lax.axis_size(axis_name) > 1:
        grads = jax.lax.pmean(grads, axis_name)
    return grads, batch_stats, metrics
