"""Sizes a run for a type of device, without that device and without compiling."""

import dataclasses
import math
from collections.abc import Collection
from pathlib import Path

import jax
import numpy as np

from brats_jax.config.loading import apply_overrides
from brats_jax.config.settings import Settings
from brats_jax.data.layouts.discovery import find_cases, select_labelled_cases
from brats_jax.errors import UserError
from brats_jax.inference.padded_volume import DEFAULT_PADDED_SHAPE
from brats_jax.labels import LabelSchema, find_common_schema, get_release
from brats_jax.plan.result import PlanResult, summarise_data
from brats_jax.planning.adaptation import find_fixed_keys
from brats_jax.planning.counting import count_parameters
from brats_jax.planning.devices import Target, get_current_target, get_target
from brats_jax.planning.fingerprint import Fingerprint
from brats_jax.planning.memory import MIN_POOL_SIZE, Overrides
from brats_jax.planning.suggestions import suggest_geometry
from brats_jax.runtime import platform
from brats_jax.runtime.output_directory import OutputKind
from brats_jax.runtime.output_kinds import matches_pattern
from brats_jax.runtime.storage import write_json
from brats_jax.train.memory import DataSize, MemoryEstimator
from brats_jax.train.padding import describe_padding
from brats_jax.train.plan import make_plan
from brats_jax.train.run_config import RunConfig
from brats_jax.train.utilisation import count_step_flops

DEFAULT_RELEASE = "2021"
DEFAULT_CASE_COUNT = 1251  # That release's.
MAX_DEVICE_COUNT = 2**16
MIN_BATCH_SIZE = 2
MAX_DATA_FRACTION = 0.05  # Of the data's voxels in one batch, up to which a batch may grow.
MAX_PATCH_REDUCTIONS = 4
PATCH_REDUCTION_RANGE = 0.25, 0.8  # The fraction of its voxels that a patch keeps in each.

_PLAN_PATTERN = rb'\{\n  "parameter_count": \d+,\n  "flops_per_step": .*\n  "method": "[^\n]*\n\}\n'
PLAN = OutputKind(
    "plan", "--output", lambda path: matches_pattern(path, _PLAN_PATTERN), creates_manifest=False
)


def plan_run(
    config: RunConfig,
    *,
    data: str | None = None,
    release: str | None = None,
    trust_names: bool = False,
    device: str | None = None,
    device_count: int | None = None,
    output: Path | None = None,
) -> PlanResult:
    """Returns the parameters, FLOPs and memory of `config`, and with `data` overrides that suit it.

    The parameters are the flags of `brats-jax plan` with the same names.
    """
    target = _resolve_target(device, device_count)
    PLAN.claim_paths([output] if output else [])
    with platform.assume_platform(target.platform):
        if data:
            cases = select_labelled_cases(find_cases(data, release, trust_names=trust_names), data)
            result = _plan_for_data(config, Fingerprint(cases), target)
        else:
            result = _plan_for_release(config.settings, release or DEFAULT_RELEASE, target)
    if output:
        with PLAN.write_file(output) as temporary_path:
            write_json(temporary_path, result.to_json())
    return result


def _resolve_target(device: str | None, count: int | None) -> Target:
    if count is not None and not 1 <= count <= MAX_DEVICE_COUNT:
        raise UserError(f"--device_count must be from 1 to {MAX_DEVICE_COUNT}; got {count}.")
    target = get_target(device) if device else get_current_target()
    if target.name == "cpu":
        target = target._replace(device_count=jax.device_count("cpu"))
    return target._replace(device_count=count or target.device_count)


def _plan_for_release(settings: Settings, release: str, target: Target) -> PlanResult:
    shape = np.ceil(np.divide(DEFAULT_PADDED_SHAPE, settings.data.voxel_size)).astype(int).tolist()
    estimator = _create_estimator(
        settings, get_release(release).scheme, target, DataSize(DEFAULT_CASE_COUNT, shape)
    )
    return _create_result(
        estimator,
        f"Without --data, this assumes the sequences and labels of BraTS {release}, and enough "
        f"cases of {'x'.join(map(str, shape))} voxels to fill the pool.",
    )


