"""The training report's image of augmented patches."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from brats_jax.data.cache import CachedCase
from brats_jax.data.grids import copy_window
from brats_jax.labels import IGNORE_INDEX
from brats_jax.reporting import overlays
from brats_jax.reporting.background_slices import DEFACING_NOTE, BackgroundSlices
from brats_jax.reporting.pages import ReportSection
from brats_jax.runs.directory import Run
from brats_jax.train.input import loader
from brats_jax.train.plan import TrainingPlan

PATCH_COUNT = 12
INTENSITY_WINDOW = -3.0, 4.0  # Fixed, so that intensity augmentation is visible.


def build_patches_section(
    run: Run, plan: TrainingPlan, cases: Sequence[CachedCase]
) -> ReportSection:
    """Returns a section for the report of `run`, with the first patches that `plan` draws.

    Call it on process 0, since another process's shard of the batch may be only padding.
    """
    is_stripped = run.anatomy == "brain"
    schema, spacing, tiles = run.schema, run.settings.data.voxel_size, []
    for image, labels in load_augmented_patches(plan, cases):
        padded = np.zeros(image.shape[:3], np.uint8)  # The image may have a margin for context.
        margins = np.subtract(padded.shape, labels.shape) // 2
        copy_window(np.where(labels == IGNORE_INDEX, 0, labels), (-margins).tolist(), padded)
        images = dict(zip(schema.sequences, np.moveaxis(image, -1, 0), strict=True))
        background = BackgroundSlices(
            images,
            padded > 0,
            spacing,
            is_stripped=is_stripped,
            crop=False,
            window=INTENSITY_WINDOW,
        )
        regions = {region: schema.get_mask(padded, region) for region in schema.region_names}
        plane = 0, overlays.find_largest_slice(padded > 0, 0)
        pixels_per_mm = 150 / max(background.get_slice_size_mm(0))
        tiles.append(overlays.render_tiles(background, regions, plane, pixels_per_mm))
    patches_per_row = math.ceil(8 / len(schema.sequences))
    rows = [
        [tile for patch_tiles in tiles[i : i + patches_per_row] for tile in patch_tiles]
        for i in range(0, len(tiles), patches_per_row)
    ]
    title = f"{len(tiles)} patches of {' x '.join(map(str, image.shape[:3]))} voxels"
    if labels.shape != padded.shape:
        title += ", of which only the centre has labels"
    notes = [
        "One slice of each patch, in each sequence, with its labels. These are patients' scans: "
        "the same command without --pictures removes them from this report."
    ]
    if not is_stripped:
        notes.append(DEFACING_NOTE)
    figure = overlays.render_sheet(rows, title, schema.region_names)
    return ReportSection("Augmented training patches", notes, figure=figure)


def load_augmented_patches(
    plan: TrainingPlan, cases: Sequence[CachedCase]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the (image, labels) of the first patches of `cases` in the last phase of `plan`."""
    phase = dataclasses.replace(plan.phases[-1], partition_count=1)
    augment = jax.jit(plan.augmentation)
    steps = phase.steps[: math.ceil(PATCH_COUNT / phase.batch_size)]
    patches: list[tuple[np.ndarray, np.ndarray]] = []
    batches = loader.load_batches(plan.build_sampler(cases), phase, steps, plan.settings.augment)
    with contextlib.closing(batches):
        for batch in map(jax.device_get, batches):
            valid = {name: values[batch["real"]][:PATCH_COUNT] for name, values in batch.items()}
            image, labels, _ = augment(
                valid["image"].astype(np.float32), valid["labels"], valid["seeds"]
            )
            patches += zip(np.asarray(image), np.asarray(labels), strict=True)
    return patches[:PATCH_COUNT]
