"""Gives a child process a chosen number of this machine's devices."""

import dataclasses
import functools
import os
import subprocess
import sys

from brats_jax.errors import UserError
from brats_jax.runtime import platform
from brats_jax.runtime.subprocesses import Worker, list_visible_gpus

# The topology that libtpu needs for each subset of a host's chips.
_TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}


@functools.cache
def count_devices() -> int:
    """Returns the number of this machine's accelerators, or on a CPU that of its cores."""
    if _is_cpu():
        return os.process_cpu_count() or 1
    if gpus := list_visible_gpus():
        return len(gpus)
    code = "import jax; print(jax.local_device_count())"  # This process must not claim them.
    return int(subprocess.check_output([sys.executable, "-c", code]).split()[-1])


def require_devices(count: int) -> None:
    """Raises a `UserError` unless this machine has `count` devices. A CPU can emulate any."""
    if count > 1 and not _is_cpu() and count > count_devices():
        raise UserError(
            f"A trial needs {count} devices, and this machine has {count_devices()}. "
            "Lower --values."
        )


def select_devices(worker: Worker, count: int) -> Worker:
    """Returns `worker` with the first `count` devices, or unchanged if `count` is 0."""
    if not count:
        return worker
    if _is_cpu():
        return dataclasses.replace(worker, variables={"JAX_NUM_CPU_DEVICES": str(count)})
    if gpus := list_visible_gpus():
        return dataclasses.replace(worker, gpus=",".join(gpus[:count]))
    if count not in _TPU_BOUNDS:
        raise UserError(f"--values must be among {list(_TPU_BOUNDS)} on a TPU; got {count}.")
    variables = {
        "TPU_VISIBLE_CHIPS": ",".join(map(str, range(count))),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": _TPU_BOUNDS[count],
        "TPU_PROCESS_BOUNDS": "1,1,1",
    }
    return dataclasses.replace(worker, variables=variables)


def _is_cpu() -> bool:
    return platform.get_expected() is platform.PLATFORMS["cpu"]
