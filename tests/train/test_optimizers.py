import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict
from support import SLICES

from brats_jax.config import load_settings
from brats_jax.config.schema import parse_section
from brats_jax.config.train_settings import OptimizerSettings, TaskSettings
from brats_jax.errors import UserError
from brats_jax.heads import SoftmaxHead
from brats_jax.labels import RELEASES
from brats_jax.models.adapters import wrap_plain_module
from brats_jax.models.network import Network
from brats_jax.runs import checkpoints
from brats_jax.runs.checkpoints import flatten_state
from brats_jax.train.optim.compatibility import find_conflicts
from brats_jax.train.optim.optimizers import Optimizer
from brats_jax.train.optim.schedules import build_schedule
from brats_jax.train.optim.update_rules import OPTIMIZERS
from brats_jax.train.plan import make_plan


class Tiny(nn.Module):
    """One parameter or more of each role."""

    @nn.compact
    def __call__(self, image, training):
        x = nn.Dense(8, name="mlp")(image) + self.param(
            "position", nn.initializers.ones, (1, 1, 1, 2, 8)
        )
        x = nn.MultiHeadAttention(2, name="attention")(nn.LayerNorm(name="norm")(x))
        return nn.Dense(4, name="last")(x)


MODEL = wrap_plain_module(Tiny(), (SoftmaxHead("main", RELEASES["2021"].scheme),))
SHAPES = jax.eval_shape(lambda: Network(MODEL).init(jax.random.key(0), (1, 1, 2)))["params"]
PARAMS = jax.tree.map(lambda leaf: np.full(leaf.shape, 2, np.float32), SHAPES)
ONES = jax.tree.map(np.ones_like, PARAMS)
NOISE = jax.tree.map(lambda x: np.float32(np.random.default_rng(0).normal(size=x.shape)), PARAMS)


def build_optimizer(dtype="float32", **settings):
    return Optimizer(parse_section(OptimizerSettings, settings), Network(MODEL, dtype), (1, 1, 2))


def compute_updates(grads, steps=1, **settings):
    """Returns each parameter's total change, at a learning rate of 0.1."""
    optimizer = build_optimizer(**settings)
    update, params, state = jax.jit(optimizer.update), PARAMS, optimizer.init(PARAMS)
    for _ in range(steps):
        params, state = update(params, state, grads, jnp.float32(1), jnp.float32(0.1))
    return {name: value - 2 for name, value in flatten_state(params).items()}


def test_roles_follow_from_the_layers_and_not_from_the_shapes():
    roles = flatten_dict(build_optimizer().roles, sep=".")
    expected = {
        "position": "other",
        "mlp.kernel": "hidden",
        "attention.query.kernel": "hidden",
        "attention.query.bias": "bias",
        "norm.scale": "scale",
        "norm.bias": "shift",
        "last.kernel": "output",
    }
    assert {name: roles[name].name for name in expected} == expected
    assert [roles[f"attention.{n}.kernel"].output_axes for n in ("query", "out")] == [2, 1]


@pytest.mark.parametrize("name", ["sgd", "adam", "muon", "lion", "rmsprop"])
def test_decay_shrinks_only_the_kernels(name):
    updates = compute_updates(jax.tree.map(np.zeros_like, PARAMS), name=name, weight_decay=0.5)
    for key, change in updates.items():
        np.testing.assert_allclose(change, -0.1 * key.endswith("kernel"), atol=1e-6, err_msg=key)


def test_omnets_authors_decay_the_norms_too_and_double_the_biases_rate():
    paper = load_settings("omnet").optimizer
    updates = compute_updates(
        ONES,
        name="sgd",
        weight_decay=0.5,
        decay_on=paper.decay_on,
        bias_rate=paper.bias_lr_multiplier,
    )
    expected = {"mlp.kernel": -0.2, "norm.scale": -0.2, "norm.bias": -0.4, "mlp.bias": -0.2}
    assert {name: updates[name].mean() for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("nesterov", "expected"), [(False, 1 + 1.5), (True, 1.5 + 1.75)])
def test_momentum_by_hand(nesterov, expected):
    updates = compute_updates(ONES, 2, name="sgd", momentum=0.5, nesterov=nesterov)
    np.testing.assert_allclose(updates["position"], -0.1 * expected, rtol=1e-5)


@pytest.mark.parametrize("limit", [3.0, 1000.0])
def test_clipping_limits_the_norm_of_the_whole_gradient(limit):
    updates = compute_updates(NOISE, name="sgd", clip_norm=limit)
    assert float(optax.tree.norm(updates)) == pytest.approx(
        0.1 * min(limit, float(optax.tree.norm(NOISE))), rel=1e-4
    )


