"""Support for optax's schedule-free optimisers (Defazio et al., 2024).

They have three iterates: the base optimiser's z, its average x, which is the one to predict with,
and y = b1 x + (1 - b1) z, where the gradient is evaluated. optax keeps y in the parameters. Here
the parameters are x, so that validation, checkpoints and exports need no conversion.
"""

from typing import Any

import jax
import optax
from optax.contrib import ScheduleFreeState

from brats_jax.errors import UserError
from brats_jax.models.roles import ParamTree


def find_states(opt_state: optax.OptState) -> list[ScheduleFreeState]:
    """Returns the schedule-free states that are nested anywhere in `opt_state`."""
    return [node for node in jax.tree.leaves(opt_state, _is_state) if _is_state(node)]


def compute_gradient_point(params: ParamTree, opt_state: optax.OptState) -> ParamTree:
    """Returns y, for the average x in `params` and the z in `opt_state`."""
    (state,) = find_states(opt_state)
    return jax.tree.map(lambda x, z: state.b1 * x + (1 - state.b1) * z, params, state.z)


def wrap_averaged_params(
    inner: optax.GradientTransformationExtraArgs, weight_decay: float, decay_mask: ParamTree
) -> optax.GradientTransformationExtraArgs:
    """Returns the schedule-free `inner` as a transformation whose parameters are x.

    `weight_decay` is evaluated at y and applied to z, as in optax, where `decay_mask` is true.
    """

    def init(params: ParamTree) -> optax.OptState:
        opt_state = inner.init(params)
        structures = [jax.tree.structure(state.z) for state in find_states(opt_state)]
        if structures != [jax.tree.structure(params)]:
            raise UserError(
                "optimizer.name must apply optax.contrib.schedule_free once, to all parameters; "
                f"got {len(structures)} instances, or a masked one."
            )
        return opt_state

    def update(
        grads: ParamTree, opt_state: optax.OptState, params: ParamTree, **extra_args: Any
    ) -> tuple[ParamTree, optax.OptState]:
        def apply_decay(z: Any, y: Any, is_decayed: bool) -> Any:
            return z - extra_args["learning_rate"] * weight_decay * y if is_decayed else z

        (state,), y = find_states(opt_state), compute_gradient_point(params, opt_state)
        state = state._replace(z=jax.tree.map(apply_decay, state.z, y, decay_mask))
        opt_state = jax.tree.map(
            lambda node: state if _is_state(node) else node, opt_state, is_leaf=_is_state
        )
        y = compute_gradient_point(params, opt_state)  # optax recovers x from y and z.
        updates, opt_state = inner.update(grads, opt_state, y, **extra_args)
        (state,), y = find_states(opt_state), optax.apply_updates(y, updates)
        return optax.tree.sub(optax.contrib.schedule_free_eval_params(state, y), params), opt_state

    return optax.GradientTransformationExtraArgs(init, update)


def _is_state(node: Any) -> bool:
    return isinstance(node, ScheduleFreeState)
