"""The state that a process starts training from."""

import logging
import time

from brats_jax.config.settings import Settings
from brats_jax.runs import checkpoints, migrations
from brats_jax.runs.directory import Run
from brats_jax.runs.members import Member
from brats_jax.runs.metrics import MetricsRecord, read_metrics
from brats_jax.runtime import distributed
from brats_jax.train.parents import open_parent
from brats_jax.train.plan import TrainingPlan
from brats_jax.train.state import TrainState
from brats_jax.train.step import replicate_state
from brats_jax.train.weight_transfer import load_initial_weights

logger = logging.getLogger(__name__)


def open_initial_model(settings: Settings) -> Member | None:
    """Returns the network that `train.init_from` names, if any."""
    train = settings.train
    return open_parent(train.init_from, train.init_member) if train.init_from else None


def create_initial_state(plan: TrainingPlan) -> TrainState:
    """Returns the state before the first step, with the weights of any `train.init_from`."""
    state, parent = plan.create_state(), open_initial_model(plan.settings)
    return load_initial_weights(parent, plan, state) if parent else state


def restore_train_state(
    run: Run, plan: TrainingPlan
) -> tuple[TrainState, int, MetricsRecord | None]:
    """Returns the replicated state of `run`, its step, and that step's record if it is unlogged.

    A record is unlogged if the last process was killed between saving and logging it. With
    `train.validate_at_start`, a new run has one at step 0.
    """
    state, step, unlogged_record = plan.create_state(), 0, None
    if distributed.is_primary():
        if checkpoint := checkpoints.load_latest(run.directory, quarantine=True):
            step = checkpoint.step
            logger.info(f"Resuming from step {step}.")
            template = checkpoints.flatten_state(state)
            arrays = migrations.migrate_state_arrays(checkpoint, template, plan.optimizer.groups)
            state = checkpoints.unflatten_state(arrays, state)
            if all(record["step"] != step for record in read_metrics(run.directory)):
                unlogged_record = checkpoint.info["line"]
        elif parent := open_initial_model(plan.settings):
            state = load_initial_weights(parent, plan, state)
        if not step and plan.settings.train.validate_at_start and not read_metrics(run.directory):
            unlogged_record = {"step": 0, "phase": plan.phases[0].name, "time": round(time.time())}
    step, unlogged_record = distributed.broadcast_json([step, unlogged_record])
    return replicate_state(distributed.broadcast_arrays(state)), step, unlogged_record
