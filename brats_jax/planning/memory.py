"""A memory estimate, and the overrides that would make a config fit."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from brats_jax.config.settings import Settings
from brats_jax.planning.adaptation import format_overrides

METHOD = (
    "The state and the pool are counted from their shapes. The activations are the peak of the "
    "live arrays in the traced step, with element-wise operations fused. Nothing was compiled."
)
# The only statement of the estimate's error. `experiments/speed/memory_peaks.py` measures it.
MEASURED_ERROR = (
    "On a CPU it was from 17% below to 11% above the measured peaks of four runs, of 3 to 4.6 GB, "
    "to which two of its constants were fitted. It has not been compared with a GPU's or TPU's."
)
MIN_POOL_SIZE = 4
MAX_PARTITION_COUNT = 16

Overrides = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class MemoryEstimate:
    """The bytes that one accelerator holds at the peak of a run, or on a CPU the whole process.

    Attributes:
      state: The weights, the optimiser's state, the gradients and the copies of these.
      activations: Of a training step or of validation, whichever needs more.
      pool: The cases of `data.pool`, and the input that is queued.
      runtime: The kernels' workspace. On a CPU, also Python, JAX and the compiler.
      capacity: What JAX can allocate.
      is_pool_refused: Whether the pool exceeds the part of `capacity` that `train` gives it.
    """

    state: int
    activations: int
    pool: int
    runtime: int
    capacity: int
    is_pool_refused: bool = False

    @property
    def parts(self) -> dict[str, int]:
        """The bytes of each part, by name."""
        return {name: getattr(self, name) for name in ("state", "activations", "pool", "runtime")}

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.total <= self.capacity and not self.is_pool_refused

    def format_text(self) -> str:
        """Returns the total and its parts, as in "3.1 GB (state 0.9, activations 2, ...)"."""
        parts = ", ".join(f"{name} {count / 1e9:.2f}" for name, count in self.parts.items())
        return f"{self.total / 1e9:.2f} GB ({parts})"


class Remedy(NamedTuple):
    """Overrides by dotted key, with which a config fits on `device_count` devices."""

    overrides: Overrides
    device_count: int
    device_memory_bytes: int = 0


Estimator = Callable[[Overrides, int], MemoryEstimate]  # Takes overrides and a device count.


def find_remedies(
    settings: Settings, device_count: int, pool_size: int, estimate: Estimator
) -> list[Remedy]:
    """Returns each smallest change of one key with which `settings` fit, by `estimate`.

    `pool_size` is the number of cases in the pool now. If no single key suffices on
    `device_count` devices, a combination that does comes first.
    """

    def fits(remedy: Remedy) -> bool:
        return estimate(remedy.overrides, remedy.device_count).fits

    def merge_remedies(first: Remedy, second: Remedy) -> Remedy:
        count = max(first.device_count, second.device_count)
        return Remedy(first.overrides | second.overrides, count)

    def find_first_fit(candidates: Sequence[Remedy]) -> list[Remedy]:
        if not (candidates and fits(candidates[-1])):
            return []
        return [candidates[bisect.bisect(candidates, False, hi=len(candidates) - 1, key=fits)]]

    def find_combination(candidate_lists: Sequence[Sequence[Remedy]]) -> list[Remedy]:
        combined = Remedy({}, device_count)
        for candidates in filter(None, candidate_lists):
            merged = [merge_remedies(combined, candidate) for candidate in candidates]
            for overrides, count, _ in find_first_fit(merged):
                for key in combined.overrides:  # The last change can make an earlier one redundant.
                    others = {name: value for name, value in overrides.items() if name != key}
                    overrides = others if fits(Remedy(others, count)) else overrides
                return [Remedy(overrides, count)] if len(overrides) > 1 else []
            combined = merged[-1]
        return []

    candidate_lists = _list_candidates(settings, device_count, pool_size)
    remedies = [remedy for candidates in candidate_lists for remedy in find_first_fit(candidates)]
    if all(remedy.device_count != device_count for remedy in remedies):
        remedies = find_combination(candidate_lists) + remedies
    return [
        Remedy(overrides, count, estimate(overrides, count).total)
        for overrides, count, _ in remedies
    ]


def format_remedies(remedies: Sequence[Remedy], device_count: int) -> str:
    """Returns `remedies` as lines of flags, for a run that now has `device_count` devices."""
    if not remedies:
        return (
            "No train.remat, train.accumulate, train.spatial_partitions or data.pool makes it fit. "
            "Lower data.patch or the model's width, or choose a device with more memory."
        )
    lines = ["Each of these would fit:"]
    for overrides, count, total in remedies:
        devices = "" if count == device_count else f", on {count} devices"
        lines.append(f"  {format_overrides(overrides)}  # {total / 1e9:.2f} GB{devices}")
    return "\n".join(lines)


def _list_candidates(settings: Settings, device_count: int, pool_size: int) -> list[list[Remedy]]:
    """Returns each key's changes, in the order of decreasing memory."""
    train, patch = settings.train, settings.data.patch
    batch_gcd = settings.microbatch_gcd * train.accumulate
    pool_sizes = (pool_size >> shift for shift in range(1, pool_size.bit_length()))
    is_tile_larger = math.prod(settings.predict.tile) > math.prod(patch)
    values: dict[str, list[Any]] = {
        "train.remat": [True] * (not train.remat),
        "train.accumulate": [
            n for n in range(train.accumulate + 1, batch_gcd + 1) if batch_gcd % n == 0
        ],
        "data.pool": [size for size in pool_sizes if size >= MIN_POOL_SIZE],
        "predict.tile": [patch] * (is_tile_larger and not settings.predict.output_size),
    }
    candidates = [[Remedy({key: v}, device_count) for v in values[key]] for key in values]

    # Only devices that have no sample of their own can take a part of another's patch.
    microbatch_size = sum(task.batch for task in settings.tasks.values()) // train.accumulate
    replica_count = min(device_count // train.spatial_partitions, microbatch_size)
    partitions = [
        Remedy({"train.spatial_partitions": k}, k * max(replica_count, -(-device_count // k)))
        for k in (2**n for n in range(1, MAX_PARTITION_COUNT.bit_length()))
        if k > train.spatial_partitions and patch[0] % k == 0
    ]
    return [*candidates, partitions]
