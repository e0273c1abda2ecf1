"""Describes the compute that is spent on padding when a batch does not divide over the devices."""

from collections.abc import Sequence

from brats_jax.train.phases import Phase


def describe_padding(phases: Sequence[Phase], device_count: int) -> str | None:
    """Returns a message on the padding of the longest of `phases` on `device_count` devices.

    It suggests batch sizes that fill the same rows. Without padding, the result is None.
    """
    phase = max(phases, key=lambda phase: len(phase.steps))
    if not (padding := phase.count_padding(device_count)):
        return None
    row_count, task_indices = phase.batch_size + padding, phase.get_batch_indices(device_count)
    _, *stops = *(r.start for r in task_indices.values()), row_count // phase.microbatch_count
    flags = [
        f"--config.tasks.{name}.batch={(stop - indices.start) * phase.microbatch_count}"
        for (name, indices), stop in zip(task_indices.items(), stops, strict=True)
        if stop > indices.stop
    ]
    counts = range(phase.partition_count, device_count, phase.partition_count)
    unpadded_count = max(n for n in counts if not phase.count_padding(n))
    return (
        f"On {device_count} devices, {padding} of a step's {row_count} rows "
        f"({padding / row_count:.0%}) are padding. This batch fits {unpadded_count} of them. A new "
        f"run could fill all {device_count} with {' '.join(flags)}, which changes what it learns."
    )
