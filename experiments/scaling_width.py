"""Error against the network's width. A wider one gets fewer steps, so the FLOPs are equal."""

from brats_jax.config.settings import Settings
from brats_jax.config.studies import Arm, ScalingOptions, Study
from brats_jax.errors import UserError
from brats_jax.labels import RELEASES
from brats_jax.models.network import build_network
from brats_jax.planning.counting import measure_model

WIDTH_FACTORS = 0.5, 0.75, 1, 1.5, 2
WIDTH_OPTIONS = "width", "widest", "fusing_width"


def get_study(preset: str, options: ScalingOptions) -> Study:
    base = options.load_settings(preset)
    if "width" not in (model := base.model.options):
        raise UserError(f"{options.base} sets no model.width, so this study cannot vary it.")
    widths = options.values or [max(round(factor * model["width"]), 1) for factor in WIDTH_FACTORS]
    total_flops, arms = base.train.steps * count_flops(base), {}
    for width in widths:
        overrides = {
            f"model.{key}": max(round(model[key] * width / model["width"]), 1)
            for key in WIDTH_OPTIONS
            if key in model
        }
        steps = max(round(total_flops / count_flops(options.load_settings(preset, overrides))), 1)
        # Otherwise a longer run would select its best weights from more validations.
        overrides |= {"train.steps": steps, "train.validate_every": 0, "train.patience": 0}
        arms[f"width{width}"] = Arm(options.base, overrides)
    return Study(arms, seeds=(0, 1, 2), primary="dice", axis="width")


def count_flops(settings: Settings) -> int:
    network = build_network(settings.model, settings.targets, RELEASES["2021"].scheme, "float32")
    return measure_model(network, settings.data.patch).forward_flops
