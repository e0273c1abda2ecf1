"""Huang et al. (2021): do recall terms trade PPV for sensitivity? Published on BraTS 2015."""

from brats_jax.config.studies import Arm, Study


def get_study(preset: str) -> Study:
    # Twelve quick runs should fit in an hour on two cores.
    shorter = {"train.steps": 300, "predict.postprocess": "none"} if preset == "quick" else {}
    return Study(
        arms={
            loss: Arm("fen_msffn", {"tasks.main.loss": loss, **shorter})
            for loss in ("cross_entropy", "combined_dice", "hl1", "hl2")
        },
        seeds=(0, 1, 2),
        metrics=("dice", "sensitivity", "ppv"),
        baseline={"hl1": "cross_entropy", "hl2": "combined_dice"},  # Each without its recall terms.
        primary="sensitivity",
        published={"cross_entropy": (0.85, 0.67, 0.59), "combined_dice": (0.85, 0.69, 0.59)},
    )
