import dataclasses
import re

import jax
import numpy as np
import pytest
from support import SLICES, plan_of

from brats_jax.config import load_settings
from brats_jax.data.cache import cache_cases
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.labels import IGNORE_INDEX, RELEASES
from brats_jax.models.contract import Model
from brats_jax.models.mode import Mode
from brats_jax.models.network import Network
from brats_jax.runs.checkpoints import WEIGHT_COLLECTIONS, flatten_state
from brats_jax.runtime import startup
from brats_jax.train.gradient_metrics import make_gradient_metrics
from brats_jax.train.input import augment
from brats_jax.train.input.loader import draw_batch
from brats_jax.train.objective import DEVICE_AXIS
from brats_jax.train.optim.loss_parameters import get_active_values
from brats_jax.train.step import pmap_step

pytestmark = pytest.mark.slow

SCHEMA = RELEASES["2021"].scheme
# The paper's batches, dropout, transfer and optimiser, with augmentation and batch-wide Dice.
OMNET = {
    "model.width": 2,
    "model.levels": 2,
    "data.patch": (4, 4, 4),
    "augment.flips": (0, 1, 2),
    "augment.turns": True,
    "augment.intensity": 0.2,
    "augment.drop_sequences": 0.3,
    "optimizer.rate": 0.1,
    "tasks.refined.loss": "hl2",
    "tasks.refined.learn_weight": True,
    "tasks.coarse.loss.cross_entropy.learn_weight": True,
}
UNET = {"model.width": 2, "model.levels": 2, "data.patch": (8, 8, 8)}


class StepRunner:
    def __init__(self, phantoms, name, overrides, phase=-1):
        self.plan = plan_of(name, overrides)
        self.phase = self.plan.phases[phase]
        self.sampler = self.plan.build_sampler(cache_cases(find_cases(phantoms), SCHEMA, 1.0))
        self.state = self.plan.create_state()

    def load_batch(self, step, devices=1):
        return self.sampler.extract_patches(
            draw_batch(self.sampler, self.phase, devices, range(devices), step), step
        )

    def map_step(self, devices=1):
        step = self.plan.build_step(self.phase, devices)
        return pmap_step(step, donate=False, devices=jax.devices()[:devices])

    def run_steps(self, steps, devices=1):
        """Returns the state after the first step, and each step's metrics."""
        train_step, state, history = self.map_step(devices), self.state, []
        first = {}
        for step in range(steps):
            state, metrics = train_step(state, self.load_batch(step, devices), np.float32(0.1))
            first = first if step else flatten_state(state)
            history.append({name: float(value) for name, value in metrics.items()})
        return first, history


def assert_close(a, b, tolerance=1e-3):
    for name, array in a.items():
        assert np.isfinite(array).all()
        np.testing.assert_allclose(
            array, b[name], atol=tolerance * max(abs(array).max(), 1e-2), err_msg=name
        )


def test_the_device_count_does_not_change_the_mathematics(phantoms):
    runner = StepRunner(phantoms, "omnet", OMNET)
    state, history = runner.run_steps(2)
    assert not np.allclose(
        state["params.backbone.encoder0.Unit_0.kernel"],
        flatten_state(runner.state)["params.backbone.encoder0.Unit_0.kernel"],
    )
    for devices in (2, 4, 8):
        other_state, other_history = runner.run_steps(2, devices)
        assert other_history == [pytest.approx(line, rel=1e-4) for line in history]
        assert_close(state, other_state)


@pytest.mark.parametrize(
    ("name", "phase", "updated_modules", "groups"),
    [
        ("omnet", 0, "backbone coarse_head", "shared coarse"),
        ("mcnet", 1, "refined_backbone refined_head", "refined"),
    ],
)
def test_only_active_tasks_are_updated(name, phase, updated_modules, groups, phantoms):
    runner = StepRunner(phantoms, name, OMNET, phase)
    before, (after, _) = flatten_state(runner.state), runner.run_steps(1)
    changed = {tuple(key.split(".")[:2]) for key in before if (before[key] != after[key]).any()}
    assert {name for part, name in changed if part in WEIGHT_COLLECTIONS} == set(
        updated_modules.split()
    )
    assert {name for part, name in changed if part == "learnt"} == {groups.split()[-1]}
    assert {name for part, name in changed if part == "optimizer"} == set(groups.split())


