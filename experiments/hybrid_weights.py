"""Huang et al. (2021): the hybrid losses, with the core's recall at other weights."""

from brats_jax.config.studies import Arm, Study


def get_study(preset: str) -> Study:
    choices = {
        f"{loss}-core{weight}": (loss, weight)
        for loss, published_weight in [("hl1", 1.0), ("hl2", 1.3)]
        for weight in (0.0, published_weight / 2, published_weight, published_weight * 2)
    }
    return Study(
        arms={
            name: Arm(
                "fen_msffn", {"tasks.main.loss": loss, "tasks.main.loss.recall_tc.weight": weight}
            )
            for name, (loss, weight) in choices.items()
        },
        seeds=(0, 1, 2),
        metrics=("dice", "sensitivity", "ppv"),
        baseline={name: f"{loss}-core0.0" for name, (loss, weight) in choices.items() if weight},
        primary="dice:TC",
    )
