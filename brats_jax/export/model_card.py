"""The `card.md` of an export. It names no patient, run or path."""

from collections.abc import Mapping, Sequence

import jax

from brats_jax.config.data_settings import format_spacing
from brats_jax.data.checks.skull import ANATOMY_DESCRIPTIONS
from brats_jax.data.normalisation import describe_normalisation, get_channel_normalisation
from brats_jax.labels import find_common_schema
from brats_jax.models.network import Network
from brats_jax.planning.counting import measure_model
from brats_jax.runs.members import Member

_LIMITATIONS = """## Limits

- For research only. It is not a medical device.
- It expects co-registered scans like those that it trained on. Other scanners, ages and tumour
  types can score far lower.
- The validation cases also selected the checkpoint, so their scores are optimistic. They are each
  network's own, before post-processing, and not those of an ensemble.
- The file names no patient, so nothing can check that a test set is unseen.
- The terms of the training data may apply to these weights.
"""
_PHANTOM_WARNING = (
    "**It trained or validated on generated phantoms. Such scores say nothing about real scans.**"
)
_STABLEHLO_COMPATIBILITY = """## StableHLO compatibility

The programs were exported with JAX {version}. JAX guarantees that they load in releases up to six
months newer and three weeks older. The weights do not expire. For another release, either install
`jax=={version}`, or install brats-jax beside that release and export again:
`brats-jax export --run=FILE.zip --stablehlo --output=NEW.zip`."""


def get_stablehlo_name(member_number: int) -> str:
    """Returns the name of the zip entry with the program of a member, counted from 1."""
    return f"stablehlo/{member_number}.bin"


def format_model_card(
    members: Sequence[Member],
    networks: Sequence[Network],
    programs: Mapping[int, jax.export.Exported],
) -> str:
    """Returns the card of `members` as Markdown. `programs` are keyed by member number."""
    schema = find_common_schema([member.schema for member in members], "runs")
    spacing = format_spacing(members[0].settings.data.spacing)
    paragraphs = [
        "# A segmentation model from brats-jax",
        f"It segments {', '.join(schema.region_names)} in {', '.join(schema.sequences)}, on voxels "
        f"of {spacing}: `brats-jax predict --run=FILE.zip --data=DIR --output=DIR`.",
    ]
    if any(member.record.phantoms for member in members):
        paragraphs.append(_PHANTOM_WARNING)
    for number, (member, network) in enumerate(zip(members, networks, strict=True), start=1):
        items = _describe_member(member, network)
        if number in programs:
            items.append(_describe_program(get_stablehlo_name(number), programs[number], member))
        paragraphs += [f"## Network {number}", "\n".join(f"- {item}" for item in items)]
    if programs:
        paragraphs.append(_STABLEHLO_COMPATIBILITY.format(version=jax.__version__))
    return "\n\n".join([*paragraphs, _LIMITATIONS])


def _describe_member(member: Member, network: Network) -> list[str]:
    record, settings = member.record, member.settings
    dice = ", ".join(f"{region} {score:.3f}" for region, score in record.dice.items())
    items = [
        f"Model: {settings.model.name.rpartition(':')[2]}, with a weight of {member.weight:.3g}",
        f"Size: {measure_model(network, settings.data.patch).format_text()}",
        f"Data release: {', '.join(record.releases) or 'not a public one, or not recorded'}",
        f"Anatomy: {ANATOMY_DESCRIPTIONS[member.anatomy]}",
    ]
    if member.pipeline:
        tool = "nnU-Net" if member.pipeline.tool == "nnunet" else "MONAI"
        items.append(f"Converted from {tool}, whose preprocessing it follows")
    else:
        counts = f"{record.training_cases} for training, {record.validation_cases} for validation"
        items += [f"Cases: {counts}", f"Mean validation Dice: {dice or 'never validated'}"]
    if thresholds := settings.predict.thresholds:
        values = ", ".join(f"{region} {value:g}" for region, value in thresholds.items())
        items.append(f"Decision thresholds: {values}")
    if member.release:
        items.append(f"Order of `NAME_0000` files: {', '.join(member.release.channel_order)}")
    sequences_by_method: dict[str, list[str]] = {}
    source_tool = member.pipeline.tool if member.pipeline else None
    for index, sequence in enumerate(member.schema.sequences):
        normalisation = get_channel_normalisation(member.normalisations, index)
        method = describe_normalisation(normalisation, source_tool)
        sequences_by_method.setdefault(method, []).append(sequence)
    items += [
        f"Input {', '.join(names)}: {method}" for method, names in sequences_by_method.items()
    ]
    plugins = [name for name in [settings.model.name, *settings.targets.values()] if ":" in name]
    return items + [
        f"Needs code that is not in this file: `--model=FILE.py:{name.rpartition(':')[2]}`"
        for name in plugins
    ]


def _describe_program(entry_name: str, program: jax.export.Exported, member: Member) -> str:
    input_shape, output_shape = (
        ", ".join(map(str, arrays[0].shape)) for arrays in (program.in_avals, program.out_avals)
    )
    return (
        f"`{entry_name}` is for `jax.export.deserialize`. It takes float32 ({input_shape}): tiles "
        f"of {', '.join(member.schema.sequences)}, normalised as above, whose axes point superior, "
        "posterior and left. It returns a dict from each head "
        f"({', '.join(member.settings.tasks)}) to ({output_shape}): the probabilities of "
        f"{', '.join(member.schema.tissues)} at the tile's centre"
    )