def make_objective_for(model, config, overrides):
    plan = plan_of(config, {"model.width": 2, "model.levels": 2, **overrides})
    plan = dataclasses.replace(plan, network=Network(model(plan.network.model.heads)))
    objective, loss_params = (
        plan.build_objective(plan.phases[-1], 1),
        get_active_values({}, plan.phases[-1]),
    )
    return lambda variables, patches: objective(variables, loss_params, patches)


def test_shared_samples_need_enough_of_the_region():
    class Fixed(Model):
        """Its cross-entropy on a patch is about the value of the patch's image."""

        def __call__(self, image, mode):
            widths = {h.name: [(0, 0)] * 4 + [(len(h.classes) - 1, 0)] for h in self.heads}
            return {name: jax.numpy.pad(image[..., :1], pad) for name, pad in widths.items()}

    batches = {f"tasks.{task}.batch": 2 for task in ("coarse", "refined", "enhancing")}
    objective = make_objective_for(Fixed, "omnet", batches)
    labels = np.zeros((6, 1, 1, 10), np.uint8)
    labels[0, ..., :4], labels[1, ..., :3], labels[2, ..., :5], labels[3, ..., :4] = 1, 2, 2, 2
    labels[1, ..., 3:] = IGNORE_INDEX  # These voxels are in no region.
    values = np.array([100, 200, 400, 800, 1600, 3200], np.float32)
    patches = {
        "image": np.broadcast_to(values.reshape(6, 1, 1, 1, 1), (6, 1, 1, 10, 4)),
        "labels": labels,
        "seeds": np.zeros(6, np.uint32),
        "real": np.ones(6, bool),
    }
    terms, _ = jax.jit(jax.vmap(objective, (None, 0), axis_name=DEVICE_AXIS))(
        {}, jax.tree.map(lambda x: x[None], patches)
    )
    accepted = {"coarse": [0, 1], "refined": [0, 2, 3], "enhancing": [2, 4, 5]}
    for task, rows in accepted.items():
        expected = np.average(values[rows], weights=np.array([10, 3, 10, 10, 10, 10])[rows])
        assert terms[f"{task}/cross_entropy"][0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("deep_supervision", "weights"), [("halving", (1, 1 / 2, 1 / 4)), ("nnunet", (2 / 3, 1 / 3, 0))]
)
def test_each_coarser_scale_has_half_the_weight_and_centre_labels(deep_supervision, weights):
    class Fixed(Model):
        """Its cross-entropy is about 800, 400 and 200 on tumour voxels, and 0 elsewhere."""

        def __call__(self, image, mode):
            def make_logits(width):
                return jax.numpy.zeros((1, 1, 1, width, 4)).at[..., 0].set(100 * width)

            return {"main": [make_logits(8), make_logits(4), make_logits(2)]}

    overrides = {"tasks.main.batch": 1, "augment.flips": (), "augment.turns": False}
    overrides["train.deep_supervision"] = deep_supervision
    objective = make_objective_for(Fixed, "unet2d", overrides)
    patches = {
        "image": np.ones((1, 1, 1, 1, 8, 4), np.float32),
        "labels": np.array([0, 1, 1, 1, 0, 1, 0, IGNORE_INDEX], np.uint8).reshape(1, 1, 1, 1, 8),
        "seeds": np.zeros((1, 1), np.uint32),
        "real": np.ones((1, 1), bool),
    }
    terms, _ = jax.jit(jax.vmap(objective, (None, 0), axis_name=DEVICE_AXIS))({}, patches)
    expected = np.dot(weights, [800 * 4 / 7, 400 * 3 / 3, 200 * 1 / 2])
    assert terms["main/cross_entropy"][0] == pytest.approx(expected)


def test_a_loss_gets_the_spacing_of_each_scale():
    class Fixed(Model):
        def __call__(self, image, mode):
            return {"main": [image, image[:, :, ::2, ::4]]}

    spacings = []

    def record_spacing(v):
        spacings.append(tuple(v.spacing))
        return v.mean(v.p).sum()

    overrides = {"tasks.main.batch": 1, "augment": {}, "data.spacing": (6, 2, 1)}
    objective = make_objective_for(
        Fixed, "unet2d", overrides | {"tasks.main.loss": {"mine": {"fn": record_spacing}}}
    )
    patches = {
        "image": np.ones((1, 1, 1, 8, 8, 4), np.float32),
        "labels": np.zeros((1, 1, 1, 8, 8), np.uint8),
        "seeds": np.zeros((1, 1), np.uint32),
        "real": np.ones((1, 1), bool),
    }
    jax.eval_shape(jax.vmap(objective, (None, 0), axis_name=DEVICE_AXIS), {}, patches)
    assert spacings[-2:] == [(6, 2, 1), (6, 4, 4)]


