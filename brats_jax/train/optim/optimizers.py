"""Builds the config's optimiser for a network's parameters."""

import dataclasses
import inspect
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from brats_jax.config import plugins
from brats_jax.config.schema import Plugin, dump_section
from brats_jax.config.train_settings import OptimizerSettings
from brats_jax.errors import UserError
from brats_jax.losses.voxelwise import Scalar
from brats_jax.models.freezing import select_trainable
from brats_jax.models.network import Network
from brats_jax.models.roles import ParamTree, Role, infer_roles_by_layer, infer_roles_by_shape
from brats_jax.train.optim import schedule_free
from brats_jax.train.optim.schedules import build_schedule
from brats_jax.train.optim.update_rules import LEARNING_RATE_NAMES, OPTIMIZERS

SHARED_GROUP = "shared"
_MASK_NAMES = {"mask", "weight_decay_mask"}


class Optimizer:
    """An optax chain and its state for each group of top-level modules.

    The shared modules are one group, and each task's modules another, which is not updated while
    the task is inactive. The nesting of each chain is part of the checkpoint keys.

    Args:
      transformation: Replaces the optimiser that `settings` select.
      freeze: The patterns of `train.freeze`. What they match has no state and gets no update.

    Attributes:
      factory: The function that `optimizer.name` selects.
      schedule: Maps the training progress to the learning rate.
      roles: The `Role` of each trainable parameter.
      groups: The top-level modules of each group that have one.
      is_schedule_free: Whether gradients are evaluated at another point than the parameters.
    """

    def __init__(
        self,
        settings: OptimizerSettings,
        network: Network,
        patch: Sequence[int],
        transformation: optax.GradientTransformation | None = None,
        *,
        freeze: Sequence[str] = (),
    ) -> None:
        def initialise() -> Any:
            return network.init(jax.random.key(0), patch)

        self.settings, self._dtype, self._transformation = settings, network.dtype, transformation
        self.schedule = build_schedule(settings)
        self.factory = plugins.find_plugin("optimizer", settings.name, OPTIMIZERS)
        self._parameters = inspect.signature(self.factory).parameters
        self._has_masked_decay = "weight_decay" in self._parameters and bool(
            _MASK_NAMES & self._parameters.keys()
        )
        self.is_schedule_free = bool(schedule_free.find_states(self._trace_update()))
        if settings.roles == "by_layer":
            class_counts = [len(head.classes) for head in network.model.heads]
            self.roles = infer_roles_by_layer(initialise, class_counts)
        else:
            self.roles = infer_roles_by_shape(jax.eval_shape(initialise)["params"])
        self.roles = select_trainable(self.roles, freeze)
        self.groups: dict[str, list[str]] = {}
        for module in self.roles:
            self.groups.setdefault(network.model.owner(module) or SHARED_GROUP, []).append(module)
        self._chains = {
            group: self._build_chain(self._select_trainable(self.roles, modules))
            for group, modules in self.groups.items()
        }

    def init(self, params: ParamTree) -> dict[str, optax.OptState]:
        """Returns the initial state of each group for `params`."""
        return {
            group: self._chains[group].init(self._select_trainable(params, modules))
            for group, modules in self.groups.items()
        }

    def get_gradient_point(
        self, params: ParamTree, opt_states: dict[str, optax.OptState], tasks: Collection[str]
    ) -> ParamTree:
        """Returns the modules of `params` that `tasks` train, at which to evaluate the gradient."""
        point: ParamTree = {}
        for group, modules in self.groups.items():
            if group in (SHARED_GROUP, *tasks):
                values = self._select_trainable(params, modules)
                if self.is_schedule_free:
                    values = schedule_free.compute_gradient_point(values, opt_states[group])
                point |= _merge_leaves({module: params[module] for module in modules}, values)
        return point

    def update(
        self,
        params: ParamTree,
        opt_states: dict[str, optax.OptState],
        grads: ParamTree,
        loss: Scalar,
        learning_rate: Scalar,
    ) -> tuple[ParamTree, dict[str, optax.OptState]]:
        """Returns new `params` and `opt_states`. `grads` and `loss` are at `get_gradient_point`."""
        if self.settings.clip_norm:
            clip = optax.clip_by_global_norm(self.settings.clip_norm)
            grads, _ = clip.update(grads, optax.EmptyState())
        opt_states = dict(opt_states)
        for group, modules in self.groups.items():
            if modules[0] in grads:
                values = self._select_trainable(params, modules)
                updates, opt_states[group] = self._chains[group].update(
                    self._select_trainable(grads, modules),
                    opt_states[group],
                    values,
                    value=loss,
                    learning_rate=learning_rate,
                )
                params = _merge_leaves(params, optax.apply_updates(values, updates))
        return params, opt_states

    def _select_trainable(self, tree: ParamTree, modules: Sequence[str]) -> ParamTree:
        return _select_leaves(tree, {module: self.roles[module] for module in modules})

    def _trace_update(self) -> optax.OptState:
        """Validates the options by tracing one update of a matrix. Returns the abstract state."""
        inner = self._bind_factory({"kernel": Role("hidden")})

        def update(rate: Scalar) -> optax.OptState:
            params = {"kernel": jnp.ones((2, 2))}
            opt_state = inner.init(params)
            return inner.update(params, opt_state, params, value=rate, learning_rate=rate)[1]

        try:
            return jax.eval_shape(update, jnp.float32(1))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"The optimizer {self.settings.name} cannot be used with the options "
                f"{dict(self.settings.options)}: {error}. It gets only each step's gradient, "
                "parameters and loss."
            ) from error

    def _build_chain(self, roles: ParamTree) -> optax.GradientTransformationExtraArgs:
        """Returns the optimiser, followed by whatever settings it does not implement itself."""
        if self._transformation:
            return optax.with_extra_args_support(self._transformation)
        settings, chain = self.settings, self._bind_factory(roles)
        decay_mask = _make_role_mask(roles, settings.decay_on)
        weight_decay = 0.0 if self._has_masked_decay else settings.weight_decay
        if self.is_schedule_free:
            chain = schedule_free.wrap_averaged_params(chain, weight_decay, decay_mask)
            if weight_decay:  # The wrapper applies the decay. This keeps the checkpoint keys.
                chain = optax.chain(chain)
        elif weight_decay:
            chain = optax.chain(chain, optax.masked(_subtract_decay(weight_decay), decay_mask))
        if settings.bias_lr_multiplier != 1:
            bias_mask = _make_role_mask(roles, ("bias", "shift"))
            chain = optax.chain(
                chain, optax.masked(optax.scale(settings.bias_lr_multiplier), bias_mask)
            )
        return chain

    def _bind_factory(self, roles: ParamTree) -> optax.GradientTransformationExtraArgs:
        """Returns the optimiser with the settings bound. Its `update` takes `learning_rate=`.

        `optax.inject_hyperparams` does the same, but adds state, which would change the checkpoint
        keys, and counts steps, whereas schedules here follow the progress of a stage.
        """
        settings = self.settings
        rate_names = LEARNING_RATE_NAMES & self._parameters.keys()
        if not rate_names:
            raise UserError(
                f"The optimizer {settings.name} must have a parameter learning_rate; "
                f"got {list(self._parameters)}."
            )
        injected: dict[str, Any] = {
            **dict.fromkeys(rate_names, settings.learning_rate),
            **dict.fromkeys(("momentum", "b1", "beta1"), settings.momentum),
            **dict.fromkeys(_MASK_NAMES, _make_role_mask(roles, settings.decay_on)),
            "weight_decay": settings.weight_decay if self._has_masked_decay else 0.0,
            "roles": roles,
            "dtype": self._dtype,
        }
        if self.factory in (optax.signum, optax.contrib.momo):
            injected["beta"] = settings.momentum
        if self.factory in (optax.contrib.prodigy, optax.contrib.dadapt_adamw):
            injected["betas"] = settings.momentum, self._parameters["betas"].default[1]
        options = dict(settings.options) | ({"nesterov": True} if settings.nesterov else {})
        bound = plugins.bind_plugin(
            "optimizer",
            Plugin(name=settings.name, options=options),
            OPTIMIZERS,
            injected_arguments=injected,
            reserved_keys=dump_section(dataclasses.replace(settings, options={})).keys()
            - {"nesterov"},
        )

        def update(*args: Any, learning_rate: Scalar, **extra_args: Any) -> Any:
            inner = bound(**dict.fromkeys(rate_names - options.keys(), learning_rate))
            return optax.with_extra_args_support(inner).update(*args, **extra_args)

        return optax.GradientTransformationExtraArgs(lambda params: bound().init(params), update)


def _subtract_decay(weight_decay: float) -> optax.GradientTransformationExtraArgs:
    """Returns decoupled weight decay, as in AdamW, for updates that include the learning rate."""

    def update(
        updates: ParamTree, state: Any, params: ParamTree, *, learning_rate: Scalar, **_: Any
    ) -> tuple[ParamTree, Any]:
        factor = learning_rate * weight_decay
        return jax.tree.map(lambda u, p: u - factor * p, updates, params), state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)


def _make_role_mask(roles: ParamTree, names: Collection[str]) -> ParamTree:
    return jax.tree.map(lambda role: role.name in names, roles)


def _select_leaves(tree: ParamTree, template: ParamTree) -> ParamTree:
    """Returns the leaves of `tree` whose paths `template` has."""
    if not isinstance(template, dict):
        return tree
    return {name: _select_leaves(tree[name], subtree) for name, subtree in template.items()}


def _merge_leaves(tree: ParamTree, updates: ParamTree) -> ParamTree:
    """Returns `tree` with the leaves of `updates` in place of its own."""
    if not isinstance(updates, dict):
        return updates
    return tree | {name: _merge_leaves(tree[name], subtree) for name, subtree in updates.items()}
