"""Packs one run or an ensemble into one file, to hand it over."""

import sys

from brats_jax import cli
from brats_jax.runtime import startup


def main(argv: cli.Argv = None) -> None:
    """Runs the command with the flags in `argv`."""
    parser = cli.Parser("export", __doc__)
    parser.add_argument("--run", action="append", required=True, help=cli.RUN_HELP)
    parser.add_argument(
        "--output", type=cli.parse_path, required=True, metavar="FILE.zip", help="the file to write"
    )
    parser.add_argument(
        "--stablehlo", action="store_true", help="add each network for jax.export.deserialize"
    )
    parser.add_member_flags()
    args = parser.parse_flags(argv)
    startup.configure_jax()

    from brats_jax.export.run import export_runs

    export_runs(
        args.run,
        args.output,
        weights=args.weight,
        models=args.model,
        overrides=args.overrides,
        stablehlo=args.stablehlo,
    )


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
