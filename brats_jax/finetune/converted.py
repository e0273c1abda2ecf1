"""Checks that a converted network gets the same view of a scan in training as from its tool."""

import logging

from brats_jax.data.cases import Case
from brats_jax.data.external_pipeline import find_network_grid
from brats_jax.data.scans import read_scan
from brats_jax.errors import UserError
from brats_jax.runs.members import Member

logger = logging.getLogger(__name__)


def validate_orientation(parent: Member, case: Case) -> None:
    """Warns if `parent`'s tool orients `case` in another way than training does.

    nnU-Net and MONAI keep a file's voxel order, whereas training uses anatomical axes. A network
    does not depend on the direction of an axis along which it trained with flips.

    Raises:
      UserError: If the axes are in another order, and the network is anisotropic or 2-D.
    """
    if not parent.pipeline:
        return
    data, scan = parent.settings.data, read_scan(case, list(case.images), with_ground_truth=False)
    grid = find_network_grid(scan, parent.pipeline, data.voxel_size)
    geometry = [(mm, length == 1) for mm, length in zip(data.voxel_size, data.patch, strict=True)]
    if [geometry[axis] for axis in grid.axes] != geometry:
        raise UserError(
            f"{parent.name} treats its axes differently (patch {data.patch}, spacing "
            f"{data.voxel_size}), and {case.id} stores the superior, posterior and left axes in "
            f"the order {grid.axes}, not (0, 1, 2). finetune cannot transpose a network; use "
            "predict with it, or train a new model."
        )
    reversed_axes = {axis for axis, is_reversed in enumerate(grid.is_reversed) if is_reversed}
    if grid.axes != (0, 1, 2) or reversed_axes - set(parent.settings.augment.flips):
        logger.warning(
            f"Training orients {case.id} anatomically, unlike the tool behind {parent.name}. The "
            "network has to adapt to that, and step 0 can score lower than predict does."
        )
