"""Trains or predicts with a PyTorch baseline, in one of its settings. `benchmark.py` runs this.

Training gets its batch for free, already on the device. Prediction shares our reading, tiling,
skipping of empty tiles, fusion and writing, so that only the network differs.
"""

import argparse
import json
import os
import resource
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from side_by_side import measure_in_turn
from torch.nn import functional
from torch_models import FenMsffn, NNUNet, OMNet, load_weights

from brats_jax.config import load_settings
from brats_jax.data.grids import get_box_shape
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.data.parallel import map_cases
from brats_jax.data.scans import read_scan
from brats_jax.labels import BACKGROUND, ENHANCING, OUTSIDE_BRAIN, RELEASES
from brats_jax.predict.outputs import PredictionWriter

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCHEMA = RELEASES["2021"].scheme
CLASSES = {2: (BACKGROUND, ENHANCING), 4: SCHEMA.tissues, 5: (*SCHEMA.tissues, OUTSIDE_BRAIN)}
MODELS = {"omnet": OMNet, "fen_msffn": FenMsffn, "nnunet": NNUNet}
torch.backends.cudnn.benchmark = True


def build_model(
    args: argparse.Namespace, *, training: bool = False
) -> tuple[torch.nn.Module, Callable[[torch.Tensor], Any]]:
    model = MODELS[args.network](args.width)
    if args.weights:
        load_weights(model, np.load(args.weights))
    layout = model.layout if "channels_last" in args.setting else torch.contiguous_format
    model.to(DEVICE, memory_format=layout).train(training)
    forward = torch.compile(model, dynamic=False) if "compile" in args.setting else model

    def apply(x: torch.Tensor) -> Any:
        x = x.movedim(-1, 1).float()
        x = x[:, :, 0] if args.network == "fen_msffn" else x
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            return forward(x.contiguous(memory_format=layout))

    return model, apply


def compute_loss(network: str, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Returns the cross-entropy of one head, or for nnU-Net the Dice and binary cross-entropy."""
    if network != "nnunet":
        return functional.cross_entropy(logits.float(), labels[: len(logits)])
    stride = labels.shape[1] // logits.shape[2]
    targets = labels[:, None, ::stride, ::stride, ::stride].float().expand(logits.shape)
    logits, axes = logits.float(), (2, 3, 4)
    probabilities = logits.sigmoid()
    dice = 2 * (probabilities * targets).sum(axes) / (probabilities + targets).sum(axes)
    return (functional.binary_cross_entropy_with_logits(logits, targets) - dice.mean()) / stride


def make_rate_timer(
    args: argparse.Namespace, job: str, shape: Sequence[int]
) -> Callable[[], float]:
    """Compiles `job` for batches of `shape`. Returns a function that measures its samples/s."""
    model, apply = build_model(args, training=job == "train")
    x = torch.randn(*shape, 4, device=DEVICE)
    labels = torch.randint(2, x.shape[:-1], device=DEVICE).squeeze(1)
    if args.network == "fen_msffn":
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.99, weight_decay=5e-4, fused=True)

    def run_step() -> None:
        if job == "forward":
            with torch.inference_mode():
                apply(x)
            return
        optimizer.zero_grad()
        sum(compute_loss(args.network, y, labels) for y in apply(x).values()).backward()
        if args.network == "nnunet":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 12)
        optimizer.step()

    def time_steps(step_count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(step_count):
            run_step()
        torch.get_device_module(DEVICE).synchronize()
        return time.perf_counter() - start_time

    time_steps(1)
    return lambda: len(x) * args.steps / min(time_steps(args.steps) for _ in range(2))


def write_rate(args: argparse.Namespace) -> None:
    """Writes the samples per second and peak GB of training, or of the forward pass alone."""
    speed = make_rate_timer(args, args.job, (args.batch, *args.patch))()
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    memory = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else host
    args.output.write_text(json.dumps([speed, memory / 1e9]))


def run_as_candidate(args: argparse.Namespace) -> None:
    """Reports the samples per second of training and of the forward pass to `accelerator.py`."""
    shapes = {"train": (args.batch, *args.patch), "forward": args.forward_shape}
    timers = {job: make_rate_timer(args, job, shape) for job, shape in shapes.items()}
    torch.cuda.empty_cache()  # The other candidates share the device until this one's turn.
    measure_in_turn(lambda: {job: measure_rate() for job, measure_rate in timers.items()})


@torch.inference_mode()
def predict(args: argparse.Namespace) -> None:
    """Runs the PyTorch network in the package's pipeline, which hands it tiles without a copy."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    from brats_jax.inference.fusion import fuse_heads
    from brats_jax.inference.padded_volume import load_scan
    from brats_jax.inference.prediction import Prediction
    from brats_jax.inference.tiles import Tiling, predict_tiles
    from brats_jax.predict.segmentation import SegmentedCase

    (_, apply), options = build_model(args), load_settings(args.network).predict
    mesh = jax.sharding.Mesh(jax.local_devices()[:1], "tiles")

    def read(case: Any) -> Any:
        return load_scan(
            read_scan(case, SCHEMA.sequences, with_ground_truth=False), SCHEMA.sequences, 1.0
        )

    def probabilities(volume: Any) -> jax.Array:
        tiling = Tiling.from_settings(
            options, get_box_shape(volume.box), volume.foreground.shape, (1, 16, 16), 1
        )
        margins = np.subtract(tiling.tile, tiling.output_size) // 2
        centre = [slice(m, m + n) for m, n in zip(margins, tiling.output_size, strict=True)]

        def forward(tiles: jax.Array) -> dict[str, jax.Array]:
            outputs = {}
            for head, logits in apply(torch.from_dlpack(tiles)).items():
                logits = logits.movedim(1, -1).reshape(len(tiles), *tiling.tile, -1)[:, *centre]
                merge = torch.tensor(
                    SCHEMA.build_merge_matrix(CLASSES[logits.shape[-1]]), device=DEVICE
                )
                p = logits.float().softmax(-1) @ merge
                outputs[head] = jax.dlpack.from_dlpack(p.movedim(-1, 1).contiguous())
            return outputs

        heads = predict_tiles(forward, volume, volume.foreground, tiling, args.batch, mesh)
        return (
            heads["main"]
            if "main" in heads
            else fuse_heads(lambda n, _: heads[n], volume.foreground, SCHEMA)
        )

    for case, (volume, transform) in map_cases(read, find_cases(args.data), "PyTorch"):
        prediction = Prediction.from_probabilities(volume, SCHEMA, probabilities(volume))
        labels = transform.restore_labels(prediction.fetch_labels())
        PredictionWriter(args.output).write_case(SegmentedCase(case, transform, prediction, labels))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["train", "forward", "predict", "candidate"])
    parser.add_argument("network", choices=MODELS)
    parser.add_argument("setting", help="words joined by +, of: channels_last, compile")
    for name in ("width", "batch", "steps"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--patch", type=int, nargs=3)
    parser.add_argument("--forward_shape", type=int, nargs=4)
    for name in ("weights", "data", "output"):
        parser.add_argument(f"--{name}", type=Path)
    arguments = parser.parse_args()
    {"predict": predict, "candidate": run_as_candidate}.get(arguments.job, write_rate)(arguments)
