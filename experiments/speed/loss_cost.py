"""Each named loss with its gradient, as a fraction of a config's whole step, on real patches.

    python experiments/speed/loss_cost.py --config=recommended:quick --data=DIRECTORY [LOSS ...]

On a CPU it counts CPU time, which other work on the machine disturbs less.
"""

import dataclasses
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from brats_jax import cli
from brats_jax.config.loading import apply_overrides, load_settings
from brats_jax.config.named_losses import NAMED_LOSSES
from brats_jax.data.cache import cache_cases
from brats_jax.data.layouts.discovery import select_labelled_cases
from brats_jax.models.mode import Mode
from brats_jax.runtime import startup
from brats_jax.runtime.storage import write_json
from brats_jax.train.input import loader
from brats_jax.train.objective import DEVICE_AXIS, make_objective
from brats_jax.train.optim import loss_parameters
from brats_jax.train.plan import TrainingPlan, make_plan
from brats_jax.train.step import Batch
from brats_jax.train.step_timing import make_step_timer

BATCH_COUNT = 6
CASE_COUNT = 8


@dataclasses.dataclass(frozen=True)
class ConstantLogits:
    """Stands in for a network. Its variables are its outputs."""

    schema: Any

    def __call__(self, logits: Any, image: Any, mode: Mode) -> tuple[Any, None]:
        return logits, None


def make_random_logits(plan: TrainingPlan, batch: Batch) -> Any:
    """Of the shapes that the objective gets from the network, for each task and scale."""
    shapes = {}

    class Watched(ConstantLogits):
        def __call__(self, variables: Any, image: Any, mode: Mode) -> Any:
            logits, stats = plan.network(variables, image, mode)
            shapes.update(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), logits))
            return logits, stats

    phase, devices = plan.phases[-1], jax.device_count()
    objective = make_objective(Watched(plan.network.schema), plan.augmentation, phase, devices)
    variables = jax.eval_shape(plan.create_state).variables
    mapped = jax.vmap(objective, (None, None, 0), axis_name=DEVICE_AXIS)
    jax.eval_shape(
        mapped, variables, loss_parameters.get_active_values({}, phase), get_first_microbatch(batch)
    )
    rng = np.random.default_rng(0)
    logits = jax.tree.map(lambda x: rng.normal(size=(devices, *x.shape)).astype(x.dtype), shapes)
    return jax.pmap(lambda x: x)(logits)


def get_first_microbatch(batch: Batch) -> Batch:
    return {name: array[:, 0] for name, array in batch.items()}


def compile_loss(plan: TrainingPlan, loss: str, logits: Any, patches: Batch) -> Callable[..., Any]:
    """Returns `(logits, patches) -> (value, gradient)` of the named `loss`, already called once.

    A task that has no regions, such as OM-Net's last, takes every term on its classes.
    """
    changes: dict[str, Any] = {}
    for task, target in plan.settings.targets.items():
        changes[f"tasks.{task}.loss"] = loss
        if target == "enhancing":
            changes |= {f"tasks.{task}.loss.{term}.on": "classes" for term in NAMED_LOSSES[loss]}
    phase = make_plan(apply_overrides(plan.settings, changes), plan.network.schema).phases[-1]

    def unaugmented(image: jax.Array, labels: jax.Array, seeds: jax.Array) -> Any:
        return image, labels.astype(jnp.int32), jnp.zeros(labels.shape, bool)

    network = ConstantLogits(plan.network.schema)
    objective = make_objective(network, unaugmented, phase, jax.device_count())

    def total(logits: Any, patches: Batch) -> jax.Array:
        return sum(
            objective(logits, loss_parameters.get_active_values({}, phase), patches)[0].values()
        )

    gradient = jax.pmap(jax.value_and_grad(total), DEVICE_AXIS)
    jax.block_until_ready(gradient(logits, patches))
    return gradient


def main(argv: cli.Argv = None) -> None:
    parser = cli.Parser("loss_cost", __doc__, overrides=True)
    parser.add_argument("--config", required=True)
    parser.add_argument("losses", nargs="*", default=NAMED_LOSSES)
    parser.add_argument("--output", type=cli.parse_path, help="a JSON file for the fractions")
    parser.add_data_flags(required=True)
    args = parser.parse_flags(argv)
    settings = load_settings(args.config, args.overrides)
    startup.configure_jax(batch_size=settings.microbatch_gcd)
    clock = time.process_time if jax.default_backend() == "cpu" else time.perf_counter
    cases = select_labelled_cases(cli.make_case_finder(args)(args.data), args.data)[:CASE_COUNT]
    plan = make_plan(settings, cases[0].release.scheme)
    sampler = plan.build_sampler(cache_cases(cases, plan.network.schema, settings.data.spacing))
    batches = list(
        loader.load_batches(sampler, plan.phases[-1], range(BATCH_COUNT), settings.augment)
    )

    logits = make_random_logits(plan, batches[0])
    parts = [jax.pmap(lambda x: x)(get_first_microbatch(batch)) for batch in batches]
    with ThreadPoolExecutor() as executor:
        gradients = list(
            executor.map(lambda x: compile_loss(plan, x, logits, parts[0]), args.losses)
        )
    seconds = {}
    for loss, gradient in zip(args.losses, gradients, strict=True):
        start = clock()
        jax.block_until_ready([gradient(logits, patches)[0] for patches in parts])
        seconds[loss] = (clock() - start) / BATCH_COUNT * plan.phases[-1].microbatch_count
        print(f"{loss}: {1000 * seconds[loss]:.2f} ms", flush=True)

    step = make_step_timer(plan, itertools.cycle(batches), clock)(BATCH_COUNT) / BATCH_COUNT
    print(f"{args.config}: {1000 * step:.1f} ms a step")
    fractions = {loss: value / step for loss, value in seconds.items()}
    print(*(f"{loss}: {fraction:.1%}" for loss, fraction in fractions.items()), sep="\n")
    if args.output:
        write_json(args.output, fractions)


if __name__ == "__main__":
    raise SystemExit(cli.run_command(main))
