"""Steps to a target Dice against the batch size, with the learning rate scaled.

The rate is constant after its warm-up, so that a step count does not depend on the run's length.
"""

from brats_jax.config.studies import Arm, ScalingOptions, Study

BATCH_FACTORS = 0.5, 1, 2, 4
VALIDATION_COUNT = 10


def get_study(preset: str, options: ScalingOptions) -> Study:
    base = options.load_settings(preset)
    base_batch, arms = sum(task.batch for task in base.tasks.values()), {}
    interval = max(base.train.steps // VALIDATION_COUNT, 1)
    common = {"optimizer.schedule": "constant", "train.patience": 0}
    common["train.validate_every"] = options.overrides.get("train.validate_every", interval)
    for factor in [value / base_batch for value in options.values] or BATCH_FACTORS:
        accumulate = base.train.accumulate
        batches = {
            f"tasks.{name}.batch": accumulate * max(round(factor * task.batch / accumulate), 1)
            for name, task in base.tasks.items()
        }
        batch = sum(batches.values())
        # The usual rules: linear for SGD, and the square root for adaptive optimisers.
        exponent = 1 if base.optimizer.name == "sgd" else 0.5
        rate = base.optimizer.learning_rate * (batch / base_batch) ** exponent
        arms[f"batch{batch}"] = Arm(options.base, common | batches | {"optimizer.rate": rate})
    return Study(arms, seeds=(0, 1, 2), primary="dice", axis="batch")
