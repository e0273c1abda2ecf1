"""`train.freeze`: modules whose parameters and batch statistics do not change in training.

A path joins module names with dots, as checkpoints do: `encoder0.Unit_1.Norm_0.scale`. A glob
pattern freezes each module or parameter whose path it matches, and everything inside it.
"""

import dataclasses
import fnmatch
import itertools
from collections.abc import Sequence
from typing import Any, override

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from brats_jax.errors import UserError, make_unknown_name_error
from brats_jax.models.blocks import Norm
from brats_jax.models.mode import Mode
from brats_jax.models.network import MultiscaleLogits, Network, Variables
from brats_jax.models.roles import ParamTree
from brats_jax.ops.resample import Features


def is_frozen(path: Sequence[str], patterns: Sequence[str]) -> bool:
    """Returns whether one of `patterns` matches `path` or the path of an enclosing module."""
    return any(
        fnmatch.fnmatchcase(prefix, pattern.replace("/", ".").removeprefix("params."))
        for prefix in itertools.accumulate(path, "{}.{}".format)
        for pattern in patterns
    )


def select_trainable(tree: ParamTree, patterns: Sequence[str]) -> ParamTree:
    """Returns `tree` without the leaves that `patterns` freeze."""
    leaves = flatten_dict(tree).items()
    return unflatten_dict({path: leaf for path, leaf in leaves if not is_frozen(path, patterns)})


@dataclasses.dataclass(frozen=True)
class FrozenNetwork(Network):
    """A network in which the modules that `patterns` match are constants.

    Their parameters have no gradient, so the backward pass ends at the first trainable layer.
    Their batch norms use the running statistics, as in inference.
    """

    patterns: tuple[str, ...] = ()

    @override
    def __call__(
        self, variables: Variables, image: Features, mode: Mode
    ) -> tuple[dict[str, MultiscaleLogits], Any]:
        params = self._restore_frozen(variables["params"], variables["params"])
        with nn.intercept_methods(self._use_running_statistics):
            logits, batch_stats = super().__call__({**variables, "params": params}, image, mode)
        # A user's own layer may update its statistics whatever it is told.
        return logits, self._restore_frozen(batch_stats, variables.get("batch_stats", {}))

    def _restore_frozen(self, tree: ParamTree, original: ParamTree) -> ParamTree:
        """Returns `tree` with each frozen leaf replaced by that of `original`, as a constant."""

        def select_leaf(keys: Any, leaf: Any, original_leaf: Any) -> Any:
            path = jax.tree_util.keystr(keys, simple=True, separator=".").split(".")
            return jax.lax.stop_gradient(original_leaf) if is_frozen(path, self.patterns) else leaf

        return tree and jax.tree.map_with_path(select_leaf, tree, original)

    def _use_running_statistics(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if context.method_name == "__call__" and is_frozen(layer.path, self.patterns):
            if isinstance(layer, Norm):
                args, kwargs = jax.tree.map(_disable_training, (args, kwargs), is_leaf=_is_mode)
            elif isinstance(layer, nn.BatchNorm):
                object.__setattr__(layer, "use_running_average", True)
                args, kwargs = args[:1], {**kwargs, "use_running_average": None}
        return method(*args, **kwargs)


def freeze_modules(network: Network, patterns: Sequence[str], patch: Sequence[int]) -> Network:
    """Returns `network` with the modules that `patterns` match frozen. `patch` is `data.patch`.

    Raises:
      UserError: If a pattern matches nothing, or no parameter is left to train.
    """
    if not patterns:
        return network
    params = jax.eval_shape(lambda: network.init(jax.random.key(0), patch))["params"]
    paths = list(flatten_dict(params))
    for pattern in patterns:
        if not any(is_frozen(path, [pattern]) for path in paths):
            depth = 1 + pattern.count(".") + pattern.count("/")
            modules = {".".join(path[:depth]) for path in paths}
            raise make_unknown_name_error(
                "module path in train.freeze:", pattern, modules, max_listed=40
            )
    if not select_trainable(params, patterns):
        raise UserError(
            f"train.freeze ({', '.join(patterns)}) leaves no parameter to train. "
            f"Leave out at least one of {', '.join(params)}."
        )
    return FrozenNetwork(**vars(network), patterns=tuple(patterns))


def _is_mode(value: object) -> bool:
    return isinstance(value, Mode)


def _disable_training(value: Any) -> Any:
    return value.replace(training=False) if _is_mode(value) else value
