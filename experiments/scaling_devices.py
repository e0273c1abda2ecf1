"""Throughput against one machine's devices. Each seed is a repeat of the timing.

Strong scaling keeps the global batch, and splits the patches once each device has only one. Weak
scaling keeps each device's batch.
"""

import math

from brats_jax.config.studies import Arm, ScalingOptions, Study
from brats_jax.study.device_selection import count_devices

RECORD_COUNT = 6  # The first includes the compilation, and is not used.


def get_study(preset: str, options: ScalingOptions) -> Study:
    base = options.load_settings(preset)
    counts = options.values or [2**n for n in range(count_devices().bit_length())]
    steps = options.overrides.get("train.steps", 60 if preset in ("quick", "demo") else 300)
    common = {"train.steps": steps, "train.checkpoint_every": steps, "train.patience": 0}
    common |= {"train.log_every": max(steps // RECORD_COUNT, 1), "train.validate_every": 0}
    microbatch = sum(task.batch for task in base.tasks.values()) // base.train.accumulate
    strong, weak = {}, {}
    for count in counts:
        partitions = math.gcd(max(count // microbatch, 1), count, base.data.patch[0])
        overrides = common | {"train.spatial_partitions": partitions}
        strong[f"strong{count}"] = Arm(options.base, overrides, count, "strong")
        batches = {f"tasks.{name}.batch": count * task.batch for name, task in base.tasks.items()}
        overrides = common | batches | {"train.spatial_partitions": 1}
        weak[f"weak{count}"] = Arm(options.base, overrides, count, "weak")
    return Study(strong | weak, seeds=(0, 1, 2), axis="devices")
