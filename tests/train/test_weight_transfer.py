"""`train.init_from` matches sequences and classes by name, and refuses any other difference."""

import dataclasses
import logging
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from brats_jax.config import load_settings
from brats_jax.data.normalisation import ChannelNormalisation
from brats_jax.errors import UserError
from brats_jax.labels import RELEASES, LabelSchema
from brats_jax.models.mode import Mode
from brats_jax.runs.members import Member, TrainingSummary
from brats_jax.train import parents, weight_transfer
from brats_jax.train.plan import make_plan
from brats_jax.train.state import TrainState

BRATS = RELEASES["2021"].scheme
PROSTATE = LabelSchema(
    ("t2", "adc"), ("background", "pz", "tz"), (("pz", ("pz",)), ("tz", ("tz",)))
)
TINY = {"model.width": 2, "model.levels": 2, "data.patch": (4, 4, 4)}


def create_plan(config, schema, overrides=()):
    return make_plan(load_settings(config, TINY | dict(overrides)), schema)


def create_state(plan, seed):
    """Returns a state of random weights, without compiling the model."""
    rng, patch = np.random.default_rng(seed), plan.settings.data.patch

    def draw_array(path, x):
        low = 0.5 if "variance" in jax.tree_util.keystr(path) else -0.5
        return rng.uniform(low, low + 1, x.shape).astype(np.float32)

    shapes = jax.eval_shape(lambda: plan.network.init(jax.random.key(0), patch))
    return TrainState(**jax.tree.map_with_path(draw_array, shapes), optimizer={})


def create_parent(plan, **fields):
    return Member(
        name="parent",
        weight=1.0,
        settings=plan.settings,
        schema=plan.network.schema,
        record=TrainingSummary(training_cases=7),
        load_variables=lambda: create_state(plan, 0).variables,
        **fields,
    )


def compute_logits(plan, variables, images):
    """Returns the logits by task and class, for `images` by sequence. An absent one is 0."""
    channels = [images.get(name, np.zeros((1, 4, 4, 4))) for name in plan.network.schema.sequences]
    logits, _ = jax.jit(plan.network)(variables, np.stack(channels, -1, dtype=np.float32), Mode())
    return {
        (head.name, name): logits[head.name][0][..., index]
        for head in plan.network.model.heads
        for index, name in enumerate(head.classes)
    }


@pytest.mark.parametrize(
    ("schema", "overrides", "message"),
    [
        (dataclasses.replace(PROSTATE, sequences=("flair", "t1")), {}, "reads the sequences"),
        (PROSTATE, {"model.width": 4}, "different model"),
        (PROSTATE, {"model.levels": 3}, "different model"),
        (PROSTATE, {"tasks.main.target": "regions", "tasks.main.loss": "dice_bce"}, "targets"),
    ],
)
def test_a_mismatch_is_refused(schema, overrides, message):
    parent = create_parent(create_plan("unet2d:demo", PROSTATE))
    plan = create_plan("unet2d:demo", schema, overrides)
    with pytest.raises(UserError, match=message):
        weight_transfer.load_initial_weights(parent, plan, create_state(plan, 1))


def test_the_data_takes_the_parents_order_of_sequences_and_labels():
    reordered = LabelSchema(("adc", "t2"), ("background", "tz", "pz"), PROSTATE.regions[::-1])
    assert parents.align_schema(reordered, PROSTATE) == PROSTATE
    assert parents.align_schema(BRATS, PROSTATE) == BRATS


@pytest.mark.parametrize(
    ("config", "stored", "schema", "listed"),
    [
        (  # As many sequences and classes as before, so that no shape changes.
            "unet2d:demo",
            PROSTATE,
            LabelSchema(("dwi", "t2"), ("background", "tz", "x"), (("x", ("x",)),)),
            "loaded background, tz; initialised x; dropped pz",
        ),
        (  # Space-to-depth, sigmoids and deep supervision.
            "recommended:demo",
            BRATS,
            dataclasses.replace(RELEASES["2024-gli"].scheme, sequences=("t2", "adc", "flair")),
            "loaded t2, flair; initialised adc; dropped t1, t1ce",
        ),
        ("omnet:demo", BRATS, RELEASES["2024-gli"].scheme, "initialised cavity; dropped (air)"),
    ],
)
def test_shared_logits_are_unchanged(config, stored, schema, listed, caplog):
    caplog.set_level(logging.INFO, "brats_jax")
    parent_plan, plan = create_plan(config, stored), create_plan(config, schema)
    parent = create_parent(parent_plan)
    state = weight_transfer.load_initial_weights(parent, plan, create_state(plan, 1))
    rng = np.random.default_rng(0)
    images = {name: rng.normal(size=(1, 4, 4, 4)) for name in schema.sequences}
    expected = compute_logits(parent_plan, parent.load_variables(), images)
    for (task, name), logits in compute_logits(plan, state.variables, images).items():
        new_class_logits = expected.get((task, "background"), 0) + weight_transfer.NEW_CLASS_LOGIT
        np.testing.assert_allclose(logits, expected.get((task, name), new_class_logits), atol=1e-5)
    assert listed in caplog.text


def test_a_shared_sequence_keeps_the_parents_normalisation():
    stored = ChannelNormalisation("ct", 1, 2, 0, 3), ChannelNormalisation("nonorm")
    parent = create_parent(create_plan("unet2d:demo", PROSTATE), normalisations=stored)
    inherited = parents.inherit_normalisations(parent, [], ["adc", "flair", "t2"])
    assert inherited == (stored[1], ChannelNormalisation("robust_zscore"), stored[0])


def test_a_serial_number_is_a_leak_only_within_one_data_set():
    def create_case(patient, images):
        return SimpleNamespace(id=images, patient=patient, image_digest=images)

    entries = [{"patient": "1", "images": "a"}, {"patient": "2", "images": "b"}]
    parent = create_parent(create_plan("unet2d:demo", PROSTATE), trained_on=entries)
    validation = [create_case("2", "follow_up")]
    parents.refuse_inherited_leakage(parent, [create_case("1", "other")], validation)
    with pytest.raises(UserError, match="such as follow_up"):
        parents.refuse_inherited_leakage(parent, [create_case("1", "a")], validation)
