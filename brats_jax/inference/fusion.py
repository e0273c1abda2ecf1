"""Fuses three heads' probabilities, and converts tissue probabilities to regions and labels."""

import functools
import itertools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, UInt8

from brats_jax.inference.padded_volume import DeviceMask
from brats_jax.inference.tiles import Probabilities
from brats_jax.labels import ENHANCING, TUMOUR_MARGIN, LabelSchema

DeviceLabels = UInt8[Array, "depth height width"]
Thresholds = Mapping[str, float]  # The value of `predict.thresholds`: a probability by region.


def fuse_heads(
    predict_head: Callable[[str, DeviceMask], Probabilities],
    foreground: DeviceMask,
    schema: LabelSchema,
) -> Probabilities:
    """Returns the fused probabilities of the heads "coarse", "refined" and "enhancing".

    The first finds the tumour in `foreground`, the second labels it, and the third splits its
    core. `predict_head(name, mask)` need only be valid in `mask`, which a cascade exploits.
    """
    coarse = predict_head("coarse", foreground)
    near_tumour = _find_near_tumour(coarse, foreground)
    merged, core = _merge_refined(coarse, predict_head("refined", near_tumour), near_tumour, schema)
    return _split_core(merged, predict_head("enhancing", core), core, schema)


@functools.partial(jax.jit, static_argnames="schema")
def choose_labels(
    probabilities: Probabilities,
    schema: LabelSchema,
    thresholds: Mapping[str, float | Array] | None = None,
) -> DeviceLabels:
    """Returns `schema`'s label indices, chosen by nested region: tumour, core, then enhancing.

    An argmax of `probabilities` would lose a core that is spread over several tissues, and so
    would depend on how finely a release divides it.

    A region in `thresholds`, a dict, holds the voxels where its probability exceeds its
    threshold. As in nnU-Net, the regions that enclose it then hold those voxels too.
    """
    candidates = list(probabilities)  # A tissue that is ruled out gets probability 0.
    exceeding = _apply_thresholds(candidates, schema, thresholds or {})
    regions = schema.region_names if schema.is_brats else exceeding
    for region in sorted(regions, key=lambda name: -len(schema.get_tissues(name))):
        in_region, tissues = schema.get_membership(region), set(schema.get_tissues(region))
        inside_mass = _sum_tissues(candidates, in_region)
        masks = [mask for name, mask in exceeding.items() if {*schema.get_tissues(name)} <= tissues]
        if region not in exceeding:
            masks.append(inside_mass > _sum_tissues(candidates, ~in_region))
        is_inside = functools.reduce(jnp.logical_or, masks) & (inside_mass > 0)
        candidates = [
            jnp.where(is_inside == is_member, p, 0)
            for is_member, p in zip(in_region, candidates, strict=True)
        ]
    labels, maximum = jnp.zeros(probabilities.shape[1:], jnp.uint8), candidates[0]
    for label, p in enumerate(candidates):  # XLA's argmax is slow on a CPU.
        labels, maximum = jnp.where(p > maximum, label, labels), jnp.maximum(p, maximum)
    is_foreground = functools.reduce(jnp.logical_or, exceeding.values(), probabilities[0] < 0.5)
    return jnp.where(is_foreground, labels, 0)


@functools.partial(jax.jit, static_argnames=("schema", "region"))
def sum_region(
    probabilities: Probabilities, schema: LabelSchema, region: str
) -> Float[Array, "depth height width"]:
    """Returns the probability of `region`: the sum of its tissues' `probabilities`."""
    return _sum_tissues(list(probabilities), schema.get_membership(region)).clip(0, 1)


@functools.partial(jax.jit, static_argnames=("source", "target"))
def merge_tissues(
    probabilities: Probabilities, source: LabelSchema, target: LabelSchema
) -> Probabilities:
    """Returns `probabilities` of the `source` schema as those of the coarser `target` schema."""
    columns = target.build_merge_matrix(source.tissues).T
    return jnp.stack([_sum_tissues(list(probabilities), column > 0) for column in columns])


@jax.jit
def _find_near_tumour(probabilities: Probabilities, foreground: DeviceMask) -> DeviceMask:
    mask = probabilities[0] < 0.5
    for window in 1 + 2 * TUMOUR_MARGIN * np.eye(3, dtype=int):
        mask = lax.reduce_window(mask, False, lax.bitwise_or, window.tolist(), (1, 1, 1), "SAME")
    return mask & foreground


@functools.partial(jax.jit, static_argnames="schema")
def _merge_refined(
    coarse: Probabilities, refined: Probabilities, near_tumour: DeviceMask, schema: LabelSchema
) -> tuple[Probabilities, DeviceMask]:
    """Returns `refined` in `near_tumour` and `coarse` elsewhere, and the resulting core."""
    merged = jnp.where(near_tumour[None], refined, coarse)
    return merged, jnp.asarray(schema.get_membership("TC"))[choose_labels(merged, schema)]


@functools.partial(jax.jit, static_argnames="schema")
def _split_core(
    merged: Probabilities, enhancing_output: Probabilities, core: DeviceMask, schema: LabelSchema
) -> Probabilities:
    """Returns `merged`, with the enhancing fraction of `core` taken from `enhancing_output`."""
    enhancing = schema.tissues.index(ENHANCING)
    non_enhancing = schema.get_membership("TC") & ~schema.get_membership("ET")
    mass, fraction = (
        _sum_tissues(list(merged), schema.get_membership("TC")),
        enhancing_output[enhancing],
    )
    weights = [p + 1e-12 for p in merged]
    split = list(merged)
    split[enhancing] = mass * fraction
    for i in np.flatnonzero(non_enhancing):
        split[i] = mass * (1 - fraction) * weights[i] / _sum_tissues(weights, non_enhancing)
    return jnp.where(core[None], jnp.stack(split), merged)


def _apply_thresholds(
    tissues: list[Array], schema: LabelSchema, thresholds: Mapping[str, float | Array]
) -> dict[str, Array]:
    """Returns where each region exceeds its threshold. Of disjoint ones, the most probable wins."""
    sums = {region: _sum_tissues(tissues, schema.get_membership(region)) for region in thresholds}
    masks = {region: sums[region] > threshold for region, threshold in thresholds.items()}
    winners = dict(masks)
    for region, rival in itertools.permutations(masks, 2):
        if not (schema.get_membership(region) & schema.get_membership(rival)).any():
            winners[region] &= ~(masks[rival] & (sums[rival] > sums[region]))
    return winners


def _sum_tissues(tissues: list[Array], selected: Bool[np.ndarray, " tissue"]) -> Array:
    return sum((tissues[i] for i in np.flatnonzero(selected)), jnp.zeros_like(tissues[0]))
