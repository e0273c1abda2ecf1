"""Process-wide settings, which a command or the API makes before anything touches a device."""

import ctypes
import functools
import gc
import json
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from brats_jax.runtime import platform
from brats_jax.runtime.storage import get_cache_directory

HUGE_PAGES = "glibc.malloc.hugetlb=1"
MAX_CPU_DEVICES = 8  # Each holds a copy of the state. Further cores work inside the operations.
NEWEST_TESTED_JAX = (0, 12)  # A flag that a later XLA has dropped would abort the process.
# glibc's M_TRIM_THRESHOLD, M_MMAP_MAX and M_ARENA_MAX. Only its main arena keeps large blocks.
_MALLOC_OPTIONS = {-1: 2**31 - 1, -4: 0, -8: 1}
_CORRUPT_ENTRY_WARNING = r"Error reading persistent compilation cache entry for '(.+?)'"


def restart_with_huge_pages() -> None:
    """Re-executes a command with huge pages, which glibc enables only at start-up.

    Setting GLIBC_TUNABLES to anything prevents the restart.
    """
    # Never under a debugger, a test runner or a notebook.
    is_command = re.fullmatch(r"-m brats_jax\S*|.*/brats-jax \S+", " ".join(sys.orig_argv[1:3]))
    if is_command and _lacks_huge_pages():
        arguments = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, arguments, os.environ | {"GLIBC_TUNABLES": HUGE_PAGES})


@functools.cache
def reuse_freed_memory() -> None:
    """Makes glibc keep freed memory, for a process that cannot restart with huge pages.

    That avoids the same page faults, in threads that start later and get glibc's main arena.
    Setting GLIBC_TUNABLES to anything prevents it.
    """
    if _lacks_huge_pages():
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def collect_garbage_rarely() -> None:
    """Raises the collector's threshold: imports and traces make millions of lasting objects."""
    gc.set_threshold(100_000)


def configure_jax(*, batch_size: int = 0, partition_count: int = 1) -> None:
    """Sets JAX's compilation cache, XLA flags and CPU device count, unless the user has set them.

    The last two are fixed once a backend has started, and are then left alone. XLA parallelises
    small matrix products poorly, so each core becomes a device with its own samples. The device
    count is `partition_count` times a divisor of `batch_size`; 0 allows any count.
    """
    import jax
    from jax._src.xla_bridge import backends_are_initialized

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    _evict_corrupt_cache_entries(Path(jax.config.values["jax_compilation_cache_dir"]))
    if backends_are_initialized():
        return

    backends = jax.config.values["jax_platforms"]
    if backends and "cpu" not in backends:  # For the initial weights. The first is the default.
        jax.config.update("jax_platforms", f"{backends},cpu")

    flags = os.getenv("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = " ".join([flags, *_list_unset_flags(platform.get_expected())]).strip()

    is_set = "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in flags
    if not is_set and jax.config.values["jax_num_cpu_devices"] < 0:
        max_replicas = max(1, min(os.process_cpu_count() or 1, MAX_CPU_DEVICES) // partition_count)
        replica_count = max(n for n in range(1, max_replicas + 1) if batch_size % n == 0)
        jax.config.update("jax_num_cpu_devices", partition_count * replica_count)


def get_compiler_options() -> dict[str, Any]:
    """Returns the platform's XLA flags that are not in effect, as `compiler_options` for `jit`.

    It is empty unless the backend started before `configure_jax`, as it can in a notebook.
    """
    pairs = (flag.lstrip("-").split("=") for flag in _list_unset_flags(platform.get_current()))
    return {name: json.loads(value) for name, value in pairs}


def _lacks_huge_pages() -> bool:
    is_default = sys.platform == "linux" and "GLIBC_TUNABLES" not in os.environ
    return is_default and platform.get_expected().huge_pages


def _list_unset_flags(target: platform.Platform) -> list[str]:
    """Returns the XLA flags of `target` that `XLA_FLAGS` does not name."""
    import jax

    if jax.__version_info__[:2] > NEWEST_TESTED_JAX:
        return []
    return [f for f in target.xla_flags if f.partition("=")[0] not in os.getenv("XLA_FLAGS", "")]


@functools.cache
def _evict_corrupt_cache_entries(directory: Path) -> None:
    """JAX warns of a corrupt entry and compiles again, but never replaces the entry."""
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *details: Any, **options: Any) -> None:
        if match := re.match(_CORRUPT_ENTRY_WARNING, str(message)):
            for entry in directory.glob(f"{match[1]}-*"):
                entry.unlink(missing_ok=True)
        else:
            show_warning(message, *details, **options)

    warnings.filterwarnings("always", _CORRUPT_ENTRY_WARNING)
    warnings.showwarning = handle_warning