def test_the_side_outputs_of_the_recommended_recipe_learn(phantoms):
    small = {"model.width": 2, "model.levels": 3, "data.patch": (8, 8, 8), "optimizer.name": "sgd"}
    state, _ = StepRunner(phantoms, "recommended", small).run_steps(1)
    assert state["params.main_side1.bias"].all()  # It starts at zero, and has no decay.


def test_the_curriculum_is_one_stage_and_the_cascade_three():
    def list_phases(name):
        phases = plan_of(name, {"train.steps": 300, "model.levels": 2}).phases
        return [(p.name, p.steps.start, p.stage.start, p.stage.stop) for p in phases]

    assert list_phases("omnet") == [
        ("coarse", 0, 0, 300),
        ("coarse+refined", 15, 0, 300),
        ("coarse+refined+enhancing", 30, 0, 300),
    ]
    assert list_phases("mcnet") == [
        ("coarse", 0, 0, 100),
        ("refined", 100, 100, 200),
        ("enhancing", 200, 200, 300),
    ]


SGD = SLICES | {
    "optimizer.name": "sgd",
    "optimizer.weight_decay": 0.0,
    "tasks.main.loss": "cross_entropy",
}


def test_accumulation_averages_the_gradients_of_its_parts(phantoms):
    accumulated = StepRunner(phantoms, "fen_msffn:demo", SGD | {"train.accumulate": 2})
    state, (metrics,) = accumulated.run_steps(1)
    single = StepRunner(phantoms, "fen_msffn:demo", SGD | {"tasks.main.batch": 4})
    train_step, batch = single.map_step(), accumulated.load_batch(0)
    microbatch_results = [
        train_step(single.state, {k: v[:, [i]] for k, v in batch.items()}, np.float32(0.1))
        for i in range(2)
    ]
    mean = jax.tree.map(lambda a, b: (a + b) / 2, *jax.device_get(microbatch_results))
    assert_close(flatten_state({"params": mean[0].params}), state, 1e-5)
    assert metrics["loss"] == pytest.approx(mean[1]["loss"])


def test_rematerialisation_changes_nothing_and_gradient_norms_are_the_steps(phantoms):
    runner = StepRunner(phantoms, "fen_msffn:demo", SGD)
    state, _ = runner.run_steps(1)
    assert_close(
        state,
        StepRunner(phantoms, "fen_msffn:demo", SGD | {"train.remat": True}).run_steps(1)[0],
        1e-5,
    )
    # After one step, SGD's momentum is the gradient.
    expected = np.sqrt(
        sum((a**2).sum() for name, a in state.items() if name.startswith("optimizer"))
    )
    compute_norms = make_gradient_metrics(
        runner.plan.build_objective(runner.phase, 1), runner.plan.optimizer, runner.phase
    )
    norms = pmap_step(compute_norms, donate=False)(
        runner.state, runner.load_batch(0), np.float32(0.1)
    )
    assert norms["gradient_norm/main/cross_entropy"] == pytest.approx(expected, rel=1e-4)


def test_bfloat16_learns_with_float32_state(phantoms, winograd):
    options = {"train.precision": "bfloat16", "optimizer.name": "muon"}
    state, history = StepRunner(phantoms, "fen_msffn:demo", SLICES | options).run_steps(50)
    assert np.mean([line["loss"] for line in history[-5:]]) < 0.4 * history[0]["loss"]
    assert {array.dtype.name for array in state.values()} <= {"float32", "int32"}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("name", "options"), [("omnet", OMNET), ("fen_msffn", SLICES), ("recommended", UNET)]
)
def test_the_step_lowers_to_platform_specific_convolutions(
    name, options, platform, phantoms, winograd
):
    runner = StepRunner(
        phantoms, name, options | {"train.precision": "bfloat16", "train.remat": True}
    )
    step = pmap_step(runner.plan.build_step(runner.phase, 8), donate=True)
    traced = jax.jit(step).trace(runner.state, runner.load_batch(0, 8), np.float32(0))
    text = traced.lower(lowering_platforms=(platform,)).as_text(debug_info=True)
    convolutions = re.findall(r"stablehlo\.convolution.*", text)
    assert convolutions
    assert all("xf32>" not in line for line in convolutions)
    channel_packed = [line for line in convolutions if re.search(r"stride = \[(1, )+[24]\]", line)]
    assert bool(channel_packed) == (platform == "cuda")
    assert not any(re.search(r"lhs_dilate = \[(1, )+[24]\]", line) for line in convolutions)
    assert "winograd.py" not in text
    assert not re.search(r"custom_call @\w*callback", text)
    products = re.findall(r"stablehlo\.dot_general.*", text)
    # Muon's are among them. The artefacts' products, one for each sequence, stay exact.
    assert all("xf32>" not in line or "batching_dims" in line for line in products)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(("name", "options"), [("fen_msffn", SLICES), ("recommended", UNET)])
