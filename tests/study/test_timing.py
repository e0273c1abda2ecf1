"""Guards against a deadlock in XLA's CPU client, which ends in SIGABRT after 40 seconds.

In JAX 0.10, with a full dispatch queue, one thread of its pool waits for a queue slot and another
in an all-reduce, so no thread is left to run the other device's side of that all-reduce.
"""

import itertools
from unittest import mock

import numpy as np

from brats_jax.train import step_timing


def test_timer_waits_for_each_step_on_a_cpu():
    events = []

    class PendingLoss:
        def __array__(self, *_, **__):
            events.append("wait")
            return np.zeros(())

    def train_step(state, *_):
        events.append("dispatch")
        return state, {"loss": PendingLoss()}

    plan = mock.MagicMock(create_state=lambda: np.zeros(()), map_step=lambda *_, **__: train_step)
    step_timing.make_step_timer(plan, itertools.repeat(None))(40)
    assert events == ["dispatch", "wait"] * 41
