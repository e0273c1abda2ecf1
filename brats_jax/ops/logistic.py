"""The sigmoid and its logarithms from one exponential, which XLA then computes only once."""

import jax
import jax.numpy as jnp
from jaxtyping import Array


@jax.custom_jvp
def compute_sigmoid(x: Array) -> tuple[Array, Array, Array]:
    """Returns p = 1 / (1 + exp(-`x`)), log(p) and log(1 - p), to float32 precision."""
    tail = 1 / (1 + jnp.exp(abs(x)))
    # -log(1 - t) = 2 atanh(t / (2 - t)). On a CPU the series is several times as fast as log1p.
    ratio, series = tail / (2 - tail), jnp.zeros_like(tail)
    for power in range(13, 0, -2):
        series = series * ratio**2 + 2 / power
    log_total = ratio * series
    p = jnp.where(x > 0, 1 - tail, tail)
    return p, jnp.minimum(x, 0) - log_total, jnp.minimum(-x, 0) - log_total


@compute_sigmoid.defjvp
def _compute_tangents(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array, Array], tuple[Array, Array, Array]]:
    results, (tangent,) = compute_sigmoid(*primals), tangents
    p = results[0]
    return results, (tangent * (p * (1 - p)), tangent * (1 - p), tangent * -p)
