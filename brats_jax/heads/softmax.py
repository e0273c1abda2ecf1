"""Heads with mutually exclusive classes.

The arithmetic is unrolled over classes. On a CPU, XLA is several times slower at reducing along
so short an axis, and accelerators would round a matrix product to bfloat16.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from brats_jax.errors import UserError
from brats_jax.heads.head import BackgroundMask, Head, Labels, Logits, Map, Maps, encode_membership
from brats_jax.labels import BACKGROUND, ENHANCING, IGNORE_INDEX, OUTSIDE_BRAIN

Groups = Bool[np.ndarray, "classes channel"]


@dataclasses.dataclass(frozen=True)
class SoftmaxChannels:
    """`Channels` that each sum the classes in one column of `groups`. Targets index the classes."""

    groups: Groups

    def p(self, logits: Logits) -> Maps:
        return jnp.stack(_sum_groups(_compute_softmax(logits), self.groups), -1)

    def log_p(self, logits: Logits) -> Maps:
        return jnp.stack(_sum_groups(_compute_log_softmax(logits), self.groups, log_space=True), -1)

    def log_not_p(self, logits: Logits) -> Maps:
        return SoftmaxChannels(~self.groups).log_p(logits)

    def g(self, targets: Labels) -> Maps:
        return encode_membership(targets, self.groups)

    def nll(self, logits: Logits, targets: Labels) -> Maps:
        channel_counts = self.groups.sum(1)
        if (channel_counts != 1).any():  # Otherwise, predicting tumour everywhere would score 0.
            raise UserError(
                "Losses based on cross-entropy need every class in exactly one channel, as with "
                "on=classes or on=('background', 'WT'); the classes are in "
                f"{channel_counts.tolist()} channels. For regions, use binary_cross_entropy."
            )
        return -self.g(targets) * self.log_p(logits)


class SoftmaxHead(Head):
    """One class a tissue. If a subclass sets fewer `classes`, other tissues map to the first."""

    @property
    def classes(self) -> tuple[str, ...]:
        return self.scheme.tissues

    def targets(self, labels: Labels, background_mask: BackgroundMask) -> Labels:
        """Returns `labels` as indices into `classes`. `background_mask` is `OUTSIDE_BRAIN`."""
        table = [self.classes.index(t) if t in self.classes else 0 for t in self.scheme.tissues]
        targets = labels if table == list(range(len(table))) else jnp.array(table)[labels]
        if OUTSIDE_BRAIN in self.classes:
            targets = jnp.where(background_mask, self.classes.index(OUTSIDE_BRAIN), targets)
        return jnp.where(labels == IGNORE_INDEX, IGNORE_INDEX, targets)

    def channels(self, names: Sequence[str] | None = None) -> SoftmaxChannels:
        """Returns a channel for each region or tissue in `names`, by default for each class."""
        if names is None:
            return SoftmaxChannels(np.eye(len(self.classes), dtype=bool))
        tissues = [BACKGROUND if c == OUTSIDE_BRAIN else c for c in self.classes]
        for name in names:
            if not set(self.scheme.get_tissues(name)) <= set(tissues):
                raise UserError(f"The {self.name} task predicts {self.classes}, so has no {name}.")
        groups = [np.isin(tissues, self.scheme.get_tissues(name)) for name in names]
        return SoftmaxChannels(np.stack(groups, -1))

    def tissue_probabilities(self, logits: Logits) -> list[Map]:
        """Returns the softmax of `logits`, summed over the classes of each tissue."""
        return _sum_groups(
            _compute_softmax(logits), self.scheme.build_merge_matrix(self.classes) > 0
        )


class FiveClassHead(SoftmaxHead):
    """With four BraTS labels, the background outside the brain mask is a fifth class."""

    @property
    def classes(self) -> tuple[str, ...]:
        tissues = self.scheme.tissues
        return (*tissues, OUTSIDE_BRAIN) if self.scheme.is_brats and len(tissues) == 4 else tissues


class EnhancingHead(SoftmaxHead):
    """Enhancing tumour against all other tissues."""

    @property
    def classes(self) -> tuple[str, ...]:
        if not self.scheme.is_brats:
            raise UserError(
                f"The {self.name} task needs BraTS tissues, but the labels are "
                f"{self.scheme.tissues}. Use a config with one head, such as recommended."
            )
        return BACKGROUND, ENHANCING


def _compute_log_softmax(logits: Logits) -> list[Map]:
    class_logits = jnp.unstack(logits, axis=-1)
    maximum = jax.lax.stop_gradient(functools.reduce(jnp.maximum, class_logits))
    shifted = [x - maximum for x in class_logits]
    log_total = jnp.log(functools.reduce(jnp.add, map(jnp.exp, shifted)))
    return [x - log_total for x in shifted]


def _compute_softmax(logits: Logits) -> list[Map]:
    return [jnp.exp(x) for x in _compute_log_softmax(logits)]


def _sum_groups(class_maps: Sequence[Map], groups: Groups, *, log_space: bool = False) -> list[Map]:
    add, identity = (jnp.logaddexp, -np.inf) if log_space else (jnp.add, 0)
    members = [[class_maps[i] for i in np.flatnonzero(group).tolist()] for group in groups.T]
    empty = [jnp.full_like(class_maps[0], identity)]
    return [functools.reduce(add, maps or empty) for maps in members]
