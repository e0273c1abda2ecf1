"""Finds settings that one of optax's optimisers would ignore or misinterpret."""

from collections.abc import Iterator, Mapping

import optax
from optax import contrib

from brats_jax.config.train_settings import TaskSettings
from brats_jax.train.optim.optimizers import Optimizer
from brats_jax.train.optim.update_rules import LEARNING_RATE_NAMES

# They estimate their own step size. The learning rate is a multiplier whose neutral value is 1.
_PARAMETER_FREE = (
    optax.adadelta,
    contrib.cocob,
    contrib.dadapt_adamw,
    contrib.dog,
    contrib.dowg,
    contrib.prodigy,
)
_MIN_MULTIPLIER = 0.1  # Exclusive. A smaller value is a step size meant for another optimiser.
# Rprop reads the rate only at initialisation. COCOB is invariant to the scale of the gradient.
_SCHEDULE_INVARIANT = optax.rprop, contrib.cocob
# They recompute the parameters from their state, which undoes any later change to the update.
_DUAL_AVERAGING = contrib.cocob, contrib.madgrad
# Their step size is proportional to the loss minus this option, which defaults to 0.
_LOWER_BOUND_OPTIONS = {
    optax.polyak_sgd: "f_min",
    contrib.momo: "lower_bound",
    contrib.momo_adam: "lower_bound",
}


def find_conflicts(optimizer: Optimizer, tasks: Mapping[str, TaskSettings]) -> Iterator[str]:
    """Yields a message for each setting that `optimizer` cannot honour when it trains `tasks`."""
    settings, factory = optimizer.settings, optimizer.factory
    for name in sorted(LEARNING_RATE_NAMES & settings.options.keys()):
        yield (
            f"optimizer.{name}={settings.options[name]} would replace the schedule. "
            "Set optimizer.rate instead."
        )
    if factory is contrib.dpsgd:
        yield "It needs per-sample gradients, but gets the batch's. Choose another optimizer.name."
    if factory in _PARAMETER_FREE and settings.learning_rate <= _MIN_MULTIPLIER:
        yield (
            f"It estimates its own step size, so optimizer.rate is only a multiplier; got "
            f"{settings.learning_rate}. Set optimizer.rate=1."
        )
    if factory in _SCHEDULE_INVARIANT and (settings.schedule.name != "constant" or settings.warmup):
        yield (
            f"It cannot follow optimizer.schedule={settings.schedule.name} with optimizer.warmup="
            f"{settings.warmup}. Set optimizer.schedule=constant and optimizer.warmup=0."
        )
    if (
        factory in _DUAL_AVERAGING or optimizer.is_schedule_free
    ) and settings.bias_lr_multiplier != 1:
        yield f"It cannot apply optimizer.bias_rate={settings.bias_lr_multiplier}. Set it to 1."
    if factory is contrib.madgrad and settings.weight_decay:
        yield (
            f"It cannot limit optimizer.weight_decay={settings.weight_decay} to the roles in "
            "optimizer.decay_on. Set optimizer.weight_decay=0."
        )
    if (option := _LOWER_BOUND_OPTIONS.get(factory)) and option not in settings.options:
        for name, task in tasks.items():
            if _may_be_negative(task):
                yield (
                    f"It assumes a loss of at least 0, but tasks.{name}.loss can be negative, "
                    f"with learn_weight or boundary. Set optimizer.{option} to a lower bound."
                )


def _may_be_negative(task: TaskSettings) -> bool:
    return task.learn_weight or any(
        term.learn_weight or (term.fn or name) == "boundary" for name, term in task.loss.items()
    )
