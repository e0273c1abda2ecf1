"""Each known accelerator's nominal memory and peak FLOP rate, and the devices of a run."""

import os
import re
from typing import NamedTuple

from brats_jax.errors import make_unknown_name_error
from brats_jax.runtime import platform

GIB = 2**30
GPU_MEMORY_FRACTION = 0.75  # What JAX allocates, unless the variable below is set.
GPU_MEMORY_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
TPU_MEMORY_FRACTION = 0.95  # The runtime reserves the rest.
TPU_FLOAT32_PASSES = 6  # The bfloat16 products in one float32 product at the highest precision.


class Accelerator(NamedTuple):
    """One type of device.

    Attributes:
      kind_pattern: Matches JAX's `device_kind`, as a regular expression.
      bfloat16_tflops: The dense peak. For a GPU without bfloat16 tensor cores, that of float16.
      float32_tflops: The peak without rounding to TF32. None for a TPU, which emulates float32.
    """

    kind_pattern: str
    memory_gib: int
    bfloat16_tflops: float
    float32_tflops: float | None = None

    def get_peak_tflops(self, dtype: str) -> float:
        """Returns the peak in TFLOP/s for activations of `dtype`, "float32" or "bfloat16"."""
        if dtype != "float32":
            return self.bfloat16_tflops
        return self.float32_tflops or self.bfloat16_tflops / TPU_FLOAT32_PASSES


# Keyed by the values of `--device`. A variant precedes the name that would also match its kind.
ACCELERATORS = {
    "b200": Accelerator("B200", 179, 2250, 75),
    "h200-nvl": Accelerator("H200 NVL", 140, 835, 60),
    "h200": Accelerator("H200", 140, 989, 67),
    "h100-nvl": Accelerator("H100 NVL", 93, 835, 60),
    "h100-pcie": Accelerator("H100 PCIe", 79, 756, 51),
    "h100": Accelerator("H100", 79, 989, 67),
    "a100-80gb": Accelerator("A100.*80GB", 79, 312, 19.5),
    "a100": Accelerator("A100", 39, 312, 19.5),
    "l40s": Accelerator("L40S", 44, 362, 91.6),
    "a40": Accelerator("A40", 44, 150, 37.4),
    "a6000": Accelerator("RTX A6000", 47, 155, 38.7),
    "a10": Accelerator("A10", 22, 125, 31.2),
    "l4": Accelerator("L4", 22, 121, 30.3),
    "v100-32gb": Accelerator("V100.*32GB", 32, 125, 15.7),
    "v100": Accelerator("V100", 16, 125, 15.7),
    "t4": Accelerator("T4", 15, 65, 8.1),
    "rtx5090": Accelerator("RTX 5090$", 31, 210, 105),
    "rtx4090": Accelerator("RTX 4090$", 24, 165, 82.6),
    "rtx3090": Accelerator("RTX 3090$", 24, 71, 35.6),
    "v3": Accelerator("TPU v3", 16, 61.5),  # A device is one of the chip's two cores.
    "v4": Accelerator("TPU v4$", 32, 275),
    "v5e": Accelerator("TPU v5(e| lite)", 16, 197),
    "v5p": Accelerator("TPU v5p?", 95, 459),
    "v6e": Accelerator("TPU v6(e| lite)", 32, 918),
}


class Target(NamedTuple):
    """The devices of a run. On a CPU they share `capacity_bytes`; otherwise each has it."""

    name: str
    device_count: int
    capacity_bytes: int
    platform: platform.Platform


def get_target(name: str, count: int = 1) -> Target:
    """Returns `count` devices of the type `name`, which need not be present.

    `name` is a key of `ACCELERATORS`, JAX's `device_kind`, a GPU's memory as in "16gb", or "cpu"
    for this machine.
    """
    key = re.sub(r"^(nvidia|tpu)|[\s_-]", "", name.strip().lower())
    if key == "cpu":
        return Target(key, count, platform.get_physical_memory(), platform.PLATFORMS["cpu"])
    by_key = {known.replace("-", ""): device for known, device in ACCELERATORS.items()}
    device, size = by_key.get(key) or find_accelerator(name), re.fullmatch(r"([1-9]\d*)gi?b", key)
    if not (memory_gib := device.memory_gib if device else size and int(size[1])):
        raise make_unknown_name_error("--device", name, [*ACCELERATORS, "cpu", "16gb"])
    if device and not device.float32_tflops:
        return Target(name, count, int(TPU_MEMORY_FRACTION * memory_gib * GIB), platform.Platform())
    fraction = float(os.getenv(GPU_MEMORY_VARIABLE) or GPU_MEMORY_FRACTION)
    return Target(name, count, int(fraction * memory_gib * GIB), platform.PLATFORMS["cuda"])


def get_current_target() -> Target:
    """Returns the devices that JAX has selected, over all processes."""
    import jax

    kind, memory_bytes = jax.local_devices()[0].device_kind, platform.get_device_memory()
    return Target(kind, jax.device_count(), memory_bytes, platform.get_current())


def find_accelerator(device_kind: str) -> Accelerator | None:
    """Returns the accelerator whose JAX `device_kind` this is, or None if it is not known."""
    matches = (
        device
        for device in ACCELERATORS.values()
        if re.search(rf"\b{device.kind_pattern}\b", device_kind, re.IGNORECASE)
    )
    return None if "MIG" in device_kind else next(matches, None)
