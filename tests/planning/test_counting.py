import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support import plan_of

from brats_jax.errors import UserError
from brats_jax.heads import HEADS
from brats_jax.labels import RELEASES
from brats_jax.models.adapters import wrap_plain_module
from brats_jax.models.contract import Model
from brats_jax.models.network import Network
from brats_jax.planning import counting
from brats_jax.planning.devices import ACCELERATORS, find_accelerator, get_target
from brats_jax.runtime import platform
from brats_jax.train import utilisation

SMALL_UNET = {
    "model": dict(name="unet", width=4, levels=2, rank=3),
    "data.patch": (8, 8, 8),
    "tasks.main.batch": 4,
}
# Multiply-adds of each layer, as voxels * taps * inputs * outputs. The head has three regions.
SMALL_UNET_PRODUCTS = (
    512 * 27 * (4 * 4 + 4 * 4)  # The first level of the encoder.
    + 64 * 27 * (4 * 8 + 8 * 8)  # The bottleneck.
    + 512 * 8 * 4  # The transposed convolution has one tap for each output voxel.
    + 512 * 27 * (8 * 4 + 4 * 4)  # The decoder.
    + 512 * 4 * 3
)


def test_unet_has_the_counts_worked_by_hand():
    plan = plan_of("recommended:demo", SMALL_UNET)
    kernels = 27 * (16 + 16 + 32 + 64 + 32 + 16) + 8 * 8 * 4 + 4 * 3
    norms_and_biases = 2 * (4 + 4 + 8 + 8 + 4 + 4) + 3
    expected = kernels + norms_and_biases, 2 * SMALL_UNET_PRODUCTS, (8, 8, 8)
    assert counting.measure_model(plan.network, (8, 8, 8)) == expected


@pytest.mark.parametrize("overrides", [{}, {"train.remat": True, "train.accumulate": 2}])
def test_step_is_three_forward_passes_of_the_batch(overrides):
    plan = plan_of("recommended:demo", SMALL_UNET | overrides)
    assert utilisation.count_step_flops(plan, plan.phases[0]) == 3 * 4 * 2 * SMALL_UNET_PRODUCTS


def test_folded_pointwise_layers_count_without_their_zeros():
    plan = plan_of("recommended:demo", SMALL_UNET | {"model.folded": True})
    core = SMALL_UNET_PRODUCTS - 512 * 4 * 3 + 512 * 27 * (32 - 4) * 4  # It has 32 inputs.
    full_resolution = 512 * 4 * 64 + 4096 * (4 * 8 + 8 * 3)
    assert counting.count_flops(plan.network, (16, 16, 16)) == 2 * (core + full_resolution)


def test_hypercolumn_counts_as_the_convolution_of_the_concatenation():
    model = {"model.width": 2, "model.levels": 3, "model.fusing_width": 4}
    network = plan_of("fen_msffn:demo", model).network
    encoder = 256 * 9 * (4 * 2 + 3 * 2 * 2) + 64 * 9 * (2 * 4 + 4 * 4) + 16 * 9 * (4 * 8 + 8 * 8)
    fusion = 256 * 9 * ((4 * 2 + 4 + 8) * 4 + 2 * 4 * 4)
    head = 256 * 4 * len(network.model.heads[0].classes)
    assert counting.count_flops(network, (1, 16, 16)) == 2 * (encoder + fusion + head)


def test_users_layers_are_counted():
    class UserModel(nn.Module):
        @nn.compact
        def __call__(self, image):
            x = nn.Conv(6, (3, 3, 3), strides=2, feature_group_count=2)(image)
            matrix = self.param("matrix", nn.initializers.ones, (6, 6))
            x, _ = jax.lax.scan(lambda x, _: (jnp.tanh(x @ matrix), None), x, length=5)
            return nn.Dense(3)(nn.ConvTranspose(7, (2, 2, 2), (2, 2, 2))(x))

    heads = (HEADS["regions"]("main", RELEASES["2021"].scheme),)
    network = Network(wrap_plain_module(UserModel(), heads))
    products = 64 * 27 * 2 * 6 + 5 * 64 * 6 * 6 + 512 * 6 * 7 + 512 * 7 * 3
    assert counting.count_flops(network, (8, 8, 8)) == 2 * products


def test_training_count_binds_the_device_axis_and_masks():
    class PooledModel(Model):
        @nn.compact
        def __call__(self, image, mode):
            if mode.training:
                image -= jax.lax.psum(mode.real.sum(), mode.axis_name)
            return {"main": nn.Dense(3)(image)}

    plan = plan_of("recommended:demo", SMALL_UNET)
    plan = dataclasses.replace(plan, network=Network(PooledModel(plan.network.model.heads)))
    assert utilisation.count_step_flops(plan, plan.phases[0]) == 3 * 4 * 2 * 512 * 4 * 3


def test_strided_network_has_the_count_worked_by_hand():
    model = dict(name="nnunet", width=4, levels=2, strides=((1, 1, 1), (1, 2, 2)))
    model["kernels"] = (1, 3, 3), (3, 3, 3)
    network = plan_of("recommended:demo", {"model": model}).network
    fine = 512 * 9 * (4 * 4 + 4 * 4 + 8 * 4 + 4 * 4) + 512 * (8 * 4 + 4 * 3)
    for name in ("cpu", "cuda"):
        with platform.assume_platform(platform.PLATFORMS[name]):
            flops = counting.count_flops(network, (8, 8, 8))
        assert flops == 2 * (fine + 128 * 27 * (4 * 8 + 8 * 8))


def test_meter_divides_by_the_devices_and_their_peak(monkeypatch):
    plan = plan_of("recommended:demo", SMALL_UNET | {"train.precision": "bfloat16"})
    variables = counting.get_variable_shapes(plan.network, (8, 8, 8))
    meter = utilisation.UtilisationMeter(plan, plan.phases[0], variables)
    expected_tflops = 1000 * 3 * 2 * SMALL_UNET_PRODUCTS / 8 / 1e12
    assert meter.get_metrics(1000)["tflops_per_device"] == pytest.approx(expected_tflops)
    assert "mfu" not in meter.get_metrics(1000)
    monkeypatch.setattr(utilisation, "find_accelerator", lambda kind: ACCELERATORS["h100"])
    assert meter.get_metrics(1000)["mfu"] == pytest.approx(expected_tflops / 989)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA A100-SXM4-40GB", "a100"),
        ("NVIDIA A100 80GB PCIe", "a100-80gb"),
        ("Tesla T4", "t4"),
        ("NVIDIA L4", "l4"),
        ("TPU v5 lite", "v5e"),
        ("TPU v5", "v5p"),
        ("NVIDIA L40", None),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("cpu", None),
    ],
)
def test_device_kind_selects_its_accelerator(kind, name):
    assert find_accelerator(kind) is ACCELERATORS.get(name)


def test_device_name_may_be_typed_freely():
    assert get_target("A100_80GB").capacity_bytes == 0.75 * 79 * 2**30
    assert get_target("16 GB").capacity_bytes == 12 * 2**30
    assert get_target("tpu-v5e").platform.convolution == "native"
    with pytest.raises(UserError, match="Did you mean 'h100'"):
        get_target("h1000")


def test_flops_are_formatted_with_a_unit():
    expected = ["12 FLOP", "1 GFLOP", "1.43 TFLOP"]
    assert [counting.format_flops(n) for n in (12, 999.9e6, 1.428e12)] == expected
