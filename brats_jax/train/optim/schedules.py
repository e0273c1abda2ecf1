"""Learning-rate schedules. Each maps the training progress, from 0 to 1, to a rate."""

import functools

import jax.numpy as jnp
import optax

from brats_jax.config import plugins
from brats_jax.config.schema import PositiveFloat
from brats_jax.config.train_settings import OptimizerSettings


def make_triangular(*, low: float, high: float, cycles: int, decay: float = 1.0) -> optax.Schedule:
    """Returns `cycles` linear ramps from `low` to `high` and back (Smith, 2017).

    Each cycle's amplitude is `decay` times that of the previous one.
    """
    rise, fall = optax.linear_schedule(0, 1, 1), optax.linear_schedule(1, 0, 1)
    triangle = optax.join_schedules([rise, fall], [1])
    peak = optax.exponential_decay(high - low, 1, decay, staircase=True)
    return lambda progress: low + peak(progress * cycles) * triangle(2 * (progress * cycles % 1))


def make_cosine(*, low: float, high: float, cycles: int) -> optax.Schedule:
    """Returns `cycles` cosine decays from `high` to `low` (Loshchilov and Hutter, 2017)."""
    decay = optax.cosine_decay_schedule(high, 1, low / high)
    return lambda progress: decay(progress * cycles % 1)


def make_halving(*, high: float, cycles: int) -> optax.Schedule:
    """Returns `cycles` plateaus. The first is at `high`, and each later one halves the rate."""
    staircase = optax.exponential_decay(high, 1, 0.5, staircase=True)
    return lambda progress: staircase(progress * cycles)


def make_polynomial(*, low: float, high: float, power: PositiveFloat = 0.9) -> optax.Schedule:
    """Returns the schedule `low + (high - low) * (1 - progress) ** power`, as in nnU-Net."""
    return optax.polynomial_schedule(high, low, power, 1)


def make_constant(*, high: float) -> optax.Schedule:
    """Returns the schedule that stays at `high`."""
    return optax.constant_schedule(high)


SCHEDULES = {
    "constant": make_constant,
    "cosine": make_cosine,
    "halving": make_halving,
    "polynomial": make_polynomial,
    "triangular": make_triangular,
    "triangular2": functools.partial(make_triangular, decay=0.5),
}


def build_schedule(settings: OptimizerSettings) -> optax.Schedule:
    """Returns the schedule that `settings` select, with a linear warm-up from 1% of its rate."""
    injected = {
        "low": settings.min_learning_rate,
        "high": settings.learning_rate,
        "cycles": settings.cycles,
    }
    schedule = plugins.bind_plugin(
        "schedule", settings.schedule, SCHEDULES, injected_arguments=injected
    )()
    if not settings.warmup:
        return schedule
    return lambda progress: schedule(progress) * jnp.clip(progress / settings.warmup, 0.01, 1)
