"""Each loss term's weight and gradient norm, and the cosine between each two terms' gradients."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from brats_jax.losses.voxelwise import Scalar
from brats_jax.train.objective import Objective
from brats_jax.train.optim import loss_parameters
from brats_jax.train.optim.optimizers import Optimizer
from brats_jax.train.phases import Phase
from brats_jax.train.state import TrainState
from brats_jax.train.step import Batch, Metrics, accumulate_gradients


def make_gradient_metrics(
    objective: Objective, optimizer: Optimizer, phase: Phase
) -> Callable[[TrainState, Batch, Scalar], Metrics]:
    """Like `make_train_step`, but its result returns only the metrics of `describe_gradients`."""
    tasks = [task.name for task in phase.tasks]

    def compute_metrics(state: TrainState, batch: Batch, progress: Scalar) -> Metrics:
        point = optimizer.get_gradient_point(state.params, state.optimizer, tasks)
        loss_params = loss_parameters.get_active_values(state.learnt, phase)
        # The total is linear in the terms, so its gradient is their weights, learnable ones too.
        ones = {f"{task.name}/{term.name}": 1.0 for task in phase.tasks for term in task.terms}
        weights = jax.grad(loss_parameters.compute_total_loss)(ones, loss_params, phase, progress)

        def compute_gradient(term_index: Array) -> Any:
            def compute_loss(params: Any, batch_stats: Any, microbatch: Batch) -> Any:
                variables = {"params": state.params | params, "batch_stats": batch_stats}
                terms, batch_stats = objective(variables, loss_params, microbatch)
                return jnp.stack([terms[name] for name in weights])[term_index], (batch_stats, {})

            return accumulate_gradients(compute_loss, point, state.batch_stats, batch)[0]

        gradients = jax.lax.map(compute_gradient, jnp.arange(len(weights)))
        rows = (leaf.reshape(len(weights), -1) for leaf in jax.tree.leaves(gradients))
        products = jnp.stack([jnp.inner(x, x, precision="highest") for x in rows]).sum(0)
        return describe_gradients(weights, products)

    return compute_metrics


def describe_gradients(weights: Metrics, products: Float[Array, "term term"]) -> Metrics:
    """Returns the entries of `metrics.jsonl` for the terms that have `weights`.

    `products` are the inner products of their unweighted gradients. `gradient_norm/` is that of
    the weighted term. The cosine with a zero gradient is 0.
    """
    names, norms = list(weights), jnp.sqrt(products.diagonal())
    scales = jnp.where(norms > 0, 1 / norms, 0)
    metrics = {}
    for name, norm in zip(names, norms, strict=True):
        metrics[f"term_weight/{name}"] = weights[name]
        metrics[f"gradient_norm/{name}"] = abs(weights[name]) * norm
        metrics[f"unweighted_gradient_norm/{name}"] = norm
    for i, j in itertools.combinations(range(len(names)), 2):
        cosine = jnp.clip(products[i, j] * scales[i] * scales[j], -1, 1)
        metrics[f"gradient_cosine/{names[i]},{names[j]}"] = cosine
    return metrics
