"""A data set's spacings, sizes, intensities and label frequencies."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from brats_jax.config.data_settings import VoxelSize
from brats_jax.data.cases import Case
from brats_jax.data.formats import files
from brats_jax.data.parallel import CaseError, map_cases
from brats_jax.data.scans import read_scan
from brats_jax.data.volumes import find_crop
from brats_jax.errors import UserError, make_list_error
from brats_jax.labels import IGNORE_INDEX, RELEASES, get_foreground_mask

MAX_READ_CASES = 50  # Of a larger data set, evenly spaced cases are read. All headers are.
INTENSITY_PERCENTILES = 0.5, 50, 99.5
IGNORED = "(ignored)"
# These were published on the scanners' own grids. All others have voxels of 1 mm.
_NATIVE_GRID_RELEASES = {"2024-men-rt", "2025-men-rt", "2024-met", "2025-met", "2026-met"}


class CaseStatistics(NamedTuple):
    """One case's statistics.

    Attributes:
      shape: Of the bounding box of its non-zero voxels. `extent_mm` is that box's size.
      intensities: Each sequence's `INTENSITY_PERCENTILES` in its labelled voxels, if it has any.
      label_fractions: The fraction of that bounding box that each tissue fills.
    """

    shape: tuple[int, ...]
    extent_mm: Float[np.ndarray, "3"]
    intensities: dict[str, list[float]]
    label_fractions: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """The statistics of labelled `cases`, each read at its first use. Axes are (D, H, W)."""

    cases: Sequence[Case]

    @functools.cached_property
    def spacings(self) -> Float[np.ndarray, "case 3"]:
        """The voxel size in mm of each case whose header is readable."""
        spacings = []
        for case in self.cases:
            with contextlib.suppress(UserError):  # It is reported when the case is read.
                spacings.append(files.read_grid(case.files[0]).spacing)
        return np.reshape(spacings, (-1, 3))

    @property
    def is_brats_release(self) -> bool:
        """Whether the cases have a release's labels and its grid, for which configs are made."""
        names = {case.release.name for case in self.cases}
        if not names <= RELEASES.keys():
            return False
        is_at_one_mm = np.isclose(self.spacings, 1, atol=0.01).all(1)
        return bool(names & _NATIVE_GRID_RELEASES or is_at_one_mm.mean() >= 0.5)

    @functools.cached_property
    def statistics(self) -> list[CaseStatistics]:
        """Of up to `MAX_READ_CASES` cases. Raises one `UserError` for all that are invalid."""
        cases = sorted(self.cases, key=lambda case: case.id)
        cases = cases[:: math.ceil(len(cases) / MAX_READ_CASES)]
        results = [result for _, result in map_cases(_measure_case, cases, "Measuring")]
        if errors := [line for r in results if isinstance(r, CaseError) for line in r.lines]:
            raise make_list_error("The data has problems. Fix or remove these cases:", errors)
        return [result for result in results if not isinstance(result, CaseError)]

    def get_shapes(self, voxel_size: VoxelSize) -> Float[np.ndarray, "case 3"]:
        """Returns the shape of each case in `statistics`, cropped and resampled to `voxel_size`."""
        extents = np.array([case.extent_mm for case in self.statistics])
        return np.maximum(np.round(extents / voxel_size), 1)


def _measure_case(case: Case) -> CaseStatistics:
    schema = case.release.scheme
    scan = read_scan(case, schema.sequences, with_ground_truth=True)
    assert scan.ground_truth is not None
    transform, shape = find_crop(scan, scan.grid.spacing)
    labels = scan.ground_truth[transform.box]
    foreground = get_foreground_mask(labels)
    intensities = {
        name: np.percentile(image[transform.box][foreground], INTENSITY_PERCENTILES).tolist()
        for name, image in scan.images.items()
        if foreground.any()
    }
    indices = {tissue: index for index, tissue in enumerate(schema.tissues)}
    indices |= {} if case.release.ignore_value is None else {IGNORED: IGNORE_INDEX}
    counts = np.bincount(labels.ravel(), minlength=IGNORE_INDEX + 1)
    fractions = {name: float(counts[index] / labels.size) for name, index in indices.items()}
    return CaseStatistics(shape, np.multiply(shape, scan.grid.spacing), intensities, fractions)
