"""Lists a study's trials, and estimates their cost from a few training steps of each arm."""

import contextlib
import functools
import logging
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from brats_jax.config.schema import dump_section
from brats_jax.config.settings import Settings
from brats_jax.reporting.tables import Table
from brats_jax.runs.checkpoints import get_latest_step
from brats_jax.runtime.storage import read_json, write_json
from brats_jax.runtime.subprocesses import Worker, partition_gpus, run_jobs
from brats_jax.study.device_selection import select_devices
from brats_jax.study.trials import Trial
from brats_jax.train.launch import DataSources

logger = logging.getLogger(__name__)

HEADER = "arm", "trials left", "steps a trial", "steps left", "time a trial", "time left", "memory"


class RunCost(NamedTuple):
    """The estimated cost of one whole run, and a description of the devices that were timed."""

    seconds: float
    peak_memory_bytes: int
    devices: str


def print_trials(trials: Sequence[Trial], gpus_each: int | None, *, timed: bool) -> None:
    """Prints a line for each of `trials` to standard output, and their cost to standard error."""
    for index, trial in enumerate(trials):
        print(index, trial.name, "(done)" if trial.is_done else "", flush=True)
    with contextlib.redirect_stdout(sys.stderr):
        print(estimate_cost(trials, gpus_each, timed=timed))


def estimate_cost(
    trials: Sequence[Trial], gpus_each: int | None = None, *, timed: bool = True
) -> str:
    """Returns a table of each arm's remaining steps and, if `timed`, its time and memory."""
    arms = {trial.method: trial.settings for trial in trials if trial.settings}
    pending = {arm: [t for t in trials if t.method == arm and not t.is_done] for arm in arms}
    pending_count = sum(map(len, pending.values()))
    gpu_groups = partition_gpus(pending_count, gpus_each)[: max(pending_count, 1)]
    if any(trial.device_count for trial in trials):
        gpu_groups = [None]
    costs: dict[str, RunCost | str] = {}

    def measure_arm(arm: str, worker: Worker) -> None:
        logger.info("Timing a few steps of %s. --untimed skips this.", arm)
        worker = select_devices(worker, pending[arm][0].device_count)
        costs[arm] = _measure_cost(arms[arm], trials[0].data.sources, worker)

    if timed:
        run_jobs([functools.partial(measure_arm, arm) for arm in arms if pending[arm]], gpu_groups)

    rows, notes, total_seconds, devices = [], [], 0.0, ""
    for arm, settings in arms.items():
        steps, cost_columns = settings.train.steps, ["", "", ""]
        steps_left = sum(max(steps - get_latest_step(trial.directory), 0) for trial in pending[arm])
        if isinstance(cost := costs.get(arm), RunCost):
            seconds_left = cost.seconds * steps_left / steps
            total_seconds, devices = total_seconds + seconds_left, cost.devices
            cost_columns = [
                _format_duration(cost.seconds),
                _format_duration(seconds_left),
                f"{cost.peak_memory_bytes / 1e9:.1f} GB",
            ]
        elif cost:
            notes.append(f"{arm} is not in the total, since its timing process {cost}")
        rows.append([arm, str(len(pending[arm])), f"{steps:,}", f"{steps_left:,}", *cost_columns])
    if devices:
        notes.append(
            f"Training takes about {_format_duration(total_seconds / len(gpu_groups))} more on "
            f"this machine, {len(gpu_groups)} at a time on {devices}. That excludes compilation, "
            "validation and scoring."
        )
    return "\n".join([Table(HEADER, rows).format_text(), *notes])


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in [("days", 86_400), ("hours", 3600), ("minutes", 60)]:
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.0f} seconds"


def _measure_cost(settings: Settings, sources: DataSources, worker: Worker) -> RunCost | str:
    """Returns the cost or the cause of a failure. A new process has only this arm's peak memory."""
    with tempfile.TemporaryDirectory(prefix="brats-jax-") as directory:
        request, response, log = (Path(directory, name) for name in ("request", "response", "log"))
        write_json(request, [dump_section(settings), sources])
        arguments = [str(request), str(response)]
        failure = worker.run_module(f"{__package__}.timing_process", arguments, log)
        return failure or RunCost(*read_json(response))
