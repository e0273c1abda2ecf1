"""The shipped configs of release 0.2.0 that have changed since. They are frozen.

A run of format 1 or 2 does not record its command. `migrations.REVISED` relates its values to
these, and comparing these with the shipped configs gives every later change.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from brats_jax.config.loading import apply_overrides, load_settings
from brats_jax.config.schema import dump_section, parse_section
from brats_jax.config.settings import Settings
from brats_jax.runs.migrations import ARTEFACTS, COMPONENT_THRESHOLDS

Config = dict[str, Any]
_AXES = (0, 1, 2)
_DICE = dict(fn="dice", on="regions", average=True)
_BCE = dict(fn="binary_cross_entropy", on="regions")
_UNET = dict(name="unet", rank=3, deep_supervision=True)
_DEMO = {"data.patch": (32, 32, 32), "train.steps": 300, "train.log_every": 20}

_RECOMMENDED = {
    "model": dict(_UNET, width=64, widest=384, levels=5, folded=True),
    "tasks.main": dict(target="regions", batch=4, centres=dict(brain=0.5, lesions=0.25, core=0.25)),
    "tasks.main.loss": dict(dice=_DICE, binary_cross_entropy=_BCE),
    "data": dict(patch=(128, 128, 128), inside=True, pool=64),
    "augment": dict(flips=_AXES, intensity=0.2, drop_sequences=0.15)
    | dict(rotation=25.0, zoom=0.25, warp_share=0.4, paste=0.15),
    "augment.extra": ARTEFACTS,
    "optimizer": dict(name="muon", rate=2e-3, weight_decay=0.05, warmup=0.03),
    "train": dict(steps=32_000, log_every=100, checkpoint_every=2000, validate_every=8000),
    "predict": dict(tile=(160, 192, 160), overlap=0.25, flips=_AXES),
    "predict.specks": dict(regions=COMPONENT_THRESHOLDS),
}
_RECOMMENDED_QUICK = _RECOMMENDED | {
    "model": dict(_UNET, width=16, widest=64, levels=4, folded=True),
    "data": dict(patch=(64, 64, 64), inside=True, pool=32),
    "optimizer.rate": 1e-2,
    "train": dict(steps=2000, log_every=50, checkpoint_every=500),
    "predict": dict(tile=(96, 192, 160), overlap=0.1, flips=(1, 2)),
}
_NNUNET = {
    "model": dict(_UNET, width=32, widest=320, levels=6, norm="instance"),
    "tasks.main": dict(target="regions", batch=2, centres=dict(brain=2 / 3, tumour=1 / 3)),
    "tasks.main.loss": dict(
        dice=dict(_DICE, weight=16 / 31), binary_cross_entropy=dict(_BCE, weight=16 / 31)
    ),
    "data": dict(patch=(128, 128, 128), inside=True, pool=64),
    "augment": dict(flips=_AXES, rotation=30.0, zoom=0.4, warp_share=0.36, intensity=0.1),
    "augment.extra": dict(
        noise=dict(share=0.1, strength=0.3),
        blur=dict(share=0.2),
        thick_slices=dict(share=0.25, thickest=2),
        gamma=dict(share=0.3),
    ),
    "optimizer": dict(name="sgd", rate=1e-2, momentum=0.99, nesterov=True, clip_norm=12.0)
    | dict(weight_decay=3e-5, schedule="polynomial"),
    "optimizer.decay_on": ("hidden", "output", "scale", "shift", "bias"),
    "train": dict(steps=250_000, log_every=250, checkpoint_every=2500, validate_every=25_000),
    "predict": dict(tile=(128, 128, 128), overlap=0.5, flips=_AXES),
}
_NNUNET_QUICK = _NNUNET | {
    "model": dict(_UNET, width=8, widest=64, levels=4, norm="instance"),
    "data": dict(patch=(48, 48, 48), inside=True, pool=32),
    "train": dict(steps=1200, log_every=50, checkpoint_every=400),
    "predict": dict(tile=(48, 48, 48), overlap=0.25),
}
_OVERRIDES: dict[str, Mapping[str, Any]] = {
    "recommended:full": _RECOMMENDED,
    "recommended:quick": _RECOMMENDED_QUICK,
    "recommended:demo": _RECOMMENDED_QUICK
    | _DEMO
    | {"predict.tile": (64, 96, 80), "predict.flips": ()},
    "nnunet:paper": _NNUNET,
    "nnunet:quick": _NNUNET_QUICK,
    "nnunet:demo": _NNUNET_QUICK | _DEMO | {"predict.tile": (32, 32, 32)},
}


def load_earlier_settings(spec: str) -> Settings:
    """Returns the settings that `spec`, `name:preset`, had in release 0.2.0."""
    empty = parse_section(Settings, {"model": "", "tasks": {"main": {}}})
    return apply_overrides(empty, _OVERRIDES[spec])


def list_earlier_forms(requested: Config, explicit_keys: Collection[str]) -> Iterator[Config]:
    """Yields what `requested` was in release 0.2.0, if it derives from each config in turn.

    A value stays if it is not today's shipped one, or if its dotted key is in `explicit_keys`.
    """

    def revert_value(value: Any, earlier: Any, current: Any, key: str) -> Any:
        if key in explicit_keys:
            return value
        if not all(isinstance(section, dict) for section in (value, earlier, current)):
            return earlier if value == current else value
        reverted = {
            name: revert_value(
                value.get(name, ...),
                earlier.get(name, ...),
                current.get(name, ...),
                f"{key}.{name}".lstrip("."),
            )
            for name in value | earlier
        }
        return {name: item for name, item in reverted.items() if item is not ...}  # Absent keys.

    for spec in _OVERRIDES:
        earlier, current = map(dump_section, (load_earlier_settings(spec), load_settings(spec)))
        yield revert_value(requested, earlier, current, "")
