"""Adapts Flax's built-in layers to a run's precision, devices and padded batches."""

import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from brats_jax.errors import UserError
from brats_jax.models.mode import Mode

_BATCH_NORM_CALL = inspect.unwrap(nn.BatchNorm.__call__)


def make_interceptor(dtype: str, mode: Mode) -> Callable[..., Any]:
    """Returns an interceptor for `nn.intercept_methods` that configures Flax's layers.

    It sets a missing `dtype`, without which they promote activations to float32. It makes
    `nn.BatchNorm` span `mode.axis_name`, and exclude the samples where `mode.real` is false.
    """

    def intercept_call(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        base_classes = set(type(layer).__mro__) - set(nn.Module.__mro__)
        is_flax_layer = any(base.__module__.startswith("flax.") for base in base_classes)
        if is_flax_layer and getattr(layer, "dtype", "") is None:
            object.__setattr__(layer, "dtype", jnp.dtype(dtype))
        if isinstance(layer, nn.BatchNorm) and layer.axis_name is None:
            object.__setattr__(layer, "axis_name", mode.axis_name)
        is_padded = mode.training and mode.may_have_padding and mode.real is not None
        if is_padded and inspect.unwrap(context.orig_method.func) is _BATCH_NORM_CALL:
            return _call_masked_batch_norm(layer, method, mode, *args, **kwargs)
        return method(*args, **kwargs)

    return intercept_call


def _call_masked_batch_norm(
    layer: nn.BatchNorm,
    method: Callable[..., Array],
    mode: Mode,
    x: Array,
    use_running_average: bool | None = None,
    *,
    mask: Array | None = None,
) -> Array:
    """Returns `layer`'s output with the statistics of the valid samples of all devices.

    Flax's `mask` is not sufficient: Flax averages the per-device means, which is wrong for unequal
    counts and NaN for a device with only padding. So the statistics are computed here, and the
    layer applies them as if they were its running averages.
    """
    layer_flag = layer.use_running_average
    if nn.merge_param("use_running_average", layer_flag, use_running_average):
        return method(x, use_running_average)
    batch_statistics = _compute_masked_statistics(layer, x, mask, mode)
    running_statistics: dict[str, Array] = {
        n: layer.get_variable("batch_stats", n) for n in batch_statistics
    }
    for name, value in batch_statistics.items():
        layer.put_variable("batch_stats", name, value)
    object.__setattr__(layer, "use_running_average", None)
    output = method(x, use_running_average=True)
    object.__setattr__(layer, "use_running_average", layer_flag)
    for name, value in batch_statistics.items():
        average = layer.momentum * running_statistics[name] + (1 - layer.momentum) * value
        layer.put_variable("batch_stats", name, average)
    return output


def _compute_masked_statistics(
    layer: nn.BatchNorm, x: Array, mask: Array | None, mode: Mode
) -> dict[str, Array]:
    valid_mask = jnp.asarray(mode.real)
    feature_axes = {axis % x.ndim for axis in jax.tree.leaves(layer.axis)}
    if 0 in feature_axes or len(x) % len(valid_mask) or layer.axis_name != mode.axis_name:
        raise UserError(
            f"nn.BatchNorm {'/'.join(layer.path)} cannot exclude padding: its input has shape "
            f"{x.shape} and axis_name {layer.axis_name!r}, for a batch of {len(valid_mask)} on "
            "each device. Keep the batch on axis 0 and leave axis_name unset, or choose batch "
            "sizes that are multiples of the device count."
        )
    # A model may have merged other axes into the batch axis, as (batch * depth, ...).
    row_mask = jnp.expand_dims(valid_mask.repeat(len(x) // len(valid_mask)), range(1, x.ndim))
    where = jnp.broadcast_to(row_mask, x.shape)
    if mask is not None:
        where &= jnp.broadcast_to(mask, x.shape).astype(bool)
    axes = tuple(axis for axis in range(x.ndim) if axis not in feature_axes)

    def compute_sum(values: Array) -> Array:
        total = jnp.where(where, values, 0).sum(axes, keepdims=True)
        if layer.axis_name is None:
            return total
        return jax.lax.psum(total, layer.axis_name, axis_index_groups=layer.axis_index_groups)

    x = x.astype(jnp.float32)
    count = jnp.maximum(compute_sum(jnp.ones_like(x)), 1)
    mean = compute_sum(x) / count
    variance = compute_sum((x - mean) ** 2) / count
    return {"mean": mean.squeeze(axes), "var": variance.squeeze(axes)}
