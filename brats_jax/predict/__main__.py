"""Segments cases with one run or an ensemble."""

import argparse
import sys

from brats_jax import cli
from brats_jax.labels import SEQUENCES

RAW_FLAGS = ("brain_mask", "series", "accept", "key")


def main(argv: cli.Argv = None) -> None:
    """Runs `brats-jax predict` with the flags `argv`."""
    args = _parse_flags(argv)
    cli.start_devices(args)

    from brats_jax.predict import command
    from brats_jax.predict.outputs import PredictionWriter
    from brats_jax.predict.submission import mark_archive_stale

    if args.submission:
        mark_archive_stale(args.submission)  # Loading the runs can already fail.
    ensemble = cli.load_ensemble(args)
    source = command.CaseSource(args.images or args.data, args.release, args.trust_names)
    outputs = args.output and PredictionWriter(
        args.output, args.probabilities, args.uncertainty, args.pictures
    )
    if args.raw:
        options = {flag: getattr(args, flag) for flag in RAW_FLAGS}
        command.predict_raw_scans(ensemble, source, outputs, **options)
    else:
        command.predict_prepared_scans(ensemble, source, outputs, args.submission)


def _parse_flags(argv: cli.Argv) -> argparse.Namespace:
    parser = cli.Parser("predict", __doc__)
    parser.add_argument("--run", action="append", required=True, help=cli.RUN_HELP)
    parser.add_data_flags(required=False)
    patient = parser.add_argument_group("one patient, in place of --data")
    for name in SEQUENCES:
        patient.add_argument(f"--{name}", type=cli.parse_path, metavar="FILE")
    patient.add_argument(
        "--brain_mask", type=cli.parse_path, metavar="FILE", help="your own, with --raw"
    )
    parser.add_argument(
        "--raw", action="store_true", help="prepare the scans first, and label the T1ce's own grid"
    )
    parser.add_argument("--output", type=cli.parse_path, help="a directory for the predictions")
    parser.add_argument(
        "--submission",
        type=cli.parse_path,
        metavar="FILE.zip",
        help="a zip for the release's portal",
    )
    parser.add_argument(
        "--probabilities", action="store_true", help="also each region's probability map"
    )
    parser.add_argument("--uncertainty", action="store_true", help="also the uncertainty maps")
    parser.add_argument("--pictures", action="store_true", help="also a PNG of each case")
    parser.add_ensemble_flags()
    parser.add_preparation_flags()
    parser.add_distributed_flags()
    args = parser.parse_flags(argv)

    args.images = {name: getattr(args, name) for name in SEQUENCES if getattr(args, name)}
    if args.images and args.data != parser.get_default("data"):
        parser.error(f"--data and --{next(iter(args.images))} exclude each other")
    if not (args.images or args.data):
        parser.error("give --data, or one patient's --flair, --t1, --t1ce and --t2")
    if not (args.output or args.submission):
        parser.error("give --output, --submission or both")
    if not args.output and (args.probabilities or args.uncertainty or args.pictures):
        parser.error("a submission holds only labels, so maps and pictures need --output")
    if args.raw and args.submission:
        parser.error("a challenge's scans are already prepared, so --submission excludes --raw")
    for flag in RAW_FLAGS:
        if getattr(args, flag) and not args.raw:
            parser.error(f"--{flag} needs --raw")
    if args.brain_mask and not args.images:
        parser.error("--brain_mask is one patient's; with --data, put each mask beside its case")
    return args


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
