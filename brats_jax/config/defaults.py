"""What config files start from: the default settings, as mutable `ConfigDict`s."""

from typing import Any

from ml_collections import ConfigDict

from brats_jax.config.schema import Plugin, dump_section
from brats_jax.config.settings import Settings
from brats_jax.config.train_settings import TaskSettings


def base_config() -> ConfigDict:
    """Returns the default config, to which a config file must add a model and a task."""
    config = to_config_dict(Settings(model=Plugin(name=""), tasks={}))
    config.model = {}
    return config


def to_config_dict(settings: Settings) -> ConfigDict:
    """Returns `settings` as a ConfigDict, in which a spacing or a schedule can change its type."""
    values = dump_section(settings)
    if not settings.optimizer.schedule.options:
        values["optimizer"]["schedule"] = settings.optimizer.schedule.name
    untyped = {name: ConfigDict(values[name], type_safe=False) for name in ("data", "optimizer")}
    return ConfigDict(values | untyped)


def task(**values: Any) -> ConfigDict:
    """Returns one entry of `config.tasks`: the defaults of `TaskSettings`, updated by `values`."""
    return ConfigDict(dump_section(TaskSettings()) | values)
