"""`metrics.jsonl`, which has one record per logged step, and its mirror for TensorBoard."""

import contextlib
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from brats_jax.runtime.storage import write_text

MetricsRecord = dict[str, Any]  # One line of `metrics.jsonl`.
EVENT_FLUSH_SECONDS = 10


def read_metrics(run_directory: Path) -> list[MetricsRecord]:
    """Returns the records in `run_directory`, without a line that a kill truncated."""
    path = run_directory / "metrics.jsonl"
    text = path.read_text("utf-8") if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1] if line.endswith("}")]


def should_stop_early(run_directory: Path, patience: int) -> bool:
    """Returns whether the last `patience` validations brought no better Dice. 0 never stops."""
    records = read_metrics(run_directory)
    scores = [record["validation/dice"] for record in records if "validation/dice" in record]
    return bool(scores) and 0 < patience < len(scores) - scores.index(max(scores))


def is_finished(run_directory: Path, steps: int, patience: int) -> bool:
    """Returns whether the run has logged `steps` steps, or has stopped early by `patience`."""
    is_complete = any(record["step"] == steps for record in read_metrics(run_directory))
    return is_complete or should_stop_early(run_directory, patience)


@contextlib.contextmanager
def open_metrics_log(
    run_directory: Path, last_step: int
) -> Iterator[Callable[[MetricsRecord], None]]:
    """Yields a function that appends a record. Records after `last_step` are dropped first."""
    path = run_directory / "metrics.jsonl"
    records = [record for record in read_metrics(run_directory) if record["step"] <= last_step]
    if path.exists():
        write_text(path, "".join(json.dumps(record) + "\n" for record in records))
    directory = run_directory / "tensorboard"
    unflushed = _select_unflushed(records) if any(directory.glob("events.*")) else records
    first_step = unflushed[0]["step"] if unflushed else 0
    with _create_event_writer(directory, first_step) as events:

        def write_events(record: MetricsRecord) -> None:
            for name, value in record.items():
                if isinstance(value, float):
                    events.add_scalar(name, value, record["step"], walltime=record["time"])

        def append_record(record: MetricsRecord) -> None:
            with path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
            write_events(record)

        for record in unflushed:
            write_events(record)
        yield append_record


def _select_unflushed(records: list[MetricsRecord]) -> list[MetricsRecord]:
    """Returns the last of `records`, whose events a killed process may not have written."""

    def is_flushed(record: MetricsRecord) -> bool:
        return record["time"] < records[-1]["time"] - 3 * EVENT_FLUSH_SECONDS

    return list(itertools.dropwhile(is_flushed, records))


def _create_event_writer(directory: Path, first_step: int) -> Any:
    """Returns a writer of a new file, which supersedes earlier files' events from `first_step`."""
    # tensorboardX would spend seconds on importing PyTorch.
    is_hidden = "torch" not in sys.modules
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        from tensorboardX import SummaryWriter
    finally:
        if is_hidden:
            del sys.modules["torch"]
    suffix = f".{len(list(directory.glob('events.*'))):04d}"  # A name has only whole seconds.
    return SummaryWriter(
        str(directory),
        purge_step=first_step,
        flush_secs=EVENT_FLUSH_SECONDS,
        filename_suffix=suffix,
    )
