import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import SLICES, plan_of

from brats_jax.train.gradient_metrics import make_gradient_metrics
from brats_jax.train.step import pmap_step


def test_weights_norms_and_cosines_by_hand():
    overrides = {"tasks.main.loss": "cc_dice_ce", "tasks.main.loss.dice.weight": (1.0, 5.0)}
    plan = plan_of("fen_msffn:demo", SLICES | overrides)
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(plan.create_state))

    def compute_terms(variables, loss_params, microbatch):
        a, *_, b = (leaf.ravel()[0] for leaf in jax.tree.leaves(variables["params"]))
        terms = {"dice": 3 * a + 4 * b, "binary_cross_entropy": -2 * a, "component_dice_ce": 0 * a}
        return {f"main/{name}": value for name, value in terms.items()}, variables["batch_stats"]

    compute_metrics = make_gradient_metrics(compute_terms, plan.optimizer, plan.phases[0])
    batch = {"real": jnp.ones((1, 1, 1), bool)}
    metrics = pmap_step(compute_metrics, donate=False)(state, batch, np.float32(0.25))
    expected = {
        "term_weight/main/dice": 2,
        "unweighted_gradient_norm/main/dice": 5,
        "gradient_norm/main/dice": 10,
        "gradient_cosine/main/binary_cross_entropy,main/dice": -0.6,
        "gradient_cosine/main/component_dice_ce,main/dice": 0,
    }
    assert {name: float(metrics[name]) for name in expected} == pytest.approx(expected, rel=1e-5)
