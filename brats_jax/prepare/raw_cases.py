"""A case before preparation."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from brats_jax.data.cases import TRUTH, ImageSource
from brats_jax.labels import Release
from brats_jax.prepare.dicom.series import Series
from brats_jax.runtime.output_directory import hash_file

# The first of these that a case has is its reference, to which the others are registered.
REFERENCE_ORDER = ("t1ce", "flair", "t2", "t1")
MASK = "mask"


@dataclasses.dataclass(frozen=True)
class RawCase:
    """One visit's input files.

    Attributes:
      directory: Where its images are. It can name the patient, so only `--key` writes it.
      errors: Reasons to refuse the case, known without reading voxels.
      ambiguities: An error for each sequence, or for `TRUTH`, that has several candidates. It
        counts only if that input is needed.
      series_listing: A line for each of its DICOM series, to choose from with `--series`.
    """

    id: str
    patient: str = dataclasses.field(repr=False)
    release: Release
    images: Mapping[str, ImageSource | Series] = dataclasses.field(repr=False)
    directory: Path = dataclasses.field(repr=False)
    ground_truth: Path | None = None
    mask: Path | None = None
    errors: tuple[str, ...] = ()
    ambiguities: Mapping[str, str] = dataclasses.field(default_factory=dict)
    series_listing: tuple[str, ...] = ()
    trust_names: bool = False

    @property
    def reference(self) -> str:
        return next(name for name in REFERENCE_ORDER if name in self.images)

    @property
    def sources(self) -> dict[str, ImageSource | Series]:
        """Its images by sequence, and its `TRUTH` and `MASK`."""
        masks = {TRUTH: self.ground_truth, MASK: self.mask}
        return {**self.images, **{name: ImageSource(path) for name, path in masks.items() if path}}

    @property
    def series(self) -> dict[str, Series]:
        """Those of its images that are DICOM."""
        return {name: source for name, source in self.images.items() if isinstance(source, Series)}

    @property
    def files(self) -> list[Path]:
        return [path for source in self.sources.values() for path in _get_paths(source)]

    def hash_sources(self) -> dict[str, str]:
        """Returns a digest of each source's content, which copying or renaming does not change."""

        def hash_source(source: ImageSource | Series) -> str:
            paths = [path for path in _get_paths(source) if os.access(path, os.R_OK)]
            digests = sorted({hash_file(path)[:16] for path in paths if path.is_file()})
            # One enhanced DICOM file can hold several series.
            part = (
                source.channel
                if isinstance(source, ImageSource)
                else source.frames[0].index or None
            )
            return hashlib.sha256(repr((digests, part)).encode()).hexdigest()[:16]

        return {name: hash_source(source) for name, source in sorted(self.sources.items())}


def _get_paths(source: ImageSource | Series) -> list[Path]:
    return source.paths if isinstance(source, Series) else [source.path]
