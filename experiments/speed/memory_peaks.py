"""Compares the memory estimate of `plan` with the peak of a short run, on this machine's device.

    python experiments/speed/memory_peaks.py --data=TRAIN --val_data=VAL --output=memory.json

Its result belongs in `MEASURED_ERROR`, in brats_jax/planning/memory.py.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from brats_jax.reporting.tables import Table
from brats_jax.runs.metrics import read_metrics
from brats_jax.runtime import platform
from brats_jax.runtime.storage import read_json, write_json

CPU_CONFIGS = [
    "recommended:quick",
    "recommended:quick --config.tasks.main.batch=16",
    "recommended:quick --config.tasks.main.batch=16 --config.train.remat",
    "nnunet:quick --config.tasks.main.batch=8",
    "fen_msffn:quick --config.tasks.main.batch=96",
]
ACCELERATOR_CONFIGS = [
    "recommended:full",
    "nnunet:paper",
    "recommended:full --config.tasks.main.batch=16",
    "recommended:full --config.tasks.main.batch=16 --config.train.remat",
    "omnet:paper --config.tasks.refined.start=0.0 --config.tasks.enhancing.start=0.0",
    "fen_msffn:paper",
]
# The second record's peak includes the first step's validation.
SHORT_RUN = {"steps": 2, "log_every": 1, "validate_every": 1, "validation_losses": 1}


def measure_config(config: str, data: str, val_data: str) -> dict[str, Any]:
    """Returns the result of `plan` for `config`, a name and flags, with `measured_bytes`."""
    flags = [*shlex.split(f"--config={config}"), f"--data={data}", "--config.predict.flips=()"]
    flags += [f"--config.train.{key}={value}" for key, value in SHORT_RUN.items()]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with tempfile.TemporaryDirectory() as directory:
        estimate, run = Path(directory, "plan.json"), Path(directory, "run")
        for command, *arguments in [
            ("plan", f"--output={estimate}"),
            ("train", f"--val_data={val_data}", f"--workdir={run}"),
        ]:
            argv = [sys.executable, "-m", f"brats_jax.{command}", *flags, *arguments]
            subprocess.run(argv, env=environment, stdout=subprocess.DEVNULL, check=True)
        peak_bytes = round(1e9 * read_metrics(run)[-1]["peak_memory_gb"])
        return {"config": config, "measured_bytes": peak_bytes, **read_json(estimate)}


def main() -> None:
    is_cpu = platform.get_expected().shares_memory
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--val_data", required=True, help="one case is enough")
    parser.add_argument("--config", action="append", help="a name and flags; repeat it")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--output", type=Path, required=True, help="rewritten after each run")
    args = parser.parse_args()
    configs, results = args.config or (CPU_CONFIGS if is_cpu else ACCELERATOR_CONFIGS), []
    with ThreadPoolExecutor(args.jobs) as executor:
        futures = [executor.submit(measure_config, c, args.data, args.val_data) for c in configs]
        for future in as_completed(futures):
            try:
                results.append(future.result())
            except subprocess.CalledProcessError as error:
                print(error, file=sys.stderr)
            write_json(args.output, results)
    rows = [
        [r["config"], r["device_memory_bytes"] / 1e9, r["measured_bytes"] / 1e9] for r in results
    ]
    rows = [[*row, f"{row[1] / row[2] - 1:+.0%}"] for row in rows]
    print(Table(["config", "estimate, GB", "measured, GB", "error"], rows).format_markdown())


if __name__ == "__main__":
    main()
