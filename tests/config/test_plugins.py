import inspect
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import SLICES, plan_of

from brats_jax.config import load_config, load_settings
from brats_jax.config.schema import Plugin
from brats_jax.config.train_settings import AugmentSettings, ExtraSettings, OptimizerSettings
from brats_jax.errors import UserError
from brats_jax.labels import RELEASES
from brats_jax.models.blocks import Unit
from brats_jax.models.contract import Model
from brats_jax.models.mode import Mode
from brats_jax.models.network import build_network
from brats_jax.train.input.augment import build_augmentation
from brats_jax.train.optim.optimizers import Optimizer

IMAGE = np.random.default_rng(0).normal(size=(2, 1, 16, 16, 4)).astype(np.float32)
TRAINING = Mode(training=True, seeds=np.arange(2, dtype=np.uint32))


class Plain(nn.Module):
    num_classes: int
    rank: int = 0
    width: tuple = (4,)

    @nn.compact
    def __call__(self, x, train):
        for width in self.width:
            x = nn.BatchNorm(use_running_average=not train)(nn.Conv(width, (3, 3))(x))
        logits = nn.Dense(self.num_classes + self.rank)(x)
        return [logits, logits[:, :, ::2, ::2]]


class ModeWithoutModel(nn.Module):
    heads: tuple

    @nn.compact
    def __call__(self, image, mode):
        x = Unit(8, rank=2)(image, mode)
        return {head.name: nn.Dense(len(head.classes))(x) for head in self.heads}


class UpgradedModel(Model):
    __call__ = nn.compact(inspect.unwrap(ModeWithoutModel.__call__))


class SownLogits(nn.Module):
    @nn.compact
    def __call__(self, image, training):
        self.sow("intermediates", "main_side_logits", nn.Dense(4, name="main_side")(image))
        return nn.Dense(4)(image)


class BatchNormSubclass(nn.BatchNorm):
    @nn.compact
    def __call__(self, x, training):
        return super().__call__(x, not training)


class FlaxBatchNorms(nn.Module):
    batch_axis: int = 0

    @nn.compact
    def __call__(self, image, training):
        x = nn.BatchNorm(not training, momentum=0.5)(jnp.moveaxis(image, 0, self.batch_axis))
        rows = nn.relu(jnp.moveaxis(x, self.batch_axis, 0)).reshape(-1, 16, 4)
        return BatchNormSubclass()(nn.Dense(4)(rows), training).reshape(image.shape)


class Deterministic(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, deterministic):
        x = nn.Dropout(0.5, rng_collection="drop_path")(nn.Dense(8)(x), deterministic)
        logits = nn.Dense(self.classes, name="main")(x)
        return logits if deterministic else [logits, nn.Dense(self.classes, name="side")(x)]


class UnknownFlag(nn.Module):
    def __call__(self, x, learning):
        return x


def test_training_flag_is_recognised_or_rejected():
    network, variables = build_network_and_shapes("Deterministic")
    scales = [
        len(jax.eval_shape(network, variables, IMAGE, m)[0]["main"]) for m in (TRAINING, Mode())
    ]
    assert scales == [2, 1]
    roles = Optimizer(OptimizerSettings(), network, (1, 16, 16)).roles
    assert [roles[n]["kernel"].name for n in ("Dense_0", "main", "side")] == [
        "hidden",
        "output",
        "output",
    ]
    with pytest.raises(UserError, match="takes 'learning' after its image"):
        build_network_and_shapes("UnknownFlag")


def build_network_and_shapes(name, **options):
    model = {"name": f"{__name__}:{name}", **options}
    network = plan_of("fen_msffn", SLICES | {"model": model, "train.precision": "bfloat16"}).network
    return network, jax.eval_shape(lambda: network.init(jax.random.key(0), (1, 16, 16)))


def test_a_plain_module_takes_its_own_options_and_computes_in_the_runs_precision():
    network, variables = build_network_and_shapes("Plain", width=(3, 5))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {"float32"}
    traced = jax.jit(network).trace(variables, IMAGE, TRAINING)
    products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", traced.lower().as_text())
    assert [("bf16>" in line, "f32>" in line) for line in products] == [(True, False)] * 3
    logits, stats = traced.out_info
    assert [x.shape[2] for x in logits["main"]] == [16, 8]
    assert stats["BatchNorm_1"]["mean"].shape == (5,)


def test_flax_batch_norm_spans_the_devices():
    network, shapes = build_network_and_shapes("Plain")
    variables = jax.tree.map(lambda leaf: np.full(leaf.shape, 0.5, np.float32), shapes)
    _, unsharded = jax.jit(network)(variables, IMAGE, TRAINING)
    mode = Mode(training=True, axis_name="devices")
    _, sharded = jax.jit(jax.vmap(lambda x: network(variables, x, mode), axis_name="devices"))(
        IMAGE[:, None]
    )
    np.testing.assert_allclose(
        sharded["BatchNorm_0"]["var"], [unsharded["BatchNorm_0"]["var"]] * 2, 1e-5
    )


def test_logits_of_the_wrong_shape_are_rejected():
    network, variables = build_network_and_shapes("Plain", rank=8)
    with pytest.raises(UserError, match=r"\(2, 1, 16, 16, 12\).*\(batch, 1, 16, 16, 4\)"):
        jax.eval_shape(network, variables, IMAGE, Mode())


