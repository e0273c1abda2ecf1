"""The label values and channel order that a model stores if its data is no public release."""

from collections.abc import Iterable

from brats_jax.config.schema import validate_value
from brats_jax.errors import UserError
from brats_jax.labels import MAX_LABEL_VALUE, RELEASES, Release


def find_own_release(releases: Iterable[Release]) -> Release | None:
    """Returns the first of `releases` that a `dataset.json` or a CSV defines, or None."""
    return next((release for release in releases if release != RELEASES.get(release.name)), None)


def parse_release(stored: object) -> Release:
    """Returns the validated release in the JSON value `stored`, from `dataclasses.asdict`."""
    release = validate_value(Release, stored, "release")
    values, schema = release.numbers, release.scheme
    is_in_range = values[:1] == (0,) and all(0 <= value <= MAX_LABEL_VALUE for value in values)
    if not (is_in_range and len({*values}) == len(values) == len(schema.tissues)):
        raise UserError(
            f"release.numbers must have a distinct value up to {MAX_LABEL_VALUE} for each of the "
            f"{len(schema.tissues)} tissues, starting with 0; got {values!r:.120}."
        )
    if sorted(release.channel_order) != sorted(schema.sequences):
        raise UserError(
            f"release.channels must be a permutation of the sequences {schema.sequences!r:.120}; "
            f"got {release.channels!r:.120}."
        )
    return release
