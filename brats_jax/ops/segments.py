"""Sums over a few large segments of an image, such as lesions or the bins of a histogram."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

_SPREAD_SEGMENT_COUNT = 32
_LANE_COUNT = 64


def sum_segments(
    values: Float[Array, "batch depth height width channel"],
    segments: Int[Array, "batch depth height width channel"],
    segment_count: int,
) -> Float[Array, "batch segment channel"]:
    """Returns the sum of `values` over each of the `segments` of each sample and channel.

    Additions to one address are serial, on a GPU too. Each of the first segments therefore has
    an accumulator for each of `_LANE_COUNT` columns, which also reduces the rounding error.
    """
    batch_size, *_, channel_count = values.shape
    spread_count = min(segment_count, _SPREAD_SEGMENT_COUNT)
    spread_size = spread_count * _LANE_COUNT
    size = spread_size + segment_count - spread_count
    sample, column, channel = (lax.broadcasted_iota(jnp.int32, values.shape, i) for i in (0, 3, 4))
    row = jnp.where(
        segments < spread_count,
        segments * _LANE_COUNT + column % _LANE_COUNT,
        segments + (spread_size - spread_count),
    )
    indices = (sample * size + row) * channel_count + channel
    sums = jnp.zeros(batch_size * size * channel_count, values.dtype)
    values = lax.optimization_barrier(values)  # Keeps the gradient's gather out of other loops.
    sums = sums.at[indices].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
    spread, others = jnp.split(sums.reshape(batch_size, size, channel_count), [spread_size], 1)
    spread = spread.reshape(batch_size, spread_count, _LANE_COUNT, channel_count).sum(2)
    return jnp.concatenate([spread, others], 1)
