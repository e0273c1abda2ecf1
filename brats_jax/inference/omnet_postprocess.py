"""The two post-processing steps of Zhou et al. (2018)."""

import numpy as np
from scipy import ndimage
from scipy.cluster.vq import kmeans2

from brats_jax.data.scans import Labels
from brats_jax.data.volumes import Image
from brats_jax.labels import NON_ENHANCING, OEDEMA, LabelSchema

MAX_SMALL_SIZE = 2000


def remove_small_components(
    labels: Labels, schema: LabelSchema, max_voxel_count: float = MAX_SMALL_SIZE
) -> tuple[Labels, int]:
    """Removes the tumours in `labels` under both `max_voxel_count` and a tenth of the largest one.

    Returns the filtered labels and the number of tumours removed.
    """
    components, sizes = _label_tumours(labels, schema)
    is_small = sizes < min(max_voxel_count, 0.1 * sizes.max())
    is_small[0] = False
    return np.where(is_small[components], 0, labels), int(is_small.sum())


def relabel_dark_oedema(labels: Labels, image: Image, schema: LabelSchema) -> Labels:
    """Returns `labels`, in which a barely enhancing tumour's T1ce-dark oedema is core.

    The dark oedema is one of two k-means clusters of the oedema's intensities in `image`.
    """
    components, sizes = _label_tumours(labels, schema)
    enhancing_sizes = np.bincount(components[schema.get_mask(labels, "ET")], minlength=len(sizes))
    t1ce = schema.sequences.index("t1ce")
    if enhancing_sizes.sum() >= 0.1 * sizes.sum():
        return labels
    labels = labels.copy()
    for index, box in enumerate(ndimage.find_objects(components), start=1):
        if enhancing_sizes[index] >= min(0.05 * sizes[index], 1000):
            continue
        oedema = (components[box] == index) & (labels[box] == schema.tissues.index(OEDEMA))
        intensities = image[box][oedema].astype(np.float32)
        if len(intensities) < 2 or np.ptp(intensities[:, t1ce]) == 0:
            continue
        # Initialising from the dark and bright halves makes k-means deterministic.
        is_bright = intensities[:, t1ce] > intensities[:, t1ce].mean(dtype=float)
        initial = np.stack([intensities[~is_bright].mean(0), intensities[is_bright].mean(0)])
        centroids, clusters = kmeans2(intensities, initial, iter=20, minit="matrix")
        oedema[oedema.copy()] = clusters == centroids[:, t1ce].argmin()
        labels[box][oedema] = schema.tissues.index(NON_ENHANCING)
    return labels


def _label_tumours(labels: Labels, schema: LabelSchema) -> tuple[np.ndarray, np.ndarray]:
    """Returns the 26-connected tumours' ids, and their voxel counts with 0 for the background."""
    tumour = schema.get_tumour_mask(labels)
    components, count = ndimage.label(tumour, np.ones((3, 3, 3)))
    return components, np.bincount(components[tumour], minlength=count + 1)
