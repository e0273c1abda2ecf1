"""Runs commands in child processes, in parallel where there are several GPUs."""

import dataclasses
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from brats_jax.errors import StopRequestedError, UserError
from brats_jax.runtime import platform, watchdog
from brats_jax.runtime.signals import handle_stop_signals

GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"
POLL_INTERVAL_SECONDS = 0.2


@dataclasses.dataclass(frozen=True)
class Worker:
    """Runs one child process at a time.

    Attributes:
      stop: Once it is set, the child is terminated.
      gpus: The child's `CUDA_VISIBLE_DEVICES`. None leaves it every device.
      variables: Further environment variables of the child.
    """

    stop: threading.Event
    gpus: str | None = None
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def gpu_suffix(self) -> str:
        """The end of a log message, such as " on GPU 1"; empty if `gpus` is None."""
        return f" on GPU {self.gpus}" if self.gpus else ""

    def run_command(self, command: str, flags: Sequence[str], log_path: Path) -> str | None:
        """Runs `brats-jax command`. Returns the cause of a failure, with `log_path`, or None."""
        failure = self.run_module(f"brats_jax.{command}", flags, log_path)
        return failure and f"{command} {failure} (see {log_path})"

    def run_module(self, module: str, arguments: Sequence[str], log_path: Path) -> str | None:
        """Runs `python -m module`, and appends its output to `log_path`.

        Returns the cause of a failure, as "exited with status 2: ...", or None. The message of a
        user error is removed from the log, as its case ids and paths can name a patient.
        """
        # With faulthandler, a crash in native code leaves every thread's stack in the log.
        environment = {"PYTHONFAULTHANDLER": "1", **os.environ, **self.variables}
        if self.gpus:
            environment[GPU_VARIABLE] = self.gpus
        argv = [sys.executable, "-m", watchdog.__name__, module, *arguments]
        with log_path.open("a+b") as log:
            offset = log.tell()
            with subprocess.Popen(
                argv, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment
            ) as process:
                while process.poll() is None:
                    if self.stop.wait(POLL_INTERVAL_SECONDS):
                        process.terminate()
                        process.wait()  # Closing its stdin would interrupt its last checkpoint.
            if not process.returncode:
                return None
            log.seek(offset)
            output, prefix, message = (b"\n" + log.read()).rpartition(b"\nerror: ")
            if prefix and process.returncode == 2:  # A crash keeps its stack trace.
                log.truncate(offset + len(output))
                log.write(b"error: The parent process reported the cause.\n")
            return _describe_failure(
                process.returncode, message if prefix else message.strip().rpartition(b"\n")[2]
            )


def run_jobs(jobs: Sequence[Callable[[Worker], None]], gpu_groups: Sequence[str | None]) -> None:
    """Calls `jobs` in order, each with a worker on a free one of `gpu_groups`.

    After a job raises, no further job starts. A stop signal raises `StopRequestedError`.
    """
    free_groups: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    for gpus in gpu_groups:
        free_groups.put(gpus)
    failed = threading.Event()

    def run_job(job: Callable[[Worker], None], stop: threading.Event) -> None:
        gpus = free_groups.get()
        try:
            if not (stop.is_set() or failed.is_set()):
                job(Worker(stop, gpus))
        except Exception:
            failed.set()
            raise
        finally:
            free_groups.put(gpus)

    with handle_stop_signals() as stop, ThreadPoolExecutor(len(gpu_groups)) as executor:
        futures = [executor.submit(run_job, job, stop) for job in jobs]
    if stop.is_set():
        raise StopRequestedError("Stopped.")
    for future in futures:
        future.result()


def partition_gpus(job_count: int, gpus_each: int | None = None) -> list[str | None]:
    """Returns `CUDA_VISIBLE_DEVICES` for each concurrent process, or [None] if there is only one.

    By default each gets one GPU, or an equal number if there are more GPUs than `job_count`.
    """
    gpus = list_visible_gpus()
    if gpus_each is not None and not 0 < gpus_each <= len(gpus):
        raise UserError(
            f"--gpus_each is {gpus_each}, but {len(gpus)} GPUs are visible. Leave it out."
        )
    size = gpus_each or max(1, len(gpus) // max(1, job_count))
    if size >= len(gpus):
        return [None]
    return [",".join(gpus[i : i + size]) for i in range(0, len(gpus) - size + 1, size)]


def format_flags(**values: object) -> list[str]:
    """Returns `--name=value` for each of `values`, `--name` for True, and nothing if false."""
    return [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in values.items()
        if value
    ]


def _describe_failure(status: int, cause: bytes) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}: {cause.decode(errors='replace').strip()}"


def list_visible_gpus() -> list[str]:
    """Returns the ids of the GPUs without initialising JAX, which would take their memory."""
    if platform.get_expected() is not platform.PLATFORMS["cuda"]:
        return []
    if GPU_VARIABLE in os.environ:
        return os.environ[GPU_VARIABLE].replace(",", " ").split()
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True, check=False)
    return [] if result.returncode else result.stdout.split()
