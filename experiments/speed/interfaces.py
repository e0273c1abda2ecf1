"""Times the commands and the API on one case, on many, and on one with ten times the voxels.

    python experiments/speed/interfaces.py --data=DIRECTORY

The network costs next to nothing, so the times are those of everything around it. The floor is the
time that nibabel takes to read the same files. The data needs labelled cases of a BraTS release.
"""

import argparse
import contextlib
import functools
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
from measure import TRIVIAL, describe_machine, format_flags, run_command
from scipy import ndimage

from brats_jax import api
from brats_jax.data.cases import Case
from brats_jax.data.formats.nifti import write_volume
from brats_jax.data.grids import Grid
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.reporting.tables import Table

ONE_STEP = {"train.steps": 1, "data.fold": "all"}
OVERRIDES = ONE_STEP | {"model": TRIVIAL, "augment": {}, "predict.flips": ()}
BATCH_COUNT = 100
MAX_SOURCE_CASES = 12  # They are held in memory.
MODEL_FLAG = f"--model={TRIVIAL}"


def write_cases(cases: Sequence[Case], count: int, zoom: float, directory: Path) -> Path:
    """Writes `count` int16 variants of `cases`, which differ in one voxel. Returns `directory`.

    `zoom` multiplies the voxel count along each axis.
    """

    @functools.cache
    def read_volume(path: Path) -> tuple[np.ndarray, Grid]:
        image = nib.load(path)
        voxels = np.asarray(image.dataobj).astype(np.int16)
        voxels = ndimage.zoom(voxels, zoom, order=0) if zoom != 1 else voxels
        return voxels, Grid(voxels.shape, image.affine @ np.diag([1 / zoom] * 3 + [1]))

    for index, case in zip(range(count), itertools.cycle(cases)):
        name = f"BraTS2021_{index:05d}"
        (directory / name).mkdir(parents=True)
        paths = {sequence: source.path for sequence, source in case.images.items()}
        for sequence, path in (paths | {"seg": case.ground_truth}).items():
            voxels, grid = read_volume(path)
            if sequence == "flair":  # Exact copies of a case would be refused.
                voxels = voxels.copy(order="F")
                voxels[*np.floor_divide(voxels.shape, 2)] += index
            write_volume(voxels, grid, directory / name / f"{name}_{sequence}.nii.gz")
    return directory


def list_jobs(data: Path, run: Path, scratch: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yields each interface's title and call on `data`, in an order that meets their inputs."""

    def make_command(name: str, *flags: str) -> Callable[[], object]:
        return lambda: run_command(name, f"--data={data}", *flags)

    def read_files() -> None:
        for path in data.rglob("*.nii.gz"):
            np.asarray(nib.load(path).dataobj)

    def load_dataset() -> api.Dataset:
        overrides = {"train.steps": BATCH_COUNT, "data.fold": "all", "model": TRIVIAL}
        return api.load_dataset("recommended:quick", data, overrides=overrides)

    def read_batches(dataset: api.Dataset) -> None:
        for batch in api.make_batches(dataset):
            batch["image"].block_until_ready()

    training = (
        "--config=recommended:quick",
        *format_flags(OVERRIDES),
        f"--workdir={scratch / 'run'}",
    )
    tuning = f"--run={run}", MODEL_FLAG, *format_flags(ONE_STEP), f"--workdir={scratch / 'tuned'}"
    prediction, predictions = (f"--run={run}", MODEL_FLAG), scratch / "predictions"
    scores = scratch / "run_scores", scratch / "file_scores"
    model = api.load(run, models=[TRIVIAL])
    yield "Reading the files", read_files
    yield "check", make_command("check")
    yield "plan --data", make_command("plan", "--config=recommended:quick")
    yield "train, 1 step, cold cache", make_command("train", *training)
    yield "finetune, 1 step, warm cache", make_command("finetune", *tuning)
    yield "predict", make_command("predict", *prediction, f"--output={predictions}")
    yield "evaluate --run", make_command("evaluate", *prediction, f"--output={scores[0]}")
    flags = f"--predictions={predictions}", f"--output={scores[1]}"
    yield "evaluate --predictions", make_command("evaluate", *flags)
    yield "compare", lambda: run_command("compare", *scores, f"--output={scratch / 'comparison'}")
    yield "export", lambda: run_command("export", *prediction, f"--output={scratch / 'model.zip'}")
    yield "api.load_dataset, warm cache", load_dataset
    yield (
        f"api.make_batches, {BATCH_COUNT} batches",
        functools.partial(read_batches, load_dataset()),
    )
    yield "api.segment", lambda: [api.segment(model, case).labels.any() for case in data.iterdir()]
    case = find_cases(data)[0]
    images = {name: nib.load(source.path) for name, source in case.images.items()}
    arrays, affine = {n: np.asarray(x.dataobj) for n, x in images.items()}, images["flair"].affine
    yield "api.segment_arrays, one case", lambda: api.segment_arrays(model, arrays, affine).labels
    paths = predictions / f"{case.id}.nii.gz", case.ground_truth
    masks = [np.asarray(nib.load(path).dataobj) > 0 for path in paths]
    yield "api.score, one region", lambda: api.score(*masks)
    yield "api.evaluate", lambda: api.evaluate(model, data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--cases", type=int, default=200)
    args = parser.parse_args()
    workloads = {
        "Warm-up": (1, 1),
        "1 case": (1, 1),
        f"{args.cases} cases": (args.cases, 1),
        "10x voxels": (1, 10 ** (1 / 3)),
    }
    seconds: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(sys.stderr):
        os.environ["BRATS_CACHE"], run = f"{root}/cache", Path(root, "run")
        run_command(
            "train", "--config=recommended:quick", *format_flags(OVERRIDES), f"--workdir={run}"
        )
        for title, (count, zoom) in workloads.items():
            data = write_cases(
                find_cases(args.data)[:MAX_SOURCE_CASES], count, zoom, Path(root, title, "data")
            )
            for job, call in list_jobs(data, run, data.parent):
                start_time = time.perf_counter()
                call()
                seconds.setdefault(job, {})[title] = time.perf_counter() - start_time
                print(title, job, seconds[job][title], flush=True)
    titles, floor = list(workloads)[1:], next(iter(seconds.values()))
    rows = [
        [job, *(f"{times[t]:.1f}" for t in titles), f"{times[titles[1]] / floor[titles[1]]:.1f}"]
        for job, times in seconds.items()
    ]
    header = ["Seconds", *titles, f"{titles[1]}, over the floor"]
    print(describe_machine(), Table(header, rows).format_markdown(), sep="\n\n")


if __name__ == "__main__":
    main()
