"""What more H100s might give, from one H100's step times. An estimate, not a measurement.

python experiments/speed/scaling_estimate.py
"""

import math
from typing import NamedTuple

from brats_jax.reporting.tables import Table


class StepCost(NamedTuple):
    """One device's step, at the config's own batch.

    Attributes:
      seconds: Measured with the batch already on the device. See docs/performance.md.
      host_seconds: One thread's time to prepare the input.
      host_bytes: What the host sends for it.
      pooled: The input is whole cases, which a host sends once for all its devices.
    """

    batch: int
    seconds: float
    parameters: float
    norms: int
    host_seconds: float
    host_bytes: float
    pooled: bool


VOXEL_BYTES = 4 * 2 + 1  # Four sequences in float16, and a label.
OMNET = StepCost(60, 17.7e-3, 13.9e6, 40, 12e-3, 60 * 16 * 32 * 32 * VOXEL_BYTES, pooled=False)
RECOMMENDED = StepCost(4, 19.0e-3, 39.3e6, 18, 2.3e-3, 45e6 / 4, pooled=True)

# Assumptions, not measurements.
DEVICES_PER_HOST = THREADS = 8
LINKS = {"inside": (200e9, 10e-6), "between": (25e9, 30e-6)}  # Bytes a second, and latency.
HOST_LINK = 10e9  # Bytes a second, from a host to all its devices.


def estimate_communication_seconds(step: StepCost, devices: int) -> float:
    """A ring sums the float32 gradients, and each batch norm reduces forward and backward."""
    bandwidth, latency = LINKS["inside" if devices <= DEVICES_PER_HOST else "between"]
    ring = 2 * (devices - 1) / devices * 4 * step.parameters / bandwidth
    return ring + 2 * step.norms * latency


def estimate_input_seconds(step: StepCost, devices: int, batch: int) -> float:
    """How long a host takes to prepare and send its devices' input."""
    if step.pooled:
        return step.host_seconds + step.host_bytes / HOST_LINK
    batches = batch / step.batch * min(1, DEVICES_PER_HOST / devices)
    return batches * (step.host_seconds / THREADS + step.host_bytes / HOST_LINK)


def estimate_speedup(step: StepCost, devices: int, batch: int) -> float:
    """Compute follows a device's rows, padding included. Only the feeding overlaps with it."""
    compute = step.seconds * math.ceil(batch / devices) / step.batch
    seconds = max(
        compute + estimate_communication_seconds(step, devices),
        estimate_input_seconds(step, devices, batch),
    )
    return batch / step.batch * step.seconds / seconds


def estimate_scaling() -> Table:
    rows = []
    for name, step in {"OM-Net": OMNET, "recommended:full": RECOMMENDED}.items():
        for n in (4, 8, 16, 64, 256):
            global_batch = n * step.batch
            times = (
                estimate_communication_seconds(step, n),
                estimate_input_seconds(step, n, global_batch),
            )
            gains = estimate_speedup(step, n, global_batch), estimate_speedup(step, n, step.batch)
            rows.append(
                [name, n, *(f"{1e3 * t:.1f}" for t in times), *(f"{g:.1f}x" for g in gains)]
            )
    header = [
        "Config",
        "H100s",
        "Communication, ms",
        "Host, ms",
        "Weak speed-up",
        "Strong speed-up",
    ]
    return Table(header, rows)


if __name__ == "__main__":
    print(f"An estimate, not a measurement:\n\n{estimate_scaling().format_markdown()}")