def test_float32_multiplies_in_float32(name, options, platform, phantoms, winograd):
    runner = StepRunner(phantoms, name, options | {"train.precision": "float32"})
    step = pmap_step(runner.plan.build_step(runner.phase, 8), donate=True)
    batch = runner.load_batch(0, 8)
    training = jax.jit(step).trace(runner.state, batch, np.float32(0))
    predicting = jax.jit(runner.plan.network.__call__).trace(
        runner.state.variables, batch["image"][0, 0], Mode()
    )
    for traced in (training, predicting):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        products = re.findall(r"stablehlo\.(convolution|dot_general)(.*)", text)
        assert {kind for kind, _ in products} == {"convolution", "dot_general"}
        assert all(line.count("HIGHEST") == 2 for _, line in products)
        assert "bf16" not in text


def test_initialisation_runs_on_the_cpu(monkeypatch):
    settings = {"jax_platforms": "tpu"}
    with monkeypatch.context() as patch:
        patch.setattr("jax._src.xla_bridge.backends_are_initialized", lambda: False)
        patch.setattr(jax.config, "update", settings.__setitem__)
        patch.setattr(type(jax.config), "values", jax.config.values | settings)
        startup.configure_jax()
    assert settings["jax_platforms"] == "tpu,cpu"

    cpu, accelerator = jax.devices()[:2]
    monkeypatch.setattr(jax, "device_get", lambda state: state)
    with jax.default_device(accelerator):
        state = plan_of("fen_msffn:demo", SLICES).create_state()
    assert all(array.devices() == {cpu} for array in jax.tree.leaves(state.params))


def test_augmentation_moves_labels_with_images_and_preserves_the_background():
    options, seeds = load_settings("omnet", OMNET).augment, np.arange(400, dtype=np.uint32)
    labels = np.broadcast_to(np.arange(8).reshape(2, 2, 2), (400, 2, 2, 2))
    transform = augment.build_augmentation(
        dataclasses.replace(options, intensity=0, drop_sequences=0)
    )
    image, transformed, _ = transform(np.stack([labels] * 4, -1).astype(np.float32), labels, seeds)
    np.testing.assert_array_equal(image[..., 0], transformed)
    assert len(np.unique(transformed, axis=0)) == 16
    changed = np.asarray(augment.change_intensities(image, seeds, options))
    assert not changed[transformed == 0].any()
    blanked = (~changed.any((1, 2, 3))).sum(1)
    assert (blanked.max(), blanked.mean()) == (1, pytest.approx(0.3, abs=0.07))


def test_schedule_free_step_keeps_the_statistics_of_the_averaged_weights(phantoms):
    options = {"optimizer.name": "schedule_free_adamw", "optimizer.weight_decay": 0.1}
    runner = StepRunner(phantoms, "fen_msffn:demo", SLICES | options)
    train_step, state, batch = runner.map_step(), runner.state, runner.load_batch(0)
    for _ in range(4):
        previous, (state, _) = state, train_step(state, batch, np.float32(0.1))
    objective = runner.plan.build_objective(runner.phase, 1)
    _, expected = jax.jit(jax.vmap(objective, (None, None, 0), axis_name=DEVICE_AXIS))(
        jax.device_get(previous.variables),
        get_active_values({}, runner.phase),
        {name: values[:, 0] for name, values in batch.items()},
    )
    expected = flatten_state(jax.tree.map(lambda x: x[0], expected))
    assert_close(flatten_state(state.batch_stats), expected, 1e-5)
