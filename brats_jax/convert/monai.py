"""Converts MONAI's bundle `brats_mri_segmentation`. Its configs are read, and never evaluated."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from brats_jax.config.schema import validate_value
from brats_jax.convert import weights
from brats_jax.convert.checkpoints import extract_arrays, read_checkpoint
from brats_jax.convert.validation import require_supported
from brats_jax.data.cases import parse_role
from brats_jax.data.external_pipeline import ExternalPipeline
from brats_jax.data.normalisation import ChannelNormalisation
from brats_jax.errors import UserError
from brats_jax.labels import ENHANCING, NON_ENHANCING, OEDEMA, RELEASES, SEQUENCES
from brats_jax.models.network import Network
from brats_jax.runs.members import Member, TrainingSummary
from brats_jax.runtime.storage import read_json

CONFIG_FILE = "configs/inference.json"
METADATA_FILE = "configs/metadata.json"
TRAINING_PATCH = (144, 224, 224)  # The bundle's, which is where fine-tuning starts.
_REGIONS = {"whole": "WT", "core": "TC", "enhanc": "ET"}  # By a part of the output's name.
_REGION_LABELS = ("WT", OEDEMA), ("TC", NON_ENHANCING), ("ET", ENHANCING)
# The supported transforms, with the options that each must have.
_TRANSFORMS: dict[str, dict[str, Any]] = {
    "NormalizeIntensityd": {
        "nonzero": True,
        "channel_wise": True,
        "subtrahend": None,
        "divisor": None,
    },
    "Activationsd": {"sigmoid": True},
    "AsDiscreted": {"threshold": 0.5},
    **{name: {} for name in ("LoadImaged", "EnsureChannelFirstd", "EnsureTyped", "ToTensord")},
    **{name: {} for name in ("Invertd", "Lambdad", "SaveImaged")},
}


class _Component(BaseModel, extra="allow"):
    target: str = Field(alias="_target_")

    @property
    def class_name(self) -> str:
        return self.target.rpartition(".")[2]


class _Compose(BaseModel):
    transforms: list[_Component]


class _SegResNet(_Component):
    init_filters: int = 8
    blocks_down: tuple[int, ...] = (1, 2, 2, 4)
    blocks_up: tuple[int, ...] = (1, 1, 1)
    dropout_prob: float | None = None


class _Inferer(_Component):
    roi_size: tuple[int, int, int]
    overlap: float = 0.25
    mode: str = "constant"
    padding_mode: str = "constant"


class _Config(BaseModel):
    network_def: _SegResNet
    preprocessing: _Compose
    postprocessing: _Compose
    inferer: _Inferer


class _Tensor(BaseModel):
    channel_def: dict[int, str]

    @property
    def names(self) -> list[str]:
        return [name for _, name in sorted(self.channel_def.items())]


class _DataFormat(BaseModel):
    inputs: dict[str, _Tensor] = Field(min_length=1, max_length=1)
    outputs: dict[str, _Tensor] = Field(min_length=1, max_length=1)


class _Metadata(BaseModel):
    network_data_format: _DataFormat


def convert_bundle(directory: Path, checkpoint_name: str) -> tuple[Member, Network]:
    """Returns the bundle in `directory`, with the weights `checkpoint_name`, and its network."""
    config = _read_config(directory / CONFIG_FILE)
    sequences, regions = _read_channels(directory / METADATA_FILE)
    release = RELEASES["2018"].replace_channels(sequences)
    options, tile = config.network_def, config.inferer.roi_size[::-1]
    model = {
        "name": "segresnet",
        "width": options.init_filters,
        "encoder_blocks": options.blocks_down,
        "decoder_blocks": options.blocks_up[::-1],
        "dropout": options.dropout_prob or 0.0,
    }
    settings, network = weights.build_converted_network(
        {
            "model": model,
            "tasks": {weights.TASK: {"target": "regions"}},
            "data": {"patch": tuple(map(min, tile, TRAINING_PATCH))},
            "augment": {"flips": (0, 1, 2)},
            "predict": {"tile": tile, "overlap": config.inferer.overlap},
        },
        release,
    )
    layout = weights.TorchLayout(
        get_module_name=lambda module: _get_module_name(module, len(options.blocks_up)),
        axes=(2, 1, 0),
        input_modules=["stem"],
        input_channels=weights.get_input_channels(release),
        output_channels=[regions.index(name) for name in network.model.heads[0].classes],
        output_count=len(regions),
    )
    path = directory / "models" / checkpoint_name
    checkpoint = read_checkpoint(path)
    arrays = extract_arrays(checkpoint.get("model", checkpoint), path)
    variables = weights.convert_arrays(arrays, network, layout, path)
    member = Member(
        name=directory.name,
        weight=1.0,
        settings=settings,
        schema=release.scheme,
        record=TrainingSummary(),
        load_variables=lambda: variables,
        anatomy="brain",
        normalisations=(ChannelNormalisation("zscore"),) * len(sequences),
        release=release,
        pipeline=ExternalPipeline("monai", region_labels=_REGION_LABELS),
    )
    return member, network


def _read_config(path: Path) -> _Config:
    stored = validate_value(dict[str, Any], read_json(path), CONFIG_FILE)
    for key, name in [("network_def", "SegResNet"), ("inferer", "SlidingWindowInferer")]:
        component = validate_value(_Component, stored.get(key), f"{CONFIG_FILE}: {key}")
        require_supported(key, component.class_name, [name])
    config = validate_value(_Config, _resolve_references(stored, stored), CONFIG_FILE)
    for option in config.network_def.model_extra:
        require_supported("network option", option, ["in_channels", "out_channels", "spatial_dims"])
    require_supported("inferer mode", config.inferer.mode, ["constant"])
    require_supported("inferer padding_mode", config.inferer.padding_mode, ["constant"])
    for transform in [*config.preprocessing.transforms, *config.postprocessing.transforms]:
        require_supported("transform", name := transform.class_name, _TRANSFORMS)
        for option, value in _TRANSFORMS[name].items():
            require_supported(f"{name}.{option}", transform.model_extra.get(option), [value])
    if "NormalizeIntensityd" not in [t.class_name for t in config.preprocessing.transforms]:
        raise UserError(f"{path} has no NormalizeIntensityd, without which it is not supported.")
    return config


def _resolve_references(value: Any, config: Mapping[str, Any]) -> Any:
    """Returns `value` with each "@key" replaced by that top-level key of `config`."""
    if isinstance(value, dict):
        return {key: _resolve_references(item, config) for key, item in value.items()}
    return config.get(value[1:], value) if isinstance(value, str) and value[:1] == "@" else value


def _read_channels(path: Path) -> tuple[list[str], list[str]]:
    """Returns the sequence of each input and the region of each output in the metadata `path`."""
    data_format = validate_value(_Metadata, read_json(path), METADATA_FILE).network_data_format
    (image,), (prediction,) = data_format.inputs.values(), data_format.outputs.values()
    sequences = [parse_role(name) or name for name in image.names]
    regions = [
        next((region for part, region in _REGIONS.items() if part in name.lower()), name.upper())
        for name in prediction.names
    ]
    require_supported("inputs", sorted(sequences), [sorted(SEQUENCES)])
    require_supported("outputs", sorted(regions), [sorted(_REGIONS.values())])
    return sequences, regions


def _get_module_name(module: str, decoder_level_count: int) -> str:
    """Returns MONAI's name for `module` of a `SegResNet`."""
    stage, _, layer = module.partition(".")
    (kind, level), (layer_kind, index) = weights.split_index(stage), weights.split_index(layer)
    block, suffix = index // 2, f"{layer_kind}{index % 2 + 1}" + ".conv" * (layer_kind == "conv")
    decoder_index = decoder_level_count - 1 - level  # MONAI counts from the coarsest.
    return {
        "stem": "convInit.conv",
        "down": f"down_layers.{level}.0.conv",
        "encoder": f"down_layers.{level}.{block + 1}.{suffix}",
        "up": f"up_samples.{decoder_index}.0.conv",
        "decoder": f"up_layers.{decoder_index}.{block}.{suffix}",
        "final_norm": "conv_final.0",
        f"{weights.TASK}_head": "conv_final.2.conv",
    }[kind]
