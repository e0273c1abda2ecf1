"""Counts a network's parameters and FLOPs from its trace, without running it.

A multiply-add of a convolution or a matrix product is two FLOPs, and nothing else counts. Each
convolution counts in its plain form, so the result does not depend on the platform's algorithm.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from brats_jax.models.blocks import Pointwise
from brats_jax.models.fen_msffn import MSFFN
from brats_jax.models.mode import Mode, RowRange
from brats_jax.models.network import Network, Variables
from brats_jax.ops.hypercolumn import hypercolumn_conv

TRAINING_FLOP_RATIO = 3  # The backward pass has two products for each one of the forward pass.


class ModelSize(NamedTuple):
    """A network's parameter count, and the FLOPs of its forward pass on one `patch`."""

    parameter_count: int
    forward_flops: int
    patch: tuple[int, ...]

    def format_text(self) -> str:
        """Returns a phrase with all three fields."""
        return (
            f"{self.parameter_count:,} parameters, and {format_flops(self.forward_flops)} for the "
            f"forward pass on a patch of {'x'.join(map(str, self.patch))} voxels"
        )


def measure_model(network: Network, patch: Sequence[int]) -> ModelSize:
    """Returns the size of `network` in inference, for logits of the size `patch`."""
    variables = get_variable_shapes(network, patch)
    flops = count_flops(network, patch, variables=variables)
    return ModelSize(count_parameters(variables), flops, tuple(patch))


def get_variable_shapes(network: Network, patch: Sequence[int]) -> Variables:
    """Returns the shape and dtype of each variable of `network`, for logits of the size `patch`."""
    return jax.eval_shape(lambda: network.init(jax.random.key(0), patch))


def count_parameters(variables: Variables) -> int:
    """Returns the number of values in `variables["params"]`, which has arrays or their shapes."""
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(variables["params"]))


def count_flops(
    network: Network,
    patch: Sequence[int],
    *,
    batch_size: int = 1,
    training_rows: Mapping[str, RowRange] | None = None,
    axis_name: str | None = None,
    variables: Variables | None = None,
) -> int:
    """Returns the FLOPs of a forward pass of `network` on `batch_size` patches of size `patch`.

    Args:
      training_rows: The batch range of each head that trains. None is inference with all heads.
      axis_name: The mapped axis that the network may reduce over in training.
      variables: The network's variables or their shapes, which saves a trace.
    """
    correction = 0

    def correct_to_plain_form(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        nonlocal correction
        if context.method_name == "__call__" and args:
            correction += _count_plain_form_correction(context.module, args[0])
        return method(*args, **kwargs)

    def apply_network(variables: Variables) -> Any:
        mode = Mode()
        if training_rows is not None:
            mode = Mode(
                training=True,
                seeds=jnp.zeros(batch_size, jnp.uint32),
                real=jnp.ones(batch_size, bool),
                axis_name=axis_name,
                rows=tuple(training_rows.items()),
                may_have_padding=False,
            )
        image = jnp.zeros((batch_size, *network.get_input_shape(patch)[1:]))
        with nn.intercept_methods(correct_to_plain_form):
            return network(variables, image, mode)

    trace = jax.make_jaxpr(apply_network, axis_env=[(axis_name, 1)] if axis_name else None)
    jaxpr = trace(variables or get_variable_shapes(network, patch)).jaxpr
    return _count_jaxpr_flops(jaxpr) + correction


def format_flops(flops: float) -> str:
    """Returns `flops` with three significant digits and a unit, as in "1.43 TFLOP"."""
    exponent = min(int(math.log10(max(float(f"{flops:.3g}"), 1))) // 3, 6)
    return f"{flops / 1000**exponent:.3g} {' kMGTPE'[exponent].strip()}FLOP"


def _count_plain_form_correction(layer: nn.Module, inputs: Any) -> int:
    """Returns the FLOPs of the plain form of `layer` on `inputs`, minus those of its trace."""
    if isinstance(layer, Pointwise):  # Its block-diagonal kernel is mostly zeros.
        return -2 * inputs.size * layer.width * (layer.block_size - 1)
    if isinstance(layer, MSFFN):  # It mixes the channels of coarse maps before upsampling them.
        shape = 3, 3, sum(x.shape[-1] for x in inputs), layer.width
        kernel = jax.ShapeDtypeStruct(shape, jnp.float32)
        plain_flops = 2 * math.prod(inputs[0].shape[:-1]) * math.prod(shape)
        traced = jax.make_jaxpr(hypercolumn_conv)(inputs, kernel)
        return plain_flops - _count_jaxpr_flops(traced.jaxpr)
    return 0


def _count_jaxpr_flops(jaxpr: Jaxpr) -> int:
    return sum(map(_count_equation_flops, jaxpr.eqns))


def _count_equation_flops(equation: JaxprEqn) -> int:
    def count_product_flops(terms_per_output: float) -> int:
        output: Any = equation.outvars[0].aval
        return round(2 * output.size * terms_per_output)

    params = equation.params
    operands: list[Any] = [variable.aval for variable in equation.invars]
    match equation.primitive.name:
        case "dot_general":
            (contracted_axes, _), _ = params["dimension_numbers"]
            return count_product_flops(math.prod(operands[0].shape[i] for i in contracted_axes))
        case "conv_general_dilated":
            kernel, output_axis = operands[1], params["dimension_numbers"].rhs_spec[0]
            dilation = math.prod(params["lhs_dilation"])  # A transposed one's inserted zeros.
            return count_product_flops(kernel.size / kernel.shape[output_axis] / dilation)
        case "conv_compute_value":  # Of `ops.conv`.
            return count_product_flops(math.prod(operands[1].shape[:-1]))
        case "cond":
            return max(map(_count_jaxpr_flops, jaxprs_in_params(params)))
        case name:  # The body of a `while` counts once, as its trip count is unknown.
            trip_count = params["length"] if name == "scan" else 1
            return trip_count * sum(map(_count_jaxpr_flops, jaxprs_in_params(params)))
