"""Every choice that differs between CPUs and accelerators. docs/performance.md has the evidence.

Importing this does not import JAX, since a command consults it before it starts.
"""

import contextlib
import contextvars
import dataclasses
import importlib.metadata
import importlib.util
import os
import resource
import sys
from collections.abc import Iterator


@dataclasses.dataclass(frozen=True)
class Platform:
    """The defaults suit any accelerator.

    Attributes:
      convolution: Which implementation in `ops/conv.py` to compile.
      precision: What `train.precision="auto"` means.
      xla_flags: Set for a command's process, unless the user has set them.
      huge_pages: Restart a command's process to get them.
      max_pending_steps: How many steps the host may queue before it waits for the oldest.
      voxels_per_call: Input voxels per device in one forward pass of prediction.
      vectorises_flips: Flip all patches at once by a select, rather than each by a branch.
      shares_memory: The devices share one memory, so only one of them holds the pool of cases.
    """

    convolution: str = "native"
    precision: str = "bfloat16"
    xla_flags: tuple[str, ...] = ()
    huge_pages: bool = False
    max_pending_steps: int = 4
    voxels_per_call: int = 2**22
    vectorises_flips: bool = True
    shares_memory: bool = False


PLATFORMS = {
    "cpu": Platform(
        convolution="winograd",
        precision="float32",
        # XLA's default order of operations keeps a third more memory alive, and is no faster.
        xla_flags=("--xla_cpu_enable_concurrency_optimized_scheduler=false",),
        # XLA maps a step's memory afresh each time. In 4 kB pages that is a quarter of the step.
        huge_pages=True,
        # A transfer would wait behind a queued step, whose time would count as input wait.
        max_pending_steps=0,
        voxels_per_call=2**18,
        vectorises_flips=False,
        shares_memory=True,
    ),
    "cuda": Platform(
        convolution="widened",
        # XLA would put the channels of 3-D convolutions first, and cuDNN transpose them back.
        xla_flags=("--xla_gpu_force_conv_nhwc=true",),
    ),
}
_assumed = contextvars.ContextVar[Platform | None]("platform", default=None)


@contextlib.contextmanager
def assume_platform(platform: Platform) -> Iterator[None]:
    """Makes `get_current` return `platform`, to trace a program for other devices."""
    token = _assumed.set(platform)
    try:
        yield
    finally:
        _assumed.reset(token)


def get_convolution_name(platform: str) -> str:
    """Returns the convolution implementation: `BRATS_CONVOLUTION`, or that of `platform`."""
    return os.getenv("BRATS_CONVOLUTION") or PLATFORMS[platform].convolution


def get_expected() -> Platform:
    """Returns the platform that JAX will select, from `JAX_PLATFORMS` and its plug-ins."""
    name = os.getenv("JAX_PLATFORMS", "").partition(",")[0]
    if name in ("", "gpu"):
        plugins = [plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")]
        if any("cuda" in plugin for plugin in plugins):
            name = "cuda"
        elif not plugins and not importlib.util.find_spec("libtpu"):
            name = "cpu"
    return PLATFORMS.get(name, Platform())


def get_current() -> Platform:
    """Returns the platform that JAX has selected."""
    import jax

    if assumed := _assumed.get():
        return assumed
    name = jax.default_backend()
    if name == "gpu" and "cuda" in jax.local_devices()[0].client.platform_version.lower():
        name = "cuda"
    return PLATFORMS.get(name, Platform())


def get_compute_dtype(precision: str) -> str:
    """Returns the activations' dtype for the config value `precision`."""
    return get_current().precision if precision == "auto" else precision


def get_device_memory() -> int:
    """Returns a device's memory in bytes. On a CPU that is the physical memory."""
    import jax

    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    return get_physical_memory()


def get_physical_memory() -> int:
    """Returns the host's memory in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def get_peak_memory() -> int:
    """Returns the peak memory in bytes: the first accelerator's, or on a CPU the process's."""
    import jax

    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
