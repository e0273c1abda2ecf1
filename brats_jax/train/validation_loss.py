"""The loss on fixed patches of the validation cases, which shows overfitting early."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from brats_jax.data.cache import CachedCase
from brats_jax.train.input import loader
from brats_jax.train.phases import Phase
from brats_jax.train.plan import TrainingPlan
from brats_jax.train.state import TrainState

PATCH_COUNT = 32


def make_validation_loss(
    plan: TrainingPlan, phase: Phase, cases: Sequence[CachedCase], train_step: Callable[..., Any]
) -> Callable[[TrainState, np.float32], float]:
    """Returns `(state, progress) -> loss` on patches of `cases`, for one `phase` of `plan`.

    It runs the mapped `train_step` on a copy of the state and keeps only the loss. That needs no
    further compilation, and makes the value comparable with the training loss.
    """
    sampler, steps = (
        plan.build_sampler(cases, pooled=False),
        range(math.ceil(PATCH_COUNT / phase.batch_size)),
    )

    def compute_loss(state: TrainState, progress: np.float32) -> float:
        return statistics.fmean(
            float(train_step(_copy_state(state), batch, progress)[1]["loss"])
            for batch in loader.load_batches(sampler, phase, steps)
        )

    return compute_loss


@jax.jit
def _copy_state(state: TrainState) -> TrainState:
    return jax.tree.map(jnp.copy, state)
