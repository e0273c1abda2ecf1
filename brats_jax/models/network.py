"""Builds a config's model, and calls it for training and inference."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import StrictBool

from brats_jax.config import plugins
from brats_jax.config.schema import Plugin, validate_value
from brats_jax.errors import UserError
from brats_jax.heads import HEADS, Head
from brats_jax.labels import LabelSchema
from brats_jax.models import adapters, omnet
from brats_jax.models.contract import Model
from brats_jax.models.fen_msffn import FenMsffn
from brats_jax.models.flax_layers import make_interceptor
from brats_jax.models.mode import Mode
from brats_jax.models.nnunet import NnUNet
from brats_jax.models.segresnet import SegResNet
from brats_jax.models.unet import UNet
from brats_jax.ops.resample import Features, crop_centre
from brats_jax.runtime import platform

Variables = Mapping[str, Any]
# One head's logits, from the finest scale to the coarsest.
MultiscaleLogits = list[Float[Array, "_rows _depth _height _width _classes"]]

# Keyed by the values of `model.name`. With several tasks, "fusionnet" is a cascade or OM-Net.
MODELS = {
    "fusionnet": omnet.FusionNet,
    "fen_msffn": FenMsffn,
    "unet": UNet,
    "nnunet": NnUNet,
    "segresnet": SegResNet,
}


@dataclasses.dataclass(frozen=True)
class Network:
    """A model, and the dtype of its activations."""

    model: Model
    dtype: str = "float32"

    @property
    def schema(self) -> LabelSchema:
        return self.model.heads[0].scheme

    @contextlib.contextmanager
    def set_matmul_precision(self) -> Iterator[None]:
        """In float32, stops accelerators from rounding matmul operands to TF32 or bfloat16."""
        is_float32 = self.dtype == "float32"
        with jax.default_matmul_precision("highest") if is_float32 else contextlib.nullcontext():
            yield

    def get_input_shape(self, patch: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of a batch of one image, for logits of the size `patch`."""
        return 1, *(self.model.context * n for n in patch), len(self.schema.sequences)

    def init(self, key: Array, patch: Sequence[int]) -> Variables:
        """Returns the initial variables from the PRNG `key`, for logits of the size `patch`."""
        return self.model.init(key, jnp.zeros(self.get_input_shape(patch)), Mode())

    def __call__(
        self, variables: Variables, image: Features, mode: Mode
    ) -> tuple[dict[str, MultiscaleLogits], Any]:
        """Returns the float32 logits that `mode` requests, by head, and the new `batch_stats`."""
        # Flax falls back to the "params" stream for any other, such as "dropout".
        rngs = {} if mode.seeds is None else {"params": jax.random.key(mode.seeds[0])}
        mutable = ["batch_stats", "intermediates"] if mode.training else []
        with nn.intercept_methods(make_interceptor(self.dtype, mode)), self.set_matmul_precision():
            outputs, updated = self.model.apply(
                variables, image.astype(self.dtype), mode, rngs=rngs, mutable=mutable
            )
        logits = {
            head.name: self._select_logits(outputs, head, image, mode)
            for head in self.model.heads
            if mode.get_rows(head.name)
        }
        return logits, updated.get("batch_stats", {})

    def validate_input_size(self, key: str, size: Sequence[int]) -> None:
        """Raises a `UserError` for the config `key` unless `model.multiple` divides `size`."""
        if any(np.mod(size, self.model.multiple)):
            raise UserError(
                f"{key} is {size}, but this model needs multiples of {self.model.multiple}."
            )

    def _select_logits(
        self, outputs: Any, head: Head, image: Features, mode: Mode
    ) -> MultiscaleLogits:
        """Validates the logits of `head`, and crops them to the requested rows and voxels."""
        logits = outputs.get(head.name) if isinstance(outputs, Mapping) else None
        if logits is None:
            actual = list(outputs) if isinstance(outputs, Mapping) else type(outputs).__name__
            raise UserError(
                f"The model must return a dict with the logits of {head.name!r}; got {actual}."
            )
        scales = list(logits) if isinstance(logits, Sequence) else [logits]
        shape = *(n // self.model.context for n in image.shape[1:4]), len(head.classes)
        if mode.keep and scales[0].shape[1:-1] == mode.keep:
            shape = *mode.keep, len(head.classes)
        if scales[0].shape[1:] != shape:
            raise UserError(
                f"The model's logits for {head.name!r} have the shape {scales[0].shape}. For "
                f"{head.classes} they must be (batch, {', '.join(map(str, shape))})."
            )
        if any(x.shape[-1] != len(head.classes) for x in scales):
            raise UserError(
                f"The model's logits for {head.name!r} must have {len(head.classes)} channels at "
                f"every scale; got the shapes {[x.shape for x in scales]}."
            )
        if mode.keep:
            scales = [crop_centre(scales[0], mode.keep)]
        rows = slice(*mode.get_rows(head.name) or ())
        return [jnp.float32(x[rows] if x.shape[0] == image.shape[0] else x) for x in scales]


def build_network(
    model: Plugin, targets: Mapping[str, str], schema: LabelSchema, precision: str
) -> Network:
    """Returns the network for the config's `model` section and `train.precision`.

    `targets` maps each task's name to its head type, and `schema` is the data's label schema.
    """
    heads = tuple(_build_head(task, target, schema) for task, target in targets.items())
    return Network(_build_model(model, heads), platform.get_compute_dtype(precision))


def _build_head(task: str, target: str, schema: LabelSchema) -> Head:
    head_class = plugins.find_plugin("target", target, HEADS)
    if not (isinstance(head_class, type) and issubclass(head_class, Head)):
        raise UserError(
            f"tasks.{task}.target must name a subclass of brats_jax.heads.Head; got {target!r}."
        )
    head = head_class(task, schema)
    head.channels()  # Raises early if the schema lacks one of the head's classes.
    return head


def _build_model(plugin: Plugin, heads: tuple[Head, ...]) -> Model:
    options, models = dict(plugin.options), MODELS
    if plugin.name == "fusionnet":
        is_cascade = validate_value(StrictBool, options.pop("cascade", False), "model.cascade")
        models = MODELS | {"fusionnet": omnet.select_model_class(len(heads), is_cascade)}
    plugin = Plugin(name=plugin.name, options=options)

    module_class = plugins.find_plugin("model", plugin.name, models)
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise UserError(f"model.name must name a Linen module; got {plugin.name!r}.")
    if issubclass(module_class, Model):
        return plugins.bind_plugin("model", plugin, models, injected_arguments={"heads": heads})()
    adapters.validate_plain_signature(module_class)
    # A plain module's field `heads`, if any, is likely to be a count of attention heads.
    class_counts = dict.fromkeys(("classes", "num_classes"), len(heads[0].classes))
    module = plugins.bind_plugin("model", plugin, models, injected_arguments=class_counts)()
    return adapters.wrap_plain_module(module, heads)
