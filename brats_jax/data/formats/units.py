"""The length units that volume headers declare."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from brats_jax.errors import UserError

_MILLIMETRES_PER_UNIT = {
    **dict.fromkeys(("", "?", "???", "mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("m", "meter", "metre"), 1000.0),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("um", "\N{GREEK SMALL LETTER MU}m", "micron"), 0.001),
    **dict.fromkeys(("micrometer", "micrometre"), 0.001),
}
_MIN_EXTENT_MM, _MAX_EXTENT_MM = 2, 3000


def convert_to_millimetres(
    affine: Float[np.ndarray, "4 4"], shape: Sequence[int], units: Sequence[str]
) -> Float[np.ndarray, "4 4"]:
    """Returns `affine` in millimetres, given the `units` of its three world axes.

    Converters sometimes write the wrong unit. If a volume of `shape` would be under 2 mm or over
    3 m wide, `affine` is taken to be in millimetres already.
    """
    names = [unit.strip().casefold().removesuffix("s") for unit in units]
    if len(names) != 3 or not set(names) <= _MILLIMETRES_PER_UNIT.keys():
        raise UserError("its length unit is not m, cm, mm or um; save it in millimetres")
    converted = np.diag([*(_MILLIMETRES_PER_UNIT[name] for name in names), 1]) @ affine
    extent_mm = max(n * np.linalg.norm(converted[:3, axis]) for axis, n in enumerate(shape[:3]))
    return converted if _MIN_EXTENT_MM < extent_mm < _MAX_EXTENT_MM else affine
