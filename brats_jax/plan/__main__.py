"""Says whether a config fits a device, and suggests settings for a data set."""

import sys

from brats_jax import cli


def main(argv: cli.Argv = None) -> None:
    """Parses the flags in `argv`, and prints the result of `plan_run`."""
    parser = cli.Parser("plan", __doc__, overrides=True)
    parser.add_argument(
        "--config",
        required=True,
        metavar="CONFIG[:PRESET]",
        help="as for train; the default preset is paper or full",
    )
    parser.add_data_flags(required=False)
    parser.add_argument(
        "--device",
        metavar="NAME",
        help="h100, a100, t4, v5e, cpu, a GPU's memory as in 16gb, ... (default: this machine's)",
    )
    parser.add_argument(
        "--device_count", type=int, metavar="N", help="default: 1, or all of this machine's"
    )
    parser.add_argument("--output", type=cli.parse_path, metavar="FILE.json")
    parser.bucket_flags = {"config"}
    args = parser.parse_flags(argv)

    import jax

    from brats_jax.runtime import startup
    from brats_jax.train.run_config import resolve_config

    config = resolve_config(args.config, args.overrides)
    if args.device:  # Starting an accelerator's backend would take its memory from a running job.
        jax.config.update("jax_platforms", "cpu")
    startup.configure_jax(
        batch_size=config.settings.microbatch_gcd,
        partition_count=config.settings.train.spatial_partitions,
    )

    from brats_jax.plan.run import plan_run

    result = plan_run(
        config,
        data=args.data,
        release=args.release,
        trust_names=args.trust_names,
        device=args.device,
        device_count=args.device_count,
        output=args.output,
    )
    print(result.format_text())


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
