"""A network with its weights as StableHLO, which `jax.export` runs without this package."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from brats_jax.inference.padded_volume import DEFAULT_PADDED_SHAPE
from brats_jax.models.mode import Mode
from brats_jax.models.network import Network, Variables

PLATFORMS = ("cpu", "cuda", "tpu")


def export_stablehlo(
    network: Network, variables: Variables, tile_size: Sequence[int]
) -> jax.export.Exported:
    """Returns a float32 program from normalised tiles to each head's tissue probabilities.

    The batch dimension is symbolic. `tile_size` is (depth, height, width) in voxels, where 0 stands
    for the extent of a brain along that axis.
    """
    model = network.model
    float32_network = Network(model, "float32")

    def compute_probabilities(
        tiles: Float[Array, "batch _depth _height _width sequence"],
    ) -> dict[str, Float[Array, "batch depth height width tissue"]]:
        logits, _ = float32_network(variables, tiles, Mode())
        return {
            head.name: jnp.stack(head.tissue_probabilities(logits[head.name][0]), -1)
            for head in model.heads
        }

    sizes = zip(tile_size, DEFAULT_PADDED_SHAPE, model.multiple, strict=True)
    input_size = [
        model.context * (size or multiple * math.ceil(extent / multiple))
        for size, extent, multiple in sizes
    ]
    shape = *jax.export.symbolic_shape("batch"), *input_size, len(network.schema.sequences)
    with _omit_source_paths():
        export = jax.export.export(jax.jit(compute_probabilities), platforms=PLATFORMS)
        return export(jax.ShapeDtypeStruct(shape, jnp.float32))


@contextlib.contextmanager
def _omit_source_paths() -> Iterator[None]:
    """Stops JAX from recording each operation's source file in the program."""
    option = "jax_traceback_in_locations_limit"
    previous_limit = jax.config.values[option]
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, previous_limit)
