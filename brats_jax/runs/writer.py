"""Writes a run's checkpoints and metrics on process 0, and nothing on the other processes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, override

from brats_jax.runs import checkpoints
from brats_jax.runs.checkpoints import Arrays
from brats_jax.runs.metrics import MetricsRecord, open_metrics_log
from brats_jax.runtime import distributed


class RunWriter:
    """Discards everything. Every process but process 0 gets this one."""

    def start_save(self, step: int, arrays: Arrays, info: Mapping[str, Any]) -> None:
        """Saves the state `arrays` of `step` in the background, after any earlier save."""

    def wait_for_save(self) -> None:
        """Blocks until the last save and its upload have finished, and raises their error."""

    def save_if_best(self, step: int, arrays: Arrays, scores: Mapping[str, Any]) -> bool:
        """Returns whether the weights `arrays` were saved as those with the best `scores`."""
        return False

    def append_metrics(self, record: MetricsRecord) -> None:
        """Appends `record` to `metrics.jsonl` and to the TensorBoard events."""


class _DirectoryWriter(RunWriter):
    def __init__(
        self,
        directory: Path,
        append_record: Callable[[MetricsRecord], None],
        on_saved: Callable[[], None],
        executor: ThreadPoolExecutor,
    ) -> None:
        self._directory, self._append_record = directory, append_record
        self._on_saved, self._executor = on_saved, executor
        self._pending_save: Future[None] | None = None

    @override
    def start_save(self, step: int, arrays: Arrays, info: Mapping[str, Any]) -> None:
        def save_state() -> None:
            checkpoints.save_state(self._directory, step, arrays, info)
            self._on_saved()

        self.wait_for_save()
        self._pending_save = self._executor.submit(save_state)

    @override
    def wait_for_save(self) -> None:
        pending_save, self._pending_save = self._pending_save, None
        if pending_save:
            pending_save.result()

    @override
    def save_if_best(self, step: int, arrays: Arrays, scores: Mapping[str, Any]) -> bool:
        return checkpoints.save_if_best(self._directory, step, arrays, scores)

    @override
    def append_metrics(self, record: MetricsRecord) -> None:
        self._append_record(record)


@contextlib.contextmanager
def open_run_writer(
    directory: Path, step: int, on_saved: Callable[[], None]
) -> Iterator[RunWriter]:
    """Yields a writer that continues the run in `directory` from `step`.

    It calls `on_saved` in the background after each saved state.
    """
    if not distributed.is_primary():
        yield RunWriter()
        return
    with open_metrics_log(directory, step) as append_record, ThreadPoolExecutor(1) as executor:
        writer = _DirectoryWriter(directory, append_record, on_saved, executor)
        try:
            yield writer
        finally:
            writer.wait_for_save()
