import json
import os
import runpy
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from support import ROOT

from brats_jax.config import load_settings
from brats_jax.labels import RELEASES
from brats_jax.models.mode import Mode
from brats_jax.models.network import build_network

pytestmark = pytest.mark.slow


def test_the_accelerators_benchmark_at_toy_size(phantoms, tmp_path):
    script, output = ROOT / "experiments/speed/accelerator.py", tmp_path / "results.json"
    options = "--toy", "--parts=candidates", "--convolutions", "--steps=2", f"--data={phantoms}"
    printed = subprocess.check_output(
        [sys.executable, script, *options, f"--output={output}"],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"},
        text=True,
    )
    candidates = json.loads(output.read_text())["candidates"]["recommended"]["jax"]
    assert list(candidates) == ["winograd", "vmap"]
    assert all(result["kernels"] for result in candidates.values())
    fastest = max(candidates, key=lambda name: candidates[name]["train"])
    assert f"{candidates['vmap']['train']:,.1f} (vmap) | {fastest} |" in printed


@pytest.mark.parametrize(
    ("config", "class_name", "shape"),
    [("omnet", "OMNet", (2, 8, 8, 8, 4)), ("fen_msffn", "FenMsffn", (2, 1, 32, 32, 4))],
)
def test_pytorch_baseline_computes_the_same_logits(config, class_name, shape):
    torch = pytest.importorskip("torch")
    torch_models = runpy.run_path(ROOT / "experiments/speed/torch_models.py")
    settings = load_settings(config, {"model.width": 2})
    model = build_network(
        settings.model, settings.targets, RELEASES["2021"].scheme, "float32"
    ).model
    rng = np.random.default_rng(0)
    image = rng.normal(size=shape).astype(np.float32)

    def sample_weights(path, leaf):
        low, high = (0.5, 1) if path[-1].key in ("scale", "variance") else (-0.3, 0.3)
        return rng.uniform(low, high, leaf.shape).astype(np.float32)

    shapes = jax.eval_shape(model.init, jax.random.key(0), image, Mode())
    variables = jax.tree.map_with_path(sample_weights, shapes)
    baseline = torch_models[class_name](2).eval()
    torch_models["load_weights"](baseline, flatten_dict(variables, sep="."))
    with torch.inference_mode():
        outputs = baseline(torch.tensor(image).movedim(-1, 1).squeeze(2))
    for head, expected in jax.jit(model.apply)(variables, image, Mode()).items():
        actual = outputs[head].movedim(1, -1).numpy().reshape(expected.shape)
        np.testing.assert_allclose(actual, expected, atol=1e-3 * abs(expected).max())
