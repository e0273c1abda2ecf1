"""Measures the duration of a training step on the current devices."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from brats_jax.data.cache import CachedCase
from brats_jax.runtime import distributed, platform
from brats_jax.train.input import loader
from brats_jax.train.mean_losses import MeanLosses
from brats_jax.train.plan import TrainingPlan
from brats_jax.train.step import Batch, replicate_state

TIMING_SECONDS = 3


def make_step_timer(
    plan: TrainingPlan, batches: Iterator[Batch], clock: Callable[[], float] = time.perf_counter
) -> Callable[[int], float]:
    """Compiles the step of the last phase of `plan`, and returns `step_count -> seconds`.

    The result trains a temporary state on `batches`, and reads the time from `clock`.
    """
    train_step = plan.map_step(plan.build_step(plan.phases[-1], jax.device_count()), donate=True)
    state = replicate_state(plan.create_state())

    def time_steps(step_count: int) -> float:
        nonlocal state
        losses = MeanLosses(platform.get_current().max_pending_steps)  # Bounds the queue.
        start_time = clock()
        for _ in range(step_count):
            state, metrics = train_step(state, next(batches), np.float32(0))
            losses.add(metrics)
        jax.block_until_ready(state)
        return distributed.broadcast_json(clock() - start_time)

    time_steps(1)
    return time_steps


def measure_step_seconds(
    plan: TrainingPlan, cases: Sequence[CachedCase], timing_seconds: float = TIMING_SECONDS
) -> float:
    """Returns the seconds that a step on `cases` takes, input included.

    It times the last phase of `plan`, which is the most expensive, for about `timing_seconds`.
    """
    sampler, phase = plan.build_sampler(cases), plan.phases[-1]
    batches = loader.load_batches(sampler, phase, range(2**20), plan.settings.augment)
    with contextlib.closing(batches):
        time_steps, step_count = make_step_timer(plan, batches), 2
        while (elapsed_seconds := time_steps(step_count)) < timing_seconds / 2:
            step_count *= 2
    return elapsed_seconds / step_count


def estimate_step_count(minutes: float, plan: TrainingPlan, cases: Sequence[CachedCase]) -> int:
    """Returns the number of steps of `plan` on `cases` that take about `minutes`."""
    step_seconds = measure_step_seconds(plan, cases, min(TIMING_SECONDS, 6 * minutes))
    return max(1, round(60 * minutes / step_seconds))
