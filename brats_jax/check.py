"""Lists every problem in a data set, or summarises it."""

import sys

from brats_jax import cli


def main(argv: cli.Argv = None) -> None:
    """Parses the flags in `argv`, and prints the summary of `check_dataset`."""
    parser = cli.Parser("check", __doc__)
    parser.add_data_flags(required=True)
    args = parser.parse_flags(argv)

    from brats_jax.data.checks.dataset import check_dataset

    print(check_dataset(cli.make_case_finder(args)(args.data)))


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
