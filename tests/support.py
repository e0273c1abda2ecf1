"""Tiny configs, and ways to run the commands as a user does."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np

from brats_jax import cli
from brats_jax.__main__ import dispatch_command
from brats_jax.config import load_settings
from brats_jax.labels import RELEASES
from brats_jax.train.plan import make_plan

ROOT = Path(__file__).parents[1]
STORED_RUN = ROOT / "tests" / "fixtures" / "format1"
SMALL = (32, 40, 24)
LPS = np.diag([-1.0, -1, 1, 1])


def flags(config, overrides):
    return [f"--config={config}", *(f"--config.{k}={v!r}" for k, v in overrides.items())]


_OMNET = {
    "model.width": 4,
    "model.levels": 2,
    "data.patch": (8, 8, 8),
    "predict.tile": (8, 8, 8),
    "predict.keep": (),
    "optimizer.rate": 0.03,
    "tasks.refined.start": 0.0,
    "tasks.coarse.centres.tumour": 1.0,
    "tasks.refined.centres.tumour": 3.0,
    "train.steps": 240,
}
SLICES = {
    "model.width": 4,
    "model.levels": 2,
    "model.fusing_width": 4,
    "model.dropout": 0.1,
    "data.patch": (1, 16, 16),
    "tasks.main.batch": 8,
    "optimizer.name": "adam",
    "optimizer.rate": 0.03,
    "train.steps": 80,
    "train.log_every": 1,
    "train.checkpoint_every": 20,
    "train.validate_every": 40,
    "predict.tile": (1, 48, 48),
}
TINY_OMNET = flags("omnet:demo", _OMNET)
TINY_SLICES = flags("fen_msffn:demo", SLICES)


def plan_of(config, overrides=None, release="2021"):
    return make_plan(load_settings(config, overrides), RELEASES[release].scheme)


def command(*arguments):
    """Runs a command in this process, and returns its exit status."""
    return cli.run_command(dispatch_command, [str(argument) for argument in arguments])


def start(*arguments, devices=2, **options):
    """Starts a command in a process of its own."""
    name, *rest = map(str, arguments)
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONUNBUFFERED": "1"}
    return subprocess.Popen(
        [sys.executable, "-m", f"brats_jax.{name}", *rest],
        env=environment,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def train(config, data, workdir, *more, devices=2):
    finish(
        start("train", *config, f"--data={data}", f"--workdir={workdir}", *more, devices=devices)
    )
    return workdir


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def voxels(path):
    return np.asanyarray(nib.load(path).dataobj)


def save(path, array, affine=LPS):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(array, affine).to_filename(path)
    return path


def file_of(root, index, suffix):
    name = f"BraTS2021_phantom{index:02d}"
    return root / name / f"{name}_{suffix}.nii.gz"
