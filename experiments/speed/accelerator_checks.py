"""Checks that the commands are right on the default device. `accelerator.py` runs these.

Each check returns a short result, and raises if it fails.
"""

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from measure import TRIVIAL, format_flags, run_command, time_training, write_case_table

from brats_jax.config.loading import get_shipped_directory
from brats_jax.config.named_losses import NAMED_LOSSES, named_loss
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.runs.metrics import read_metrics

SHORT_RUN = {"train.steps": 3, "train.log_every": 1, "data.fold": "all"}
MAX_DIFFERING_FRACTION = 0.02  # Of the labelled voxels. The accelerator computes in bfloat16.
MAX_RESUMED_LOSS_ERROR = 0.01  # Two processes may autotune to different kernels.


def list_checks(data: str, scratch: Path, toy: Mapping[str, Any]) -> dict[str, Callable[[], str]]:
    """Returns the checks by title, longest first. `toy` has overrides that shrink a rehearsal."""
    configs = [] if toy else sorted(path.stem for path in get_shipped_directory().glob("*.py"))
    terms = {
        f"{loss}_{term}": settings
        for loss in (["dice_ce"] if toy else NAMED_LOSSES)
        for term, settings in named_loss(loss).to_dict().items()
    }
    all_losses = {"model": TRIVIAL, "tasks.main.target": "tissues", "tasks.main.loss": terms}
    check = functools.partial(check_finite_losses, data)
    return {
        "Resuming, and labels against the CPU's": lambda: check_resumed_run(data, scratch, toy),
        "Every named loss": lambda: check("recommended", {**toy, **all_losses}, scratch / "losses"),
        **{f"{name}:demo": functools.partial(check, name, {}, scratch / name) for name in configs},
    }


def train_demo(data: str, config: str, overrides: Mapping[str, Any], run: Path) -> list[dict]:
    """Trains the preset "demo" of `config` in `run`, and returns its metrics records."""
    flags = f"--config={config}:demo", f"--data={data}", f"--workdir={run}"
    run_command("train", *flags, *format_flags(overrides))
    return read_metrics(run)


def check_finite_losses(data: str, config: str, overrides: Mapping[str, Any], run: Path) -> str:
    records = train_demo(data, config, {**overrides, **SHORT_RUN}, run)
    losses = [v for record in records for k, v in record.items() if k.startswith("loss/")]
    if not (losses and all(value is not None and math.isfinite(value) for value in losses)):
        raise AssertionError(f"The losses must be finite; got {records}.")
    return f"{len(losses)} finite values"


def check_resumed_run(data: str, scratch: Path, toy: Mapping[str, Any]) -> str:
    overrides = {**toy, "data.fold": "all", "train.log_every": 1}
    expected = train_demo(data, "recommended", overrides, scratch / "uninterrupted")
    run = scratch / "resumed"
    time_training("recommended:demo", overrides, data, run, lines=3)
    stop_step = len(read_metrics(run))
    if stop_step >= len(expected):
        raise AssertionError(f"The run was not interrupted: it logged {stop_step} steps.")
    actual = train_demo(data, "recommended", overrides, run)
    error = abs(actual[stop_step]["loss"] / expected[stop_step]["loss"] - 1)

    table = write_case_table(find_cases(data), 1, scratch / "case.csv")
    labels = []
    for name, environment in {"device": {}, "cpu": {"JAX_PLATFORMS": "cpu"}}.items():
        flags = f"--run={run}", f"--data={table}", f"--output={scratch / name}"
        run_command("predict", *flags, "--postprocess=none", environment=environment)
        labels.append(np.asarray(nib.load(next((scratch / name).glob("*.nii.gz"))).dataobj))
    differing_count, labelled_count = np.not_equal(*labels).sum(), np.any(labels, 0).sum()
    result = (
        f"the loss after step {stop_step} differs by {error:.2%}; "
        f"{differing_count} of {labelled_count} labelled voxels differ"
    )
    if error > MAX_RESUMED_LOSS_ERROR or differing_count >= MAX_DIFFERING_FRACTION * labelled_count:
        raise AssertionError(result)
    return result
