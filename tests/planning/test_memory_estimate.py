import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from support import command, flags, plan_of

from brats_jax.config import load_settings
from brats_jax.errors import UserError
from brats_jax.planning.liveness import estimate_peak_bytes
from brats_jax.planning.memory import MemoryEstimate, find_remedies
from brats_jax.train.memory import explain_memory_errors

SMALL = {
    "model": dict(name="unet", width=8, levels=2, rank=3),
    "augment": {},
    "tasks.main.loss": "cross_entropy",
    "optimizer.name": "adam",
    "data.pool": 0,
}
MATRIX = jax.ShapeDtypeStruct((64, 64), jnp.float32)
MATRIX_BYTES = 4 * 64 * 64
CASES = [SimpleNamespace(shape=(32, 32, 32))]


def trace_peak(function, *arguments):
    return estimate_peak_bytes(jax.make_jaxpr(function)(*arguments).jaxpr)


def test_only_unfused_arrays_take_memory():
    assert trace_peak(lambda x: jnp.tanh(2 * x + 1).sum(), MATRIX) == 0
    assert trace_peak(lambda x: jnp.tanh(2 * x + 1) @ x, MATRIX) == 2 * MATRIX_BYTES
    assert trace_peak(lambda x: x @ x @ x @ x @ x, MATRIX) == 2 * MATRIX_BYTES


def test_peak_is_near_the_compilers_and_falls_with_remat():
    def apply_block(x, weights):
        for _ in range(4):
            x = jax.nn.relu(x @ weights)
        return x

    def make_gradient(block):
        return jax.grad(lambda w, x: block(block(block(block(x, w), w), w), w).sum())

    arguments = MATRIX, jax.ShapeDtypeStruct((4096, 64), jnp.float32)
    peak = trace_peak(make_gradient(apply_block), *arguments)
    compiled = jax.jit(make_gradient(apply_block)).lower(*arguments).compile()
    assert peak == pytest.approx(compiled.memory_analysis().temp_size_in_bytes, rel=0.5)
    assert trace_peak(make_gradient(jax.checkpoint(apply_block)), *arguments) < 0.6 * peak


@pytest.mark.parametrize(
    ("capacity", "expected"),
    [
        (70, [({"train.remat": True}, 1), ({"train.accumulate": 2}, 1), ({"data.pool": 4}, 1)]),
        (52, [({"train.accumulate": 4}, 1), ({"train.spatial_partitions": 4}, 4)]),
        (42, [({"train.remat": True, "train.accumulate": 4}, 1)]),
        (5, []),
    ],
)
def test_remedies_are_the_smallest_that_fit(capacity, expected):
    def estimate(overrides, device_count):
        divisor = 1 + overrides.get("train.remat", 0)
        divisor *= overrides.get("train.accumulate", 1)
        divisor *= overrides.get("train.spatial_partitions", 1)
        return MemoryEstimate(2, 64 // divisor, overrides.get("data.pool", 32), 0, capacity)

    remedies = find_remedies(load_settings("recommended:quick"), 1, 32, estimate)
    assert [remedy[:2] for remedy in remedies[: len(expected) or None]] == expected
    assert all(remedy.device_memory_bytes <= capacity for remedy in remedies)


def test_plans_advice_makes_the_config_fit(tmp_path, capsys):
    def run_plan(overrides):
        config = flags("recommended:full", SMALL | {"tasks.main.batch": 8} | overrides)
        assert command("plan", *config, "--device=4gb", f"--output={tmp_path}/plan.json") == 0
        return json.loads((tmp_path / "plan.json").read_text())

    result = run_plan({"train.validation_losses": 0, "data.pool": 4})
    assert not result["fits"]
    assert result["device_memory_bytes"] == sum(result["memory_bytes"].values()) > 3 * 2**30
    assert "--config.train.accumulate=" in capsys.readouterr().out
    remedy = result["remedies"][0]
    after = run_plan({"train.validation_losses": 0, "data.pool": 4} | remedy["overrides"])
    assert after["fits"]
    assert after["device_memory_bytes"] == remedy["device_memory_bytes"]
    assert after["flops_per_step"] == result["flops_per_step"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device=h10"], "Did you mean 'h100'"),
        (["--device_count=0"], "got 0"),
        (["--device=t4", "--config.train.spatial_partitions=2"], "must divide --device_count (1)"),
        ([f"--output={__file__}"], "not an unmodified output of plan"),
    ],
)
def test_plan_refuses_mistakes(arguments, message, capsys):
    assert command("plan", "--config=recommended", *arguments) == 2
    assert message in capsys.readouterr().err


def test_allocation_failure_gives_advice():
    plan = plan_of("recommended:demo", SMALL | {"tasks.main.batch": 1})
    with pytest.raises(UserError, match="ran out of memory"), explain_memory_errors(plan, CASES):
        jnp.ones(2**46).block_until_ready()
    with pytest.raises(RuntimeError, match="other"), explain_memory_errors(plan, CASES):
        raise RuntimeError("other")


def test_step_far_beyond_the_physical_memory_is_refused():
    plan = plan_of(
        "recommended:demo", SMALL | {"data.patch": (512, 512, 512), "tasks.main.batch": 8}
    )
    with pytest.raises(UserError, match="would run out of"), explain_memory_errors(plan, CASES):
        pytest.fail("Training started.")
