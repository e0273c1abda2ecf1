"""A restart appends to TensorBoard's events, and supersedes those after its checkpoint."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from brats_jax.runs.metrics import open_metrics_log


def test_restart_keeps_earlier_events(tmp_path):
    def log_steps(steps, loss):
        with open_metrics_log(tmp_path, steps.start - 1) as append_record:
            for step in steps:
                append_record({"step": step, "time": 100 * step, "loss": loss})

    log_steps(range(1, 101), 1.0)
    (first_file,) = (tmp_path / "tensorboard").iterdir()
    content = first_file.read_bytes()
    log_steps(range(91, 96), 2.0)

    (second_file,) = set(first_file.parent.iterdir()) - {first_file}
    assert first_file.read_bytes() == content
    assert second_file.stat().st_size < len(content) / 5
    events = EventAccumulator(str(first_file.parent)).Reload().Scalars("loss")
    assert [(e.step, e.value) for e in events] == [(n, 1 + (n > 90)) for n in range(1, 96)]
