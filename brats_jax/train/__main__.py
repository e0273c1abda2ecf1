"""Trains a model, or continues its run."""

import sys
from pathlib import Path

from brats_jax import cli


def main(argv: cli.Argv = None) -> None:
    """Parses the flags in `argv`, and calls `train_model`."""
    parser = cli.Parser("train", __doc__, overrides=True)
    parser.add_argument(
        "--config",
        required=True,
        metavar="CONFIG[:PRESET]",
        help="a file, a shipped name or a run's config.json; "
        "presets: paper or full (with --data), quick, demo (without)",
    )
    parser.add_data_flags(required=False)
    parser.add_argument("--val_data", help="validation cases (default: a fold of --data)")
    parser.add_argument(
        "--workdir",
        type=Path,
        help="a directory, or gs://BUCKET/DIRECTORY (default: runs/CONFIG-PRESET)",
    )
    parser.bucket_flags = {"workdir", "config"}
    parser.add_argument("--profile", action="store_true", help="trace five steps of each phase")
    parser.add_argument("--minutes", type=float, help="set train.steps to last about this long")
    parser.add_argument("--pictures", action="store_true", help="show patches in report.html")
    parser.add_distributed_flags()
    args = parser.parse_flags(argv)

    from brats_jax.train.run_config import resolve_config, validate_minutes

    validate_minutes(args.minutes, args.overrides)
    config = resolve_config(args.config, args.overrides, "paper" if args.data else "demo")
    batch, partition_count = (
        config.settings.microbatch_gcd,
        config.settings.train.spatial_partitions,
    )
    cli.start_devices(args, batch=batch, partition_count=partition_count)

    from brats_jax.train.run import train_model

    train_model(
        config,
        args.workdir,
        data=args.data,
        val_data=args.val_data,
        release=args.release,
        trust_names=args.trust_names,
        profile=args.profile,
        minutes=args.minutes,
        pictures=args.pictures,
    )


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
