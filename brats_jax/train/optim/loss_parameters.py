"""The learnable parameters of each task's loss: term options, term weights and the task weight.

They are separate from the network's parameters, so best checkpoints and exports omit them.
The field names of both classes are checkpoint keys.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from brats_jax.losses.learnable import Options, apply_uncertainty_weight, get_learnable_options
from brats_jax.losses.voxelwise import Scalar
from brats_jax.train.phases import Phase, Task

# Not the network's optimiser, whose weight decay would bias them and whose rate may not suit them.
_ADAM = optax.scale_by_adam()


class LossParameters(NamedTuple):
    """The learnable parameters of one task's loss."""

    options: dict[str, Options]  # By term.
    log_weights: dict[str, Any]  # By term.
    log_weight: Any | None  # Of the whole task.


class LossParameterState(NamedTuple):
    """One task's loss parameters, and their Adam state."""

    values: LossParameters
    moments: optax.OptState


def create_states(phases: Sequence[Phase]) -> dict[str, LossParameterState]:
    """Returns the initial state of each task in `phases` that has learnable loss parameters."""
    by_task = {task.name: _create_values(task) for phase in phases for task in phase.tasks}
    return {
        name: LossParameterState(values, jax.device_get(_ADAM.init(values)))
        for name, values in by_task.items()
        if jax.tree.leaves(values)
    }


def get_active_values(
    states: Mapping[str, LossParameterState], phase: Phase
) -> dict[str, LossParameters]:
    """Returns the values in `states` for each task of `phase`, or empty ones if it has none."""
    empty = LossParameters({}, {}, None)
    return {t.name: states[t.name].values if t.name in states else empty for t in phase.tasks}


def compute_total_loss(
    terms: Mapping[str, Scalar],
    loss_params: Mapping[str, LossParameters],
    phase: Phase,
    progress: Scalar,
) -> Scalar:
    """Returns the sum of `terms`, keyed "TASK/TERM", for the tasks of `phase`.

    Each has its scheduled weight at `progress`, and its learnable weights from `loss_params`.
    """
    summands = []
    for task in phase.tasks:
        values, weighted = loss_params[task.name], []
        for term in task.terms:
            loss = terms[f"{task.name}/{term.name}"]
            if term.name in values.log_weights:
                loss = apply_uncertainty_weight(loss, values.log_weights[term.name])
            weighted.append(term.compute_weight(progress) * loss)
        if values.log_weight is not None:
            weighted = [apply_uncertainty_weight(jnp.stack(weighted).sum(), values.log_weight)]
        summands += weighted
    return jnp.stack(summands).sum()


def apply_gradients(
    states: Mapping[str, LossParameterState],
    grads: Mapping[str, LossParameters],
    learning_rate: Scalar,
) -> dict[str, LossParameterState]:
    """Returns `states` after one Adam step at `learning_rate`, for the tasks that have `grads`."""
    updated = dict(states)
    for task in sorted(states.keys() & grads.keys()):
        direction, moments = _ADAM.update(grads[task], states[task].moments)
        values = optax.tree.add_scale(states[task].values, -learning_rate, direction)
        updated[task] = LossParameterState(values, moments)
    return updated


def get_metrics(loss_params: Mapping[str, LossParameters]) -> dict[str, Scalar]:
    """Returns each scalar in `loss_params` under its key in `metrics.jsonl`."""
    metrics = {}
    for task, values in loss_params.items():
        if values.log_weight is not None:
            metrics[f"learnt_weight/{task}"] = jnp.exp(values.log_weight)
        for term, log_weight in values.log_weights.items():
            metrics[f"learnt_weight/{task}/{term}"] = jnp.exp(log_weight)
        for term, options in values.options.items():
            for name, value in options.items():
                for index in np.ndindex(value.shape):
                    metrics["/".join(["learnt", task, term, name, *map(str, index)])] = value[index]
    return metrics


def _create_values(task: Task) -> LossParameters:
    zero = np.zeros((), np.float32)
    return LossParameters(
        {term.name: get_learnable_options(term.function) for term in task.terms},
        {name: zero for name, term in task.settings.loss.items() if term.learn_weight},
        zero if task.settings.learn_weight else None,
    )
