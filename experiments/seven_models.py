"""Zhou et al. (2018): seven models and their ensemble. Published on BraTS 2018's validation set.

The figures for single models are from the authors' companion paper, on other cases.
"""

from brats_jax.config.studies import Arm, Study

MODELS = (
    *("mcnet", "mcnet_dense", "mcnet_multiscale"),
    *("omnet", "omnet_se", "omnet_deeper", "omnet_deeper_se"),
)


def get_study(preset: str) -> Study:
    return Study(
        arms={name: Arm(name) for name in MODELS},
        ensembles={"ensemble": MODELS},
        baseline="mcnet",
        primary="dice",
        published={
            "mcnet": (0.9108, 0.7911, 0.7953),
            "omnet": (0.9110, 0.7987, 0.8087),
            "omnet_se": (0.9103, 0.8020, 0.8072),
            "ensemble": (0.9095, 0.8651, 0.8136),
        },
    )
