"""Operations with one implementation per platform.

JAX selects the implementation when it lowers a program. Until then it sees one primitive, which
differentiates, batches and exports as the reference implementation does. So no implementation
restricts another platform, and only the selected one is traced.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

Implementation = Callable[..., Sequence[Array]]  # Takes arrays, and static keyword options.


def define_platform_primitive(
    name: str, reference: Implementation, implementations: Mapping[str, Implementation]
) -> Primitive:
    """Returns a primitive that lowers to `implementations[platform]`, or else to `reference`."""
    primitive = Primitive(name)
    primitive.multiple_results = True

    @functools.cache
    def get_jitted(**options: Any) -> Implementation:
        return jax.jit(functools.partial(primitive.bind, **options))

    def run_eagerly(*arrays: Array, **options: Any) -> Sequence[Array]:
        with jax.disable_jit(False):
            return get_jitted(**options)(*arrays)

    def infer_shapes(*arrays: Any, **options: Any) -> Sequence[Any]:
        return jax.make_jaxpr(functools.partial(reference, **options))(*arrays).out_avals

    def jvp(arrays: Sequence[Array], tangents: Sequence[Any], **options: Any) -> Any:
        tangents = tuple(map(ad.instantiate_zeros, tangents))
        return jax.jvp(functools.partial(reference, **options), tuple(arrays), tangents)

    def apply_batched(arrays: Sequence[Array], axes: Sequence[int | None], **options: Any) -> Any:
        results = jax.vmap(functools.partial(reference, **options), tuple(axes))(*arrays)
        return results, [0] * len(results)

    primitive.def_impl(run_eagerly)
    primitive.def_abstract_eval(infer_shapes)
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = apply_batched
    mlir.register_lowering(primitive, mlir.lower_fun(reference))
    for platform, implementation in implementations.items():
        mlir.register_lowering(primitive, mlir.lower_fun(implementation), platform)
    return primitive
