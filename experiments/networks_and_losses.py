"""Huang et al. (2021): what the network gives, and what the loss gives. Published on BraTS 2015."""

from brats_jax.config.studies import Arm, Study


def get_study(preset: str) -> Study:
    return Study(
        arms={
            f"{network}-{loss}": Arm(network, {"tasks.main.loss": loss})
            for network in ("unet2d", "fen_msffn")
            for loss in ("cross_entropy", "sliced_dice", "combined_dice")
        },
        seeds=(0, 1, 2),
        baseline="unet2d-cross_entropy",
        primary="dice",
        published={
            "unet2d-cross_entropy": (0.84, 0.66, 0.58),
            "fen_msffn-cross_entropy": (0.85, 0.67, 0.59),
            "fen_msffn-combined_dice": (0.85, 0.69, 0.59),
        },
    )
