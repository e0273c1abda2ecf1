"""Refuses a part of another tool's model by its name."""

from collections.abc import Iterable

from brats_jax.errors import UserError


def require_supported(description: str, value: object, supported: Iterable[object]) -> None:
    """Raises a `UserError` unless `value`, of the setting `description`, is in `supported`."""
    if value not in (choices := list(supported)):
        raise UserError(
            f"The model's {description} {value!r:.200} is not supported. convert supports: "
            f"{', '.join(map(str, choices))}."
        )
