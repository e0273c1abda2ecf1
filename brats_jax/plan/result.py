"""What `plan` finds, as text and as JSON."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from brats_jax.config.data_settings import format_spacing
from brats_jax.planning import memory
from brats_jax.planning.adaptation import format_overrides
from brats_jax.planning.counting import format_flops
from brats_jax.planning.devices import Target
from brats_jax.planning.fingerprint import INTENSITY_PERCENTILES, Fingerprint
from brats_jax.planning.memory import MemoryEstimate, Overrides, Remedy
from brats_jax.reporting.tables import Table


@dataclasses.dataclass(frozen=True, repr=False)
class PlanResult:
    """The size of a run. With data, it is that of the config with `suggested_overrides`.

    Attributes:
      flops_per_step: Of the costliest phase, forward and backward, over all devices.
      memory: The estimate by part.
      remedies: If it does not fit, the overrides and device counts with which it would.
      suggested_overrides: Values by dotted config key. None without data.
      data: The spacings, sizes, intensities and label frequencies. None without data.
      notes: What the figures assume, and any idle devices.
    """

    parameter_count: int
    flops_per_step: int
    target: Target
    memory: MemoryEstimate
    remedies: Sequence[Remedy]
    suggested_overrides: Overrides | None = None
    data: dict[str, Any] | None = None
    notes: Sequence[str] = ()

    @property
    def device_memory_bytes(self) -> int:
        """The estimated peak on each accelerator, or on a CPU that of the process."""
        return self.memory.total

    @property
    def fits(self) -> bool:
        """Whether the run fits in the memory of `target`."""
        return self.memory.fits

    def to_json(self) -> dict[str, Any]:
        """Returns what `--output` writes."""
        suggestions = {"suggested_overrides": self.suggested_overrides, "data": self.data}
        return {
            "parameter_count": self.parameter_count,
            "flops_per_step": self.flops_per_step,
            "device_memory_bytes": self.device_memory_bytes,
            "fits": self.fits,
            "device": self.target.name,
            "device_count": self.target.device_count,
            "device_capacity_bytes": self.memory.capacity,
            "memory_bytes": self.memory.parts,
            "remedies": [remedy._asdict() for remedy in self.remedies],
            **(suggestions if self.data else {}),
            "method": f"{memory.METHOD} {memory.MEASURED_ERROR}",
        }

    def format_text(self) -> str:
        """Returns what the command prints."""
        paragraphs = _format_data(self.data) if self.data else []
        if self.suggested_overrides:
            paragraphs.append(
                "Suggested flags for train, which the figures below include:\n"
                f"  {format_overrides(self.suggested_overrides)}"
            )
        is_shared = self.target.platform.shares_memory
        sizes = [*self.memory.parts.items(), ("total", self.memory.total)]
        rows = [[f"  {name}", f"{count / 1e9:.2f} GB"] for name, count in sizes]
        paragraphs += [
            f"{self.parameter_count:,} parameters; {format_flops(self.flops_per_step)} a step",
            Table(["Memory", "of the process" if is_shared else "per device"], rows).format_text(),
            self._format_verdict(),
            "\n".join([*self.notes, memory.METHOD, memory.MEASURED_ERROR]),
        ]
        return "\n\n".join(paragraphs)

    __repr__ = format_text

    def _format_verdict(self) -> str:
        devices = (
            f"{self.target.device_count} x {self.target.name}, where JAX can allocate "
            f"{self.memory.capacity / 1e9:.1f} GB."
        )
        if self.fits:
            return f"It fits on {devices}"
        cause = " The pool may take only a third of that." * self.memory.is_pool_refused
        advice = memory.format_remedies(self.remedies, self.target.device_count)
        return f"It does not fit on {devices}{cause}\n{advice}"


def summarise_data(fingerprint: Fingerprint) -> dict[str, Any]:
    """Returns the JSON value of `fingerprint`. Axes are (depth, height, width)."""

    def summarise_axes(values: np.ndarray) -> dict[str, list[float]]:
        quantiles = np.quantile(values, [0, 0.5, 1], axis=0).round(4).tolist()
        return dict(zip(("min", "median", "max"), quantiles, strict=True))

    cases = fingerprint.statistics
    intensities: dict[str, list[list[float]]] = {}
    fractions: dict[str, list[float]] = {}
    for case in cases:
        for sequence, percentiles in case.intensities.items():
            intensities.setdefault(sequence, []).append(percentiles)
        for label, fraction in case.label_fractions.items():
            fractions.setdefault(label, []).append(fraction)
    return {
        "case_count": len(fingerprint.cases),
        "read_case_count": len(cases),
        "spacing_mm": summarise_axes(fingerprint.spacings),
        "cropped_shape": summarise_axes(np.array([case.shape for case in cases])),
        "intensities": {name: np.median(x, axis=0).tolist() for name, x in intensities.items()},
        "labels": {
            label: {"fraction": math.fsum(x) / len(cases), "case_count": sum(map(bool, x))}
            for label, x in fractions.items()
        },
    }


def _format_data(data: dict[str, Any]) -> list[str]:
    count, read_count = data["case_count"], data["read_case_count"]
    spacings = map(format_spacing, data["spacing_mm"].values())
    shapes = ("x".join(f"{n:.0f}" for n in shape) for shape in data["cropped_shape"].values())
    grids = [["spacing", *spacings], ["shape after cropping", *shapes]]
    intensities = [[name, *(f"{v:.4g}" for v in x)] for name, x in data["intensities"].items()]
    labels = [
        [name, f"{label['fraction']:.3%}", f"{label['case_count']} of {read_count}"]
        for name, label in data["labels"].items()
    ]
    percentiles = [f"{percentile}%" for percentile in INTENSITY_PERCENTILES]
    tables = [
        Table(["Depth x height x width", *data["spacing_mm"]], grids),
        Table(["Labelled voxels' intensity", *percentiles], intensities),
        Table(["Label", "of the crop", "cases"], labels),
    ]
    sample = f", of which {read_count} were read" if read_count < count else ""
    return [f"{count} labelled cases{sample}.", *(table.format_text() for table in tables)]
