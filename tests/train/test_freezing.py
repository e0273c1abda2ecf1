"""`train.freeze` fixes parameters and batch statistics, and their gradients are not computed."""

import re

import flax.linen as nn
import jax
import numpy as np
import pytest
from support import plan_of

from brats_jax.errors import UserError
from brats_jax.heads import SoftmaxHead
from brats_jax.labels import RELEASES
from brats_jax.models.adapters import wrap_plain_module
from brats_jax.models.freezing import freeze_modules, is_frozen
from brats_jax.models.mode import Mode
from brats_jax.models.network import Network
from brats_jax.runs.checkpoints import flatten_state

PATCH = (1, 8, 8)
TINY = {"model.width": 2, "model.levels": 2, "data.patch": PATCH, "tasks.main.batch": 2}
TINY |= {"optimizer.name": "adam", "optimizer.weight_decay": 0.5, "optimizer.warmup": 0.0}
TINY |= {"optimizer.decay_on": ("hidden", "output", "scale"), "augment": {}}
RNG = np.random.default_rng(0)
BATCH = {
    "image": RNG.normal(1, 2, (1, 2, *PATCH, 4)).astype(np.float16),
    "labels": RNG.integers(4, size=(1, 2, *PATCH), dtype=np.uint8),
    "seeds": np.uint32([[0, 1]]),
    "real": np.ones((1, 2), bool),
}


def compile_step(overrides):
    """Returns the compiled step of a tiny U-Net, and a state with random weights."""
    plan = plan_of("unet2d:demo", TINY | overrides)
    state = jax.eval_shape(plan.create_state)
    weights = jax.tree.map(lambda x: RNG.uniform(0.1, 1, x.shape).astype(x.dtype), state.variables)
    state = state.replace(**weights, optimizer=plan.optimizer.init(weights["params"]))
    step = jax.jit(plan.build_step(plan.phases[0], 1, None))
    return step.lower(state, BATCH, np.float32(0)).compile(), state


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("encoder*", True),
        ("encoder0", True),
        ("encoder0/Unit_1", True),
        ("params.encoder0", True),
        ("*Norm*", True),
        ("*.scale", True),
        ("encoder", False),
        ("Unit_1", False),
        ("encoder0.Unit_0", False),
    ],
)
def test_a_pattern_matches_a_path_or_an_enclosing_module(pattern, expected):
    assert is_frozen(("encoder0", "Unit_1", "Norm_0", "scale"), [pattern]) == expected


@pytest.mark.parametrize(
    ("patterns", "message"),
    [(("encoder*", "decodr0"), "Did you mean 'decoder0'"), (("*",), "no parameter to train")],
)
def test_a_pattern_that_matches_nothing_or_everything_is_refused(patterns, message):
    with pytest.raises(UserError, match=message):
        plan_of("unet2d:demo", TINY | {"train.freeze": patterns})


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides", [{"train.remat": True}, {"optimizer.name": "schedule_free_adamw"}]
)
def test_a_step_changes_exactly_the_arrays_that_are_not_frozen(overrides):
    step, state = compile_step({"train.freeze": ("encoder0", "decoder0.Unit_0"), **overrides})
    stepped = step(state, BATCH, np.float32(0))[0]
    before, after = flatten_state(state.variables), flatten_state(stepped.variables)
    unchanged = {name for name in before if np.array_equal(before[name], after[name])}
    assert unchanged == {name for name in before if re.search("encoder0|decoder0.Unit_0", name)}
    assert not any("encoder0" in name for name in flatten_state(stepped.optimizer))


@pytest.mark.slow
def test_the_compiled_step_has_no_gradient_of_a_frozen_layer():
    def count_convolutions(patterns):
        return compile_step({"train.freeze": patterns})[0].as_text().count(" convolution(")

    # Six convolutions run forward. One that trains adds its kernel's gradient, and one that
    # follows a trainable layer adds its input's.
    assert count_convolutions(("encoder*", "decoder*", "Up_0")) == 6
    assert count_convolutions(("encoder*",)) == 6 + 2 + 2


class PlainNetwork(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(4)(nn.BatchNorm(use_running_average=not train)(x))


@pytest.mark.parametrize("is_plain", [False, True])
def test_frozen_batch_norm_trains_with_its_running_statistics(is_plain):
    network = plan_of("unet2d:demo", TINY).network
    if is_plain:
        heads = (SoftmaxHead("main", RELEASES["2021"].scheme),)
        network = Network(wrap_plain_module(PlainNetwork(), heads))
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), PATCH))
    variables = jax.tree.map(lambda x: RNG.uniform(0.1, 1, x.shape).astype(x.dtype), shapes)
    image, mode = np.float32(BATCH["image"][0]), Mode(training=True, real=np.ones(2, bool))
    logits, statistics = jax.jit(freeze_modules(network, ["*Norm*"], PATCH))(variables, image, mode)
    expected, _ = jax.jit(network)(variables, image, Mode())
    np.testing.assert_allclose(logits["main"][0], expected["main"][0], rtol=1e-5, atol=1e-5)
    np.testing.assert_equal(flatten_state(statistics), flatten_state(variables["batch_stats"]))
