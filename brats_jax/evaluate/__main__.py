"""Scores runs, their ensemble or a directory of predictions, as the challenges do."""

import sys

from brats_jax import cli

RUN_ONLY_FLAGS = (
    "held_out",
    "weight",
    "flips",
    "postprocess",
    "model",
    "without_t1ce",
    "distributed",
    "coordinator",
)


def main(argv: cli.Argv = None) -> None:
    """Parses the flags `argv`, and runs the evaluation."""
    parser = cli.Parser("evaluate", __doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--run", action="append", help=cli.RUN_HELP)
    source.add_argument(
        "--predictions", type=cli.parse_path, help="a directory of label files, from any tool"
    )
    parser.add_data_flags(required=True)
    parser.add_argument(
        "--output", type=cli.parse_path, required=True, help="a directory for the scores"
    )
    parser.add_argument("--held_out", action="store_true", help="skip the runs' training patients")
    parser.add_argument(
        "--rules", choices=("2023", "2024", "2026"), help="default: the release's own"
    )
    parser.add_argument(
        "--predictions_release",
        metavar="NAME",
        help="the predictions' label mapping: a release, or nnunet (default: the ground truth's)",
    )
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="FILE.py:FUNCTION",
        help="your own metric, as a further column; repeat it",
    )
    parser.add_argument("--figures", action="store_true", help="write the charts as PDF and SVG")
    parser.add_image_flags()
    parser.add_ensemble_flags()
    parser.add_distributed_flags()
    args = parser.parse_flags(argv)
    if args.predictions:
        for name in RUN_ONLY_FLAGS:
            if getattr(args, name) != parser.get_default(name):
                parser.error(f"--{name} needs --run")
        if args.overrides:
            parser.error("--config.KEY needs --run")
    elif args.predictions_release:
        parser.error("--predictions_release needs --predictions")

    from brats_jax.data.layouts.discovery import select_labelled_cases
    from brats_jax.evaluate.files import evaluate_files
    from brats_jax.evaluate.report import prepare_output
    from brats_jax.reporting.case_selection import ImageOptions

    if args.run:
        cli.start_devices(args)
    cases = select_labelled_cases(cli.make_case_finder(args)(args.data), args.data)
    images = ImageOptions(args.pictures, args.show, args.data, args.release)
    options = {
        "year": args.rules,
        "images": images,
        "metrics": args.metric,
        "figures": args.figures,
    }
    if args.run:
        from brats_jax.evaluate.run import evaluate_runs  # Scoring files needs no JAX.

        prepare_output(cases, args.output, images)  # Loading the runs can already fail.
        ensemble = cli.load_ensemble(args)
        cli.require_consistent_processes(ensemble, [case.id for case in cases], args.output)
        evaluate_runs(ensemble, cases, args.output, held_out=args.held_out, **options)
    else:
        mapping = args.predictions_release
        evaluate_files(args.predictions, cases, args.output, predictions_release=mapping, **options)


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
