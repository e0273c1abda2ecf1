"""A step with each patch split along its depth, against the same step on one device."""

import dataclasses
import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import command, finish, flags, plan_of
from test_fault_tolerance import start_two_processes
from test_step import assert_close

from brats_jax.config import load_settings
from brats_jax.config.loss_settings import TermSettings
from brats_jax.config.schema import Plugin
from brats_jax.errors import UserError
from brats_jax.labels import IGNORE_INDEX, RELEASES
from brats_jax.losses.terms import LOSS_FUNCTIONS
from brats_jax.runs.checkpoints import flatten_state, load_latest
from brats_jax.train.padding import describe_padding
from brats_jax.train.plan import make_plan

pytestmark = pytest.mark.slow

COMMON = {"tasks.main.batch": 4, "optimizer.name": "sgd", "data.patch": (32, 8, 8)}
NO_AUGMENTATION = {"augment": {}}


class PlainNet(nn.Module):
    """Flax's own layers, as in a user's model."""

    classes: int

    @nn.compact
    def __call__(self, image, training):
        x = nn.Conv(2, (5, 3, 3), strides=2, use_bias=False)(image)
        x = nn.relu(nn.BatchNorm(use_running_average=not training)(x))
        x = nn.ConvTranspose(self.classes, (2, 2, 2), strides=(2, 2, 2))(x)
        return nn.avg_pool(x, (3, 1, 1), padding="SAME")


def compute_roughness(v):
    """A user's loss that compares neighbouring slices."""
    return v.mean(jnp.diff(v.p, axis=1, prepend=0.0) ** 2).mean()


def load_recommended():
    return load_settings("recommended", COMMON | {"model.width": 2, "model.levels": 3})


def load_model(name, **options):
    settings = load_settings("recommended", COMMON | NO_AUGMENTATION)
    return dataclasses.replace(settings, model=Plugin(name=name, options=options))


def load_every_loss():
    settings = load_model(f"{__name__}:PlainNet")
    terms = {name: TermSettings(fn=name) for name in LOSS_FUNCTIONS}
    terms["roughness"] = TermSettings(fn=f"{__name__}:compute_roughness")
    task = dataclasses.replace(settings.tasks["main"], loss=terms)
    return dataclasses.replace(settings, tasks={"main": task})


SETTINGS = {
    "recommended": load_recommended,
    "every_loss": load_every_loss,
    "nnunet": lambda: load_model(
        "nnunet",
        width=2,
        levels=3,
        residual=True,
        encoder_blocks=(1,),
        decoder_blocks=(1,),
        kernels=((1, 3, 3), (3, 3, 3)),
    ),
    "segresnet": lambda: load_model(
        "segresnet", width=4, encoder_blocks=(1, 1), decoder_blocks=(1,)
    ),
}


def make_batch(settings, replica_count, partition_count):
    """The same patches for any layout. Their lesions span several partitions."""
    rng, shape = np.random.default_rng(0), (settings.tasks["main"].batch, *settings.data.patch)
    labels = rng.integers(1, 4, shape) * (
        rng.random(shape) < np.c_[[0, 0.05, 0.1, 0.2]][..., None, None]
    )
    labels[-1, 5:11] = IGNORE_INDEX
    patches = {
        "image": rng.normal(size=(*shape, 4)).astype(np.float16),
        "labels": labels.astype(np.uint8),
        "seeds": np.arange(shape[0], dtype=np.uint32),
        "real": np.ones(shape[0], bool),
    }
    return {
        name: x.reshape(replica_count, 1, -1, *x.shape[1:]).repeat(partition_count, 0)
        for name, x in patches.items()
    }


