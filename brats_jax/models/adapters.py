"""Wraps a plain `(image, training)` Flax module as a `Model`, with unchanged parameter paths."""

import inspect
from collections.abc import Callable, Mapping, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from brats_jax.errors import UserError
from brats_jax.heads import Head
from brats_jax.models.contract import Model, Outputs
from brats_jax.models.mode import Mode
from brats_jax.ops.resample import Features

# The accepted names of a plain module's training flag, and the value that means training.
TRAINING_FLAGS = {
    "training": True,
    "train": True,
    "is_training": True,
    "is_train": True,
    "deterministic": False,
}


class PlainModuleAdapter(Model):
    """Calls the module that `get_module` returns.

    If the module itself were a field, Flax would make it a submodule and prefix its parameters.
    """

    get_module: Callable[[], nn.Module]

    @property
    def multiple(self) -> tuple[int, ...]:
        return tuple(getattr(self.get_module(), "multiple", (1, 1, 1)))

    @property
    def context(self) -> int:
        return getattr(self.get_module(), "context", 1)

    @nn.nowrap
    def owner(self, module: str) -> str | None:
        """Returns the task whose name, with an underscore, is a prefix of `module`."""
        return next((h.name for h in self.heads if module.startswith(f"{h.name}_")), None)

    @nn.compact
    def __call__(self, image: Features, mode: Mode) -> Outputs:
        module = self.get_module().clone(parent=self.scope)
        # Layers that run only in training must be initialised too.
        training = mode.training or self.is_initializing()
        flags = TRAINING_FLAGS.keys() & inspect.signature(module.__call__).parameters.keys()
        outputs = module(image, **{flag: training == TRAINING_FLAGS[flag] for flag in flags})
        if isinstance(outputs, Mapping):
            return outputs
        if len(self.heads) > 1:
            raise UserError(
                f"{type(module).__name__} must return a dict with the logits of each task, "
                f"{[head.name for head in self.heads]}; got {type(outputs).__name__}."
            )
        return {self.heads[0].name: outputs}


def wrap_plain_module(module: nn.Module, heads: tuple[Head, ...]) -> Model:
    """Returns `module` as a `Model` that predicts `heads`."""
    return PlainModuleAdapter(heads, lambda: module)


def validate_plain_signature(module_class: type[nn.Module]) -> None:
    """Raises a `UserError` unless `module_class` takes an image and at most a training flag."""
    parameters = list(inspect.signature(module_class.__call__).parameters.values())[2:]
    names, class_name = [parameter.name for parameter in parameters], module_class.__name__
    if TRAINING_FLAGS.keys() & set(names):
        return
    if names[:1] == ["mode"] or (names and "heads" in inspect.signature(module_class).parameters):
        raise UserError(
            f"{class_name} takes (image, {names[0]}), so it must subclass brats_jax.api.Model "
            "instead of nn.Module. Its parameters keep their names, so its stored runs still "
            'open. See "Upgrading a model" in docs/extending.md.'
        )
    if required := [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]:
        raise UserError(
            f"{class_name} takes {required[0]!r} after its image. Name its training flag one of: "
            f"{', '.join(TRAINING_FLAGS)}."
        )


def reject_sown_logits(model: Model, image_shape: Sequence[int]) -> None:
    """Raises a `UserError` if a plain `model`, traced on `image_shape`, sows side logits."""
    if not isinstance(model, PlainModuleAdapter):
        return
    variables = jax.eval_shape(
        lambda: model.init(jax.random.key(0), jnp.zeros(image_shape), Mode(), mutable=True)
    )
    for *_, name in flatten_dict(variables.get("intermediates", {})):
        if name.endswith("_side_logits"):
            raise UserError(
                f"The model sows {name!r}, which training does not read. For deep supervision, "
                'return a list of logits from the finest to the coarsest. See "Upgrading a model" '
                "in docs/extending.md."
            )
