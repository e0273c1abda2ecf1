"""Translates a configuration of nnU-Net's `plans.json`, and refuses what cannot be followed."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, FiniteFloat

from brats_jax.config.schema import PositiveInt, validate_value
from brats_jax.convert.validation import require_supported
from brats_jax.data.normalisation import ChannelNormalisation
from brats_jax.errors import UserError, make_unknown_name_error

ORIENTATIONS: dict[str, Literal["file", "ras"]] = {  # By the plans' `image_reader_writer`.
    "SimpleITKIO": "file",
    "NibabelIO": "file",
    "SimpleITKIOWithReorient": "ras",
    "NibabelIOWithReorient": "ras",
}
_NETWORKS = "PlainConvUNet", "ResidualEncoderUNet"
_NETWORK_MODULE = "dynamic_network_architectures.architectures."
_NORMS = {f"{kind.title()}Norm{n}d": kind for kind in ("instance", "batch") for n in (2, 3)}
_METHODS: dict[str, Any] = {
    "ZScoreNormalization": "zscore",
    "CTNormalization": "ct",
    "NoNormalization": "nonorm",
    "RescaleTo01Normalization": "rescale_to_0_1",
    "RGBTo01Normalization": "rgb_to_0_1",
}
_SHAPE_OPTIONS = (
    *("n_stages", "features_per_stage", "kernel_sizes", "strides", "conv_op", "norm_op"),
    *("n_conv_per_stage", "n_blocks_per_stage", "n_conv_per_stage_decoder"),
    *("dropout_op", "dropout_op_kwargs", "deep_supervision"),  # These act only in training.
)
_FIXED_OPTIONS: dict[str, Sequence[Any]] = {
    "conv_bias": [True],
    "norm_op_kwargs": [{"eps": 1e-5, "affine": True}, {"affine": True}],
    "nonlin": ["torch.nn.LeakyReLU", "torch.nn.modules.activation.LeakyReLU"],
    "nonlin_kwargs": [{"inplace": True}, {"inplace": True, "negative_slope": 0.01}, {}, None],
    "nonlin_first": [False],
}


class _Architecture(BaseModel):
    network_class_name: str
    arch_kwargs: dict[str, Any]


class _Shapes(BaseModel):
    """The options of both networks that vary. One number stands for all stages."""

    n_stages: PositiveInt
    features_per_stage: int | list[int]
    kernel_sizes: int | list[int | list[int]]
    strides: int | list[int | list[int]]
    n_conv_per_stage: int | list[int] = 2
    n_blocks_per_stage: int | list[int] = 1
    n_conv_per_stage_decoder: int | list[int]
    norm_op: str | None


class _LegacyArchitecture(BaseModel):
    """How nnU-Net described a network before version 2.3."""

    UNet_class_name: str
    UNet_base_num_features: int
    unet_max_num_features: int
    conv_kernel_sizes: list[list[int]]
    pool_op_kernel_sizes: list[list[int]]
    n_conv_per_stage_encoder: list[int]
    n_conv_per_stage_decoder: list[int]


class _Intensities(BaseModel):
    mean: FiniteFloat
    std: FiniteFloat
    percentile_00_5: FiniteFloat
    percentile_99_5: FiniteFloat


class Plans(BaseModel):
    """The keys of `plans.json` that prediction reads."""

    configurations: dict[str, dict[str, Any]]
    transpose_forward: tuple[int, int, int]
    original_median_spacing_after_transp: tuple[float, float, float]
    image_reader_writer: str
    label_manager: str = "LabelManager"
    foreground_intensity_properties_per_channel: dict[int, Any] = {}

    @property
    def axes(self) -> list[int]:
        """The network's axis for each of the file's axes, from its last to its first."""
        return np.argsort(self.transpose_forward).tolist()

    def to_file_axes[T](self, values: Sequence[T], slice_value: T) -> tuple[T, ...]:
        """Returns the network's `values` by `axes`. A 2-D network's get `slice_value` first."""
        padded = [slice_value, *values] if len(values) == 2 else values
        if len(padded) != 3:
            raise UserError(f"Each size in the plans must have 2 or 3 axes; got {values}.")
        return tuple(padded[axis] for axis in self.axes)


class Configuration(BaseModel):
    """The keys of one of `Plans.configurations`, after inheritance, that prediction reads."""

    patch_size: list[PositiveInt]
    spacing: list[float]
    normalization_schemes: list[str]
    use_mask_for_norm: list[bool]
    architecture: _Architecture


def read_configuration(plans: Plans, name: str) -> Configuration:
    """Returns the configuration `name` of `plans`, if its preprocessing is supported."""
    values, parent, visited = dict[str, Any](), name, set()
    while parent and parent not in visited:
        if parent not in plans.configurations:
            raise make_unknown_name_error("nnU-Net configuration", parent, plans.configurations)
        visited.add(parent)
        values = plans.configurations[parent] | values
        parent = plans.configurations[parent].get("inherits_from", "")
    if stage := values.get("previous_stage"):
        raise UserError(
            f"The configuration {name} is a cascade, which is not supported. Convert {stage} or "
            "3d_fullres."
        )
    require_supported("transpose_forward", sorted(plans.transpose_forward), [[0, 1, 2]])
    require_supported("image_reader_writer", plans.image_reader_writer, ORIENTATIONS)
    require_supported("label_manager", plans.label_manager, ["LabelManager"])
    require_supported("preprocessor", values.get("preprocessor_name"), ["DefaultPreprocessor"])
    for key, order in [("resampling_fn_data", 3), ("resampling_fn_probabilities", 1)]:
        require_supported(key, values.get(key), ["resample_data_or_seg_to_shape"])
        options = {"is_seg": False, "order": order, "order_z": 0, "force_separate_z": None}
        require_supported(f"{key}_kwargs", values.get(f"{key}_kwargs"), [options])
    key = f"plans.json: configurations.{name}"
    if "architecture" not in values:
        values["architecture"] = _upgrade_architecture(
            validate_value(_LegacyArchitecture, values, key)
        )
    return validate_value(Configuration, values, key)


def translate_architecture(plans: Plans, configuration: Configuration) -> dict[str, Any]:
    """Returns the config section `model` for the network of `configuration`."""
    class_name = configuration.architecture.network_class_name
    options = configuration.architecture.arch_kwargs
    if class_name.startswith(_NETWORK_MODULE):
        class_name = class_name.rpartition(".")[2]
    require_supported("network", class_name, _NETWORKS)
    for key, value in options.items():
        require_supported("network option", key, [*_SHAPE_OPTIONS, *_FIXED_OPTIONS])
        require_supported(key, value, _FIXED_OPTIONS.get(key, [value]))
    require_supported("nonlin", options.get("nonlin"), _FIXED_OPTIONS["nonlin"])
    shapes = validate_value(_Shapes, options, "plans.json: arch_kwargs")
    require_supported("norm_op", norm := str(shapes.norm_op).rpartition(".")[2], _NORMS)

    def list_sizes(sizes: int | list[int | list[int]]) -> list[tuple[int, ...]]:
        rank = len(configuration.patch_size)
        return [plans.to_file_axes(_to_list(size, rank), 1) for size in _to_list(sizes, 1)]

    is_residual = class_name == "ResidualEncoderUNet"
    encoder_blocks = shapes.n_blocks_per_stage if is_residual else shapes.n_conv_per_stage
    return {
        "name": "nnunet",
        "levels": shapes.n_stages,
        "widths": _to_list(shapes.features_per_stage, 1),
        "kernels": list_sizes(shapes.kernel_sizes),
        "strides": list_sizes(shapes.strides),
        "encoder_blocks": _to_list(encoder_blocks, 1),
        "decoder_blocks": _to_list(shapes.n_conv_per_stage_decoder, 1)[::-1],
        "residual": is_residual,
        "norm": _NORMS[norm],
    }


def translate_normalisation(
    plans: Plans, configuration: Configuration, channel: int
) -> ChannelNormalisation:
    """Returns the normalisation of the data set's `channel` in `configuration`."""
    require_supported(
        "normalisation", name := configuration.normalization_schemes[channel], _METHODS
    )
    if _METHODS[name] == "zscore" and not configuration.use_mask_for_norm[channel]:
        return ChannelNormalisation("image_zscore")
    if _METHODS[name] != "ct":
        return ChannelNormalisation(_METHODS[name])
    stored = plans.foreground_intensity_properties_per_channel.get(channel)
    ct = validate_value(_Intensities, stored, f"plans.json: the intensities of channel {channel}")
    return ChannelNormalisation(
        "ct", ct.mean, max(ct.std, 1e-8), ct.percentile_00_5, ct.percentile_99_5
    )


def _upgrade_architecture(legacy: _LegacyArchitecture) -> Mapping[str, Any]:
    levels = range(len(legacy.n_conv_per_stage_encoder))
    widths = [min(legacy.UNet_base_num_features << n, legacy.unet_max_num_features) for n in levels]
    options = {
        "n_stages": len(levels),
        "features_per_stage": widths,
        "kernel_sizes": legacy.conv_kernel_sizes,
        "strides": legacy.pool_op_kernel_sizes,
        "n_conv_per_stage": legacy.n_conv_per_stage_encoder,
        "n_blocks_per_stage": legacy.n_conv_per_stage_encoder,
        "n_conv_per_stage_decoder": legacy.n_conv_per_stage_decoder,
        "norm_op": "InstanceNorm3d",
        "nonlin": "torch.nn.LeakyReLU",
    }
    return {"network_class_name": legacy.UNet_class_name, "arch_kwargs": options}


def _to_list(value: Any, length: int) -> list[Any]:
    return value if isinstance(value, list) else [value] * length