def test_muon_orthogonalises_the_hidden_kernels_in_either_precision():
    in_float32, in_bfloat16 = (
        compute_updates(NOISE, name="muon", dtype=d) for d in ("float32", "bfloat16")
    )
    kernel = in_float32["attention.query.kernel"].reshape(8, 8)
    assert np.linalg.svd(kernel / (0.1 * 0.2 * 8**0.5))[1][:6] == pytest.approx([0.93] * 6, abs=0.3)
    for name in ("position", "last.kernel"):  # Adam's first step is the gradient's sign.
        np.testing.assert_allclose(abs(in_float32[name]), 0.1, rtol=1e-3)
    error = optax.tree.norm(optax.tree.sub(in_float32, in_bfloat16)) / optax.tree.norm(in_float32)
    assert 0 < error < 0.1


def test_optax_optimizer_receives_its_options():
    reference = optax.lamb(0.1, b1=0.8, b2=0.5)
    params, state = PARAMS, reference.init(PARAMS)
    for _ in range(2):
        updates, state = jax.jit(reference.update)(NOISE, state, params)
        params = optax.apply_updates(params, updates)
    updates = compute_updates(NOISE, 2, name="lamb", momentum=0.8, b2=0.5)
    np.testing.assert_allclose(updates["mlp.kernel"], params["mlp"]["kernel"] - 2, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "loin"}, "Did you mean 'lion'"),
        ({"name": "adam", "b3": 1}, "option of the optimizer adam"),
        ({"rat": 0.1}, "Did you mean 'rate'"),
        ({"name": "lion", "nesterov": True}, "'nesterov'"),
        ({"name": "lbfgs"}, "cannot be used"),
        ({"name": "sophia"}, "cannot be used"),
        ({"schedule": {"name": "polynomial", "power": -1}}, "power of the schedule"),
    ],
)
def test_invalid_option_is_named_in_the_error(settings, message):
    with pytest.raises(UserError, match=message):
        build_optimizer(**settings)


@pytest.mark.filterwarnings("ignore:.*key:UserWarning")
@pytest.mark.parametrize("name", ["noisy_sgd", "galore"])
def test_a_state_with_keys_or_empty_arrays_is_saved_and_restored(name, tmp_path):
    state = jax.device_get(jax.jit(build_optimizer(name=name).init)(PARAMS))
    checkpoints.save_state(tmp_path, 1, flatten_state(state), {})
    restored = checkpoints.unflatten_state(checkpoints.load_latest(tmp_path).arrays, state)
    assert jax.tree.all(
        jax.tree.map(lambda a, b: a.dtype == b.dtype and (a == b).all(), restored, state)
    )


class Linear(nn.Module):
    @nn.compact
    def __call__(self, image):
        return nn.Dense(4)(image)


def minimise_quadratic(optimizer, learning_rates):
    """Returns the parameters after each step on the loss `sum((params - 1) ** 2)`."""

    def apply_step(carry, learning_rate):
        params, state = carry
        point = optimizer.get_gradient_point(params, state, [])
        loss, grads = jax.value_and_grad(compute_quadratic)(point)
        params, state = optimizer.update(params, state, grads, loss, learning_rate)
        return (params, state), params

    return jax.lax.scan(apply_step, (START, optimizer.init(START)), learning_rates)[1]


def compute_quadratic(params):
    return sum(((x - 1) ** 2).sum() for x in jax.tree.leaves(params))


def build_linear_optimizer(**settings):
    network = Network(wrap_plain_module(Linear(), MODEL.heads))
    return Optimizer(parse_section(OptimizerSettings, settings), network, (1, 1, 2))


START = {"Dense_0": {"kernel": jnp.linspace(2, 3, 16).reshape(4, 4), "bias": jnp.full(4, 2.0)}}
# These need more than a gradient and a loss, or an argument that a config cannot hold.
UNSUPPORTED = {"dpsgd", "lbfgs", "schedule_free", "sophia"}
DEPRECATED = {"optimistic_adam"}


@pytest.mark.filterwarnings("ignore:.*key:UserWarning")  # noisy_sgd's default key.
@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - UNSUPPORTED - DEPRECATED))
def test_every_optimizer_descends_and_follows_the_schedule_or_is_rejected(name):
    optimizer = build_linear_optimizer(name=name, rate=0.01)
    if list(find_conflicts(optimizer, {})):
        assert name in {"adadelta", "cocob", "dadapt_adamw", "dog", "dowg", "prodigy", "rprop"}
        return
    rates = np.float32([[0.01] * 20, [0.01] * 5 + [0.001] * 15])
    trajectories = jax.jit(jax.vmap(lambda r: minimise_quadratic(optimizer, r)))(rates)
    constant, decayed = (
        compute_quadratic(jax.tree.map(lambda x, i=i: np.asarray(x)[i, -1], trajectories))
        for i in range(2)
    )
    assert constant < decayed < compute_quadratic(START)


