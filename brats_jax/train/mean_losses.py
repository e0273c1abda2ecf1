"""Averages the losses over the steps between two records of the metrics log."""

import collections

import jax

from brats_jax.runs.metrics import MetricsRecord
from brats_jax.train.step import Metrics


class MeanLosses:
    """Reads a step's metrics once `max_pending_steps` later steps are dispatched.

    This bounds the dispatch queue without letting a device idle. `initial_record` is the record
    of an interruption between two regular records, whose means are then continued.
    """

    def __init__(self, max_pending_steps: int, initial_record: MetricsRecord | None = None) -> None:
        self._max_pending_steps, self._pending = max_pending_steps, collections.deque[Metrics]()
        self._record = dict(initial_record or {})

    def add(self, metrics: Metrics) -> None:
        """Enqueues one step's `metrics`, and blocks on the oldest step if the queue is full."""
        self._pending.append(metrics)
        if len(self._pending) > self._max_pending_steps:
            self._read_oldest()

    def pop_record(self) -> MetricsRecord:
        """Returns the mean losses with the last step's other metrics, and resets the means."""
        while self._pending:
            self._read_oldest()
        record, self._record = self._record, {}
        return record

    def _read_oldest(self) -> None:
        values = {name: float(v) for name, v in jax.device_get(self._pending.popleft()).items()}
        count, previous = self._record.get("steps_averaged", 0) + 1, self._record
        # A running mean, unlike a sum, continues bit-identically from a stored record.
        means = {
            name: previous[name] + (value - previous[name]) / count
            for name, value in values.items()
            if count > 1 and name.partition("/")[0] == "loss"
        }
        self._record = values | means | {"last_loss": values["loss"], "steps_averaged": count}