def test_mode_argument_requires_a_model_subclass():
    with pytest.raises(UserError, match=r"must subclass brats_jax\.api\.Model"):
        build_network_and_shapes("ModeWithoutModel")
    _, variables = build_network_and_shapes("UpgradedModel")
    assert set(variables["params"]) == {"Unit_0", "Dense_0"}  # As stored before the upgrade.


def test_sown_logits_are_rejected_for_training_only():
    with pytest.raises(UserError, match=r"sows 'main_side_logits'.*return a list"):
        build_network_and_shapes("SownLogits")
    network = build_float32_network("SownLogits")
    variables = jax.eval_shape(lambda: network.init(jax.random.key(0), (1, 16, 16)))
    logits, _ = jax.eval_shape(network, variables, IMAGE, Mode())
    assert logits["main"][0].shape == IMAGE.shape


def build_float32_network(name, **options):
    plugin = Plugin(name=f"{__name__}:{name}", options=options)
    return build_network(plugin, {"main": "tissues"}, RELEASES["2021"].scheme, "float32")


def test_flax_batch_norm_excludes_padding():
    """Three devices hold 2, 1 and 0 valid samples. The reference is Flax on those 3 samples."""
    network, rng = build_float32_network("FlaxBatchNorms"), np.random.default_rng(1)
    variables = jax.jit(lambda: network.init(jax.random.key(0), (1, 16, 16)))()
    image = rng.normal(2, 3, (6, 1, 16, 16, 4)).astype(np.float32)

    def compute_loss(params, image, valid_mask=None, axis_name=None):
        mode = Mode(training=True, real=valid_mask, axis_name=axis_name)
        logits, batch_stats = network(variables | {"params": params}, image, mode)
        losses = (logits["main"][0] * image).mean((1, 2, 3, 4))
        return losses.sum(where=valid_mask), batch_stats

    def compute_sharded_loss(params):
        shards = image.reshape(3, 2, *image.shape[1:]), (np.arange(6) < 3).reshape(3, 2)
        losses, batch_stats = jax.vmap(
            lambda x, valid_mask: compute_loss(params, x, valid_mask, "devices"),
            axis_name="devices",
        )(*shards)
        return losses.sum(), jax.tree.map(lambda x: x[-1], batch_stats)

    actual, expected = (
        jax.jit(jax.value_and_grad(function, has_aux=True))(variables["params"])
        for function in (compute_sharded_loss, lambda params: compute_loss(params, image[:3]))
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), actual, expected)


def test_flax_batch_norm_with_an_unknown_batch_axis_is_rejected_with_padding():
    network = build_float32_network("FlaxBatchNorms", batch_axis=1)
    variables = jax.eval_shape(lambda: network.init(jax.random.key(0), (1, 16, 16)))
    mode = TRAINING.replace(real=np.array([True, False]))
    with pytest.raises(UserError, match="BatchNorm_0 cannot exclude padding"):
        jax.eval_shape(network, variables, IMAGE, mode)
    logits, _ = jax.eval_shape(network, variables, IMAGE, mode.replace(may_have_padding=False))
    assert logits["main"][0].shape == IMAGE.shape


def shift_intensity(key, image, labels, *, by):
    return image + by * jax.random.uniform(key), labels + 1


def test_an_extra_augmentation_follows_each_patchs_seed():
    extra = {"mine": ExtraSettings(fn=f"{__name__}:shift_intensity", options={"by": 2})}
    augment, labels = (
        build_augmentation(AugmentSettings(extra=extra)),
        np.zeros((2, 1, 16, 16), int),
    )
    image, changed, _ = augment(IMAGE, labels, TRAINING.seeds)
    single, _, _ = augment(IMAGE[1:], labels[1:], TRAINING.seeds[1:])
    np.testing.assert_array_equal(image[1:], single)
    first, second = (image - IMAGE).mean((1, 2, 3, 4))
    assert 0 < first != second < 2
    assert changed.all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.widht": 8}, "Did you mean 'width'?"),
        ({"model.width": 0}, "width of the model fen_msffn must be greater than or equal to 1"),
        ({"model.norm": "layer"}, "'batch', 'instance' or 'group'"),
        ({"tasks.main.target": "region"}, "Did you mean 'regions'?"),
        ({"tasks.mian.batch": 2}, "Did you mean 'tasks.main'?"),
        ({"augment.flip": (1,)}, "Did you mean 'augment.flips'?"),
        ({"augment.extra.mine": f"{__name__}:shift_intensity"}, "option by of the augmentation"),
        ({"train.steps.more": 1}, "is a value"),
    ],
)
def test_invalid_override_is_named_in_the_error(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        plan_of("fen_msffn", SLICES | overrides)


def test_a_config_that_was_loaded_can_be_changed_and_loaded_again(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from brats_jax.config import load_config\n"
        "def get_config(preset):\n"
        "    config = load_config('recommended:quick')\n"
        "    config.optimizer.schedule = 'polynomial'\n"
        "    return config\n"
    )
    assert load_settings(f"{tmp_path}/mine.py").optimizer.schedule.name == "polynomial"
    assert load_config("recommended:quick").optimizer.schedule == "cosine"
