import dataclasses
import json
import re
from typing import Annotated, Literal

import pytest
from support import STORED_RUN

from brats_jax import cli
from brats_jax.config import load_settings, plugins
from brats_jax.config.loading import apply_overrides, get_shipped_directory, to_json_value
from brats_jax.config.predict_settings import POSTPROCESSING
from brats_jax.config.schema import Plugin, PositiveInt, dump_section, parse_section
from brats_jax.config.settings import Settings
from brats_jax.errors import UserError


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("train.stpes", 5, "Unknown config key 'train.stpes'. Did you mean 'train.steps'?"),
        ("sed", 5, "Did you mean 'seed'?"),
        ("tasks.main.center", {}, "Did you mean 'tasks.main.centres'?"),
        ("train.steps", "5", "train.steps must be a valid integer; got '5'."),
        ("train.steps", True, "train.steps must be a valid integer; got True."),
        ("train.steps", 0, "train.steps must be greater than or equal to 1; got 0."),
        ("seed", 2**31, "seed must be less than 2147483648"),
        ("optimizer.rate", float("inf"), "optimizer.rate must be a finite number; got inf."),
        ("optimizer.rate", True, "optimizer.rate must be a valid number; got True."),
        ("train.remat", "no", "train.remat must be a valid boolean; got 'no'."),
        ("train.precision", "half", "must be 'auto', 'float32' or 'bfloat16'; got 'half'."),
        ("train", 5, "train is a section, with the keys steps, "),
        ("model", {}, "model.name is required"),
        ("data.patch", (8, 8), "data.patch must be three positive integers; got (8, 8)."),
        ("data.fold", "any", "data.fold must be a fold's index, 'all' or None; got 'any'."),
        ("augment.flips", 2, "augment.flips must be a tuple of the axes 0, 1 and 2; got 2."),
        ("predict.flips", (3,), "predict.flips must be a tuple of the axes"),
        ("augment.extra", {"a b": {}}, "letters, digits and underscores; got 'a b'."),
        ("augment.extra", {(1, 2): {}}, "JSON cannot store"),
        ("tasks.main.stop", 0, "tasks.main.start (0.0) must be less than tasks.main.stop (0.0)."),
        ("tasks.main.centres", {"brain": 0}, "tasks.main.centres must have a positive sum"),
        ("tasks.main.loss", {"dice": {"weight": ()}}, "tasks.main.loss.dice.weight must be a"),
        ("predict.keep", (9, 9, 9), "predict.keep ((9, 9, 9)) must fit in predict.tile"),
    ],
)
def test_invalid_value_is_named(key, value, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_settings("fen_msffn", {key: value})


@pytest.mark.parametrize("name", sorted(path.stem for path in get_shipped_directory().glob("*.py")))
def test_shipped_config_round_trips_through_json(name):
    settings = load_settings(name)
    assert (
        parse_section(Settings, to_json_value(json.loads(json.dumps(dump_section(settings)))))
        == settings
    )


def test_stored_config_keeps_its_keys_and_values():
    stored = to_json_value(json.loads((STORED_RUN / "config.json").read_text()))
    del stored["format_version"], stored["run"]
    dumped = dump_section(parse_section(Settings, stored))
    for section in ("model", "data", "augment", "train", "predict"):
        assert {key: dumped[section][key] for key in stored[section]} == stored[section]


def test_undeclared_plugin_keys_are_options():
    overrides = {"optimizer.b2": 0.5, "optimizer.options": 1, "optimizer.schedule": "constant"}
    optimizer = load_settings("fen_msffn", overrides).optimizer
    assert optimizer.options == {"b2": 0.5, "options": 1}
    assert optimizer.schedule == Plugin(name="constant")
    assert dump_section(dataclasses.replace(optimizer, options={"eps": 2}))["eps"] == 2


def test_every_postprocessing_choice_is_a_valid_value():
    settings = load_settings("fen_msffn")
    assert ("auto", *POSTPROCESSING) == cli.POSTPROCESS_CHOICES
    for choice in POSTPROCESSING:
        assert (
            apply_overrides(settings, {"predict.postprocess": choice}).predict.postprocess == choice
        )


def test_only_constrained_plugin_options_are_validated():
    def build(a: PositiveInt = 1, b: Literal["x"] = "x", c: int = 0, d: Annotated[slice, {}] = 0):
        return a, b, c, d

    def call_with(**options):
        return plugins.bind_plugin("model", Plugin(name="m", options=options), {"m": build})()

    assert call_with(a=2, c=None, d=3) == (2, "x", None, 3)
    for name, value in [("a", 0), ("b", "y")]:
        with pytest.raises(UserError, match=f"The option {name} of the model m must be"):
            call_with(**{name: value})


def test_override_flags_are_parsed_as_literals_in_order():
    argv = ["--config.a=0", "--config.b", "1,2", "--config.c", "--config.d={[]}", "--config.a=null"]
    overrides = cli.Parser("train", None, overrides=True).parse_flags(argv).overrides
    assert list(overrides.items()) == [("b", (1, 2)), ("c", True), ("d", "{[]}"), ("a", None)]
