"""The optimisers that `optimizer.name` can select: `sgd`, `adam`, `muon` and those of optax."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from brats_jax.models.roles import ParamTree, Role

OptimizerFactory = Callable[..., optax.GradientTransformation]
LEARNING_RATE_NAMES = {"learning_rate", "max_learning_rate"}


def sgd(
    learning_rate: float,
    *,
    momentum: float,
    weight_decay: float,
    mask: ParamTree,
    nesterov: bool = False,
) -> optax.GradientTransformation:
    """Returns SGD that adds `weight_decay` to the gradient where `mask` is true, as in PyTorch."""
    return optax.chain(
        optax.add_decayed_weights(weight_decay, mask), optax.sgd(learning_rate, momentum, nesterov)
    )


def muon(
    learning_rate: float,
    *,
    momentum: float,
    weight_decay: float,
    roles: ParamTree,
    mask: ParamTree,
    dtype: str,
) -> optax.GradientTransformation:
    """Returns Muon (Jordan et al., 2024) for the hidden kernels in `roles`, and AdamW for the rest.

    Muon's updates are orthogonalised in `dtype`, and scaled to the RMS of Adam's so that both use
    `learning_rate`. `weight_decay` is decoupled, and applies where `mask` is true.
    """

    def get_dimension_numbers(role: Role, kernel: Any) -> Any:
        if role.name != "hidden":
            return kernel  # An `optax.MaskedNode`.
        axes, split = tuple(range(kernel.ndim)), kernel.ndim - role.output_axes
        return optax.contrib.MuonDimensionNumbers(axes[:split], axes[split:])

    orthogonal = optax.contrib.muon(
        1.0,
        beta=momentum,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=functools.partial(jax.tree.map, get_dimension_numbers, roles),
    )
    directions = {
        "muon": optax.chain(_compute_updates_in(dtype, orthogonal), optax.scale(-1)),
        "adam": optax.scale_by_adam(momentum),
    }
    labels = jax.tree.map(lambda role: "muon" if role.name == "hidden" else "adam", roles)
    return optax.chain(
        optax.partition(directions, labels),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )


def _compute_updates_in(
    dtype: str, inner: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Returns `inner` with its updates computed in `dtype`, and its state in float32."""

    def cast_floats(tree: ParamTree) -> ParamTree:
        return jax.tree.map(lambda x: x.astype(dtype) if x.dtype == jnp.float32 else x, tree)

    def update(grads: ParamTree, state: Any, params: ParamTree = None) -> tuple[ParamTree, Any]:
        # The unused result of each call is dead code, which XLA removes.
        _, new_state = inner.update(grads, state, params)
        updates, _ = inner.update(cast_floats(grads), cast_floats(state), params)
        return optax.tree.cast(updates, jnp.float32), new_state

    return inner if dtype == "float32" else optax.GradientTransformation(inner.init, update)


def _find_optax_optimizers() -> dict[str, OptimizerFactory]:
    return {
        name: value
        for name, value in (vars(optax.contrib) | vars(optax)).items()
        if (inspect.isfunction(value) or isinstance(value, functools.partial))
        and not name.startswith(("_", "scale_by"))
        and LEARNING_RATE_NAMES & inspect.signature(value).parameters.keys()
    }


OPTIMIZERS = _find_optax_optimizers() | {"sgd": sgd, "adam": optax.adamw, "muon": muon}
