"""The FLOPs of a training step, and the fraction of the devices' peak that a run reaches."""

import functools

import jax

from brats_jax.models.network import Variables
from brats_jax.planning import counting
from brats_jax.planning.devices import find_accelerator
from brats_jax.runs.metrics import MetricsRecord
from brats_jax.train.objective import DEVICE_AXIS
from brats_jax.train.phases import Phase
from brats_jax.train.plan import TrainingPlan


def count_step_flops(plan: TrainingPlan, phase: Phase, variables: Variables | None = None) -> int:
    """Returns the model FLOPs of one step of `phase` over all devices, forward and backward.

    Padding and recomputation do not count. `variables`, or their shapes, save a trace.
    """
    sizes = {task.name: task.settings.batch // phase.microbatch_count for task in phase.tasks}
    rows, batch_size = dict[str, tuple[int, int]](), 0
    for task in phase.tasks:  # A head also runs on the rows of the tasks that it shares with.
        starts = [rows[source][0] for source in task.settings.source_tasks if source in rows]
        rows[task.name] = min(starts, default=batch_size), batch_size + sizes[task.name]
        batch_size += sizes[task.name]
    forward_flops = counting.count_flops(
        plan.network,
        plan.settings.data.patch,
        batch_size=batch_size,
        training_rows=rows,
        axis_name=DEVICE_AXIS,
        variables=variables,
    )
    return counting.TRAINING_FLOP_RATIO * phase.microbatch_count * forward_flops


class UtilisationMeter:
    """Turns the throughput of `phase` into FLOP rates. It counts at the first call, not before."""

    def __init__(self, plan: TrainingPlan, phase: Phase, variables: Variables) -> None:
        self._plan, self._phase = plan, phase
        self._shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), variables)

    def get_metrics(self, samples_per_second: float) -> MetricsRecord:
        """Returns the counts, `tflops_per_device` and, if the device's peak is known, `mfu`."""
        flops_per_second = self._flops_per_step * samples_per_second / self._phase.batch_size
        tflops_per_device = flops_per_second / jax.device_count() / 1e12
        metrics = {
            "parameter_count": counting.count_parameters(self._shapes),
            "flops_per_step": self._flops_per_step,
            "tflops_per_device": tflops_per_device,
        }
        if device := find_accelerator(jax.local_devices()[0].device_kind):
            metrics["mfu"] = tflops_per_device / device.get_peak_tflops(self._plan.network.dtype)
        return metrics

    @functools.cached_property
    def _flops_per_step(self) -> int:
        return count_step_flops(self._plan, self._phase, self._shapes)


def describe_utilisation(record: MetricsRecord) -> list[str]:
    """Returns a sentence on the counts and rates in `record`, or none if it predates them."""
    if "flops_per_step" not in record:
        return []
    mfu = f", {record['mfu']:.1%} of its peak" if "mfu" in record else ""
    return [
        f"The model has {record['parameter_count']:,} parameters. A step takes "
        f"{counting.format_flops(record['flops_per_step'])}, and each device last ran at "
        f"{counting.format_flops(1e12 * record['tflops_per_device'])}/s{mfu}."
    ]
