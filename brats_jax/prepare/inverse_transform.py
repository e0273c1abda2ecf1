"""Maps predictions from a prepared case's grid to the grid on which it was scanned."""

import dataclasses
from pathlib import Path

import numpy as np
from jaxtyping import Float

from brats_jax.data.formats import files
from brats_jax.data.grids import Grid
from brats_jax.data.scans import Labels
from brats_jax.data.volumes import CropTransform
from brats_jax.prepare import images, masks


@dataclasses.dataclass(frozen=True)
class OriginalGridTransform(CropTransform):
    """Resamples the results of `prepared` to `grid`. Both grids lie in the same physical space."""

    prepared: CropTransform

    def restore_labels(self, labels: Labels) -> Labels:
        """Returns the network's `labels` on the original grid."""
        labels = self.prepared.restore_labels(labels)
        return _resample_oriented_labels(labels, self.prepared.grid, self.grid)

    def resample_to_image_grid(self, labels: Labels) -> Labels:
        """Returns `labels`, which are on the original grid, on the prepared images' grid."""
        return _resample_oriented_labels(labels, self.grid, self.prepared.grid)

    def restore_values(self, values: Float[np.ndarray, "depth height width"]) -> np.ndarray:
        """Returns the network's `values`, such as probabilities, on the original grid."""
        prepared_grid = self.prepared.grid
        values = prepared_grid.unorient_array(self.prepared.restore_values(values))
        image = images.to_image(values.astype(np.float32), prepared_grid)
        return self.grid.orient_array(images.resample_image(image, self.grid))


def make_original_grid_transform(prepared: CropTransform, original: Path) -> CropTransform:
    """Returns `prepared` followed by resampling to the grid of the file `original`."""
    return OriginalGridTransform(files.read_grid(original), prepared.box, prepared)


def _resample_oriented_labels(labels: Labels, source: Grid, target: Grid) -> Labels:
    return target.orient_array(masks.resample_labels(source.unorient_array(labels), source, target))
