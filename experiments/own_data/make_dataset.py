"""Writes BraTS cases as a hospital might have them, in nnU-Net's layout, for docs/own_data.md.

python experiments/own_data/make_dataset.py --data=BRATS --output=DIRECTORY --ignore
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from brats_jax.data.cases import Case
from brats_jax.data.formats.nifti import write_volume
from brats_jax.data.grids import Grid
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.data.parallel import CaseError, map_cases
from brats_jax.data.scans import read_scan
from brats_jax.runtime.storage import write_json

# The values are the tissue indices of the releases 2017 to 2021.
LABELS = {"background": 0, "edema": 1, "non-enhancing": 2, "enhancing": 3}
IGNORE_VALUE = 4


def average_blocks(volume: np.ndarray, block: Sequence[int]) -> np.ndarray:
    """Returns the mean of each whole `block` of voxels in the 3-D `volume`."""
    counts = np.floor_divide(volume.shape, block)
    cropped = volume[tuple(map(slice, counts * block))]
    return cropped.reshape(np.column_stack([counts, block]).ravel()).mean((1, 3, 5), np.float32)


def write_case(case: Case, args: argparse.Namespace) -> None:
    """Writes the images and the ground truth of `case`, as the flags in `args` say."""
    scan = read_scan(case, args.sequences, with_ground_truth=True)
    coverages = [average_blocks(scan.ground_truth == i, args.block) for i in LABELS.values()]
    labels = np.argmax(coverages, 0).astype(np.uint8)
    if args.ignore:
        labels[1::2] = IGNORE_VALUE
    grid = Grid(labels.shape[::-1], scan.grid.lps_affine * [*args.block[::-1], 1])
    write_volume(labels.T, grid, args.output / "labelsTr" / f"{case.id}.nii.gz")
    for index, name in enumerate(args.sequences):
        path = args.output / "imagesTr" / f"{case.id}_{index:04d}.nii.gz"
        write_volume(average_blocks(scan.images[name], args.block).T, grid, path)


def main() -> None:
    """Parses the flags, and writes the data set."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="cases of BraTS 2017 to 2021")
    parser.add_argument("--output", required=True, type=Path, help="a new directory")
    parser.add_argument("--sequences", nargs="+", default=["t1ce", "flair"])
    parser.add_argument(
        "--block", nargs=3, type=int, default=[6, 2, 2], help="voxels to merge: depth height width"
    )
    parser.add_argument("--ignore", action="store_true", help="ignore every second slice")
    args = parser.parse_args()

    args.output.mkdir(parents=True)
    for name in ("imagesTr", "labelsTr"):
        (args.output / name).mkdir()
    cases = find_cases(args.data)
    description = {
        "channel_names": dict(enumerate(args.sequences)),
        "labels": LABELS | ({"ignore": IGNORE_VALUE} if args.ignore else {}),
        "numTraining": len(cases),
        "file_ending": ".nii.gz",
    }
    write_json(args.output / "dataset.json", description)
    for _, result in map_cases(lambda case: write_case(case, args), cases, "Writing"):
        if isinstance(result, CaseError):
            raise result


if __name__ == "__main__":
    main()
