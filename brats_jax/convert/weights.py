"""Builds an ensemble member from the arrays of a PyTorch network."""

import dataclasses
import string
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from brats_jax.config.loading import to_json_value
from brats_jax.config.schema import dump_section, parse_section, validate_value
from brats_jax.config.settings import Settings
from brats_jax.errors import UserError
from brats_jax.labels import Release
from brats_jax.models.network import Network, Variables, build_network
from brats_jax.runs.limits import ResourceLimits

TASK = "main"
ABSENT_CLASS_LOGIT = -10.0  # Of a head's class for which the converted network has no output.
_TORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "variance": "running_var",
}


@dataclasses.dataclass(frozen=True)
class TorchLayout:
    """How a PyTorch network's arrays correspond to those of its Flax equivalent.

    Attributes:
      get_module_name: Maps a Flax module's path, joined by dots, to PyTorch's.
      axes: PyTorch's spatial axis for each of depth, height and width. A 2-D network's are 1 and 2.
      input_modules: The Flax modules that take the image.
      input_channels: PyTorch's input channel for each of the schema's sequences.
      output_channels: PyTorch's output channel for each of the head's classes, if it has one.
      output_count: PyTorch's number of output channels.
      transposed_modules: The Flax modules that are transposed convolutions.
    """

    get_module_name: Callable[[str], str]
    axes: Sequence[int]
    input_modules: Sequence[str]
    input_channels: Sequence[int]
    output_channels: Sequence[int | None]
    output_count: int
    transposed_modules: Sequence[str] = ()


def build_converted_network(
    config: Mapping[str, Any], release: Release
) -> tuple[Settings, Network]:
    """Returns the settings that the dict `config` describes, and their network for `release`."""
    settings = parse_section(Settings, to_json_value(config))
    validate_value(ResourceLimits, dump_section(settings), "settings")
    network = build_network(settings.model, settings.targets, release.scheme, "float32")
    network.validate_input_size("The patch size", settings.data.patch)
    return settings, network


def get_input_channels(release: Release) -> list[int]:
    """Returns the index in the files of `release` of each sequence of its schema."""
    return [release.channel_order.index(name) for name in release.scheme.sequences]


def convert_arrays(
    arrays: Mapping[str, np.ndarray], network: Network, layout: TorchLayout, path: Path
) -> Variables:
    """Returns the variables of `network` from PyTorch's `arrays`, which are from the file `path`.

    Raises:
      UserError: If an array is missing, left over, not finite, or has the wrong shape.
    """
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), network.model.multiple))
    variables, unused = {}, dict(arrays)
    for key, expected in flatten_dict(shapes).items():
        module = ".".join(key[1:-1])
        name = f"{layout.get_module_name(module)}.{_TORCH_NAMES[key[-1]]}"
        if (array := unused.pop(name, None)) is None:
            raise UserError(f"{path} lacks {name}, so its network is not the one described.")
        if not np.isfinite(array).all():
            raise UserError(f"{name} in {path} has NaN or infinite values, so training diverged.")
        variables[key] = converted = _convert_array(array, module, layout)
        if converted is None or converted.shape != expected.shape:
            raise UserError(
                f"{name} in {path} has the shape {array.shape}, which does not fit the described "
                f"network, channels and labels. Use the files that were saved with this checkpoint."
            )
    if unused:
        raise UserError(f"{path} has {min(unused)}, which the described network lacks.")
    return unflatten_dict(variables)


def _convert_array(array: np.ndarray, module: str, layout: TorchLayout) -> np.ndarray | None:
    """Returns `array` in the layout of the Flax `module`, or None if its shape rules that out."""
    if module.startswith(f"{TASK}_"):
        if len(array) != layout.output_count:
            return None
        matrix = array.reshape(array.shape[:2]).T
        absent = np.full_like(matrix[..., 0], ABSENT_CLASS_LOGIT if array.ndim == 1 else 0)
        return np.stack(
            [absent if i is None else matrix[..., i] for i in layout.output_channels], -1
        )
    if array.ndim not in (4, 5):
        return array
    kernel = array if array.ndim == 5 else array[:, :, None]
    spatial_axes = [2 + axis for axis in layout.axes]
    if module in layout.transposed_modules:
        return kernel.transpose(0, *spatial_axes, 1)
    if module in layout.input_modules:
        if kernel.shape[1] != len(layout.input_channels):
            return None
        kernel = kernel[:, layout.input_channels]
    return kernel.transpose(*spatial_axes, 1, 0)


def split_index(module: str) -> tuple[str, int]:
    """Returns the name `module` without its trailing digits, and their value, or else 0."""
    kind = module.rstrip(string.digits)
    return kind, int(module.removeprefix(kind) or 0)
