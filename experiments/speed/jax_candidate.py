"""Times one candidate's training step and forward pass. `accelerator.py` runs this."""

import argparse
import ast
import contextlib
import itertools
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from measure import get_forward_shape
from side_by_side import measure_in_turn

from brats_jax.config import load_settings
from brats_jax.data.cache import cache_cases
from brats_jax.data.layouts.discovery import find_cases, select_labelled_cases
from brats_jax.inference.predictors import build_forward, replicate_variables
from brats_jax.runtime import startup
from brats_jax.train.input import augment, loader, pool
from brats_jax.train.plan import TrainingPlan, make_plan
from brats_jax.train.step_timing import make_step_timer

TRACED_STEPS = 3
KERNEL_COUNT = 12


def find_slowest_kernels(trace: Path) -> list[tuple[str, float]]:
    """Returns the slowest kernels in `trace` with their ms per step. On a CPU, XLA's operations."""
    planes = list(jax.profiler.ProfileData.from_file(str(next(trace.rglob("*.xplane.pb")))).planes)
    lines = [line for plane in planes for line in plane.lines]
    events = [event for line in lines if line.name.startswith("Stream") for event in line.events]
    if not events:
        events = [e for line in lines for e in line.events if "hlo_op" in dict(e.stats)]
    totals = Counter[str]()
    for event in events:
        if not event.name.startswith(("while", "call")):  # These only hold others.
            totals[event.name] += event.duration_ns
    return [(name, ns / 1e6 / TRACED_STEPS) for name, ns in totals.most_common(KERNEL_COUNT)]


def make_forward_timer(plan: TrainingPlan) -> Callable[[int], float]:
    """Compiles the forward pass of `predict`, on every device. Returns `call_count -> seconds`."""
    network, (tile_count, *tile) = plan.network, get_forward_shape(plan.settings)
    mesh, variables = replicate_variables(plan.create_state().variables)
    tiles = jnp.ones((mesh.size * tile_count, *tile, len(network.schema.sequences)))
    heads = tuple(head.name for head in network.model.heads)
    output_size = plan.settings.predict.output_size or tuple(tile)
    forward = build_forward(network, heads, output_size, mesh, as_logits=True)

    def time_calls(call_count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(call_count):
            logits = forward(variables, tiles)
        jax.block_until_ready(logits)
        return time.perf_counter() - start_time

    time_calls(1)
    return time_calls


def main(args: argparse.Namespace) -> None:
    settings = load_settings(args.config, args.overrides)
    startup.configure_jax(batch_size=settings.microbatch_gcd)
    if args.vmap_augmentation:
        augment.map_samples = pool.map_samples = lambda f, *batches: jax.vmap(f)(*batches)
    cases = select_labelled_cases(find_cases(args.data), args.data)
    plan = make_plan(settings, cases[0].release.scheme)
    phase, cached = plan.phases[-1], cache_cases(cases, plan.network.schema, settings.data.spacing)
    loaded = loader.load_batches(plan.build_sampler(cached), phase, range(2**20), settings.augment)
    resident_batch, source = next(loaded), loaded

    def read_batches() -> Iterator[Any]:
        while True:
            yield next(source)

    time_steps, time_calls = make_step_timer(plan, read_batches()), make_forward_timer(plan)

    def measure_rate(timer: Callable[[int], float], batch_size: int) -> float:
        return batch_size * args.steps / statistics.median(timer(args.steps) for _ in range(3))

    def measure() -> dict[str, Any]:
        nonlocal source
        result = {"train": measure_rate(time_steps, phase.batch_size)}
        with tempfile.TemporaryDirectory() as trace:
            with jax.profiler.trace(trace):
                time_steps(TRACED_STEPS)
            kernels = find_slowest_kernels(Path(trace))
        source = itertools.repeat(resident_batch)
        return result | {
            "resident": measure_rate(time_steps, phase.batch_size),
            "forward": measure_rate(
                time_calls, jax.device_count() * get_forward_shape(settings)[0]
            ),
            "kernels": kernels,
        }

    with contextlib.closing(loaded):
        measure_in_turn(measure)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", type=ast.literal_eval)
    parser.add_argument("--data", required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--vmap_augmentation", action="store_true")
    main(parser.parse_args())
