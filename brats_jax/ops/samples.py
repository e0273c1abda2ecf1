"""Work that only some samples of a batch need."""

from collections.abc import Callable
from typing import Any

import jax


def map_samples(function: Callable[..., Any], *batches: Any) -> Any:
    """Returns `jax.vmap(function)(*batches)`, computed one sample after another.

    Under `vmap` a `lax.cond` would run both branches, on a broadcast of all that they read.
    """
    return jax.lax.map(lambda sample: function(*sample), batches)
