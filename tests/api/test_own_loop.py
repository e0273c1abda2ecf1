"""The low-level API: batches, models and the step, against the command and under transforms."""

import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import SLICES

from brats_jax import api
from brats_jax.api.batch_layout import merge_devices, split_devices
from brats_jax.runs.metrics import read_metrics

pytestmark = pytest.mark.slow


class Pointwise(api.Model):
    """Its gradient can be worked out with the losses alone."""

    @nn.compact
    def __call__(self, image, mode):
        return {head.name: nn.Dense(len(head.classes))(image) for head in self.heads}


@pytest.fixture(scope="module")
def dataset(phantoms):
    return api.load_dataset("fen_msffn:demo", phantoms, overrides=SLICES)


@pytest.fixture(scope="module")
def pointwise():
    return api.build_model("fen_msffn:demo", overrides={"model": Pointwise})


@pytest.fixture(scope="module")
def batch():
    rng = np.random.default_rng(0)
    return {
        "image": rng.normal(size=(6, 1, 4, 4, 4)).astype(np.float32),
        "labels": rng.integers(0, 4, (6, 1, 4, 4)),
    }


def assert_trees_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-6), actual, expected)


def test_own_loop_gives_the_losses_of_the_command(dataset, slice_run):
    """The command ran on two devices, and this runs on eight, with dropout and flips."""
    model = api.build_model(dataset)
    state, train_step, losses = api.create_train_state(model), api.make_train_step(model), []
    for batch in api.make_batches(dataset)[:4]:
        state, metrics = train_step(state, batch)
        losses.append(metrics["loss"])
    expected = [line["loss"] for line in read_metrics(slice_run)[:4]]
    np.testing.assert_allclose(losses, expected, rtol=1e-3)
    assert state.step == 4


def test_own_loop_follows_a_curriculum(phantoms, tmp_path):
    """Three tasks of 3 patches, padded on eight devices, of which the last starts at step 1."""
    overrides = {f"tasks.{name}.batch": 3 for name in ("coarse", "refined", "enhancing")}
    overrides |= {"tasks.refined.start": 0.0, "tasks.enhancing.start": 0.5, "model": Pointwise}
    overrides |= {"data": {"patch": (4, 4, 4), "fold": "all"}, "optimizer.name": "sgd"}
    overrides |= {"train": {"steps": 4, "log_every": 1}}
    result = api.train("omnet:demo", phantoms, workdir=tmp_path / "run", overrides=overrides)
    dataset = api.load_dataset(result, phantoms)
    model = api.build_model(dataset)
    state, train_step = api.create_train_state(model), api.make_train_step(model)
    for line, batch in zip(result.metrics, api.make_batches(dataset), strict=True):
        assert len(batch["image"]) == 3 * len(line["phase"].split("+"))
        state, metrics = train_step(state, batch)
        assert metrics["loss"] == pytest.approx(line["loss"], 1e-5)
    assert_trees_close(state.variables, api.load(result, models=[Pointwise]).variables)


def test_batches_are_a_grain_dataset_that_resumes(dataset):
    batches = api.make_batches(dataset)
    assert isinstance(batches, grain.IterDataset)
    assert len(batches) == SLICES["train.steps"]
    iterator = iter(batches.map(lambda batch: batch["image"]))
    next(iterator)
    state, second = iterator.get_state(), next(iterator)
    iterator.set_state(state)
    assert second.shape == (8, 1, 16, 16, 4)
    np.testing.assert_array_equal(next(iterator), second)
    np.testing.assert_array_equal(batches[1]["image"], second)


@pytest.mark.parametrize("device_count", [1, 2, 3, 8])
@pytest.mark.parametrize("config", ["omnet:demo", "unet2d:demo"])
def test_device_layout_round_trip(config, device_count):
    phase = api.build_model(
        config, overrides={"model": Pointwise, "train.accumulate": 2}
    ).plan.phases[-1]
    flat = jnp.arange(1, phase.batch_size + 1)
    by_device = split_devices(flat, phase, device_count)
    assert np.count_nonzero(by_device == 0) == phase.count_padding(device_count)
    np.testing.assert_array_equal(merge_devices(by_device, phase), flat)


def test_step_equals_a_plain_gradient_step(pointwise, batch):
    def compute_loss(params):
        logits = pointwise.apply({"params": params}, batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    state = api.create_train_state(pointwise, optax.sgd(0.5))
    loss, grads = jax.jit(jax.value_and_grad(compute_loss))(state.params)
    expected = optax.tree.add_scale(state.params, -0.5, grads)
    updated, metrics = api.make_train_step(pointwise, lambda v: v.mean(v.nll).sum())(state, batch)
    assert_trees_close((updated.params, metrics["loss"]), (expected, loss))
    assert "learning_rate" not in metrics


def test_step_composes_with_transformations(pointwise, batch):
    state = api.create_train_state(pointwise, optax.sgd(0.5))
    step = api.make_train_step(pointwise, "dice_ce")
    once, _ = step(state, batch)
    twice, _ = step(once, batch)

    stacked = jax.tree.map(lambda x: np.stack([x, x]), batch)
    scanned, _ = jax.jit(lambda *arguments: jax.lax.scan(step, *arguments))(state, stacked)
    assert_trees_close(scanned, twice)
    for transform in (jax.vmap, jax.pmap):
        mapped, _ = transform(step, in_axes=(None, 0))(state, stacked)
        assert_trees_close(jax.tree.map(lambda x: np.asarray(x)[1], mapped), once)

    shards = jax.tree.map(lambda x: x.reshape(3, 2, *x.shape[1:]), batch)
    parallel_step = api.make_train_step(pointwise, "dice_ce", axis_name="batch")
    parallel, _ = jax.pmap(parallel_step, "batch", in_axes=(None, 0), out_axes=None)(state, shards)
    assert_trees_close(jax.device_get(parallel), jax.device_get(once))

    grads = jax.grad(lambda params: step(state.replace(params=params), batch)[1]["loss"])(
        state.params
    )
    assert_trees_close(optax.tree.add_scale(state.params, -0.5, grads), once.params)


def test_step_trains_the_parameters_of_a_loss(pointwise, batch):
    def scaled(v, scale: api.Learnt = 1.0):
        return (scale - 2) ** 2 + v.mean(v.nll).sum()

    state, step = api.create_train_state(pointwise), api.make_train_step(pointwise, scaled)
    for _ in range(3):
        state, metrics = step(state, batch)
    assert metrics["learnt/main/scaled/scale"] > 1


def test_step_refuses_a_wrong_batch(pointwise, batch):
    state, step = api.create_train_state(pointwise), api.make_train_step(pointwise)
    file_values = batch | {"labels": np.where(batch["labels"] == 3, 4, batch["labels"])}
    with pytest.raises(api.UserError, match=r"indices from 0 to 3; got \[4\]"):
        step(state, file_values)
    assert np.isnan(jax.jit(step)(state, file_values)[1]["loss"])
    with pytest.raises(api.UserError, match=r"got shape \(6, 4, 1, 4, 1\)"):
        step(state, batch | {"image": np.zeros((6, 4, 1, 4, 1))})
    with pytest.raises(api.UserError, match=r"shape \(6, 1, 4, 4\), .* got \(6, 4, 4\)"):
        step(state, batch | {"labels": batch["labels"][:, 0]})
