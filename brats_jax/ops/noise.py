"""Random numbers that depend on a sample's seed alone, whichever device holds the sample."""

import math
import zlib
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32


def uniform(
    seeds: UInt32[Array, " batch"], purpose: str, shape: Sequence[int] = ()
) -> Float[Array, "batch *shape"]:
    """Returns numbers in [0, 1) of `shape` for each of `seeds`, independent for each `purpose`.

    They are a hash of their index, which XLA fuses into the consumer. On a CPU `jax.random` would
    materialise every dropout mask through a 20-round cipher.
    """
    streams = _hash(seeds ^ np.uint32(zlib.crc32(purpose.encode())))
    streams = streams.reshape(-1, *[1] * len(shape))
    positions = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(1, *shape)
    return (_hash(_hash(positions) ^ streams) >> 8).astype(jnp.int32) * 2.0**-24


def _hash(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
