"""Five published losses against `dice_bce`, in the recommended recipe. Add your own as an arm."""

from brats_jax.config.studies import Arm, Study

DISPLAY_NAMES = {
    "dice_bce": "Dice + BCE",
    "cc_dice_ce": "CC-DiceCE",
    "dice_ace": "Dice + mL1-ACE",
    "soft_dice": r"$\mathrm{DML}_1$ + BCE",
    "nacl": "NACL",
    "hausdorff": r"Dice + $\mathrm{HD}_\mathrm{DT}$",
}


def get_study(preset: str) -> Study:
    # Post-processing would remove the small components in which these losses differ.
    common = {"predict.postprocess": "none"}
    return Study(
        arms={
            loss: Arm("recommended", common | {"tasks.main.loss": loss}) for loss in DISPLAY_NAMES
        },
        seeds=(0, 1, 2),
        metrics=("dice", "lesion_dice", "hd95", "ece", "ace"),
        baseline="dice_bce",
        primary="dice",
        display_names=DISPLAY_NAMES,
    )
