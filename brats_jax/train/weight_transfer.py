"""Copies a parent's weights into a new run, with sequences and classes matched by name.

Which axes hold sequences or classes is found by tracing the model with more of them, so this
works for any architecture.
"""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from brats_jax.errors import UserError, make_list_error
from brats_jax.heads import SoftmaxHead
from brats_jax.labels import BACKGROUND, FALLBACK_LABELS, LabelSchema
from brats_jax.models.network import build_network
from brats_jax.runs import checkpoints
from brats_jax.runs.members import Member
from brats_jax.train.plan import TrainingPlan
from brats_jax.train.state import TrainState

logger = logging.getLogger(__name__)

NEW_CLASS_LOGIT = -3.0  # Added to a new class's bias, so that it starts at about 5% or less.


class NameChange(NamedTuple):
    """The names along one kind of axis, in the parent and in the new run.

    Attributes:
      probe_schema: Differs from the run's only in having `probe_length` of these names.
      is_softmax: Whether the names are classes whose probabilities sum to 1.
    """

    kind: str
    stored: tuple[str, ...]
    current: tuple[str, ...]
    probe_schema: LabelSchema
    probe_length: int
    is_softmax: bool = False

    def describe_change(self) -> str:
        """Returns a line that lists the loaded, initialised and dropped names."""
        groups = {
            "loaded": [name for name in self.current if name in self.stored],
            "initialised": [name for name in self.current if name not in self.stored],
            "dropped": [name for name in self.stored if name not in self.current],
        }
        parts = [f"{verb} {', '.join(names)}" for verb, names in groups.items() if names]
        return f"  {self.kind}: {'; '.join(parts)}"


def match_names(parent: Member, plan: TrainingPlan) -> list[NameChange]:
    """Returns the sequences, and each head's classes, in `parent` and in `plan`.

    Raises:
      UserError: If they share no sequence, or their tasks differ.
    """
    schema, stored_sequences = plan.network.schema, parent.schema.sequences
    if not {*schema.sequences} & {*stored_sequences}:
        raise UserError(
            f"{parent.name} reads the sequences {stored_sequences}, but this data has "
            f"{schema.sequences}. Give the data's sequences those names, or use another model."
        )
    stored_targets, targets = (
        {task: target.rpartition(":")[2] for task, target in settings.targets.items()}
        for settings in (parent.settings, plan.settings)
    )
    if stored_targets != targets:
        raise UserError(
            f"{parent.name} has the tasks and targets {stored_targets}, but this config has "
            f"{targets}. Use its config."
        )
    probe = dataclasses.replace(schema, sequences=(*schema.sequences, "(probe)"))
    changes = [
        NameChange("Sequences", stored_sequences, schema.sequences, probe, len(probe.sequences))
    ]
    # Two tissues, since a head of five classes has as many for four tissues as for five.
    probe = dataclasses.replace(schema, tissues=(*schema.tissues, "(probe 1)", "(probe 2)"))
    for head in plan.network.model.heads:
        stored, probed = (
            dataclasses.replace(head, scheme=other).classes for other in (parent.schema, probe)
        )
        kind, is_softmax = f"Outputs of {head.name}", isinstance(head, SoftmaxHead)
        changes.append(NameChange(kind, stored, head.classes, probe, len(probed), is_softmax))
    return changes


def load_initial_weights(parent: Member, plan: TrainingPlan, state: TrainState) -> TrainState:
    """Returns `state` with the weights of `parent`, and logs what was loaded and initialised.

    A new sequence has zero weights and a new class a low probability, so neither changes the
    logits that the two models share.

    Raises:
      UserError: If the models differ other than in their sequences and classes.
    """
    changes = match_names(parent, plan)
    shapes = {name: a.shape for name, a in checkpoints.flatten_state(state.variables).items()}
    arrays = checkpoints.flatten_state(parent.load_variables())
    adapted_axes = set()
    for change in changes:
        for name, axis, repeat_count in _find_named_axes(change, plan, shapes):
            stored_length = np.shape(arrays.get(name, 0))[axis : axis + 1]
            is_unadapted = (name, axis) not in adapted_axes  # Two heads can have the same classes.
            if is_unadapted and stored_length == (repeat_count * len(change.stored),):
                arrays[name] = _select_by_name(arrays[name], axis, change)
                adapted_axes.add((name, axis))
    _require_same_shapes(parent, {name: a.shape for name, a in arrays.items()}, shapes)

    lines = [f"Loaded all {len(arrays)} arrays of {parent.name}."]
    lines += [change.describe_change() for change in changes]
    if adapted_axes:
        lines.append(f"  Matched by name in {_list_modules(name for name, _ in adapted_axes)}")
    logger.info("\n".join(lines))
    return state.replace(**checkpoints.unflatten_state(arrays, state.variables))


def _find_named_axes(
    change: NameChange, plan: TrainingPlan, shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[tuple[str, int, int]]:
    """Yields each array's name and axis that holds `change.current`, and how often it does.

    After space-to-depth, an axis holds all sequences once for each voxel of a block.
    """
    if change.stored == change.current:
        return
    settings = plan.settings
    probe = build_network(settings.model, settings.targets, change.probe_schema, "float32")
    variables = jax.eval_shape(lambda: probe.init(jax.random.key(0), settings.data.patch))
    probed = flatten_dict(variables, sep=".")
    for name, shape in shapes.items():
        for axis, length in enumerate(shape):
            repeat_count, remainder = divmod(length, len(change.current))
            probed_length = probed[name].shape[axis]
            if not remainder and length != probed_length == repeat_count * change.probe_length:
                yield name, axis, repeat_count


def _select_by_name(array: np.ndarray, axis: int, change: NameChange) -> np.ndarray:
    """Returns `array` with `change.current` along `axis`, in place of `change.stored`."""
    is_output = change.kind != "Sequences" and axis == array.ndim - 1
    moved = np.moveaxis(array, axis, -1)
    blocks = moved.reshape(*moved.shape[:-1], -1, len(change.stored))
    columns = dict(zip(change.stored, np.moveaxis(blocks, -1, 0), strict=True))

    def initialise_column(name: str) -> np.ndarray:
        column = np.zeros_like(blocks[..., 0])
        if is_output and change.is_softmax:  # It splits off the class that has held its voxels.
            column = columns.get(FALLBACK_LABELS.get(name, BACKGROUND), blocks[..., 0])
        return column + NEW_CLASS_LOGIT if is_output and array.ndim == 1 else column

    selected = [columns[n] if n in columns else initialise_column(n) for n in change.current]
    return np.moveaxis(np.stack(selected, -1).reshape(*moved.shape[:-1], -1), -1, axis)


def _require_same_shapes(
    parent: Member, stored: Mapping[str, tuple[int, ...]], current: Mapping[str, tuple[int, ...]]
) -> None:
    if mismatches := [
        f"{name}: {stored.get(name, 'absent')} there, {current.get(name, 'absent')} here"
        for name in sorted({*stored, *current})
        if stored.get(name) != current.get(name)
    ]:
        raise make_list_error(
            f"{parent.name} has a different model: {len(mismatches)} arrays do not match. "
            "Keep the `model` section of its config.",
            mismatches[:3],
        )


def _list_modules(array_names: Iterable[str]) -> str:
    return ", ".join(sorted({".".join(name.split(".")[1:-1]) for name in array_names}))
