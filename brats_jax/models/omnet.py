"""FusionNet, the model cascade and OM-Net (Zhou et al., 2018, figures 2 and 3)."""

import functools
from collections.abc import Callable, Mapping
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import StrictBool

from brats_jax.config.schema import Fraction, PositiveInt
from brats_jax.heads import Head
from brats_jax.models.blocks import LevelCount, NormKind, get_pooling_window
from brats_jax.models.contract import Model, Outputs
from brats_jax.models.fusionnet import Backbone, Classifier
from brats_jax.models.mode import Mode, RowRange
from brats_jax.ops.resample import Features, crop_centre, mean_pool, upsample

Trunk = Callable[[Features, Mode], Features]
FeatureGetter = Callable[[str, Mode], Features]  # Returns the input of the named task's head.
# For guided attention: task -> (guiding task, guiding region).
GUIDES = {"refined": ("coarse", "WT"), "enhancing": ("refined", "TC")}


class _FusionNetBase(Model):
    """The options and layers that the three networks share. Any options can be combined.

    Attributes:
      width: The channel count at full resolution. It doubles at each level.
      levels: The number of resolutions, including the bridge.
      dropout: The dropout rate after the bridge.
      deeper: Two residual blocks in each stage, instead of one.
      dense: Nested skip connections.
      attention: Squeeze-and-excitation in the "heads", also after all "blocks", or "none".
      multiscale: A second backbone with twice the field of view at half the resolution.
      guided: Cross-task guided attention in the second and third heads.
    """

    width: PositiveInt = 32
    levels: LevelCount = 4
    dropout: Fraction = 0.5
    norm: NormKind = "batch"
    deeper: StrictBool = False
    dense: StrictBool = False
    attention: Literal["none", "heads", "blocks"] = "none"
    multiscale: StrictBool = False
    guided: StrictBool = False

    @property
    def context(self) -> int:
        return 2 if self.multiscale else 1

    @property
    def multiple(self) -> tuple[int, ...]:
        return (2 ** (self.levels - 1),) * 3

    @property
    def masks_rows(self) -> bool:
        return True

    @nn.nowrap
    def owner(self, module: str) -> str | None:
        """Returns the task of `module` if it is a classifier or one of a cascade's backbones."""
        suffixes = "backbone", "context", "head"
        return {f"{h.name}_{suffix}": h.name for h in self.heads for suffix in suffixes}.get(module)

    @nn.nowrap
    def _build_trunk(self, prefix: str = "") -> Trunk:
        """Returns a backbone, or with `multiscale` two, whose names start with `prefix`."""
        build_backbone = functools.partial(
            Backbone,
            width=self.width,
            levels=self.levels,
            block_count=2 if self.deeper else 1,
            dense=self.dense,
            attention=self.attention == "blocks",
            dropout=self.dropout,
            norm=self.norm,
        )
        backbone = build_backbone(name=f"{prefix}backbone")
        if not self.multiscale:
            return backbone
        return functools.partial(_fuse_scales, backbone, build_backbone(name=f"{prefix}context"))

    @nn.nowrap
    def _build_classifier(self, head: Head) -> Classifier:
        options = self.width, len(head.classes), self.attention != "none", self.norm
        return Classifier(*options, name=f"{head.name}_head")

    @nn.nowrap
    def _resolve_mode(self, mode: Mode) -> Mode:
        """Returns `mode` without an output size if some layer depends on the whole patch."""
        is_local = self.attention == "none" and self.norm == "batch"
        return (
            mode if is_local and not (self.guided or self.multiscale) else mode.replace(keep=None)
        )

    @nn.nowrap
    def _compute_logits(self, get_features: FeatureGetter, mode: Mode) -> Outputs:
        """Returns the logits of each head that `mode` requests, for that head's rows."""
        classifiers = {head.name: self._build_classifier(head) for head in self.heads}
        logits = {}
        for task, classifier in classifiers.items():
            if rows := mode.get_rows(task):
                guide = self._compute_guide(task, classifiers, get_features, mode, rows)
                features = get_features(task, mode)[slice(*rows)]
                logits[task] = classifier(features, mode.for_head(task), guide)
        return logits

    @nn.nowrap
    def _compute_guide(
        self,
        task: str,
        classifiers: Mapping[str, Classifier],
        get_features: FeatureGetter,
        mode: Mode,
        rows: RowRange,
    ) -> Features | None:
        """Returns the probability of the region that guides `task`, without a gradient."""
        if not (self.guided and task in GUIDES):
            return None
        guiding_task, region = GUIDES[task]
        mode = mode.replace(training=False)
        guide = self._compute_guide(guiding_task, classifiers, get_features, mode, rows)
        features = get_features(guiding_task, mode)[slice(*rows)]
        logits = classifiers[guiding_task](features, mode.select_rows(rows), guide)
        (head,) = (head for head in self.heads if head.name == guiding_task)
        return head.channels([region]).p(jax.lax.stop_gradient(logits))


class FusionNet(_FusionNetBase):
    """One backbone and one head."""

    @nn.compact
    def __call__(self, image: Features, mode: Mode) -> Outputs:
        (head,), mode = self.heads, self._resolve_mode(mode)
        return {head.name: self._build_classifier(head)(self._build_trunk()(image, mode), mode)}


class Cascade(_FusionNetBase):
    """A separate FusionNet for each task."""

    @property
    def heads_share_work(self) -> bool:
        return False

    @nn.compact
    def __call__(self, image: Features, mode: Mode) -> Outputs:
        trunks = {head.name: self._build_trunk(f"{head.name}_") for head in self.heads}
        mode = self._resolve_mode(mode)
        return self._compute_logits(lambda task, mode: trunks[task](image, mode), mode)


class OMNet(_FusionNetBase):
    """One pass of one backbone, and a head for each task."""

    @nn.compact
    def __call__(self, image: Features, mode: Mode) -> Outputs:
        mode = self._resolve_mode(mode)
        features = self._build_trunk()(image, mode)
        return self._compute_logits(lambda task, mode: features, mode)


def select_model_class(head_count: int, is_cascade: bool) -> type[Model]:
    """Returns the class that `model.name="fusionnet"` means for `head_count` and `is_cascade`."""
    if is_cascade:
        return Cascade
    return FusionNet if head_count == 1 else OMNet


def _fuse_scales(backbone: Backbone, context: Backbone, image: Features, mode: Mode) -> Features:
    patch = [n // 2 for n in image.shape[1:4]]
    fine = backbone(crop_centre(image, patch), mode)
    coarse = context(mean_pool(image, get_pooling_window(3)), mode)
    coarse = upsample(crop_centre(coarse, [n // 2 for n in patch]), patch)
    return jnp.concatenate([fine, coarse], -1)
