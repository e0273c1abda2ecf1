"""The channel order and label values of a model, for inputs that state neither."""

from typing import TYPE_CHECKING

from brats_jax.labels import Release
from brats_jax.predict.segmentation import get_default_release

if TYPE_CHECKING:
    from brats_jax.inference.ensemble import Ensemble
    from brats_jax.runs.members import Member


def find_input_release(ensemble: Ensemble) -> Release | None:
    """Returns the `model_release` of `ensemble` for `find_cases`.

    That is None unless all members are known to have trained on files with one channel order.
    """
    orders = {_get_channel_order(member) for member in ensemble.members}
    if len(orders) > 1 or (order := orders.pop()) is None:
        return None
    return get_default_release(ensemble).replace_channels(order)


def _get_channel_order(member: Member) -> tuple[str, ...] | None:
    if member.release:
        return member.release.channel_order
    # Earlier releases sorted the BraTS sequences and tissues of a dataset.json, and kept no record.
    has_own_data = member.record.training_cases and not member.record.releases
    return None if has_own_data and member.schema.is_brats else member.schema.sequences
