"""Error against the number of training cases, in nested subsets of whole patients."""

from brats_jax.config.studies import Arm, ScalingOptions, Study

MAX_HALVINGS = 5
MIN_CASE_COUNT = 4


def get_study(preset: str, options: ScalingOptions) -> Study:
    counts = options.values
    if not counts:
        total = options.count_training_cases(options.load_settings(preset).data.folds)
        halvings = [max(total >> shift, 1) for shift in range(MAX_HALVINGS + 1)]
        counts = sorted({*halvings[:3], *(n for n in halvings if n >= MIN_CASE_COUNT)})
    arms = {f"cases{n}": Arm(options.base, {"data.max_train_cases": n}) for n in counts}
    return Study(arms, seeds=(0, 1, 2), baseline=list(arms)[-1], primary="dice", axis="cases")
