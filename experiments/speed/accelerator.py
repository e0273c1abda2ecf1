"""Times each candidate implementation on an accelerator beside PyTorch, and checks correctness.

    pip install -e ".[peers]"   # Without PyTorch, the baselines are left out.
    python experiments/speed/accelerator.py --data=DIRECTORY --output=results.json

It uses one device, and rewrites `--output` after each result. `--toy` rehearses it on a CPU.
"""

import argparse
import importlib.util
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from accelerator_checks import list_checks
from accelerator_table import format_results
from measure import (
    ALL_TASKS,
    COMMAND,
    SCRIPT_DIRECTORY,
    describe_machine,
    get_forward_shape,
    time_prediction,
    time_training,
    write_case_table,
)
from side_by_side import Candidate, run_candidates

from brats_jax.config import load_settings
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.runs.metrics import read_metrics
from brats_jax.runtime import platform

# The networks of one group compile together, and must fit in the device's memory together.
GROUPS = ("omnet", "fen_msffn"), ("nnunet", "recommended")
PARTS = "candidates", "commands", "checks"
CONVOLUTIONS = "widened", "blocked", "native"
TORCH_SETTINGS = "channels_first", "channels_last", "channels_last+compile"
TOY = {
    "model.width": 2,
    "model.levels": 2,
    "data.patch": (8, 8, 8),
    "predict.tile": (16, 16, 16),
    "augment": {"flips": (0,)},
}


def get_overrides(network: str, args: argparse.Namespace) -> dict[str, Any]:
    overrides = TOY if args.toy else ALL_TASKS if network == "omnet" else {}
    return overrides | ({"data.patch": tuple(args.patch)} if args.patch else {})


def list_candidates(network: str, args: argparse.Namespace) -> Iterator[tuple[Any, Candidate]]:
    """Yields each candidate for `network` with its (network, side, name), the default first."""
    overrides, steps = get_overrides(network, args), f"--steps={args.steps}"
    script = SCRIPT_DIRECTORY / "jax_candidate.py"
    command = [script, network, repr(overrides), f"--data={args.data}", steps]
    for name in dict.fromkeys([platform.get_expected().convolution, *args.convolutions]):
        yield (network, "jax", name), Candidate(command, {"BRATS_CONVOLUTION": name})
    if network == "recommended":
        yield (network, "jax", "vmap"), Candidate([*command, "--vmap_augmentation"])
        return
    settings = load_settings(network, overrides)
    sizes = [f"--batch={sum(task.batch for task in settings.tasks.values())}", steps]
    sizes += [f"--width={settings.model.options['width']}", "--patch", *settings.data.patch]
    sizes += ["--forward_shape", *get_forward_shape(settings)]
    for setting in args.torch_settings:
        command = [SCRIPT_DIRECTORY / "torch_baseline.py", "candidate", network, setting, *sizes]
        yield (network, "torch", setting), Candidate(command)


def time_commands(args: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, str]]:
    """Yields rows for `train` and `predict` with `recommended:full`."""
    run = scratch / "timed"
    overrides = get_overrides("recommended", args) | {"train.log_every": 2 * args.steps}
    training = time_training("recommended", overrides | {"data.fold": "all"}, args.data, run)
    yield "train with recommended, samples/s", f"{training.samples_per_second:.1f}"
    if mfu := read_metrics(run)[2].get("mfu"):
        yield "Its fraction of the peak FLOP rate", f"{mfu:.1%}"
    yield "Its input wait", f"{training.input_wait:.1%}"
    yield "Its time to the first step, s", f"{training.start_seconds:.1f}"
    table = write_case_table(find_cases(args.data), args.cases, scratch / "cases.csv")
    command = *COMMAND, "predict", f"--run={run}", f"--data={table}", "--postprocess=none"
    time_prediction(command, run / "compiling")
    timing = time_prediction(command, run / "predictions")
    yield "predict with its flips, file to file, s per case", f"{timing.seconds_per_case:.3f}"
    yield "Its time to the first file, s", f"{timing.first_seconds:.1f}"


def run_checks(args: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, str]]:
    """Yields each check's title and result, running one on each core."""
    checks = list_checks(args.data, scratch, TOY if args.toy else {})
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        futures = {title: executor.submit(check) for title, check in checks.items()}
        for title, future in futures.items():
            yield title, f"FAILED: {error}" if (error := future.exception()) else future.result()


def run_benchmark(args: argparse.Namespace, scratch: Path) -> Iterator[Mapping[str, Any]]:
    """Yields all results so far, after each new one."""
    start_time = time.perf_counter()
    results: dict[str, Any] = {"machine": describe_machine(), "candidates": {}, "rows": {}}
    for group in GROUPS if "candidates" in args.parts else ():
        networks = [name for name in group if name in args.only]
        results["candidates"] |= {name: {"jax": {}, "torch": {}} for name in networks}
        candidates = dict(item for name in networks for item in list_candidates(name, args))
        for (network, side, name), result in run_candidates(candidates):
            results["candidates"][network][side][name] = result
            if "error" in result:
                results["rows"][f"{network} with {name}"] = f"FAILED: {result['error']}"
            yield results
    for part, list_rows in {"commands": time_commands, "checks": run_checks}.items():
        for title, value in list_rows(args, scratch) if part in args.parts else ():
            results["rows"][title] = value
            yield results
    results["rows"]["This benchmark, minutes"] = f"{(time.perf_counter() - start_time) / 60:.1f}"
    yield results


def main(argv: Sequence[str]) -> None:
    networks = [name for group in GROUPS for name in group]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a few labelled NIfTI cases")
    parser.add_argument("--output", type=Path, default="accelerator.json")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", nargs="+", choices=networks, default=networks)
    parser.add_argument("--convolutions", nargs="*", default=CONVOLUTIONS)
    parser.add_argument("--twins", dest="torch_settings", nargs="*", default=TORCH_SETTINGS)
    parser.add_argument("--steps", type=int, default=20, help="in each timed interval")
    parser.add_argument("--patch", type=int, nargs=3, help="a smaller one to train on, for a CPU")
    parser.add_argument("--cases", type=int, default=40, help="to predict")
    parser.add_argument("--toy", action="store_true", help="only a tiny `recommended`")
    args = parser.parse_args(argv)
    if args.toy:
        args.only = ["recommended"]
    if not importlib.util.find_spec("torch"):
        args.torch_settings = []
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    with tempfile.TemporaryDirectory() as scratch:
        for results in run_benchmark(args, Path(scratch)):
            args.output.write_text(json.dumps(results, indent=1))
    print(format_results(results))
    sys.exit(any(value.startswith("FAILED") for value in results["rows"].values()))


if __name__ == "__main__":
    main(sys.argv[1:])
