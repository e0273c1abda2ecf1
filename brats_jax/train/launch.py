"""Runs `train` in a child process, on settings that the parent has resolved."""

import dataclasses
import tempfile
from pathlib import Path
from typing import NamedTuple

from brats_jax.config.schema import dump_section
from brats_jax.config.settings import Settings
from brats_jax.runs.checkpoints import FORMAT_VERSION
from brats_jax.runs.config_source import ConfigSource
from brats_jax.runtime.storage import write_json
from brats_jax.runtime.subprocesses import Worker, format_flags

LOG_NAME = "log.txt"


class DataSources(NamedTuple):
    """The values of the flags that select the cases."""

    data: str | None
    val_data: str | None = None
    release: str | None = None
    trust_names: bool = False


def train_in_subprocess(
    worker: Worker,
    settings: Settings,
    sources: DataSources,
    run_directory: Path,
    config_source: ConfigSource | None = None,
) -> str | None:
    """Trains or resumes the run in `run_directory`. Returns the cause of a failure, or None.

    The child gets `settings` as a JSON file, so an edit to the config file cannot reach it.
    The run records `config_source`, by which a later release recognises the same command.
    """
    run = {"source": dataclasses.asdict(config_source or ConfigSource())}
    config = {"format_version": FORMAT_VERSION, **dump_section(settings), "run": run}
    run_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="brats-jax-") as directory:
        config_path = Path(directory, "config.json")
        write_json(config_path, config)
        flags = format_flags(config=config_path, workdir=run_directory, **sources._asdict())
        return worker.run_command("train", flags, run_directory / LOG_NAME)
