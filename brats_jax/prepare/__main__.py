"""Registers, strips and resamples raw scans, for train and predict."""

import sys

from brats_jax import cli
from brats_jax.labels import SEQUENCES


def main(argv: cli.Argv = None) -> None:
    """Parses the flags in `argv`, and prepares the cases."""
    parser = cli.Parser("prepare", __doc__)
    parser.add_data_flags(required=True)
    parser.add_argument(
        "--output", type=cli.parse_path, required=True, help="a directory for the cases"
    )
    parser.add_argument("--keep_skull", action="store_true", help="only register and resample")
    parser.add_argument(
        "--truth_on", choices=SEQUENCES, help="what truths were drawn on (default: by their grids)"
    )
    parser.add_preparation_flags()
    args = parser.parse_flags(argv)

    # Imported here to keep --help fast.
    from brats_jax.prepare.dicom.studies import SeriesOverrides
    from brats_jax.prepare.discovery import find_raw_cases
    from brats_jax.prepare.pipeline import PreparationOptions
    from brats_jax.prepare.run import PreparationRequest, prepare_dataset

    overrides = SeriesOverrides(args.series)
    cases = find_raw_cases(args.data, args.release, overrides, trust_names=args.trust_names)
    options = PreparationOptions(args.keep_skull, args.truth_on)
    prepare_dataset(cases, PreparationRequest(args.output, options, args.accept, args.key))


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
