"""`recommended:full` lowered for a TPU at its real size, from shapes alone."""

import math
import re
import types

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from support import plan_of

from brats_jax.data.sampling import PatchCoordinates
from brats_jax.inference import fusion, predictors, tiles
from brats_jax.inference.padded_volume import DEFAULT_PADDED_SHAPE
from brats_jax.runtime import platform
from brats_jax.train.input.pool import Pool
from brats_jax.train.input.warping import Volumes
from brats_jax.train.objective import DEVICE_AXIS
from brats_jax.train.state import TrainState

pytestmark = pytest.mark.slow

IMAGE = jax.ShapeDtypeStruct((*DEFAULT_PADDED_SHAPE, 4), np.float16)
POOL = Volumes(
    jax.ShapeDtypeStruct((64, *IMAGE.shape), np.float16),
    jax.ShapeDtypeStruct((64, *DEFAULT_PADDED_SHAPE), np.uint8),
)
POOL_BYTES = 2 * POOL.image.size


@pytest.fixture(autouse=True)
def assume_tpu(winograd):
    with platform.assume_platform(platform.Platform()):
        yield


def find_max_tensor_bytes(function, *arguments):
    """Lowers `function` for a TPU, where it must not call the host."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    assert "callback" not in text
    return max(
        math.prod(map(int, shape.split("x"))) * math.ceil(int(bits) / 8)
        for shape, bits in set(re.findall(r"tensor<([\dx]+)x[a-z]+(\d+)>", text))
    )


def get_variable_shapes(plan):
    return jax.eval_shape(lambda: plan.network.init(jax.random.key(0), plan.settings.data.patch))


def test_the_input_has_no_tensor_larger_than_the_pool():
    plan, case = (
        plan_of("recommended:full"),
        types.SimpleNamespace(image=IMAGE, shape=DEFAULT_PADDED_SHAPE),
    )
    sampler = plan.build_sampler([case] * 64)
    pool = Pool(sampler, plan.settings.augment, Mesh(jax.devices()[:1], DEVICE_AXIS))
    indices, points = np.zeros((1, 1, 4), np.int32), np.zeros((1, 1, 4, 3), np.int32)
    coordinates = PatchCoordinates(
        indices, points, np.uint32(indices), indices == 0, indices, points
    )

    def extract_patches(volumes):
        pool.volumes = volumes
        return pool.extract_patches(coordinates)

    assert find_max_tensor_bytes(extract_patches, POOL) == POOL_BYTES


@pytest.mark.parametrize(("device_count", "partition_count"), [(1, 1), (8, 4)])
def test_the_step_has_no_tensor_larger_than_the_pool(device_count, partition_count):
    plan = plan_of(
        "recommended:full",
        {"train.spatial_partitions": partition_count, "train.average_weights": 0.0},
    )
    phase, variables = plan.phases[-1], get_variable_shapes(plan)
    state = TrainState(
        **variables, optimizer=jax.eval_shape(plan.optimizer.init, variables["params"])
    )
    rows, patch = (
        (device_count, 1, phase.count_rows_per_device(device_count)),
        plan.settings.data.patch,
    )
    batch = {
        "image": jax.ShapeDtypeStruct((*rows, *patch, 4), np.float16),
        "labels": jax.ShapeDtypeStruct((*rows, *patch), np.uint8),
        "seeds": np.zeros(rows, np.uint32),
        "real": np.ones(rows, bool),
    }
    step = plan.map_step(
        plan.build_step(phase, device_count), donate=True, devices=jax.devices()[:device_count]
    )
    assert find_max_tensor_bytes(step, state, batch, np.float32(0)) < POOL_BYTES


def test_prediction_has_no_tensor_larger_than_the_pool():
    plan, shape = plan_of("recommended:full"), DEFAULT_PADDED_SHAPE
    network, mesh = plan.network, Mesh(jax.devices()[:1], "tiles")
    tiling = tiles.Tiling.from_settings(
        plan.settings.predict, shape, shape, network.model.multiple, 1
    )
    forward = predictors.build_forward(network, ("main",), tiling.output_size, mesh)
    origins = np.zeros((1, 3), np.int32)

    def predict_labels(variables, image):
        inputs = tiles._extract_tiles(tiles._pad_for_tiles(image, tiling), origins, tiling)
        total = jax.numpy.zeros((4, *np.add(shape, 2 * np.array(tiling.border))))
        total = tiles._add_outputs(total, forward(variables, inputs)["main"], origins, tiling)
        probabilities = tiles._normalise_total(total, image.any(-1), tiling)
        return fusion.choose_labels(probabilities, network.schema)

    assert find_max_tensor_bytes(predict_labels, get_variable_shapes(plan), IMAGE) < POOL_BYTES
