"""The recommended recipe with each ingredient removed. docs/recipe.md has the results."""

from brats_jax.config import load_config
from brats_jax.config.studies import Arm, Study


def get_study(preset: str) -> Study:
    artefacts = load_config(f"recommended:{preset}").augment.extra.to_dict()
    enhancement = {"enhancement": artefacts.pop("enhancement")}
    changes = {
        "recommended": {},
        "no_enhancement": {"augment.extra": artefacts},
        "no_artefacts": {"augment.extra": enhancement},
        "no_warping": {"augment.rotation": 0.0, "augment.zoom": 0.0},
        "no_pasting": {"augment.paste": 0.0},
        "no_dropped_sequences": {"augment.drop_sequences": 0.0},
        "no_lesion_sampling": {"tasks.main.centres": {"brain": 0.5, "tumour": 0.25, "core": 0.25}},
        "no_sigmoids": {"tasks.main.target": "tissues", "tasks.main.loss": "dice_ce"},
        "no_deep_supervision": {"model.deep_supervision": False},
        "no_muon": {"optimizer.name": "adam"},
    }
    return Study(
        arms={name: Arm("recommended", overrides) for name, overrides in changes.items()},
        seeds=(0, 1, 2),
        metrics=("dice", "lesion_dice"),
        baseline="recommended",
        primary="dice",
    )
