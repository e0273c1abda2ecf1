"""Times the real commands from outside, each in a process of its own."""

import contextlib
import itertools
import json
import math
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from brats_jax.config.settings import Settings
from brats_jax.data.cases import Case
from brats_jax.errors import StopRequestedError
from brats_jax.runs.metrics import read_metrics
from brats_jax.runtime.platform import get_expected
from brats_jax.runtime.startup import HUGE_PAGES
from brats_jax.runtime.storage import write_csv

SCRIPT_DIRECTORY = Path(__file__).parent
COMMAND = "-m", "brats_jax"
TRIVIAL = f"{SCRIPT_DIRECTORY / 'trivial.py'}:Trivial"
# The curriculum's last phase is nine tenths of a run, so it is the one to time.
ALL_TASKS = {"tasks.refined.start": 0.0, "tasks.enhancing.start": 0.0}


class TrainingTiming(NamedTuple):
    samples_per_second: float
    input_wait: float  # As a fraction of the time.
    peak_memory_gb: float
    start_seconds: float  # Until the first step begins.


class PredictionTiming(NamedTuple):
    first_seconds: float  # From the command to the first case's file.
    seconds_per_case: float  # After that one.
    peak_memory_gb: float


class BaselineTiming(NamedTuple):
    speed: float
    peak_memory_gb: float
    setting: str
    batch: int


def describe_machine() -> str:
    """Returns the device, JAX version, core count and architecture as one line."""
    code = "import jax; print(jax.devices()[0].device_kind, 'with JAX', jax.__version__)"
    device = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    return f"{device}; {os.cpu_count()} cores, {platform.machine()}"


def get_forward_shape(settings: Settings) -> tuple[int, ...]:
    """Returns the (batch, depth, height, width) of the tiles in one forward pass of `predict`."""
    tile = [n or size for n, size in zip(settings.predict.tile, settings.data.patch, strict=True)]
    return max(1, get_expected().voxels_per_call // math.prod(tile)), *tile


def format_flags(overrides: Mapping[str, Any]) -> list[str]:
    """Returns `overrides` as `--config.KEY=VALUE` flags."""
    return [f"--config.{key}={value!r}" for key, value in overrides.items()]


@contextlib.contextmanager
def launch_process(arguments: Sequence[Any], environment: Mapping[str, str] = {}) -> Iterator[Any]:
    """Yields a Python process running `arguments`, and raises with its log if it fails.

    On a CPU both JAX and PyTorch get huge pages.
    """
    with tempfile.TemporaryFile("w+") as log:
        pages = {"GLIBC_TUNABLES": HUGE_PAGES} if get_expected().huge_pages else {}
        variables = os.environ | pages | dict(environment)
        command = [sys.executable, *map(str, arguments)]
        with subprocess.Popen(command, env=variables, stdout=log, stderr=log) as process:
            yield process
        if process.returncode not in (0, StopRequestedError.STATUS):
            log.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed:\n{log.read()[-2000:]}")


def run_command(*arguments: Any, environment: Mapping[str, str] = {}) -> float:
    """Runs `brats-jax` with `arguments`, and returns the elapsed seconds."""
    start_time = time.perf_counter()
    with launch_process([*COMMAND, *arguments], environment):
        pass
    return time.perf_counter() - start_time


def run_json_script(arguments: Sequence[Any]) -> Any:
    """Runs `arguments` plus an output path, and returns the JSON written there."""
    with tempfile.NamedTemporaryFile() as output:
        with launch_process([*arguments, output.name]):
            pass
        return json.loads(output.read())


def write_case_table(cases: Sequence[Case], count: int, table: Path) -> Path:
    """Writes `count` rows to the CSV `table`, repeating `cases` under new IDs. Returns `table`."""
    rows = [
        {"case": f"BraTS2021_{i:05d}"} | {name: s.path for name, s in case.images.items()}
        for i, case in zip(range(count), itertools.cycle(cases))
    ]
    write_csv(table, list(rows[0]), rows)
    return table


def time_best_baseline(
    job: str,
    network: str,
    config: Settings,
    batches: Sequence[int],
    settings: Sequence[str],
    steps: int,
) -> BaselineTiming:
    """Returns PyTorch's fastest timing of `job` over all `settings` and `batches`."""
    timings = []
    for setting, batch in itertools.product(settings, batches):
        sizes = f"--width={config.model.options['width']}", f"--batch={batch}", f"--steps={steps}"
        patch = "--patch", *config.data.patch
        values = run_json_script(
            [
                SCRIPT_DIRECTORY / "torch_baseline.py",
                job,
                network,
                setting,
                *sizes,
                *patch,
                "--output",
            ]
        )
        timings.append(BaselineTiming(*values, setting, batch))
        print(job, network, timings[-1], file=sys.stderr)
    return max(timings)


def time_training(
    config: str,
    overrides: Mapping[str, Any],
    data: str,
    workdir: Path,
    *,
    lines: int = 4,
    environment: Mapping[str, str] = {},
) -> TrainingTiming:
    """Runs `train` for `lines` log lines, and returns the timing of all but the first."""
    flags = format_flags(overrides)
    arguments = *COMMAND, "train", f"--config={config}", f"--data={data}"
    start, seen = time.perf_counter(), {}
    with launch_process([*arguments, f"--workdir={workdir}", *flags], environment) as process:
        while process.poll() is None and max(seen, default=0) < lines:
            time.sleep(0.02)
            if (count := len(read_metrics(workdir))) and count not in seen:
                seen[count] = time.perf_counter() - start
        process.terminate()
    logged, first, last = read_metrics(workdir), min(seen), max(seen)
    steady = logged[1:last]
    seconds = [line["compute_seconds"] + line["input_wait_seconds"] for line in steady]
    return TrainingTiming(
        statistics.median(line["samples_per_second"] for line in steady),
        sum(line["input_wait_seconds"] for line in steady) / sum(seconds),
        steady[-1]["peak_memory_gb"],
        seen[first] - first * statistics.median(seconds),
    )


def time_prediction(arguments: Sequence[Any], output: Path) -> PredictionTiming:
    """Runs `arguments`, and returns a timing from the modification times in `output`."""
    start, peak = time.time(), 0.0
    with launch_process([*arguments, f"--output={output}"]) as process:
        while process.poll() is None:
            time.sleep(0.02)
            with contextlib.suppress(OSError, TypeError):  # The process has just exited.
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1e6
    first, *rest = sorted(path.stat().st_mtime for path in output.glob("*.nii.gz"))
    return PredictionTiming(first - start, (rest[-1] - first) / len(rest), peak)
