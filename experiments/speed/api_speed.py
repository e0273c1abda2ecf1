"""Times training by the command and through the API, each in a new process with no XLA_FLAGS.

python experiments/speed/api_speed.py --config=recommended:quick --data=BRATS --steps=60
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

INTERVAL_COUNT = 4  # The first has the compilation, and is left out.
MODES = "command", "api.train", "own loop", "api.train, JAX started", "own loop, JAX started"


def get_overrides(steps: int) -> dict[str, object]:
    """Returns the overrides of a run of `steps` steps that does not validate."""
    return {"train.steps": steps, "train.log_every": steps // INTERVAL_COUNT, "data.fold": "all"}


def run_api(args: argparse.Namespace) -> None:
    """Trains in the mode `args.child`, and leaves `metrics.jsonl` in `args.workdir`."""
    import jax

    from brats_jax import api

    if "started" in args.child:
        jax.devices()
    overrides = get_overrides(args.steps)
    if args.child.startswith("api.train"):
        api.train(args.config, args.data, workdir=args.workdir, overrides=overrides)
        return
    dataset = api.load_dataset(args.config, args.data, overrides=overrides)
    model = api.build_model(dataset)
    state, train_step = api.create_train_state(model), api.make_train_step(model)
    lines, sample_count, start_time = [], 0, time.perf_counter()
    for step, batch in enumerate(api.make_batches(dataset), start=1):
        state, metrics = train_step(state, batch)
        sample_count += len(batch["image"])
        if step % overrides["train.log_every"] == 0:
            loss = float(metrics["loss"])
            rate = sample_count / (time.perf_counter() - start_time)
            lines.append(json.dumps({"samples_per_second": rate, "last_loss": loss}))
            sample_count, start_time = 0, time.perf_counter()
    Path(args.workdir, "metrics.jsonl").write_text("\n".join(lines))


def time_mode(mode: str, args: argparse.Namespace) -> str:
    """Returns the table row of `mode`: its median rate, its process's seconds and its last loss."""
    flags = [f"--config={args.config}", f"--data={args.data}"]
    if mode == "command":
        overrides = [f"--config.{key}={x}" for key, x in get_overrides(args.steps).items()]
        arguments = ["-m", "brats_jax.train", *flags, *overrides]
    else:
        arguments = [__file__, *flags, f"--steps={args.steps}", f"--child={mode}"]
    environment = {key: value for key, value in os.environ.items() if key != "XLA_FLAGS"}
    with tempfile.TemporaryDirectory() as workdir:
        command, start_time = [sys.executable, *arguments, f"--workdir={workdir}"], time.time()
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
        seconds = time.time() - start_time
        lines = [*map(json.loads, Path(workdir, "metrics.jsonl").read_text().splitlines())]
    rate = statistics.median(line["samples_per_second"] for line in lines[1:])
    return f"| {mode} | {rate:.1f} | {seconds:.0f} | {lines[-1]['last_loss']:.6f} |"


def main() -> None:
    """Prints a Markdown table with a row for each mode."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="recommended:quick")
    parser.add_argument("--data", required=True)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("--workdir", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        run_api(args)
        return
    print("| Interface | Samples/s | Process, s | Last loss |\n|---|---|---|---|")
    for mode in args.modes:
        print(time_mode(mode, args), flush=True)


if __name__ == "__main__":
    main()
