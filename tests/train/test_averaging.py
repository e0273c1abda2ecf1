"""`train.average_weights`, on a step whose weights are known in closed form."""

import jax
import numpy as np
import pytest
from support import SLICES, plan_of

from brats_jax.runs.checkpoints import flatten_state, unflatten_state
from brats_jax.train import plan as plan_module
from brats_jax.train.averaging import enable_averaging, select_iterate
from brats_jax.train.state import TrainState

STEP_COUNT = 10
INITIAL_STATE = TrainState({"w": np.float32(1)}, {"mean": np.float32(0)}, {})


def double_weight(state, batch, progress):
    """After n steps, w is 2^n and the statistic is n."""
    params, batch_stats = {"w": 2 * state.params["w"]}, {"mean": state.batch_stats["mean"] + 1}
    return state.replace(params=params, batch_stats=batch_stats), {}


@pytest.mark.parametrize(("fraction", "count"), [(0.3, 3), (1.0, 10), (0.1, 1), (0.01, 1)])
def test_the_variables_are_the_mean_of_the_last_steps(fraction, count, monkeypatch):
    monkeypatch.setattr(plan_module, "make_train_step", lambda *_: double_weight)
    overrides = {"train.steps": STEP_COUNT, "train.average_weights": fraction}
    plan = plan_of("fen_msffn:demo", SLICES | overrides)
    (phase,), template = plan.phases, enable_averaging(INITIAL_STATE)
    step, state = jax.jit(plan.build_step(phase, 1)), template
    for index in range(STEP_COUNT):
        state, _ = step(state, {}, np.float32(phase.get_progress(index)))
        state = unflatten_state(flatten_state(state), template)  # As when a run resumes.
    averaged_steps = np.arange(1, STEP_COUNT + 1)[-count:]
    assert state.params["w"] == pytest.approx(np.mean(2.0**averaged_steps))
    assert state.batch_stats["mean"] == pytest.approx(averaged_steps.mean())
    assert select_iterate(state).params["w"] == 2**STEP_COUNT


def test_without_averaging_a_checkpoint_has_no_further_keys():
    assert flatten_state(INITIAL_STATE).keys() == {"params.w", "batch_stats.mean"}
