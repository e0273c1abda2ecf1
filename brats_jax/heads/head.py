"""The interface of an output head."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer

from brats_jax.labels import BACKGROUND, IGNORE_INDEX, OUTSIDE_BRAIN, LabelSchema

Logits = Float[Array, "batch depth height width classes"]
Labels = Integer[Array, "batch depth height width"]
BackgroundMask = Bool[Array, "batch depth height width"]  # True outside the brain mask.
Map = Float[Array, "batch depth height width"]
Maps = Float[Array, "batch depth height width channel"]


class Channels(Protocol):
    """Maps a head's logits and targets to the channels of one loss term."""

    def p(self, logits: Logits) -> Maps:
        """Returns each channel's probability under `logits`."""

    def log_p(self, logits: Logits) -> Maps:
        """Returns log(p) from `logits`, accurately where p underflows."""

    def log_not_p(self, logits: Logits) -> Maps:
        """Returns log(1 - p) from `logits`, accurately where p rounds to 1."""

    def g(self, targets: Labels) -> Maps:
        """Returns 1 where `targets` are in the channel, and 0 elsewhere."""

    def nll(self, logits: Logits, targets: Labels) -> Maps:
        """Returns each channel's term of the negative log-likelihood of `targets`."""


def encode_membership(targets: Labels, membership: Bool[np.ndarray, "target channel"]) -> Maps:
    """Returns `membership[targets]` as floats, by comparisons, which are faster than a lookup."""
    empty = jnp.zeros(targets.shape, bool)
    masks = [
        functools.reduce(
            jnp.logical_or, [targets == i for i in np.flatnonzero(column).tolist()], empty
        )
        for column in membership.T
    ]
    # Fused into its consumers, the stack would make a CPU run their loops unvectorised.
    return jax.lax.optimization_barrier(jnp.stack(masks, -1)).astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class Head(abc.ABC):
    """One output of a network.

    Attributes:
      name: The name of its task.
      scheme: The label schema of the data.
    """

    name: str
    scheme: LabelSchema

    @property
    @abc.abstractmethod
    def classes(self) -> tuple[str, ...]:
        """The tissue or region of each logit."""

    def targets(self, labels: Labels, background_mask: BackgroundMask) -> Labels:
        """Returns the targets for `Channels.g`.

        `labels` index `scheme.tissues`, and `background_mask` is true outside the brain.
        """
        return labels

    def encode_labels(self, labels: Labels, background_mask: BackgroundMask) -> Labels:
        """Returns `targets`, with `IGNORE_INDEX` where `labels` have it, for any subclass."""
        labels = jnp.asarray(labels, jnp.int32)
        is_ignored = labels == IGNORE_INDEX
        targets = self.targets(jnp.where(is_ignored, 0, labels), background_mask)
        return jnp.where(is_ignored, IGNORE_INDEX, targets.astype(jnp.int32))

    @abc.abstractmethod
    def channels(self, names: Sequence[str] | None = None) -> Channels:
        """Returns a channel for each region or tissue in `names`, by default for each class."""

    @abc.abstractmethod
    def tissue_probabilities(self, logits: Logits) -> list[Map]:
        """Returns the probability of each of `scheme.tissues` under `logits`. They sum to 1."""

    def select_channels(self, on: str | Sequence[str]) -> Channels:
        """Returns the channels for a term's `on`, as `TermSettings` describes it."""
        if on == "classes":
            return self.channels()
        if on == "regions":
            return self.channels(self.scheme.region_names)
        if on == "foreground" and on not in (*self.scheme.tissues, *self.scheme.region_names):
            return self.channels([c for c in self.classes if c not in (BACKGROUND, OUTSIDE_BRAIN)])
        return self.channels([on] if isinstance(on, str) else on)
