"""The training state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.struct
import jax
import numpy as np

from brats_jax.models.network import Network, Variables
from brats_jax.train.optim.optimizers import Optimizer


class Averaging(NamedTuple):
    """The state of `train.average_weights`. The field names are checkpoint keys."""

    iterate: Variables  # The optimiser's own weights. Unused while `count` is 0.
    count: Any  # The number of steps in the average.


class TrainState(flax.struct.PyTreeNode):
    """The arrays that a step updates. They are replicated, and the field names are checkpoint keys.

    Attributes:
      params: The network's parameters for inference, in float32.
      batch_stats: The running statistics of batch normalisation.
      optimizer: The optimiser state of each module group.
      learnt: The `LossParameterState` of each task that has one.
      averaging: If set, `params` and `batch_stats` are a running average.
    """

    params: dict[str, Any]
    batch_stats: dict[str, Any]
    optimizer: dict[str, Any]
    learnt: dict[str, Any] = flax.struct.field(default_factory=dict)
    averaging: Averaging | None = None

    @property
    def variables(self) -> Variables:
        """The Flax variables of the network."""
        return {"params": self.params, "batch_stats": self.batch_stats}


def create_train_state(
    network: Network, optimizer: Optimizer, seed: int, patch: Sequence[int]
) -> TrainState:
    """Returns the initial state of `network` and `optimizer` for `seed` and the size `patch`."""

    @jax.jit
    def create_state(seed: jax.Array) -> TrainState:
        # This PRNG compiles many times faster than the default one.
        variables = network.init(jax.random.key(seed, impl="unsafe_rbg"), patch)
        params = variables["params"]
        return TrainState(params, variables.get("batch_stats", {}), optimizer.init(params))

    # Its output differs between back ends, so initialisation always runs on the CPU.
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.device_get(create_state(np.uint32(seed)))
