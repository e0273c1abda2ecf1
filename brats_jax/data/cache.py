"""Preprocessed training cases, each in one memory-mapped file outside the data directory."""

import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import os
import weakref
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from brats_jax.config.data_settings import Spacing, collapse_spacing
from brats_jax.data.cases import Case
from brats_jax.data.grids import resize_labels
from brats_jax.data.label_mappings import translate_labels
from brats_jax.data.normalisation import Normalisations
from brats_jax.data.parallel import read_unique_cases
from brats_jax.data.patch_centres import VOXEL_REGIONS, sample_centres, sample_slices
from brats_jax.data.scans import Labels, read_scan
from brats_jax.data.volumes import (
    Image,
    compute_digest,
    equals_plain_zscore,
    find_foreground,
    preprocess_scan,
)
from brats_jax.errors import make_list_error
from brats_jax.labels import SAMPLING_REGIONS, Anatomy, LabelSchema, Release
from brats_jax.runtime import distributed
from brats_jax.runtime.storage import get_cache_directory, write_atomically

CACHE_VERSION = 5  # Raise it whenever the same files would be preprocessed differently.
MAX_OPEN_CASES = 128  # Each memory map holds a file descriptor, and macOS allows 256.


class CacheLock:
    """A shared lock on the cache, held until this object is garbage-collected.

    If no other lock is held, it first deletes the outdated and temporary files beside
    `current_paths`. Where the cache cannot be locked, nothing is ever deleted.
    """

    def __init__(self, directory: Path, current_paths: Collection[Path]) -> None:
        with contextlib.suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(directory / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
            weakref.finalize(self, os.close, descriptor)
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for case_directory in {path.parent for path in current_paths}:
                    for path in case_directory.glob("*"):
                        if path not in current_paths:
                            path.unlink()
            fcntl.flock(descriptor, fcntl.LOCK_SH)


@dataclasses.dataclass(frozen=True)
class CachedCase:
    """A handle to a cached case. No process deletes its file while the handle exists.

    Attributes:
      shape: Of the preprocessed volume: depth, height and width.
      image_digest: Identifies the scan, whatever its `normalisations`.
    """

    id: str
    patient: str
    path: Path
    shape: tuple[int, ...]
    image_digest: str
    label_digest: str
    release: Release
    anatomy: Anatomy | None
    normalisations: Normalisations
    lock: CacheLock = dataclasses.field(compare=False, repr=False)

    @property
    def image(self) -> Image:
        """The preprocessed image, memory-mapped."""
        return _map_arrays(self.path)["image"]

    @property
    def labels(self) -> Labels:
        """The label indices, memory-mapped."""
        return _map_arrays(self.path)["labels"]

    def get_patch_centre(self, region_index: int, index: int) -> list[int]:
        """Returns the voxel coordinates of precomputed patch centre `index` in a sampling region.

        `region_index` indexes `SAMPLING_REGIONS`, and `index` is below `CENTRES_PER_REGION`.
        """
        arrays, (_, height, width) = _map_arrays(self.path), self.shape
        region = SAMPLING_REGIONS[region_index]
        if region == "slices":
            return [arrays["slices"].item(index), height // 2, width // 2]
        row, column = divmod(arrays["centres"].item(VOXEL_REGIONS.index(region), index), width)
        return [*divmod(row, height), column]


def cache_cases(
    cases: Sequence[Case],
    schema: LabelSchema,
    spacing: Spacing,
    normalisations: Normalisations = (),
) -> list[CachedCase]:
    """Returns a handle to each of `cases` at `spacing` mm, preprocessing those not yet cached.

    Raises one `UserError` that lists the errors of all cases.
    """
    directory, spacing = get_cache_directory() / "cases", collapse_spacing(spacing)
    # By identity, since cases of two data sets can have one id.
    paths = {id(case): _get_relative_path(case, schema, spacing, normalisations) for case in cases}
    # Hosts with their own copies of the data name a case's file differently, and all must stay.
    lock = CacheLock(directory, {directory / p for p in distributed.gather_json([*paths.values()])})

    def load_case(case: Case) -> CachedCase:
        path = directory / paths[id(case)]
        try:
            record = np.load(path, mmap_mode="r")
        except OSError, ValueError, EOFError:
            record = _build_record(case, schema, spacing, normalisations)
            with write_atomically(path) as temporary_path:
                np.save(temporary_path, record)
        image_digest, label_digest = record["digests"].tolist()
        return CachedCase(
            id=case.id,
            patient=case.patient,
            path=path,
            shape=record["labels"].shape,
            image_digest=image_digest,
            label_digest=label_digest,
            release=case.release,
            anatomy=record["anatomy"].item() or None,
            normalisations=normalisations,
            lock=lock,
        )

    if distributed.get_process_count() > 1:
        # Processes that share a cache split the work. Errors are reported by the second pass.
        processes = distributed.find_sharing_processes(directory)
        shard = cases[processes.index(distributed.get_process_index()) :: len(processes)]
        read_unique_cases(load_case, shard, "Preparing this host's shard")
        distributed.wait_at_barrier()
    cached_cases, errors = read_unique_cases(load_case, cases, "Preparing")
    if errors := list(dict.fromkeys(distributed.gather_json(errors))):
        raise make_list_error("The data has problems. Fix or remove these cases:", errors)
    return cached_cases


def _get_relative_path(
    case: Case, schema: LabelSchema, spacing: Spacing, normalisations: Normalisations
) -> str:
    """Returns a directory for `case`'s paths and the settings, and a name for its files' state."""
    sources = (
        sorted(case.images.items()),
        case.ground_truth,
        case.release.scheme,
        tuple(case.release.values_by_index.values()),
    )
    stats = [path.stat() for path in case.files if path.exists()]
    file_states = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    directory = _hash_values(sources, schema, spacing, normalisations, case.trust_names)
    return f"{directory}/{_hash_values(CACHE_VERSION, case.problems, file_states)}.npy"


def _hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]


def _build_record(
    case: Case, schema: LabelSchema, spacing: Spacing, normalisations: Normalisations
) -> np.ndarray:
    """Returns everything that is cached of `case`, as one structured scalar array."""
    scan = read_scan(case, schema.sequences, with_ground_truth=True)
    assert scan.ground_truth is not None
    zscored, transform = preprocess_scan(scan, schema.sequences, spacing)
    image = zscored
    if not equals_plain_zscore(scan, transform.box, schema.sequences, normalisations):
        image, _ = preprocess_scan(scan, schema.sequences, spacing, normalisations)
    labels = translate_labels(scan.ground_truth[transform.box], case.release.scheme, schema)
    labels = resize_labels(labels, image.shape[:3])
    fields = {
        "digests": np.array([compute_digest(zscored), compute_digest(labels)]),
        "anatomy": np.array(scan.anatomy or "", "U8"),
        "centres": sample_centres(find_foreground(zscored), labels, schema, spacing),
        "slices": sample_slices(labels, transform),
        "image": image,
        "labels": labels,
    }
    dtype = [(name, array.dtype, array.shape) for name, array in fields.items()]
    return np.array(tuple(fields.values()), dtype)


@functools.lru_cache(MAX_OPEN_CASES)
def _map_arrays(path: Path) -> dict[str, np.ndarray]:
    record = np.load(path, mmap_mode="r")
    return {name: np.asarray(record[name]) for name in record.dtype.names}
