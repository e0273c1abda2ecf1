"""Heads with an independent logit for each region, as in nnU-Net's BraTS models."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from brats_jax.errors import UserError
from brats_jax.heads.head import Head, Labels, Logits, Map, Maps, encode_membership
from brats_jax.ops.logistic import compute_sigmoid

Condition = Mapping[int, bool]  # A conjunction: class index -> whether a voxel is in that class.


@dataclasses.dataclass(frozen=True)
class SigmoidChannels:
    """`Channels` whose probability is that of a condition on independent sigmoids.

    Attributes:
      conditions: One for each channel.
      membership: Whether each tissue is in each channel.
    """

    conditions: Sequence[Condition]
    membership: Bool[np.ndarray, "tissue channel"]

    def p(self, logits: Logits) -> Maps:
        return jnp.exp(self.log_p(logits))

    def log_p(self, logits: Logits) -> Maps:
        literals = [_select_signed_logits(logits, condition) for condition in self.conditions]
        return jnp.stack([_compute_log_conjunction(signed) for signed in literals], -1)

    def log_not_p(self, logits: Logits) -> Maps:
        literals = [_select_signed_logits(logits, condition) for condition in self.conditions]
        return jnp.stack([_compute_log_complement(signed) for signed in literals], -1)

    def g(self, targets: Labels) -> Maps:
        return encode_membership(targets, self.membership)

    def nll(self, logits: Logits, targets: Labels) -> Maps:
        return -jnp.where(self.g(targets) > 0, self.log_p(logits), self.log_not_p(logits))


class ElementwiseSigmoidChannels(SigmoidChannels):
    """One channel for each logit. It avoids slicing the class axis, which is slow on a CPU."""

    def p(self, logits: Logits) -> Maps:
        return compute_sigmoid(logits)[0]

    def log_p(self, logits: Logits) -> Maps:
        return compute_sigmoid(logits)[1]

    def log_not_p(self, logits: Logits) -> Maps:
        return compute_sigmoid(logits)[2]


class SigmoidHead(Head):
    """One sigmoid a region. A subclass may set `classes` to any nested or disjoint regions."""

    @property
    def classes(self) -> tuple[str, ...]:
        """The regions, then each tissue that is in the same regions as an earlier tissue."""
        schema = self.scheme
        patterns = [tuple(t in members for _, members in schema.regions) for t in schema.tissues]
        ambiguous = [t for i, t in enumerate(schema.tissues) if patterns[i] in patterns[:i]]
        return *schema.region_names, *ambiguous

    def channels(self, names: Sequence[str] | None = None) -> SigmoidChannels:
        """Returns a channel for each region or tissue in `names`, by default for each class."""
        names = names or self.classes
        membership = np.stack([self.scheme.get_membership(name) for name in names], -1)
        conditions = [self._build_condition(name) for name in names]
        if conditions == [{index: True} for index in range(len(self.classes))]:
            return ElementwiseSigmoidChannels(conditions, membership)
        return SigmoidChannels(conditions, membership)

    def tissue_probabilities(self, logits: Logits) -> list[Map]:
        """Returns each tissue's probability under `logits`, with nesting enforced.

        From the largest class to the smallest, each takes its probability from the enclosing
        class, and assigns it to one of its tissues that is in no smaller class.
        """
        tissues, members = self.scheme.tissues, self._get_class_members()
        p = [jnp.zeros_like(logits[..., 0]) for _ in tissues]
        p[0] += 1
        assigned_to = dict.fromkeys(tissues, 0)  # The index in `p` that includes each tissue.
        for index in sorted(range(len(members)), key=lambda i: -len(members[i])):
            included = [t for t in tissues if t in members[index]]
            nested = set().union(*(m for m in members if m < members[index]))
            target = tissues.index(next((t for t in included if t not in nested), included[0]))
            source = assigned_to[included[0]]
            probability = jnp.minimum(jax.nn.sigmoid(logits[..., index]), p[source])
            p[source] -= probability
            p[target] += probability
            assigned_to |= dict.fromkeys(included, target)
        return p

    def _get_class_members(self) -> list[set[str]]:
        members = [set(self.scheme.get_tissues(name)) for name in self.classes]
        for a, b in itertools.combinations(members, 2):
            if a & b and not (a <= b or b <= a):
                raise UserError(
                    f"The classes of the {self.name} task, {self.classes}, overlap without being "
                    f"nested. Set tasks.{self.name}.target=tissues."
                )
        return members

    def _build_condition(self, name: str) -> Condition:
        """Returns the condition for `name`. For oedema it is "in WT and not in TC"."""
        requested, members = set(self.scheme.get_tissues(name)), self._get_class_members()
        enclosing = [i for i, m in enumerate(members) if requested <= m]
        smallest = min(enclosing, key=lambda i: len(members[i]), default=None)
        condition = {} if smallest is None else {smallest: True}
        remaining = set(self.scheme.tissues) if smallest is None else set(members[smallest])
        for index in sorted(range(len(members)), key=lambda i: -len(members[i])):
            if members[index] <= remaining - requested:
                condition[index] = False
                remaining -= members[index]
        if remaining != requested:
            raise UserError(f"The {self.name} task predicts {self.classes}, so has no {name}.")
        return condition


def _select_signed_logits(logits: Logits, condition: Condition) -> list[Map]:
    return [logits[..., i] if inside else -logits[..., i] for i, inside in condition.items()]


def _compute_log_conjunction(logits: Sequence[Map]) -> Map:
    first, *rest = map(jax.nn.log_sigmoid, logits)
    return sum(rest, first)


def _compute_log_complement(logits: Sequence[Map]) -> Map:
    """Returns log(1 - prod(sigmoid(logits))) without cancellation: 1 - ab = (1 - a) + a(1 - b)."""
    first, *rest = logits
    log_not_first = jax.nn.log_sigmoid(-first)
    if not rest:
        return log_not_first
    return jnp.logaddexp(log_not_first, jax.nn.log_sigmoid(first) + _compute_log_complement(rest))
