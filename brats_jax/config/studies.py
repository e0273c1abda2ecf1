"""What a study file describes: a grid of configs, seeds and folds."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from brats_jax.config.loading import call_getter, find_file, load_settings, split_preset
from brats_jax.config.plugins import load_object
from brats_jax.config.settings import Settings
from brats_jax.errors import UserError, make_unknown_name_error

Axis = Literal["cases", "width", "batch", "devices"]


class Arm(NamedTuple):
    """One method: a config as `train` takes it, and overrides with dotted keys.

    Attributes:
      device_count: How many of the machine's devices it trains on. 0 leaves that to the study.
      series: Its curve in a scaling study that has several.
    """

    config: str
    overrides: Mapping[str, Any] = {}
    device_count: int = 0
    series: str = ""


@dataclasses.dataclass(frozen=True)
class ScalingOptions:
    """The flags of `study` that `get_study(preset, options)` gets.

    Attributes:
      base: The config that every arm modifies, as `CONFIG[:PRESET]`.
      values: The values along the study's axis. If empty, the study chooses them.
      overrides: The command's `--config.KEY` flags, by dotted key.
      count_training_cases: Returns how many cases a run can train on, given `data.folds`.
    """

    base: str = "recommended"
    values: Sequence[int] = ()
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    count_training_cases: Callable[[int], int] = lambda _: 1000

    def load_settings(self, preset: str, overrides: Mapping[str, Any] = {}) -> Settings:
        """Returns `base` with the command's overrides, and then with `overrides`."""
        return load_settings(self.base, {**self.overrides, **overrides}, preset)


@dataclasses.dataclass(frozen=True)
class Study:
    """Every arm is trained with every seed on every fold.

    Attributes:
      arms: The methods, by name.
      seeds: One for each replicate. With only one, a difference between arms may be chance.
      folds: Folds of `--data` to hold out. Without any, `--val_data` or fold 0 validates.
      ensembles: For each name, its arms. With `--val_data`, all their folds are members.
      published: For an arm or ensemble, the published Dice of each region, to print beside ours.
      metrics: The metrics whose differences are shown. A user's own is `file.py:function`.
      baseline: If set, arms are compared only with this one. A dict gives each arm its own.
      primary: A metric, as in "dice" for the regions' mean or "dice:TC". If set, it alone is
        tested, and the other differences are exploratory.
      display_names: What the LaTeX table and the figures call an arm or a metric. Maths goes
        between dollar signs.
      axis: What a scaling study varies, and fits a curve against. Its arms' overrides take
        precedence over the command's.
    """

    arms: Mapping[str, Arm]
    seeds: Sequence[int] = (0,)
    folds: Sequence[int] = ()
    ensembles: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    published: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    metrics: Sequence[str] = ("dice",)
    baseline: str | Mapping[str, str] | None = None
    primary: str | None = None
    display_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    axis: Axis | None = None

    def __post_init__(self) -> None:
        if not (self.arms and all(isinstance(arm, Arm) for arm in self.arms.values())):
            raise UserError(f'arms must be like {{"mine": Arm("omnet")}}; got {self.arms!r}.')
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise UserError(f"seeds must be one or more distinct integers; got {self.seeds!r}.")
        if len(set(self.folds)) < len(self.folds):
            raise UserError(f"folds must be distinct; got {self.folds!r}.")
        if not isinstance(self.primary, str | None):
            raise UserError(f"primary must name one primary metric; got {self.primary!r}.")
        if not isinstance(self.baseline, str | Mapping | None):
            raise UserError(f"baseline must be a name or a dict; got {self.baseline!r}.")
        texts = self.display_names.values() if isinstance(self.display_names, Mapping) else [None]
        if not all(isinstance(text, str) for text in texts):
            raise UserError(
                f'display_names must be like {{"arm": "Text"}}; got {self.display_names!r}.'
            )
        if self.axis not in (None, *get_args(Axis)):
            raise make_unknown_name_error("axis", self.axis, get_args(Axis))
        self._validate_names()

    def _validate_names(self) -> None:
        names = [*self.arms, *self.ensembles]
        for name in names:
            if not re.fullmatch(r"\w[\w.+-]*", name) or names.count(name) > 1:
                raise UserError(
                    f"The arm or ensemble {name!r} names a directory, so it must be unique, "
                    "and consist of letters, digits and the characters _.+-"
                )
        members = {arm for arms in self.ensembles.values() for arm in arms}
        if unknown_arms := members - set(self.arms):
            raise make_unknown_name_error("arm", min(unknown_arms), self.arms)
        pairs = self.baseline if isinstance(self.baseline, Mapping) else {None: self.baseline}
        if unknown_names := {*pairs, *pairs.values()} - {None, *names}:
            raise make_unknown_name_error("arm", unknown_names.pop(), names)


def load_study(spec: str, preset: str, options: ScalingOptions | None = None) -> tuple[Study, str]:
    """Returns the study `spec`, `file.py[:preset]` or `shipped_name[:preset]`, and its preset.

    `preset` is used if `spec` names none. A `get_study` with a parameter `options` gets those.
    """
    name, preset = split_preset(spec, preset)
    path, options = find_file(name, "experiments"), options or ScalingOptions()
    getter = load_object(f"{path}:get_study")
    if callable(getter) and "options" in inspect.signature(getter).parameters:
        return call_getter(path, "get_study", preset, Study, options=options), preset
    if options.values or options.base != ScalingOptions.base:
        raise UserError(f"--base and --values are for scaling studies, and {name} takes neither.")
    return call_getter(path, "get_study", preset, Study), preset
