"""Tests whether evaluations, or a study's arms, differ significantly."""

import sys

from brats_jax import cli


def main(argv: cli.Argv = None) -> None:
    """Parses the flags `argv`, and runs the comparison."""
    parser = cli.Parser("compare", __doc__)
    parser.add_argument(
        "directories", type=cli.parse_path, nargs="+", metavar="DIR", help="evaluations or studies"
    )
    parser.add_argument(
        "--output", type=cli.parse_path, required=True, help="a directory for the tables"
    )
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        help="a column of cases.csv, or your FILE.py:FUNCTION; repeat it (default: dice)",
    )
    parser.add_argument("--baseline", help="test only the differences from this method")
    parser.add_argument(
        "--primary", metavar="METRIC[:REGION]", help="test only this; the rest is exploratory"
    )
    parser.add_argument(
        "--display_name",
        action="append",
        default=[],
        metavar="NAME=TEXT",
        help="what results.tex and the figures call a method or a metric; maths goes in $...$",
    )
    parser.add_image_flags()
    parser.add_argument("--data", help="the scans for images (default: where evaluate read them)")
    parser.add_argument("--release", help="their label mapping, where names leave it open")
    args = parser.parse_flags(argv)

    from brats_jax.compare.methods import resolve_spec
    from brats_jax.compare.run import compare_methods
    from brats_jax.reporting.case_selection import ImageOptions

    spec = resolve_spec(
        args.directories, args.metric, args.baseline, args.primary, args.display_name
    )
    images = ImageOptions(args.pictures, args.show, args.data, args.release)
    print(compare_methods(args.directories, args.output, spec, images))


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