@functools.cache
def run_step(name, device_count=1, partition_count=1):
    """Returns the state and the metrics after one step, and the compiled step."""
    settings = SETTINGS[name]()
    train = dataclasses.replace(settings.train, spatial_partitions=partition_count)
    plan = make_plan(dataclasses.replace(settings, train=train), RELEASES["2021"].scheme)
    step = plan.build_step(plan.phases[-1], device_count)
    mapped = plan.map_step(step, donate=False, devices=jax.devices()[:device_count])
    batch = make_batch(settings, device_count // partition_count, partition_count)
    arguments = plan.create_state(), batch, np.float32(0.1)
    compiled = mapped.lower(*arguments).compile()
    return flatten_state(compiled(*arguments)), compiled


@pytest.mark.parametrize(
    ("name", "device_count", "partition_count"),
    [
        ("recommended", 4, 4),
        ("recommended", 8, 8),  # The coarsest level has only 4 slices.
        ("every_loss", 4, 2),
        ("every_loss", 8, 8),
        ("nnunet", 8, 4),
        ("segresnet", 8, 4),
    ],
)
def test_a_partitioned_step_equals_one_devices(name, device_count, partition_count):
    expected, _ = run_step(name)
    actual, _ = run_step(name, device_count, partition_count)
    assert_close(expected, actual, 1e-4)


@pytest.mark.parametrize(
    ("name", "device_count"), [("recommended", 4), ("nnunet", 8), ("segresnet", 8)]
)
def test_the_devices_exchange_only_halos_and_sums(name, device_count):
    state, compiled = run_step(name, device_count, 4)
    collectives = re.findall(
        r"= (.*?) (all-[\w-]+|collective-[\w-]+|reduce-scatter)\(", compiled.as_text()
    )
    assert {kind for _, kind in collectives} == {"collective-permute", "all-reduce"}
    max_size = 2 * max(array.size for array in state.values())  # A folded kernel is expanded.
    for result, kind in collectives:
        for text in re.findall(r"\[([\d,]+)\]", result):
            shape = [int(size) for size in text.split(",")]
            if kind == "all-reduce":
                assert np.prod(shape) <= max_size, result
            else:
                assert len(shape) < 5 or shape[1] <= 2, (
                    result
                )  # A stride widens the halo to two slices.


def test_four_partitions_need_under_a_third_of_the_memory():
    single, partitioned = (
        run_step("recommended", count, count)[1].memory_analysis().temp_size_in_bytes
        for count in (1, 4)
    )
    assert 3 * partitioned < single


def test_the_recommended_batch_fills_16_devices():
    phases = plan_of("recommended:full", {"train.spatial_partitions": 4}).phases
    assert describe_padding(phases, 16) is None
    assert "This batch fits 16 of them" in describe_padding(phases, 32)
    with pytest.raises(UserError, match=r"spatial_partitions \(4\) .* number of devices \(6\)"):
        describe_padding(phases, 6)
    with pytest.raises(UserError, match=r"spatial_partitions \(2\) .* data.patch \(1\)"):
        load_settings("unet2d", {"train.spatial_partitions": 2})


def test_two_processes_share_each_patch_and_the_run_resumes_without_partitions(phantoms, tmp_path):
    overrides = {
        "model": {"name": "unet", "rank": 3, "width": 2, "levels": 2},
        "augment": {},
        "optimizer": {"name": "sgd", "rate": 0.1, "schedule": "constant"},
        "data": {"patch": (8, 8, 8), "fold": "all", "pool": 2},
        "train": {"log_every": 1, "average_weights": 1.0},
    }

    def list_arguments(name, steps, partition_count):
        layout = {"train.steps": steps, "train.spatial_partitions": partition_count}
        config = flags("recommended:demo", overrides | layout)
        return "train", *config, f"--data={phantoms}", f"--workdir={tmp_path / name}"

    for process in start_two_processes(*list_arguments("resumed", 2, 2)):
        finish(process)
    for name in ("resumed", "reference"):
        assert command(*list_arguments(name, 4, 1)) == 0
    actual, expected = (load_latest(tmp_path / name).arrays for name in ("resumed", "reference"))
    assert actual["averaging.count"] == 4
    assert_close(actual, expected)
