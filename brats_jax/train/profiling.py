"""Timings for the metrics log, and profiler traces for `--profile`."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from brats_jax.runs.metrics import MetricsRecord
from brats_jax.runtime import platform

PROFILED_STEPS = range(3, 8)  # Relative to the first step that this process runs in a phase.


class StepTimer:
    """Splits the time since `start_step` into input wait and compute."""

    def __init__(self, start_step: int) -> None:
        self._start_step, self._start_time = start_step, time.perf_counter()
        self._input_wait_seconds = 0.0

    @contextlib.contextmanager
    def measure_input_wait(self) -> Iterator[None]:
        """Counts the time inside the context as input wait."""
        start_time = time.perf_counter()
        yield
        self._input_wait_seconds += time.perf_counter() - start_time

    def get_metrics(self, step: int, batch_size: int) -> MetricsRecord:
        """Returns the throughput, times and peak memory up to `step`, for steps of `batch_size`."""
        seconds = time.perf_counter() - self._start_time
        return {
            "samples_per_second": (step - self._start_step) * batch_size / seconds,
            "compute_seconds": seconds - self._input_wait_seconds,
            "input_wait_seconds": self._input_wait_seconds,
            "peak_memory_gb": platform.get_peak_memory() / 1e9,
            "time": round(time.time()),
        }


def profile_steps(steps: range, trace_directory: Path | None) -> Iterator[int]:
    """Yields `steps`, and writes a trace of the `PROFILED_STEPS` if `trace_directory` is set."""
    yield from steps[: PROFILED_STEPS.start]
    profiled = steps[PROFILED_STEPS.start : PROFILED_STEPS.stop]
    if trace_directory and profiled:
        with jax.profiler.trace(trace_directory):
            yield from profiled
            jax.block_until_ready(jax.live_arrays())
    else:
        yield from profiled
    yield from steps[PROFILED_STEPS.stop :]
