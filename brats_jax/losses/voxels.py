"""The argument of every loss function."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from brats_jax.errors import UserError
from brats_jax.heads.head import Channels, Head, Maps
from brats_jax.heads.sigmoid import ElementwiseSigmoidChannels, SigmoidChannels
from brats_jax.heads.softmax import SoftmaxChannels
from brats_jax.labels import IGNORE_INDEX, OUTSIDE_BRAIN, REGIONS, Release, get_release
from brats_jax.losses import arguments
from brats_jax.ops.components import Components, find_components
from brats_jax.ops.distance import compute_distance_map

ByLesion = Float[Array, "batch lesion channel"]


@dataclasses.dataclass(frozen=True)
class Voxels:
    """One head's prediction and ground truth, with a channel for each class or region.

    `Voxels(logits, labels)` applies a softmax. For any other head, use `Voxels.from_head`.

    Reduce over voxels with `sum` and `mean`, not `jnp.sum` and `jnp.mean`: they span all devices
    and apply `sample_mask` and `voxel_mask`. So do the reductions by sample and by lesion.

    Attributes:
      logits: (batch, depth, height, width, class).
      labels: (batch, depth, height, width). The head's targets; for a softmax, class indices.
        Voxels with `IGNORE_INDEX` are in no reduction, and get no gradient.
      channels: Maps the two to `p` and `g`. None is a softmax with one channel a class.
      sample_mask: (batch,). False for samples that do not contribute to the loss.
      axis_name: The mapped axis that reductions also span.
      has_valid_labels: Set for traced labels, which cannot raise an error when they are out of
        range. If it is false, every reduction is NaN.
      spacing: The voxel size in mm, as (depth, height, width).
      head: The head of `logits`, if known. Named losses need it to select their channels.
    """

    logits: Any
    labels: Any
    channels: Channels | None = None
    sample_mask: Any = None
    axis_name: str | None = None
    has_valid_labels: Any = None
    spacing: Any = 1.0
    head: Head | None = None

    def __post_init__(self) -> None:
        arguments.validate_shapes(self.logits, self.labels, self.sample_mask)
        object.__setattr__(self, "spacing", arguments.parse_spacing(self.spacing))
        if self.channels is None:
            class_count = np.shape(self.logits)[-1]
            if class_count in (1, len(REGIONS)):
                raise UserError(
                    f"logits has {class_count} channels, like the sigmoid head of the recommended "
                    "config, but Voxels(logits, labels) applies a softmax. Name the head: "
                    "Voxels.from_head(model.heads[0], logits, labels)."
                )
            is_valid = arguments.validate_indices(self.labels, class_count)
            object.__setattr__(self, "has_valid_labels", is_valid)
        logits = self._zero_ignored(jnp.asarray(self.logits, jnp.float32))
        object.__setattr__(self, "logits", logits)

    @classmethod
    def from_head(
        cls,
        head: Head,
        logits: Any,
        labels: Any,
        *,
        on: str | Sequence[str] = "classes",
        encoding: str | Release = "indices",
        spacing: float | Sequence[float] = 1.0,
        background_mask: Any = None,
        sample_mask: Any = None,
        axis_name: str | None = None,
    ) -> Self:
        """Returns the `Voxels` that training passes to a loss term of `head`.

        Args:
          head: One of `model.heads`.
          logits: (batch, depth, height, width, len(head.classes)).
          labels: (batch, depth, height, width).
          on: The channels: "classes", "foreground", "regions", or names of regions and tissues.
          encoding: "indices" if `labels` index `head.scheme.tissues`, with `IGNORE_INDEX` for
            voxels to skip. For a file's label values, its release, such as "2023-gli".
          spacing: The voxel size in mm: one number, or (depth, height, width).
          background_mask: Shaped like `labels`, and true outside the brain. Only the head
            `five_classes` needs it.
          sample_mask, axis_name: As for the class.
        """
        arguments.validate_shapes(logits, labels, sample_mask)
        if np.shape(logits)[-1] != len(head.classes):
            raise UserError(
                f"logits must have a channel for each of {head.classes}; "
                f"got shape {np.shape(logits)}."
            )
        if background_mask is None and OUTSIDE_BRAIN not in head.classes:
            background_mask = jnp.zeros(np.shape(labels), bool)
        if np.shape(background_mask) != np.shape(labels):
            raise UserError(
                f"background_mask must have the shape of labels, {np.shape(labels)}, for the "
                f"classes {head.classes}; got shape {np.shape(background_mask)}."
            )
        if encoding == "indices":
            is_valid = arguments.validate_indices(labels, len(head.scheme.tissues))
        else:
            release = encoding if isinstance(encoding, Release) else get_release(str(encoding))
            labels, is_valid = arguments.convert_label_values(labels, release, head.scheme)
        targets = head.encode_labels(jnp.int32(labels), jnp.bool_(background_mask))
        channels = head.select_channels(on)
        return cls(logits, targets, channels, sample_mask, axis_name, is_valid, spacing, head)

    @functools.cached_property
    def voxel_mask(self) -> Bool[Array, "batch depth height width"]:
        """False for ignored voxels, where `p` and `g` are 0."""
        return self._targets != IGNORE_INDEX

    @property  # A cached value would leak from a loop's body that calls `mean`.
    def sample_sizes(self) -> Float[Array, " batch"]:
        """The number of voxels in each sample that are not ignored."""
        return self.sum_by_sample(self.voxel_mask)

    @functools.cached_property
    def p(self) -> Maps:
        """The predicted probability."""
        return self._zero_ignored(self._channels.p(self.logits))

    @functools.cached_property
    def g(self) -> Maps:
        """The ground truth, 0 or 1."""
        return self._zero_ignored(self._channels.g(self._targets))

    @functools.cached_property
    def log_p(self) -> Maps:
        """log(p), accurate where p underflows."""
        return self._channels.log_p(self.logits)

    @functools.cached_property
    def log_not_p(self) -> Maps:
        """log(1 - p), accurate where p rounds to 1."""
        return self._channels.log_not_p(self.logits)

    @functools.cached_property
    def nll(self) -> Maps:
        """Each channel's term of the negative log-likelihood.

        Under a softmax it is nonzero only in the target's channel. For a sigmoid it is the
        binary cross-entropy.
        """
        return self._channels.nll(self.logits, self._targets)

    @property
    def is_sigmoid(self) -> bool:
        """Whether each channel is a separate binary classification."""
        return isinstance(self.channels, SigmoidChannels)

    @property
    def has_logit_channels(self) -> bool:
        """Whether each channel is that of the logit with its index."""
        if isinstance(channels := self._channels, SoftmaxChannels):
            return np.array_equal(channels.groups, np.eye(self.logits.shape[-1]))
        return isinstance(channels, ElementwiseSigmoidChannels)

    @functools.cached_property
    def distance(self) -> Maps:
        """The distance to the surface of `g` in the patch, in mm: negative inside, up to 15."""
        inside = self.g > 0
        depth = compute_distance_map(self.voxel_mask[..., None] & ~inside, self.spacing)
        distance = compute_distance_map(inside, self.spacing)
        return jnp.where(inside, jnp.minimum(min(self.spacing) - depth, 0), distance)

    @functools.cached_property
    def lesions(self) -> Int[Array, "batch depth height width channel"]:
        """The 26-connected components of `g`: 0 outside, and inside 1 + the lesion's index."""
        return self._components.get_labels()

    @functools.cached_property
    def lesion_sizes(self) -> ByLesion:
        """In voxels. The lesion axis is padded to the maximum count, so most sizes are 0."""
        return self.sum_by_lesion(self.g)

    @property
    def lesion_volumes(self) -> ByLesion:
        """`lesion_sizes` in cubic millimetres."""
        return self.lesion_sizes * math.prod(self.spacing)

    def sum(self, values: Shaped[Array, "batch depth height width *rest"]) -> Float[Array, "*rest"]:
        """Returns the sum of `values` over all voxels. Trailing axes are kept."""
        return self._sum_over_samples(self.sum_by_sample(values))

    def mean(
        self, values: Shaped[Array, "batch depth height width *rest"]
    ) -> Float[Array, "*rest"]:
        """Returns the mean of `values` over all voxels, or 0 if all are masked."""
        return self.sum(values) / jnp.maximum(self._sum_over_samples(self.sample_sizes), 1)

    def sum_by_sample(
        self, values: Shaped[Array, "batch depth height width *rest"]
    ) -> Float[Array, "batch *rest"]:
        """Returns the sum of `values` over each sample's voxels, for `mean_over_samples`."""
        if values.shape[:4] != self._targets.shape:
            raise ValueError(
                f"The shape of values must start with {self._targets.shape}; got {values.shape}."
            )
        # Whole rows are added first. On a CPU that is five times as fast as one merged reduction.
        rows = self._zero_ignored(values.astype(jnp.float32)).sum((1, 2))
        return jax.lax.optimization_barrier(rows).sum(1)

    def mean_over_samples(
        self, values: Shaped[Array, "batch *rest"], where: Bool[Array, "batch *rest"] | None = None
    ) -> Float[Array, "*rest"]:
        """Returns the mean of `values` over the samples that `where` selects, or 0 for none.

        A sample whose voxels are all ignored is not selected.
        """
        self._validate_rows(values)
        where = jnp.ones(values.shape, bool) if where is None else where
        where &= jnp.expand_dims(self.sample_sizes > 0, range(1, where.ndim))
        count = self._sum_over_samples(where.astype(jnp.float32))
        return self._sum_over_samples(jnp.where(where, values, 0)) / jnp.maximum(count, 1)

    def sum_by_lesion(self, values: Shaped[Array, "batch depth height width channel"]) -> ByLesion:
        """Returns the sum of `values` over each lesion's voxels, for `mean_over_lesions`."""
        if values.shape != self.g.shape:
            raise ValueError(
                f"values must have the shape of v.p, {self.g.shape}; got {values.shape}."
            )
        return self._components.sum_per_component(values.astype(jnp.float32))

    def sum_by_cell(self, *maps: Maps, exact: bool = False) -> list[ByLesion]:
        """Returns the sum of each of `maps` over the voxels that are nearest to each lesion, in mm.

        Without a lesion, the first cell is the whole sample. Unless `exact` is true, a cell
        consists of whole blocks of 2 x 2 x 2 voxels. It always contains its lesion.
        """
        sum_cells = self._components.make_cell_sum(self.spacing, exact=exact)
        return [sum_cells(self._zero_ignored(values.astype(jnp.float32))) for values in maps]

    def mean_over_lesions(self, values: ByLesion) -> Float[Array, " channel"]:
        """Returns the mean of `values` over each sample's lesions, then over samples with any."""
        exists = self.lesion_sizes > 0
        lesion_counts = exists.sum(1)
        sample_means = jnp.where(exists, values, 0).sum(1) / jnp.maximum(lesion_counts, 1)
        return self.mean_over_samples(sample_means, lesion_counts > 0)

    def count_bins(self, bins: Int[Array, "batch ..."], length: int) -> Float[Array, " length"]:
        """Returns how often each value in `range(length)` occurs in `bins`, over all devices.

        If `bins` has a value for each voxel, ignored voxels are not counted.
        """
        if bins.shape[:4] == self.voxel_mask.shape:
            bins = jnp.where(jnp.expand_dims(self.voxel_mask, range(4, bins.ndim)), bins, length)
        bins = jnp.where(self._sample_mask[:, None], bins.reshape(len(bins), -1), length)
        counts = jnp.zeros(length, jnp.int32).at[bins.ravel()].add(1, mode="drop")
        return self._sum_over_devices(counts.astype(jnp.float32))

    @functools.cached_property
    def _components(self) -> Components:
        return find_components(self.g > 0)

    @property
    def _targets(self) -> Array:
        return jnp.asarray(self.labels, jnp.int32)

    @property
    def _channels(self) -> Channels:
        return self.channels or SoftmaxChannels(np.eye(self.logits.shape[-1], dtype=bool))

    @property
    def _sample_mask(self) -> Bool[Array, " batch"]:
        if self.sample_mask is None:
            return jnp.ones(len(self.logits), bool)
        return jnp.asarray(self.sample_mask, bool)

    def _zero_ignored(self, values: Array) -> Array:
        mask = jax.lax.broadcast_in_dim(self.voxel_mask, values.shape, range(4))
        # Fused, a broadcast along the short last axis would make the loss 3 times as slow on a CPU.
        return jnp.where(jax.lax.optimization_barrier(mask), values, 0)

    def _validate_rows(self, values: Array) -> None:
        if values.shape[:1] != self._sample_mask.shape:
            raise ValueError(
                f"values must have {len(self.logits)} rows, one a sample; got shape {values.shape}."
            )

    def _sum_over_samples(self, values: Float[Array, "batch *rest"]) -> Float[Array, "*rest"]:
        mask = jnp.expand_dims(self._sample_mask, range(1, values.ndim))
        return self._sum_over_devices(jnp.where(mask, values, 0).sum(0))

    def _sum_over_devices(self, values: Array) -> Array:
        if self.has_valid_labels is not None:
            values *= jnp.where(self.has_valid_labels, 1, jnp.nan)
        return jax.lax.psum(values, self.axis_name) if self.axis_name else values
