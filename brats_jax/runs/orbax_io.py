"""Orbax, configured to work in one process and to commit `info.json` with each checkpoint.

Importing Orbax takes seconds, so `checkpoints.py` imports this module at the first save or restore.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp

from brats_jax.runtime import distributed

ITEM_NAME = "arrays"


class _FinalisingHandler(ocp.PyTreeCheckpointHandler):
    """Calls `on_written` with the item's directory, before Orbax commits the step."""

    def __init__(self, on_written: Callable[[Path], None]) -> None:
        super().__init__(multiprocessing_options=_get_process_options())
        self._on_written = on_written

    def finalize(self, directory: Any) -> None:
        super().finalize(directory)
        self._on_written(Path(directory))


def save_arrays(
    directory: Path,
    step: int,
    arrays: Mapping[str, np.ndarray],
    max_to_keep: int,
    on_written: Callable[[Path], None],
) -> None:
    """Commits `arrays` as `directory/step`, then deletes all but the last `max_to_keep` steps.

    `on_written` gets the arrays' temporary directory. What it writes beside that is committed too.
    """
    options = ocp.CheckpointManagerOptions(
        max_to_keep=max_to_keep,
        create=False,  # Orbax requires this of a subset of the processes.
        cleanup_tmp_directories=True,
        save_root_metadata=False,
        lightweight_initialize=True,  # A corrupt older step must not prevent a save.
        # The caller's thread waits, since Orbax has no callback after the commit, for an upload.
        enable_async_checkpointing=False,
        multiprocessing_options=_get_process_options(),
        # The steps of formats 1 and 2 have no commit marker.
        atomicity_options=ocp.options.AtomicityOptions(allow_legacy_atomic_rename=True),
    )
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    registry.add(ITEM_NAME, ocp.args.PyTreeSave, _FinalisingHandler(on_written))
    items = ocp.args.Composite(**{ITEM_NAME: ocp.args.PyTreeSave(arrays)})
    directory.mkdir(parents=True, exist_ok=True)
    with ocp.CheckpointManager(directory.resolve(), options=options, handler_registry=registry) as (
        manager
    ):
        if step in manager.all_steps():
            manager.delete(step)
        manager.save(step, args=items, force=True)


def restore_arrays(step_directory: Path) -> dict[str, np.ndarray]:
    """Returns the arrays in `step_directory`, by name."""
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=_get_process_options())
    with ocp.Checkpointer(handler, multiprocessing_options=_get_process_options()) as checkpointer:
        restored = checkpointer.restore(step_directory.resolve() / ITEM_NAME)
    return {name: np.asarray(array) for name, array in restored.items()}


def _get_process_options() -> ocp.options.MultiprocessingOptions:
    index = distributed.get_process_index()
    return ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
