"""Converts the folds of an nnU-Net v2 model directory."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from brats_jax.config.schema import validate_value
from brats_jax.convert import nnunet_plans, weights
from brats_jax.convert.checkpoints import extract_arrays, read_checkpoint
from brats_jax.convert.nnunet_plans import Configuration, Plans
from brats_jax.data.external_pipeline import ExternalPipeline
from brats_jax.data.layouts import dataset_json
from brats_jax.errors import UserError
from brats_jax.heads import Head
from brats_jax.labels import Release
from brats_jax.models.blocks import get_level_entry
from brats_jax.models.network import Network
from brats_jax.runs.limits import MAX_SPACING_MM
from brats_jax.runs.members import Member, TrainingSummary
from brats_jax.runtime.storage import read_json

logger = logging.getLogger(__name__)

PLANS_FILE = "plans.json"
TILE_OVERLAP = 0.5
# The trainers that ship with nnU-Net and keep the plans' network, except for batch norm in "BN".
_KNOWN_TRAINERS = re.compile(
    r"nnUNetTrainer(_?(\d+ep(ochs?)?|NoMirroring|onlyMirror01|NoDA|DA5(Seg)?(ord0)?|DASegOrd0"
    r"|noDummy2DDA|warmup|CosAnneal|(Vanilla)?Ada[mn](\den\d)?|(Dice|CE|DiceCE|(Dice)?Top[kK]10)Loss"
    r"|LS01|noSmooth|NoDeepSupervision|BN|probabilisticOversampling(_\d+)?))*"
)
_REDUNDANT_ARRAYS = re.compile(r"^decoder\.encoder\.|\.all_modules\.|\.num_batches_tracked$")


class _InitArguments(BaseModel):
    configuration: str


class _Training(BaseModel):
    """What a checkpoint says about its training."""

    trainer_name: str
    init_args: _InitArguments
    inference_allowed_mirroring_axes: tuple[Annotated[int, Field(ge=0, le=2)], ...] | None = None


class _Dataset(BaseModel):
    """The keys of `dataset.json` that define the network's outputs."""

    labels: dict[str, int | list[int]]
    regions_class_order: list[int] | None = None

    @property
    def regions(self) -> list[set[int]]:
        """The label values of each sigmoid output. It is empty for a softmax."""
        groups = [{*np.ravel(v).tolist()} for name, v in self.labels.items() if name != "ignore"]
        return [g for g in groups if g != {0}] if any(len(g) > 1 for g in groups) else []


def convert_folds(
    directory: Path, folds: Sequence[str], checkpoint_name: str, *, trust_trainer: bool
) -> list[tuple[Member, Network]]:
    """Returns a member and its network for each of `folds` in `directory`; by default for all."""
    plans = validate_value(Plans, read_json(directory / PLANS_FILE), PLANS_FILE)
    release = dataset_json.read_dataset_json(directory)
    dataset = validate_value(
        _Dataset, read_json(directory / dataset_json.FILE_NAME), dataset_json.FILE_NAME
    )
    paths = _find_checkpoints(directory, folds, checkpoint_name)

    def convert_fold(path: Path) -> tuple[Member, Network]:
        checkpoint = read_checkpoint(path)
        training = validate_value(_Training, dict(checkpoint), f"{path}: checkpoint")
        if not (trust_trainer or _KNOWN_TRAINERS.fullmatch(training.trainer_name)):
            raise UserError(
                f"The trainer {training.trainer_name!r} is not supported, as it may change the "
                "network or how it predicts. If it changes only training, pass --trust_trainer."
            )
        configuration = nnunet_plans.read_configuration(plans, training.init_args.configuration)
        config = _create_config(plans, configuration, training, dataset)
        settings, network = weights.build_converted_network(config, release)
        layout = _create_layout(plans, config["model"], dataset, release, network.model.heads[0])
        if len(configuration.normalization_schemes) != len(layout.input_channels):
            raise UserError(
                f"{PLANS_FILE} normalises {len(configuration.normalization_schemes)} channels, and "
                f"dataset.json has {release.channel_order}. Use the files of this checkpoint."
            )
        arrays = extract_arrays(checkpoint.get("network_weights"), path)
        arrays = {name: a for name, a in arrays.items() if not _REDUNDANT_ARRAYS.search(name)}
        variables = weights.convert_arrays(arrays, network, layout, path)
        is_2d = len(configuration.patch_size) == 2
        member = Member(
            name=path.parent.name,
            weight=1 / len(paths),
            settings=settings,
            schema=release.scheme,
            record=TrainingSummary(),
            load_variables=lambda: variables,
            normalisations=tuple(
                nnunet_plans.translate_normalisation(plans, configuration, channel)
                for channel in layout.input_channels
            ),
            release=release,
            pipeline=ExternalPipeline(
                "nnunet",
                nnunet_plans.ORIENTATIONS[plans.image_reader_writer],
                plans.transpose_forward[0] if is_2d else None,
                _list_region_labels(dataset, release, network.model.heads[0]),
            ),
        )
        return member, network

    return list(map(convert_fold, paths))


