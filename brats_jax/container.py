"""The entry point of a challenge container: writes one label file per case, and no other file."""

import os
import sys

from brats_jax import cli


def main(argv: cli.Argv = None) -> None:
    """Parses the flags in `argv`, and calls `predict_challenge_cases`."""
    parser = cli.Parser("container", __doc__)
    parser.add_argument("--run", action="append", required=True, help=cli.RUN_HELP)
    parser.add_argument(
        "--input", "--data_path", type=cli.parse_path, default="/input", help="the cases' directory"
    )
    parser.add_argument(
        "--output",
        "--output_path",
        type=cli.parse_path,
        default="/output",
        help="for the label files",
    )
    parser.add_argument(
        "--release",
        default=os.getenv("BRATS_RELEASE"),
        help="the challenge's label mapping (default: $BRATS_RELEASE)",
    )
    parser.add_ensemble_flags()
    mlcube = parser.add_argument_group("MLCube, as in 2023 and 2024; accepted and ignored")
    mlcube.add_argument("task", nargs="?", choices=["infer"])
    mlcube.add_argument("--parameters_file", metavar="FILE")
    args = parser.parse_flags(argv)

    import jax

    from brats_jax.predict.submission import predict_challenge_cases
    from brats_jax.runtime import startup

    # Only the output directory can be assumed writable, and a container runs only once.
    jax.config.update("jax_enable_compilation_cache", False)
    startup.configure_jax()
    predict_challenge_cases(cli.load_ensemble(args), args.input, args.output, args.release)


if __name__ == "__main__":
    sys.exit(cli.run_command(main))