@pytest.mark.parametrize(
    ("settings", "make_reference"),
    [
        ({"name": "prodigy"}, lambda: optax.contrib.prodigy(betas=(0.8, 0.999))),
        ({"name": "dadapt_adamw"}, lambda: optax.contrib.dadapt_adamw(betas=(0.8, 0.999))),
        ({"name": "dog"}, optax.contrib.dog),
        ({"name": "cocob"}, optax.contrib.cocob),
        ({"name": "rprop", "rate": 0.01}, lambda: optax.rprop(0.01)),
        ({"name": "signum", "rate": 0.3}, lambda: optax.signum(0.3, 0.8)),
        (
            {"name": "schedule_free_sgd", "rate": 0.1},
            lambda: optax.contrib.schedule_free_sgd(0.1, b1=0.8),
        ),
        (
            {"name": "schedule_free_adamw", "rate": 0.1, "weight_decay": 0.5},
            lambda: optax.contrib.schedule_free_adamw(0.1, b1=0.8, weight_decay=0.5),
        ),
    ],
)
def test_accepted_settings_give_the_inference_weights_of_optax(settings, make_reference):
    defaults = {"rate": 1.0, "momentum": 0.8, "schedule": "constant"}
    optimizer = build_linear_optimizer(**defaults | settings, decay_on=("output", "bias"))
    assert not list(find_conflicts(optimizer, {}))
    reference = make_reference()

    def apply_step(_, carry):
        updates, state = reference.update(jax.grad(compute_quadratic)(carry[0]), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    expected, state = jax.lax.fori_loop(0, 20, apply_step, (START, reference.init(START)))
    if optimizer.is_schedule_free:
        expected = optax.contrib.schedule_free_eval_params(state, expected)
    actual = minimise_quadratic(optimizer, jnp.full(20, optimizer.settings.learning_rate))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a[-1], b, atol=1e-4), actual, expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "prodigy", "rate": 0.002}, "got 0.002. Set optimizer.rate=1"),
        ({"name": "optax.contrib:dog"}, "Set optimizer.rate=1"),
        ({"name": "rprop"}, "optimizer.schedule=cosine"),
        ({"name": "cocob", "rate": 1.0, "schedule": "constant", "warmup": 0.1}, "warmup=0.1"),
        ({"name": "adam", "learning_rate": 0.1}, "would replace the schedule"),
        ({"name": "dpsgd", "l2_norm_clip": 1, "noise_multiplier": 1, "key": 0}, "per-sample"),
        ({"name": "madgrad", "weight_decay": 0.1}, "weight_decay=0.1"),
        ({"name": "schedule_free_sgd", "bias_rate": 2.0}, "bias_rate=2.0"),
        ({"name": "polyak_sgd"}, "Set optimizer.f_min"),
    ],
)
def test_setting_that_an_optimizer_cannot_honour_is_reported(settings, message):
    tasks = {"main": TaskSettings(learn_weight=True)}
    with jax.numpy_rank_promotion("allow"):  # As outside the tests. It hides dpsgd's wrong shapes.
        (conflict,) = find_conflicts(build_linear_optimizer(**settings), tasks)
    assert message in conflict


def test_conflict_stops_a_new_run_but_not_a_stored_one():
    settings = load_settings("fen_msffn:demo", SLICES | {"optimizer.name": "prodigy"})
    with pytest.raises(UserError, match=r"Set optimizer\.rate=1"):
        make_plan(settings, RELEASES["2021"].scheme)
    assert make_plan(settings, RELEASES["2021"].scheme, is_resuming=True).phases


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"name": "sgd", "bias_rate": 2.0}, "shared.0.1.0.trace.Dense_0.kernel"),
        ({"name": "adam", "weight_decay": 0.1}, "shared.0.mu.Dense_0.kernel"),
        ({"name": "yogi", "weight_decay": 0.1, "bias_rate": 2.0}, "shared.0.0.0.mu.Dense_0.kernel"),
        ({"name": "schedule_free_sgd"}, "shared.z.Dense_0.kernel"),
        ({"name": "schedule_free_sgd", "weight_decay": 0.1}, "shared.0.z.Dense_0.kernel"),
    ],
)
def test_checkpoint_keys_match_release_0_1_0(settings, key):
    assert key in flatten_state(build_linear_optimizer(**settings).init(START))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "triangular"}, [1, 5, 9, 5, 1, 5, 9, 5]),
        ({"schedule": "triangular2"}, [1, 5, 9, 5, 1, 3, 5, 3]),
        ({"schedule": "cosine"}, [9, 5 + 8**0.5, 5, 5 - 8**0.5] * 2),
        ({"schedule": "halving"}, [9] * 4 + [4.5] * 4),
        ({"schedule": "constant"}, [9] * 8),
        ({"schedule": "constant", "warmup": 0.375}, [0.09, 3, 6] + [9] * 5),
        ({"schedule": {"name": "polynomial", "power": 2}}, [1 + n**2 / 8 for n in range(8, 0, -1)]),
    ],
)
def test_schedules_by_hand(settings, expected):
    shape = {"cycles": 2, "lowest_rate": 1.0, "rate": 9.0}
    schedule = build_schedule(parse_section(OptimizerSettings, shape | settings))
    assert [float(schedule(np.float32(i / 8))) for i in range(8)] == pytest.approx(
        expected, rel=1e-5
    )