def _find_checkpoints(directory: Path, folds: Sequence[str], name: str) -> list[Path]:
    """Like nnU-Net, it leaves `fold_all` out of an ensemble of numbered folds."""
    available = sorted(path.name.removeprefix("fold_") for path in directory.glob("fold_*/"))
    if unknown_folds := sorted(set(folds) - set(available)):
        raise UserError(
            f"{directory} has no fold_{unknown_folds[0]}. Give one --fold for each of those to "
            f"convert: {', '.join(available)}."
        )
    if folds:
        return [directory / f"fold_{fold}" / name for fold in dict.fromkeys(folds)]
    complete = [fold for fold in available if (directory / f"fold_{fold}" / name).is_file()]
    selected = [fold for fold in complete if fold.isdigit()] or [f for f in complete if f == "all"]
    if not selected:
        names = sorted({path.name for path in directory.glob("fold_*/*.pth")})
        advice = f"Name another with --checkpoint: {', '.join(names)}" if names else "Train it"
        raise UserError(f"{directory} has no fold_*/{name}. {advice}.")
    for fold in available:
        if fold not in selected:
            reason = "is not a numbered fold" if fold in complete else f"has no {name}"
            logger.warning(f"fold_{fold} {reason}, and is left out.")
    return [directory / f"fold_{fold}" / name for fold in selected]


def _create_config(
    plans: Plans, configuration: Configuration, training: _Training, dataset: _Dataset
) -> dict[str, Any]:
    model = nnunet_plans.translate_architecture(plans, configuration)
    if training.trainer_name == "nnUNetTrainerBN":
        model["norm"] = "batch"
    patch = plans.to_file_axes(configuration.patch_size, 1)
    slice_spacing = min(plans.original_median_spacing_after_transp[0], MAX_SPACING_MM)
    mirrored = training.inference_allowed_mirroring_axes or ()
    is_mirrored = [axis in mirrored for axis in range(len(configuration.patch_size))]
    flips = np.flatnonzero(plans.to_file_axes(is_mirrored, slice_value=False)).tolist()
    return {
        "model": model,
        "tasks": {weights.TASK: {"target": "regions" if dataset.regions else "tissues"}},
        "data": {
            "patch": patch,
            "spacing": plans.to_file_axes(configuration.spacing, slice_spacing),
        },
        "augment": {"flips": flips},
        "predict": {"tile": patch, "overlap": TILE_OVERLAP, "flips": flips},
    }


def _create_layout(
    plans: Plans, model: Mapping[str, Any], dataset: _Dataset, release: Release, head: Head
) -> weights.TorchLayout:
    outputs = dataset.regions or [{value} for value in sorted(release.numbers)]
    classes = _list_class_values(head, release)
    return weights.TorchLayout(
        get_module_name=lambda module: _get_module_name(module, model),
        axes=plans.axes,
        input_modules=["stem.unit0.conv" if model["residual"] else "encoder0.unit0.conv"],
        input_channels=weights.get_input_channels(release),
        output_channels=[
            outputs.index(values) if values in outputs else None for values in classes
        ],
        output_count=len(outputs),
        transposed_modules=[f"up{level}" for level in range(model["levels"])],
    )


def _list_class_values(head: Head, release: Release) -> list[set[int]]:
    """Returns the label values in files of each class of `head`."""
    values = dict(zip(release.scheme.tissues, release.numbers, strict=True))
    return [{values[t] for t in release.scheme.get_tissues(name)} for name in head.classes]


def _list_region_labels(
    dataset: _Dataset, release: Release, head: Head
) -> tuple[tuple[str, str], ...]:
    """Returns `ExternalPipeline.region_labels` for the `regions_class_order` of `dataset`."""
    regions, order = dataset.regions, dataset.regions_class_order or []
    if not regions:
        return ()
    if not (len(regions) == len(order) == len({*order} & {*release.numbers[1:]})):
        raise UserError(
            f"dataset.json: regions_class_order must give each of the {len(regions)} regions a "
            f"distinct label of {sorted(release.numbers[1:])}; got {order}."
        )
    classes = _list_class_values(head, release)
    if unmatched := [sorted(region) for region in regions if region not in classes]:
        raise UserError(
            f"dataset.json has a region of the labels {unmatched[0]}, which is not supported "
            f"beside {', '.join(head.classes)}."
        )
    return tuple(
        (head.classes[classes.index(region)], release.scheme.tissues[release.numbers.index(value)])
        for region, value in zip(regions, order, strict=True)
    )


def _get_module_name(module: str, model: Mapping[str, Any]) -> str:
    """Returns nnU-Net's name for `module` of the `NnUNet` whose config section is `model`."""
    stage, block, layer = [*module.split("."), "conv", "conv"][:3]
    kind, level = weights.split_index(stage)
    block_kind, index = weights.split_index(block)
    decoder_index = model["levels"] - 2 - level  # nnU-Net counts from the coarsest.
    match kind, block_kind:
        case "stem", _:
            return f"encoder.stem.convs.0.{layer}"
        case "encoder", "shortcut":  # It follows the pooling, if there is any.
            is_pooled = max(get_level_entry(model["strides"], level)) > 1
            return f"encoder.stages.{level}.blocks.0.skip.{int(is_pooled)}.{layer}"
        case "encoder", _ if model["residual"]:
            number = 1 if block_kind == "unit" else 2
            return f"encoder.stages.{level}.blocks.{index}.conv{number}.{layer}"
        case "encoder", _:
            return f"encoder.stages.{level}.0.convs.{index}.{layer}"
        case "decoder", _:
            return f"decoder.stages.{decoder_index}.convs.{index}.{layer}"
        case "up", _:
            return f"decoder.transpconvs.{decoder_index}"
        case _:
            return f"decoder.seg_layers.{decoder_index}"
