"""Adapts a run or an export to your own labelled cases, or continues doing so."""

import sys
from pathlib import Path

from brats_jax import cli


def main(argv: cli.Argv = None) -> None:
    """Parses the flags in `argv`, and calls `finetune_model`."""
    parser = cli.Parser("finetune", __doc__, overrides=True)
    parser.add_argument(
        "--run",
        required=True,
        action="append",
        help="a run directory or an exported file: local, gs:// or hf://OWNER/REPO/FILE.zip",
    )
    parser.add_data_flags(required=True)
    parser.add_argument("--val_data", help="validation cases (default: patients of --data)")
    parser.add_argument(
        "--workdir", type=Path, required=True, help="a directory, or gs://BUCKET/DIRECTORY"
    )
    parser.bucket_flags = {"run", "workdir"}
    parser.add_argument("--minutes", type=float, help="set train.steps to last about this long")
    parser.add_argument("--pictures", action="store_true", help="show patches in report.html")
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        metavar="FILE.py:NAME",
        help="the code of the run's custom model, head, loss or augmentation",
    )
    parser.add_distributed_flags()
    args = parser.parse_flags(argv)
    if len(args.run) > 1:
        parser.error(f"finetune starts from one --run; got {len(args.run)}")

    from brats_jax.config.settings import Settings
    from brats_jax.finetune.run import finetune_model

    def start_devices(settings: Settings) -> None:
        partition_count = settings.train.spatial_partitions
        cli.start_devices(args, batch=settings.microbatch_gcd, partition_count=partition_count)

    finetune_model(
        args.run[0],
        args.data,
        args.workdir,
        val_data=args.val_data,
        overrides=args.overrides,
        models=args.model,
        minutes=args.minutes,
        release=args.release,
        trust_names=args.trust_names,
        pictures=args.pictures,
        start_devices=start_devices,
    )


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
