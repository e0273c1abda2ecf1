"""Huang et al. (2021): five models on five splits, and their ensemble. Published on BraTS 2015.

Between them the five train on all of --data, so the ensemble is scored on --val_data.
"""

from brats_jax.config.studies import Arm, Study


def get_study(preset: str) -> Study:
    return Study(
        arms={"fen_msffn": Arm("fen_msffn")},
        folds=range(5),
        ensembles={"ensemble": ["fen_msffn"]},
        published={"ensemble": (0.86, 0.73, 0.61)},
    )
