"""The child process of `estimates.py`: times a few training steps of one config."""

import sys
from pathlib import Path

import jax

from brats_jax import cli
from brats_jax.config.loading import to_json_value
from brats_jax.config.schema import parse_section
from brats_jax.config.settings import Settings
from brats_jax.data.cache import cache_cases
from brats_jax.data.layouts.discovery import find_cases, select_labelled_cases
from brats_jax.data.normalisation import fit_normalisations
from brats_jax.labels import find_common_schema
from brats_jax.runtime import platform, startup
from brats_jax.runtime.storage import read_json, write_json
from brats_jax.train.plan import make_plan
from brats_jax.train.step_timing import measure_step_seconds

CASE_COUNT = 4  # Only these are preprocessed. Repeated, they fill a pool as all cases would.


def main(argv: cli.Argv) -> None:
    """Reads settings and `DataSources` from the file `argv[0]`; writes a `RunCost` to `argv[1]`."""
    request_path, response_path = map(Path, argv or ())
    config, (data, _, release, trust_names) = read_json(request_path)
    settings = parse_section(Settings, to_json_value(config))
    startup.configure_jax(
        batch_size=settings.microbatch_gcd, partition_count=settings.train.spatial_partitions
    )
    cases = select_labelled_cases(find_cases(data, release, trust_names=trust_names), data)
    schema = find_common_schema([case.release.scheme for case in cases], "cases")
    plan = make_plan(settings, schema)
    normalisations = fit_normalisations(cases[:CASE_COUNT], schema.sequences)
    cached = cache_cases(cases[:CASE_COUNT], schema, settings.data.spacing, normalisations)
    step_seconds = measure_step_seconds(plan, [cached[i % len(cached)] for i in range(len(cases))])
    # The last phase was timed. The cost of an earlier one is about proportional to its batch.
    step_count = sum(len(p.steps) * p.batch_size for p in plan.phases) / plan.phases[-1].batch_size
    devices = f"{jax.device_count()} {jax.devices()[0].device_kind} devices"
    write_json(response_path, [step_seconds * step_count, platform.get_peak_memory(), devices])


if __name__ == "__main__":
    sys.exit(cli.run_command(main, sys.argv[1:]))
