"""The recommended network, optimiser and loss. Each arm changes one thing in `plain`."""

from brats_jax.config import load_config
from brats_jax.config.studies import Arm, Study


def get_study(preset: str) -> Study:
    config = load_config(f"recommended:{preset}")
    multiple = 2**config.model.levels
    small_patch = tuple(max(multiple, n * 3 // 4 // multiple * multiple) for n in config.data.patch)
    softmax = {"tasks.main.target": "tissues"}
    changes = {
        "plain": {},
        "recommended": {"model.deep_supervision": True},
        "adam": {"optimizer.name": "adam"},
        "dice_bce": softmax | {"tasks.main.loss": "dice_bce"},
        "hl1": softmax | {"tasks.main.loss": "hl1"},
        "all_sequences": {"augment.drop_sequences": 0.0},
        "unfolded": {"model.folded": False, "data.patch": tuple(n // 2 for n in config.data.patch)},
        "small_patches": {
            "data.patch": small_patch,
            "tasks.main.batch": 2 * config.tasks.main.batch,
        },
    }
    common = {"data.folds": 2, "predict.postprocess": "none", "model.deep_supervision": False}
    if preset == "quick":  # There are 32 runs.
        common["train.steps"] = 300
    return Study(
        arms={name: Arm("recommended", common | change) for name, change in changes.items()},
        seeds=(0, 1),
        folds=(0, 1),
        baseline="plain",
        primary="dice",
    )
