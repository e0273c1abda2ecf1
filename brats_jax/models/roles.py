"""Classifies parameters by role, for weight decay and Muon. docs/extending.md lists the roles."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from brats_jax.models.blocks import Pointwise

ParamTree = Any  # A pytree with the structure of a model's parameters.


@dataclasses.dataclass(frozen=True)
class Role:
    """A parameter's role, and for a kernel the number of trailing axes that are outputs."""

    name: str
    output_axes: int = 1


def infer_roles_by_layer(initialise: Callable[[], Any], class_counts: Collection[int]) -> ParamTree:
    """Returns each parameter's `Role`, from the layer that creates it while `initialise` is traced.

    `class_counts` has each head's number of logits.
    """
    layers: dict[tuple[str, ...], nn.Module] = {}

    def record_layer(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layers.setdefault(context.module.path, context.module)
        return method(*args, **kwargs)

    with nn.intercept_methods(record_layer):
        params = flatten_dict(jax.eval_shape(initialise)["params"])
    kernel_paths = [path for path in layers if (*path, "kernel") in params]

    def infer_role(path: tuple[str, ...], name: str) -> Role:
        layer = layers.get(path)
        if name == "kernel":
            shape = params[*path, name].shape
            is_classifier = shape[-1] in class_counts and math.prod(shape[:-2]) == 1
            is_output = is_classifier or isinstance(layer, Pointwise) or [path] == kernel_paths[-1:]
            features = layer.features if isinstance(layer, nn.DenseGeneral) else 1
            output_axes = 1 if isinstance(features, int) else len(features)
            return Role("output" if is_output else "hidden", output_axes)
        if name == "bias":
            return Role("shift" if (*path, "scale") in params else "bias")
        return Role("scale" if name == "scale" else "other")

    return unflatten_dict({key: infer_role(key[:-1], key[-1]) for key in params})


def infer_roles_by_shape(params: ParamTree) -> ParamTree:
    """Returns a `Role` for each of `params` from its number of axes, as runs of format 1 did."""
    names = {0: "other", 1: "other", 2: "output"}
    return jax.tree.map(lambda array: Role(names.get(array.ndim, "hidden")), params)