def _plan_for_data(config: RunConfig, fingerprint: Fingerprint, target: Target) -> PlanResult:
    """Shrinks the pool, then the batch, and then the patch, until the run fits."""
    schema = find_common_schema([case.release.scheme for case in fingerprint.cases], "cases")
    fixed_keys = find_fixed_keys(config.settings, config.source) | {*config.source.overrides}
    voxel_fraction = 1.0
    for _ in range(MAX_PATCH_REDUCTIONS + 1):
        overrides = suggest_geometry(config.settings, fingerprint, fixed_keys, voxel_fraction)
        settings = apply_overrides(config.settings, overrides)
        shapes = fingerprint.get_shapes(settings.data.voxel_size)
        size = DataSize(len(fingerprint.cases), shapes.max(0).astype(int).tolist())
        estimator = _create_estimator(settings, schema, target, size)
        patch_voxels = math.prod(settings.data.patch)
        max_sample_count = (
            MAX_DATA_FRACTION * size.case_count * shapes.prod(1).mean() / patch_voxels
        )
        growth = voxel_fraction * math.prod(config.settings.data.patch) / patch_voxels
        sizes = _suggest_pool(estimator, fixed_keys)
        for batches in _list_batches(settings, target, growth, max_sample_count, fixed_keys):
            if (estimate := estimator.estimate(sizes | batches, target.device_count)).fits:
                break
        sizes |= batches
        if estimate.fits or estimate.is_pool_refused or "data.patch" in fixed_keys:
            break
        excess = (estimate.total - estimate.capacity) / estimate.activations
        voxel_fraction *= float(np.clip(1 - excess, *PATCH_REDUCTION_RANGE)) / growth
    estimator = estimator.apply_overrides(sizes)
    return dataclasses.replace(
        _create_result(estimator),
        suggested_overrides=overrides | sizes,
        data=summarise_data(fingerprint),
    )


def _suggest_pool(estimator: MemoryEstimator, fixed_keys: Collection[str]) -> Overrides:
    """Returns a smaller `data.pool`, if `train` would refuse the config's."""
    overrides: Overrides = {}
    size = estimator.count_pooled_cases(estimator.plan.settings)
    while "data.pool" not in fixed_keys and size > MIN_POOL_SIZE:
        if not estimator.estimate(overrides, estimator.target.device_count).is_pool_refused:
            break
        overrides["data.pool"] = size = max(size // 2, MIN_POOL_SIZE)
    return overrides


def _list_batches(
    settings: Settings,
    target: Target,
    growth: float,
    max_sample_count: float,
    fixed_keys: Collection[str],
) -> list[Overrides]:
    """Returns the tasks' batch sizes to try, each half of the one before.

    The first is up to `growth` times the config's, within `max_sample_count`, and leaves no device
    idle.
    """
    batches = {f"tasks.{name}.batch": task.batch for name, task in settings.tasks.items()}
    if not batches.keys().isdisjoint(fixed_keys):
        return [{}]
    train, sample_count = settings.train, sum(batches.values())
    min_sample_count = train.accumulate * target.device_count // train.spatial_partitions
    factor = max(
        int(min(growth, max_sample_count / sample_count)),
        math.ceil(min_sample_count / sample_count),
        1,
    )
    candidates = [{key: factor * batch for key, batch in batches.items()}]
    while not any(batch % (2 * train.accumulate) for batch in candidates[-1].values()):
        halves = {key: batch // 2 for key, batch in candidates[-1].items()}
        if sum(halves.values()) < max(MIN_BATCH_SIZE, min_sample_count):
            break
        candidates.append(halves)
    return candidates


def _create_estimator(
    settings: Settings, schema: LabelSchema, target: Target, size: DataSize
) -> MemoryEstimator:
    if target.device_count % (partition_count := settings.train.spatial_partitions):
        raise UserError(
            f"train.spatial_partitions ({partition_count}) must divide --device_count "
            f"({target.device_count})."
        )
    return MemoryEstimator(make_plan(settings, schema), target, size)


def _create_result(estimator: MemoryEstimator, *notes: str) -> PlanResult:
    plan, target = estimator.plan, estimator.target
    estimate = estimator.estimate({}, target.device_count)
    padding = describe_padding(plan.phases, target.device_count)
    return PlanResult(
        count_parameters(estimator.variables),
        count_step_flops(plan, estimator.phase, estimator.variables),
        target,
        estimate,
        [] if estimate.fits else estimator.find_remedies(),
        notes=[*filter(None, [padding]), *notes],
    )
